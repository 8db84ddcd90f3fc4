"""Unmodified lm-eval against the server, and against its own transformers back end."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from benchmarks.contenders import gguf_file
from examples import evaluate_with_lm_eval
from tests.server.asking import MODEL
from tests.server.process import serve

PER_TOKEN = 1e-3


@pytest.fixture(scope="module", params=["safetensors", "Q4_K_M"])
def samples(request, tmp_path_factory):
    """By task, each sample from the server with the same one from transformers."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.chdir(Path(__file__).parents[2])
        patch.setenv("no_proxy", "127.0.0.1")
        if request.param == "safetensors":
            server, model = request.getfixturevalue("server"), {"pretrained": MODEL}
        else:
            file = gguf_file(request.param, MODEL)
            server = stack.enter_context(serve(tmp_path_factory.mktemp("gguf"), file, "--kv-cache-memory", "512MiB"))
            model = {"pretrained": str(file.parent), "gguf_file": file.name, "tokenizer": MODEL}
        served = evaluate_with_lm_eval.main(["--url", server.url])["samples"]
        local = evaluate_with_lm_eval.evaluate("hf", **model, dtype="float32", device="cpu")["samples"]
    return {task: list(zip(served[task], local[task], strict=True)) for task in served}


@pytest.fixture(scope="module")
def tokens_in():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return lambda text: len(tokenizer.encode(text))


def test_multiple_choice(samples, tokens_in):
    assert len(samples["local_choice"]) == 4
    for served, local in samples["local_choice"]:
        options = zip(served["arguments"], served["filtered_resps"], local["filtered_resps"], strict=True)
        for (_, option), (logprob, greedy), (wanted, wanted_greedy) in options:
            assert logprob == pytest.approx(wanted, abs=PER_TOKEN * tokens_in(option))
            assert greedy == wanted_greedy


def test_perplexity(samples, tokens_in):
    assert len(samples["local_perplexity"]) == 3
    for served, local in samples["local_perplexity"]:
        tolerance = PER_TOKEN * tokens_in(served["doc"]["text"])
        assert served["filtered_resps"] == pytest.approx(local["filtered_resps"], abs=tolerance)


def test_generation(samples):
    served, local = (
        [sample["filtered_resps"] for sample in side] for side in zip(*samples["local_generation"], strict=True)
    )
    assert served == local
    assert served[0] == [" Paris"]
