"""/v1/logprobs."""

import asyncio
import math
import secrets

import pytest

from tests.engine.scheduling.fakes import distinct_tokens
from tests.server.api.scoring.conftest import post, refusal, serving
from tests.server.text.pieces import PIECES, sentencepiece
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, write_checkpoint
from trueodds.engine import AsyncEngine, Engine, EngineConfig, Overloaded, SamplingParams
from trueodds.engine.request import Request

PATH = "/v1/logprobs"
CHAT = [{"role": "user", "content": "Hi"}]


def test_the_real_model_knows_a_capital(http):
    reply = post(http, PATH, prompt="The capital of France is", continuations=[" a banana split", " Paris"])
    unlikely, likely = reply["data"]
    assert (unlikely["tokens"], unlikely["is_greedy"]) == ([" a", " banana", " split"], False)
    assert (likely["index"], likely["tokens"], likely["is_greedy"]) == (1, [" Paris"], True)
    assert likely["probability"] > 0.99
    assert reply["usage"]["prompt_tokens"] == 5 + 3 + 1


@pytest.mark.parametrize("length", [1, 15, 16, 17])
def test_labels_have_the_bits_of_echoed_prompts(tiny, length):
    context, labels = list(range(50, 50 + length)), [[7], [7, 8], [7, 8, 9], [9] * 20, [7]]
    data = post(tiny, PATH, prompt=context, continuations=labels, top_logprobs=2)["data"]
    echo = {"echo": True, "logprobs": 2, "max_tokens": 0, "cache_salt": "echo"}
    choices = post(tiny, "/v1/completions", prompt=[context + label for label in labels], **echo)["choices"]
    mass = sum(math.exp(entry["logprob"]) for entry in data)
    for entry, label, choice in zip(data, labels, choices, strict=True):
        for column in ("tokens", "token_logprobs", "top_logprobs"):
            assert entry[column] == choice["logprobs"][column][length:]
        assert (entry["token_ids"], entry["logprob"]) == (label, math.fsum(entry["token_logprobs"]))
        assert entry["probability"] == pytest.approx(math.exp(entry["logprob"]) / mass)


def test_only_the_greedy_path_is_greedy(tiny):
    greedy = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    path = post(tiny, "/v1/completions", prompt="Hi", **greedy)["choices"][0]["token_ids"]
    data = post(tiny, PATH, prompt="Hi", continuations=[path, [*path[:2], path[2] ^ 1]])["data"]
    assert [entry["is_greedy"] for entry in data] == [True, False]
    assert "top_logprobs" not in data[0]


def test_temperature_divides_the_logits(tiny):
    every = [[token] for token in range(VOCAB_SIZE)]
    raw, sharp = (post(tiny, PATH, prompt="Hi", continuations=every, temperature=t)["data"] for t in (1, 0.5))
    squares = [math.exp(2 * entry["logprob"]) for entry in raw]
    assert [math.exp(entry["logprob"]) for entry in sharp] == pytest.approx([x / sum(squares) for x in squares], 1e-4)


def test_a_token_never_spans_the_join(tiny):
    assert post(tiny, "/tokenize", prompt=" the")["count"] == 1
    assert post(tiny, PATH, prompt=" t", continuations=["he"])["data"][0]["tokens"] == ["he"]


def test_sentencepiece_adds_no_space_at_the_join(tmp_path):
    sentencepiece().save_pretrained(write_checkpoint(tmp_path))
    with serving(Engine(EngineConfig(str(tmp_path), device="cpu", threads=1, kv_cache_memory=2**21))) as client:
        spaced, joined = post(client, PATH, prompt="a", continuations=[" cat", "cat"])["data"]
    assert spaced["token_ids"] == [PIECES.index("▁cat")]
    assert "".join(joined["tokens"]) == "cat"


