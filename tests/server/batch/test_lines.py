"""What becomes of each line: HTTP's answer, or an error of its own."""

import gzip
import json
import os
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests.adapters import write_adapter
from tests.pooling.checkpoints import write
from tests.server.batch.running import SMALL, line, mixed, saved, timeless
from trueodds.engine import StartupError
from trueodds.server.api.routes import ROUTES
from trueodds.server.api.shared import envelope
from trueodds.server.batch.feeder import Crowded
from trueodds.server.encoding import lazily
from trueodds.server.flags import ServeFlags
from trueodds.server.http.guards.stack import GuardedApp
from trueodds.server.http.loading import load_app
from trueodds.server.http.metrics import Metrics

HI = [{"role": "user", "content": "Hi"}]
QUESTION = {"type": "choice", "instructions": "Which?", "choices": [{"value": "a"}, {"value": "b"}]}
BODIES = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 5, "n": 2, "logprobs": True, "top_logprobs": 200},
    "/v1/completions": {"prompt": ["a \ud800", "b"], "seed": 3, "logprobs": 2, "echo": True, "temprature": 0},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {"max_tokens": 4, "logprobs": 0}},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16, "store": False},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 5},
    "/v1/messages/count_tokens": {"messages": HI},
    "/v1/logprobs": {"prompt": "It is ", "continuations": ["so", "not so"]},
    "/v1/decisions": {"input": "This", "questions": [QUESTION]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [50, 60]},
}
RANKED = {"query": "a", "documents": ["b", "the cat"]}
SCORED = {"text_1": "a", "text_2": "b"}
POOLED = {
    "/v1/embeddings": {"input": ["a", "the cat"], "encoding_format": "base64", "input_type": "query"},
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RANKED),
    **dict.fromkeys(("/score", "/v1/score"), SCORED),
    "/classify": {"input": "a"},
}
REFUSED = [
    ("/v1/embeddings", {"input": "a"}),
    ("/v1/completions", {"prompt": "a", "model": "gpt-4o"}),
    ("/v1/completions", {"prompt": "a" * 600}),
    ("/v1/completions", {"prompt": "a", "temperature": float("nan")}),
    ("/v1/completions", {"prompt": "a", "n_predict": "many", "unheard_of": 1}),
    ("/v1/completions", {"prompt": json.loads("[" * 150 + "]" * 150)}),
    ("/v1/messages", {"messages": HI}),
]
VARYING = re.compile(r'[0-9a-f]{32}|"(created|created_at|completed_at)": \d+')


def test_every_route_gives_what_http_gives(batch, tiny_folder):
    assert BODIES.keys() | POOLED.keys() == {route.path for route in ROUTES}
    # With a salt each, no two share a cache, and even the usage must agree.
    sent = [(url, body | {"cache_salt": url}) for url, body in (*BODIES.items(), *REFUSED)]
    results = batch([json.dumps(line(at, url, **body)).encode() for at, (url, body) in enumerate(sent)])
    assert [it["error"] is None for it in results] == [True] * len(BODIES) + [False] * len(REFUSED)
    assert results[1]["response"]["headers"] == {"x-trueodds-ignored-fields": "temprature"}
    assert "x-trueodds-warning" in results[7]["response"]["headers"]  # Its prompt ends in a space.
    assert [at for at, it in enumerate(results) if "seed" in it] == [0, 2, 3, 5]
    assert_http_agrees(sent, results, model=tiny_folder)


@pytest.mark.parametrize(("task", "refused"), [("embed", "/classify"), ("classify", "/v1/embeddings")])
def test_so_do_the_routes_that_pool(batch, tmp_path, task, refused):
    flags = {"model": str(write(tmp_path / "model", "bert", "ForSequenceClassification", num_labels=1)), "task": task}
    results = batch([line(url, url, **body) for url, body in POOLED.items()], **flags)
    assert [it["custom_id"] for it in results if it["error"]] == [refused]
    assert batch.summary["prompt_tokens"] == sum(
        it["response"]["body"]["usage"]["total_tokens"] for it in results if not it["error"]
    )
    assert_http_agrees(POOLED.items(), results, **flags)


