"""Two replicas on one node of a running Ray cluster."""

import subprocess

from tests.server.cluster.asking import HEAD
from tests.server.cluster.conftest import node
from tests.server.process import COMMAND, PATIENCE


def test_each_plans_for_its_part_of_the_node_s_memory(tmp_path, tiny_folder):
    head = ["--head", "--include-dashboard=false", "--disable-usage-stats", "--num-cpus=2", f"--memory={3 * 2**30}"]
    flags = [f"--ray-address={HEAD}", "--port=8000", "--threads=1", "--kv-cache-memory=2GiB"]
    with node(tmp_path / "head.log", "127.0.0.2", *head):
        command = [COMMAND, "cluster", tiny_folder, *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert "in this replica's 1.5 GiB" in result.stderr.splitlines()[-1]