def test_a_special_spelling_is_text_after_messages_and_a_token_after_a_prompt(tiny, submitted):
    [after_prompt] = post(tiny, PATH, prompt="Hi", continuations=["<|im_end|>"])["data"]
    [after_chat] = post(tiny, PATH, messages=CHAT, continuations=["<|im_end|>"])["data"]
    assert after_prompt["token_ids"] == [EOS_TOKEN_ID]
    assert len(after_chat["tokens"]) > 1 and "".join(after_chat["tokens"]) == "<|im_end|>"
    assert submitted[-1] == [post(tiny, "/tokenize", messages=CHAT)["tokens"] + after_chat["token_ids"]]


def test_many_labels_go_a_few_at_a_time_and_share_the_context(engine, submitted):
    context, labels = [5] * 601, [[a, b, 7] for a in range(3, 43) for b in range(3, 43)]
    body = {"prompt": context, "continuations": labels, "cache_salt": secrets.token_hex()}
    before = engine.stats().computed_tokens
    with serving(engine, max_waiting_sequences=0) as client:
        cold = post(client, PATH, **body)
        assert engine.stats().computed_tokens - before == distinct_tokens(context + label for label in labels)
        assert max(map(len, submitted)) <= engine.plan.max_num_seqs // 2
        warm = post(client, PATH, **body | {"continuations": labels[-1:]})
    assert [entry["token_ids"] for entry in cold["data"]] == labels
    assert warm["data"][0]["logprob"] == cold["data"][-1]["logprob"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, warm)] == [0, len(context)]


def test_another_request_runs_between_the_batches(tiny, submitted, monkeypatch):
    async_engine, submit, others = tiny.app.state.pipeline.engine, AsyncEngine.submit_requests, []

    async def other():
        async for _ in await submit(async_engine, [Request([9], SamplingParams(max_tokens=1))]):
            pass
        return len(submitted)

    async def submit_and_start_another(self, *given):
        generation = await submit(self, *given)
        others or others.append(asyncio.create_task(other()))
        return generation

    monkeypatch.setattr(AsyncEngine, "submit_requests", submit_and_start_another)
    post(tiny, PATH, prompt="Hi", continuations=[[7, 8]] * 2000)
    assert others[0].result() < len(submitted) / 2


@pytest.mark.parametrize(("full_at", "status"), [(0, 429), (1, 200)])
def test_a_full_queue_refuses_a_request_only_at_its_start(tiny, monkeypatch, full_at, status):
    submit, calls = AsyncEngine.submit_requests, iter(range(1000))

    async def sometimes_full(self, *given):
        if next(calls) == full_at:
            raise Overloaded("The queue is full.")
        return await submit(self, *given)

    monkeypatch.setattr(AsyncEngine, "submit_requests", sometimes_full)
    assert tiny.post(PATH, json={"prompt": "Hi", "continuations": [[7]] * 300}).status_code == status


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"continuations": []}, "continuations", "at least 1"),
        ({"continuations": ["a", ""]}, "continuations", "continuations[1] is empty"),
        ({"continuations": ["a", [VOCAB_SIZE]]}, "continuations", f"continuations[1] has token id {VOCAB_SIZE}"),
        ({"continuations": [7]}, "continuations", "a string or a list of token ids"),
        ({"continuations": ["a", [7] * 4095]}, "continuations", "maximum context length is 4096"),
        ({"continuations": ["a" * 10**6]}, "continuations", "maximum context length is 4096"),
        ({"continuations": ["a"] * 5}, "continuations", "--max-continuations"),
        ({"continuations": ["a" * 40], "top_logprobs": -1}, "continuations", "--max-logprob-entries"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": [-1]}, "prompt", "token id -1"),
        ({"prompt": None}, "prompt", "either prompt or messages"),
        ({"messages": CHAT}, "prompt", "either prompt or messages"),
        ({"temperature": 0}, "temperature", "greater than"),
        ({"top_p": 0.5}, "top_p", "not supported"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(engine, submitted, fields, param, words):
    with serving(engine, max_continuations=4, max_logprob_entries=10_000) as client:
        error = refusal(client, PATH, **{"prompt": "Hi", "continuations": ["a"]} | fields)
    assert (error["param"], submitted) == (param, [])
    assert words in error["message"]
