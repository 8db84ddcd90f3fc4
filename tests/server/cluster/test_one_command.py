"""`trueodds cluster` with a Ray of its own."""

import subprocess

import psutil

from tests.adapters import write_adapter
from tests.pooling.checkpoints import write
from tests.server.cluster.asking import ROUTE, a_session_for_each_replica
from tests.server.process import COMMAND, PATIENCE, Server, samples_of
from trueodds.engine.host import free_memory

SMALL = ["--port=0", "--threads=1", "--kv-cache-memory=8MiB"]


def test_it_serves_two_replicas_and_leaves_no_process_behind(tmp_path, tiny_folder):
    command = [
        COMMAND,
        "cluster",
        tiny_folder,
        *SMALL,
        f"--lora-modules=a={write_adapter(tmp_path / 'a', tiny_folder)}",
    ]
    with Server(tmp_path, command) as cluster, cluster.client() as client:
        base, adapted = (
            {
                client.post(ROUTE, json={"model": model, "prompt": "Hi", "seed": 0}, headers=it).json()["choices"][0][
                    "text"
                ]
                for it in a_session_for_each_replica(client)
            }
            for model in (None, "a")
        )
        assert len(base) == len(adapted) == 1 and base != adapted
        assert client.get("/server_info").json()["vllm_config"]["parallel_config"]["data_parallel_size"] == 2
        assert client.post("/pause").status_code == 404
        family = psutil.Process(cluster.process.pid).children(recursive=True)
        cluster.process.terminate()
        assert cluster.process.wait(PATIENCE) == 0
    assert not psutil.wait_procs(family, PATIENCE)[1]


def test_replicas_give_an_embedding_the_same_bits(tmp_path):
    with (
        Server(tmp_path, [COMMAND, "cluster", write(tmp_path / "model"), *SMALL]) as cluster,
        cluster.client() as client,
    ):
        replies = [
            client.post("/v1/embeddings", json={"input": ["the cat", "a"]}, headers={"x-session-id": str(at)}).json()
            for at in range(24)
        ]
        assert all(reply["data"] == replies[0]["data"] for reply in replies) and "/v1/embeddings -d" in cluster.log
        used = [it.value for it in samples_of(client) if it.name == "vllm:prompt_tokens_total"]
        assert len(used) == 2 and all(used) and sum(used) == 24 * replies[0]["usage"]["prompt_tokens"]
        assert len(client.post("/v1/rerank", json={"query": "a", "documents": ["b", "c"]}).json()["results"]) == 2


def test_a_wrong_model_gets_one_line():
    result = subprocess.run([COMMAND, "cluster", "./absent", *SMALL], capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: There is no folder or file ./absent.")


def test_replicas_divide_the_memory(tiny_folder):
    """Either cache would fit alone."""
    most = f"--kv-cache-memory={free_memory() * 6 // 10}"
    command = [COMMAND, "cluster", tiny_folder, *SMALL, most]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert "(--cpu-memory)" in result.stderr.splitlines()[-1]