def assert_http_agrees(sent, results, **settings):
    app = load_app(flags := ServeFlags(**settings | SMALL), Metrics("tiny"))
    guarded = GuardedApp(app, flags, lambda status: None, app.state.pipeline.budget)

    async def served(scope, receive, send):
        await (app if scope["type"] == "lifespan" else guarded)(scope, receive, send)

    with TestClient(served, "http://127.0.0.1") as client:
        for (url, body), result in zip(sent, results, strict=True):
            seed = {"seed": result["seed"]} if "seed" in result else {}
            reply, response = client.post(url, content=json.dumps(body | seed)), result["response"]
            assert reply.status_code == response["status_code"]
            assert VARYING.sub("", json.dumps(reply.json())) == VARYING.sub("", json.dumps(response["body"]))
            told = {name: value for name, value in reply.headers.items() if name.startswith("x-trueodds")}
            assert told == response.get("headers", {})


def test_a_bad_line_gets_its_own_error_that_names_it(batch):
    good = line("good", prompt="a", max_tokens=1)
    bad = [
        (b'{"custom_id": "cut", "url"', None, "invalid_json_line", "not valid JSON"),
        ('{"custom_id": "é"}'.encode("latin-1"), None, "invalid_json_line", "UTF-8, at byte 16"),
        (b"[" * 4000, None, "invalid_json_line", "too deep"),
        (b"[1]", None, "invalid_request", "must be an object"),
        ({"url": "/tokenize", "body": {}}, None, "invalid_request", "custom_id: Field required"),
        (good | {"custom_id": 7}, None, "invalid_request", "custom_id: Input should be a valid string"),
        (b'{"custom_id": "\\ud800"}', None, "invalid_request", "custom_id"),
        (good, None, "duplicate_custom_id", "'good' is that of line 2"),
        (good | {"custom_id": "get", "method": "GET"}, "get", "invalid_request", "method"),
        (good | {"custom_id": "text", "body": "{}"}, "text", "invalid_request", "body"),
        (line("admin", "/update_weights"), "admin", "invalid_url", "is none of /v1/chat/completions"),
        (line("stream", prompt="a", stream=True), "stream", "unsupported_parameter", "stream is not supported"),
        (line("model", prompt="a", model="other"), "model", "model_not_found", "'other' does not exist"),
        (line("long", prompt="a" * 9000), None, "limit_exceeded", "--max-body-bytes"),
        (line("next", "/v1/responses", input="a", previous_response_id="a"), "next", "response_not_found", "stored"),
    ]
    last = good | {"custom_id": "last", "temperature": 0}
    first, *errors, last = batch([b"", good, *(it[0] for it in bad), last], max_body_bytes=4096)
    assert (batch.status, batch.summary["succeeded"], batch.summary["failed"]) == (3, 2, len(bad))
    assert (first["error"], last["error"]) == (None, None)
    assert last["response"]["headers"] == {"x-trueodds-ignored-fields": "temperature"}  # It is outside the body.
    assert len({it["id"] for it in errors}) == len(bad)
    for number, (result, (_, custom_id, code, words)) in enumerate(zip(errors, bad, strict=True), 3):
        assert (result["custom_id"], result["error"]["code"], result["error"]["line"]) == (custom_id, code, number)
        assert re.match(f"Line {number}: .*{words}", result["error"]["message"])


def test_a_reply_that_fails_while_it_is_written_leaves_only_its_error(batch, monkeypatch):
    def usage(usage, words):
        return lazily(range(3), lambda at: 1 / (at - usage.prompt_tokens))

    monkeypatch.setattr(envelope, "usage_json", usage)
    results = batch([line("a", prompt=[5, 6]), line("b", prompt=[5, 6, 7])])
    assert [it["response"]["status_code"] for it in results] == [500, 200]


