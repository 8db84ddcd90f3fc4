"""The manual's Serve config file, run by Ray's own command."""

import contextlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import yaml

from tests.server.cluster.asking import HEAD, ROUTE, replicas_of
from tests.server.process import PATIENCE, SLOW, slow_stream, wait_for

PAGE = Path(__file__).parents[3] / "docs/cluster.md"
SERVE = Path(sys.executable).with_name("serve")


def test_it_serves_and_adds_a_replica_under_load(nodes, tmp_path, tiny_folder):
    def healthy():
        assert run.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return client.get("/health").is_success

    def grown_under_load():
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: client.post(ROUTE, json=slow_stream(100)).raise_for_status(), range(4)))
        return len(replicas_of(client)) == 2

    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    config["http_options"]["host"] = "127.0.0.1"
    small = {"threads": 1, "kv_cache_memory": "8MiB", "max_model_len": 512, "max_ongoing_requests": 2}
    [application] = config["applications"]
    application["args"] |= small | {"model": tiny_folder, "replicas": 1, "max_replicas": 2, "logits_processor": [SLOW]}
    (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))

    with (
        subprocess.Popen([SERVE, "run", f"--address={HEAD}", file]) as run,
        httpx.Client(base_url="http://127.0.0.1:8000", timeout=PATIENCE, trust_env=False) as client,
    ):
        try:
            wait_for(healthy, "the application")
            assert len(replicas_of(client)) == 1
            wait_for(grown_under_load, "a second replica")
        finally:
            run.terminate()
