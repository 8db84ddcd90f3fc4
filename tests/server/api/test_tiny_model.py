"""The application in this process, over a model with SentencePiece, a padded vocabulary and two EOS ids."""

import asyncio
import json
import re
import sys
import threading
from contextlib import contextmanager
from datetime import datetime

import pytest
from fastapi.testclient import TestClient

from tests.server.asking import choice, forced, post, refusal, stream
from tests.server.text.pieces import BOS, END, EOS, PIECES, sentencepiece
from tests.tiny import VOCAB_SIZE, write_checkpoint
from trueodds.engine import Engine, EngineConfig, LogprobsMode
from trueodds.server.config import Limits, ServerConfig
from trueodds.server.http.app import create_app
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.processors import ProcessorRegistry
from trueodds.server.text.prompts import Prompts

CONTEXT = 64
CAT = PIECES.index("▁cat")
CHAT = [{"role": "user", "content": "a"}]


class Gate:
    """Counts its draws, and holds the engine at the third until it is opened."""

    def __call__(self, input_ids, logits):
        Gate.draws += 1
        if Gate.draws == 3:
            Gate.reached.set()
            assert Gate.opened.wait(300)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("pieces"))
    sentencepiece().save_pretrained(folder)
    defaults = {"eos_token_id": [EOS, END], "top_k": 3, "temperature": 0.5, "max_new_tokens": 2}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return Engine(EngineConfig(str(folder), device="cpu", threads=1, max_model_len=CONTEXT, kv_cache_memory=2**20))


def app_of(engine, **settings):
    registry = ProcessorRegistry([f"gate={__name__}:Gate"])
    return create_app(Pipeline(engine, ServerConfig(served_model_name="tiny", **settings), registry))


@contextmanager
def serving(engine, **settings):
    with TestClient(app_of(engine, **settings)) as client:
        yield client


@pytest.fixture
def tiny(engine):
    with serving(engine) as client:
        yield client


def test_a_completion_keeps_its_leading_space_and_an_echo_gains_none(tiny):
    ended = choice(tiny, prompt="a cat", echo=True, logprobs=0, max_tokens=1, **forced(CAT))
    assert ended["text"] == "a cat cat"
    assert (ended["logprobs"]["tokens"], ended["logprobs"]["text_offset"]) == (
        ["<s>", " a", " cat", " cat"],
        [0, 0, 1, 5],
    )
    assert choice(tiny, prompt=[CAT], echo=True, max_tokens=1, **forced(CAT))["text"] == "cat cat"


def test_fallback_tokens_join_into_characters(tiny):
    steering = [{"name": "force_text", "args": {"text": "é"}}]
    ended = choice(tiny, messages=CHAT, logprobs=True, logits_processors=steering)
    assert ended["message"]["content"].strip() == "é"
    assert [entry["bytes"] for entry in ended["logprobs"]["content"]][-2:] == [[0xC3], [0xA9]]


def test_the_beginning_of_sequence_is_added_as_asked(engine):
    with serving(engine, chat_template="{{ messages[0].content }}") as client:
        for added in (True, False):
            asked = {"max_tokens": 1, "return_token_ids": True, "add_special_tokens": added}
            chat = post(client, messages=[{"role": "user", "content": "cat"}], **asked)
            expected = [BOS] * added + [CAT]
            assert choice(client, prompt="cat", **asked)["prompt_token_ids"] == chat["prompt_token_ids"] == expected


@pytest.mark.parametrize("fields", [{"chat_template_kwargs": {"greeting": " cat"}}, {"reasoning_effort": " cat"}])
def test_variables_reach_the_template(tiny, fields):
    assert post(tiny, messages=CHAT, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"][:2] == [
        BOS,
        CAT,
    ]


@pytest.mark.parametrize("token", [EOS, END])
def test_each_end_of_sequence_id_ends_a_reply(tiny, token):
    ended = choice(tiny, prompt="a", **forced(token))
    assert (ended["text"], ended["finish_reason"], ended["stop_reason"]) == ("", "stop", None)


@pytest.mark.parametrize("kept", [False, True])
def test_a_stop_string_may_spell_a_special_token(tiny, kept):
    ended = choice(tiny, prompt="a", max_tokens=3, stop="<s>", include_stop_str_in_output=kept, **forced(BOS))
    assert (ended["text"], ended["finish_reason"], ended["stop_reason"]) == ("<s>" * kept, "stop", "<s>")


def test_no_depth_of_a_calls_arguments_is_a_server_error(tiny):
    # The arguments are JSON in a string, which the body's limit on nesting does not see.
    for depth in (100, 200, 201, 500, *range(sys.getrecursionlimit() - 100, sys.getrecursionlimit())):
        call = {"id": "a", "function": {"name": "f", "arguments": "[" * depth + "]" * depth}}
        asked = {"messages": [*CHAT, {"role": "assistant", "tool_calls": [call]}]}
        assert tiny.post("/tokenize", json=asked).json()["count"] > 2 * depth