def test_a_file_gives_the_same_results_however_it_was_saved(batch, out):
    lines = [line(f"é{at}", prompt="a\u2028b\x85c\x0c", max_tokens=3) for at in range(3)]
    assert len({it["response"]["body"]["choices"][0]["text"] for it in batch(lines)}) == 3
    wanted, plain = timeless(out), saved(lines)
    turned = [json.dumps(dict(reversed(it.items())), separators=(" , ", " : ")).encode() for it in lines]
    notepad = b"\xef\xbb\xbf\r\n" + plain.replace(b"\n", b"\r\n \t\r\n")
    for content in (plain.rstrip(), notepad, saved(b"\xef\xbb\xbf" + it for it in turned)):
        batch(content)
        assert batch.summary["kept"] == 3
        out.unlink()
        batch(content)
        assert (batch.status, timeless(out)) == (0, wanted)


def test_the_input_may_be_a_pipe(batch):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(saved(mixed(3)))
        assert len(batch([], input_file=Path(f"/dev/fd/{reading}"))) == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n \n", "is empty"),
        ("{}".encode("utf-16"), "not text in UTF-8"),
        (gzip.compress(saved(mixed(3)), mtime=0), "holds no request.* uncompressed.* Line 1: It is not valid UTF-8"),
        (json.dumps(mixed(3), indent=1).encode(), "holds no request.* Line 1: It is not valid JSON"),
        (b'\n{"prompt": "a"}', "holds no request.* Line 2: custom_id: Field required"),
    ],
    ids=["blank", "utf-16", "gzip", "array", "bodies"],
)
def test_a_file_without_requests_is_refused(batch, out, content, words):
    with pytest.raises(StartupError, match=words):
        batch(content)
    assert not out.exists()


def test_a_line_may_name_an_adapter_and_another_one_is_other_settings(batch, tiny_folder, tmp_path):
    lines = [line(name, model=name, prompt="a", seed=1, logprobs=0) for name in ("tiny", "tuned")]
    flags = {"lora_modules": [f"tuned={write_adapter(tmp_path / 'adapter', tiny_folder)}"]}
    base, tuned = (it["response"]["body"]["choices"] for it in batch(lines, **flags))
    assert base != tuned
    write_adapter(tmp_path / "adapter", tiny_folder, seed=1)
    with pytest.raises(StartupError, match="other settings"):
        batch(lines, **flags)


@pytest.mark.parametrize(
    "limits",
    [{"max_num_seqs": 2, "max_waiting_sequences": 1}, {"max_request_memory": 2**19}],
    ids=["queue", "memory"],
)
def test_no_line_fails_for_being_one_of_many(batch, out, limits, monkeypatch):
    long = {"prompt": "a", "max_tokens": 200, "logprobs": 20, "ignore_eos": True}  # It is refused as it grows.
    lines = [*mixed(12, n=3), *(line(f"long{at}", **long) for at in range(6))]
    batch(lines)
    wanted, refusals = timeless(out), []
    out.unlink()
    monkeypatch.setattr(Crowded, "__init__", lambda self: refusals.append(1))
    batch(lines, **limits)
    assert (batch.status, timeless(out)) == (0, wanted)
    assert 0 < len(refusals) < 3 * len(lines)


def test_prompts_that_begin_alike_run_together(batch):
    """The cache holds two of the eight openings, which come in turn."""
    lines = [line(at, prompt="BCDFGJKL"[at % 8] * 200 + str(at), max_tokens=1) for at in range(32)]
    results = batch(lines, kv_cache_memory=2**20, max_model_len=256, max_num_seqs=1)
    assert [it["custom_id"] for it in results] == [str(at) for at in range(32)]
    assert batch.summary["cached_tokens"] >= 24 * 200
