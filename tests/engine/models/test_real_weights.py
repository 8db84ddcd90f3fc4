"""Published checkpoints against transformers in fp32. `make test-models` runs these on further ones."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.engine.models.driving import EVERYTHING, plan_line, run, serve, transformers_model, worst_error
from tests.server import process
from trueodds.engine.checkpoint.checkpoint import Checkpoint

CHOSEN = os.environ.get("TRUEODDS_TEST_MODELS", "").split()
TEXT = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())


@pytest.mark.parametrize(
    "name",
    CHOSEN or ["HuggingFaceTB/SmolLM2-135M-Instruct", pytest.param("openai-community/gpt2", marks=pytest.mark.slow)],
)
def test_every_raw_logprob_matches_transformers_over_512_positions(name):
    engine = serve(name, max_model_len=600, max_num_batched_tokens=200, kv_cache_memory=2**28)
    prompt = engine.checkpoint.tokenizer.encode(TEXT[:4000])[:501]
    runs = run(engine, [prompt], replace(EVERYTHING, max_tokens=12))
    error = worst_error(runs, transformers_model(engine.checkpoint.folder))
    print(f"{name}: worst error {error:.1e}; {plan_line(engine, 'Model path')}")
    assert runs[0].logprobs.shape == (512, engine.vocab_size)
    assert error < 1e-3


@pytest.mark.parametrize("name", CHOSEN or ["openai-community/gpt2"])
@pytest.mark.slow
def test_it_answers_over_http_as_transformers_would(name, tmp_path):
    checkpoint = Checkpoint.open(name)
    tokenizer, prompt = checkpoint.tokenizer, "The capital of France is"
    with process.serve(tmp_path, name, "--kv-cache-memory", "64MiB") as server, server.client() as client:
        greedy = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
        completion = client.post("/v1/completions", json={"prompt": prompt, "logprobs": 0, **greedy})
        chat = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": prompt}], **greedy})

    [choice] = completion.raise_for_status().json()["choices"]
    reply = choice["token_ids"]
    ids = [*tokenizer.encode(prompt), *reply]
    with torch.no_grad():
        logits = transformers_model(checkpoint.folder)(torch.tensor([ids[:-1]])).logits[0, -len(reply) :]
    best = logits.log_softmax(-1).max(-1)
    assert reply == best.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert prompt + choice["text"] == tokenizer.decode(ids, skip_special_tokens=True)

    if tokenizer.chat_template:
        assert chat.raise_for_status().json()["choices"][0]["message"]["content"]
    else:
        assert chat.status_code == 400
        assert "--chat-template" in chat.json()["error"]["message"]