def test_padding_has_logits_but_is_never_drawn(tiny):
    asked = {"prompt": "a", "max_tokens": 1, "logprobs": -1, "return_token_ids": True, **forced(VOCAB_SIZE - 1)}
    processed, raw = choice(tiny, **asked), choice(tiny, **asked, logprobs_mode="raw_logprobs")
    assert processed["token_ids"][0] < len(PIECES)
    assert [len(each["logprobs"]["top_logprobs"][0]) for each in (processed, raw)] == [len(PIECES), VOCAB_SIZE]


def test_a_model_without_a_template_serves_completions_and_chat_says_what_to_do(engine, monkeypatch):
    monkeypatch.setattr(engine.checkpoint.tokenizer, "chat_template", None)
    with serving(engine) as client:
        assert choice(client, prompt="a", max_tokens=1, **forced(CAT))["text"] == " cat"
        assert "--chat-template" in refusal(client, messages=CHAT)["message"]


@pytest.mark.parametrize("body", [{"messages": CHAT}, {"prompt": "a", "max_tokens": 1000}])
def test_a_reply_ends_at_the_end_of_the_context(tiny, body):
    reply = post(tiny, **body, **forced(CAT))
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", CONTEXT)


def test_an_open_ended_reply_stops_at_the_limit_on_logprobs(engine):
    with serving(engine, limits=Limits(max_logprob_entries=31)) as client:
        asked = {"messages": CHAT, "n": 2, "logprobs": 4, **forced(CAT)}
        assert [(each["message"]["content"], each["finish_reason"]) for each in post(client, **asked)["choices"]] == [
            (" cat" * 3, "length")
        ] * 2
        assert refusal(client, **asked, max_tokens=4)["code"] == "limit_exceeded"


def test_the_operator_chooses_the_defaults(engine):
    def odds(client, **fields):
        return choice(client, prompt="a", seed=1, logprobs=4, logprobs_detail=True, **fields)["logprobs"]

    with serving(engine) as client:
        expected = odds(client, top_k=3, temperature=0.5, max_tokens=2, logprobs_mode="processed_logits")
        plain = odds(client, max_tokens=3)
    with serving(engine, generation_config="auto", logprobs_mode=LogprobsMode.PROCESSED_LOGITS) as client:
        assert odds(client) == expected
        assert odds(client, top_k=0, temperature=1, max_tokens=3, top_p_normalized_logprobs=True) == plain


def test_a_large_prompt_is_tokenized_beside_other_requests(tiny, monkeypatch):
    tokenize, answers = Prompts.text, []

    def ask_meanwhile(self, text, *settings, **named):
        if len(text) > 10_000:
            with pytest.raises(RuntimeError, match="no running event loop"):
                asyncio.get_running_loop()
            answers.append(choice(tiny, prompt="a", max_tokens=1, **forced(CAT))["text"])
        return tokenize(self, text, *settings, **named)

    monkeypatch.setattr(Prompts, "text", ask_meanwhile)
    assert refusal(tiny, prompt=" cat" * 10_000)["code"] == "context_length_exceeded"
    assert answers == [" cat"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("body", [{"prompt": "a"}, {"messages": CHAT}], ids=["completions", "chat"])
def test_a_client_that_leaves_frees_its_row_within_two_steps(engine, body, streamed):
    Gate.draws, Gate.reached, Gate.opened = 0, threading.Event(), threading.Event()
    body = body | {"max_tokens": 40, "stream": streamed, "logits_processors": [{"name": "gate"}], **forced(CAT)}
    unread = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        if unread:
            return unread.pop()
        await asyncio.to_thread(Gate.reached.wait, 300)
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    async def leave():
        app = app_of(engine)
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        headers = [(b"content-type", b"application/json")]
        async with app.router.lifespan_context(app):
            await app(
                {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}, receive, send
            )
            Gate.opened.set()
            while engine.busy:
                await asyncio.sleep(0.01)

    asyncio.run(leave())
    assert 3 <= Gate.draws <= 5
    assert (engine.stats().running, engine.stats().blocks_held) == (0, 0)


def test_every_reply_and_chunk_has_the_one_fingerprint(tiny):
    bodies = {
        "logprobs": {"prompt": "a", "continuations": [" cat"]},
        "responses": {"input": "a", "max_output_tokens": 1},
        "decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "a"}]},
    }
    replies = [tiny.post(f"/v1/{route}", json=body).json() for route, body in bodies.items()]
    for body in ({"prompt": "a"}, {"messages": CHAT}):
        replies += [post(tiny, **body), *stream(tiny, **body, stream_options={"include_usage": True})]
    [fingerprint] = {reply["system_fingerprint"] for reply in replies}
    assert re.fullmatch("fp_[0-9a-f]{16}", fingerprint)


def test_the_fingerprint_follows_the_flags_that_change_a_reply(engine):
    def fingerprint(**settings):
        with serving(engine, **settings) as client:
            return post(client, prompt="a")["system_fingerprint"]

    changes = [{}, {"chat_template": "a"}, {"generation_config": "auto"}, {"logprobs_mode": LogprobsMode.RAW_LOGPROBS}]
    changes += [{"trust_special_tokens": True}, {"template_date": datetime(2026, 1, 2)}]
    assert len({fingerprint(**it) for it in changes}) == len(changes)
    assert fingerprint(limits=Limits(max_n=3)) == fingerprint()
