import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.server.cluster.asking import HEAD
from tests.server.process import wait_for

RAY = str(Path(sys.executable).with_name("ray"))
_SEVERAL_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # On any system, 0 makes a process take loopback for its address.


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keeps Ray on loopback: it reports usage, and asks the clouds' metadata services, unless it is told not to."""
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        pytest.exit("These tests need a network with only loopback: run `make test-cluster`.", 1)
    # Ray's sockets need a shorter path than pytest gives.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
            _SEVERAL_NODES: "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            # Two nodes on a small machine keep each other waiting.
            "RAY_health_check_failure_threshold": "60",
            "RAY_worker_niceness": "0",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
        for logs in Path(home).glob("ray/session_2*/logs"):
            shutil.copytree(logs, tmp_path_factory.mktemp("ray-logs"), dirs_exist_ok=True)


@contextlib.contextmanager
def node(log, address, *flags):
    """Ray would replace the `address` 127.0.0.1 by an outside one, so it is another of loopback's."""
    small = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={2**27}", "--dashboard-agent-listen-port=0"]
    with log.open("w") as file:
        command = [RAY, "start", "--block", f"--node-ip-address={address}", *small, *flags]
        child = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {_SEVERAL_NODES: "1"})
    try:
        wait_for(lambda: child.poll() is not None or "runtime started" in log.read_text(), "a node to start")
        assert child.poll() is None, log.read_text()
        yield psutil.Process(child.pid)
    finally:
        child.terminate()
        child.wait()


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The processes of a head node and of a second node, with one CPU each."""
    logs = tmp_path_factory.mktemp("nodes")
    with (
        node(logs / "head.log", "127.0.0.2", "--head", "--include-dashboard=false", "--disable-usage-stats") as head,
        node(logs / "second.log", "127.0.0.3", f"--address={HEAD}") as second,
    ):
        yield head, second
