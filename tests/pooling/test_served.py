"""The real command with a model that pools: keys, metrics, the engine's own process, and run-batch."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.pooling.asking import TEXTS, assert_same, embed, post, refusal
from tests.server.process import metric, serve, wait_until_idle


def test_clients_share_a_server_and_keep_their_bits(embedder, embedder_folder, tmp_path):
    flags = "--api-key=one", "--api-key=two", "--engine-process=on", "--max-num-seqs=4"
    with serve(tmp_path, embedder_folder, *flags) as server, server.client("one") as one, server.client("two") as two:
        with ThreadPoolExecutor(6) as pool:
            found = list(pool.map(lambda client: embed(client, TEXTS * 5), [one, two] * 6))
        assert_same(found, [embed(embedder, TEXTS * 5)] * 12)
        wait_until_idle(one)
        tokens = post(embedder, "/v1/embeddings", input=TEXTS)["usage"]["prompt_tokens"]
        assert metric(one, "vllm:prompt_tokens_total") == 60 * tokens
        assert metric(one, "vllm:request_success_total", finished_reason="stop") == 60 * len(TEXTS)
        with server.client() as stranger:
            assert refusal(stranger, "/v1/embeddings", 401, input="a")["code"] == "invalid_api_key"
        shown = re.search(r"curl .*", server.log)[0]
        assert len(json.loads(subprocess.check_output(f"KEY=one; {shown} -s", shell=True))["data"]) == 1
