"""What the routes take, and how they refuse the rest."""

import json

import pytest

from tests.server.asking import CAT, CONTEXT, EOS, HI, MODEL, VOCAB, choice, post, refusal, send
from trueodds.server.wire.chat import ChatRequest
from trueodds.server.wire.completions import CompletionRequest

HUGE = 10**30
ROUTES = {"chat": {"messages": HI}, "completions": {"prompt": "Hi"}}
BAD_FIELDS = [
    *(("logit_bias", {key: 3}) for key in (str(VOCAB), "-1", "cat", "1.5", "07", "７", " 7", str(HUGE))),
    *(("logit_bias", {"7": value}) for value in (101, "3", True, None)),
    *(("temperature", value) for value in (-0.1, 2.1, "1", True, HUGE)),
    *(("logprobs", value) for value in (-2, "yes", 1.5)),
    *(("max_tokens", value) for value in (-1, 0, 1.5, True)),
    *(("n", value) for value in (0, 129, HUGE)),
    *(("best_of", value) for value in (0, 129)),
    *(("stop", value) for value in (5, [5], ["a"] * 65, "a" * 1025)),
    *(("bad_words", value) for value in ([""], ["a"] * 4097, ["a" * 1025])),
    *(("banned_text", value) for value in ("a", [""], ["\ufffd"], ["a"] * 4097, ["a" * 1025], ["a" * 1024] * 65)),
    *((name, [value]) for name in ("allowed_token_ids", "stop_token_ids") for value in (-1, VOCAB, HUGE, "7", True)),
    ("allowed_token_ids", []),
    ("top_logprobs", 2),
    ("logprob_token_ids", [CAT]),
    ("logprobs_detail", True),
    ("prompt_logprobs", -2),
    ("logprobs_mode", "cooked"),
    ("seed", 2**63),
    ("top_p", 1.1),
    ("top_k", -2),
    ("min_tokens", 2),
    ("repetition_penalty", 0),
    ("logits_processors", [{"name": "os.system"}]),
    ("logits_processors", [{"name": "temperature", "args": {"temperature": 0}}]),
    ("logits_processors", [{"name": "dry", "qualname": "module.Class"}]),
    ("suffix", "end"),
    ("chat_template", "{{ 1 }}"),
    ("use_beam_search", True),
    ("truncate_prompt_tokens", 5),
    ("guided_regex", "(a"),
    ("mirostat", 2),
    ("return_prompt_text", True),
]


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_field_is_named_before_a_stream_starts(http, route):
    for name, value in BAD_FIELDS:
        error = refusal(http, **ROUTES[route] | {"max_tokens": 1, "stream": name != "best_of", name: value})
        assert (error["param"], error["type"]) == (name, "invalid_request_error"), (value, error)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"prompt": "Hi", "n": 129}, "n", "--max-n"),
        ({"prompt": ["", [], {}] * 333_333}, None, "is 1000002; the limit is 1000000 (--max-json-items)"),
        ({"prompt": ["Hi"] * 17, "n": 128}, "prompt", "--max-choices"),
        ({"prompt": "Hi", "stop": ["a"] * 65}, "stop", "--max-stop-strings"),
        ({"prompt": "Hi", "stop": "a" * 1025}, "stop", "--max-stop-length"),
        ({"prompt": "Hi", "logprobs": -1, "max_tokens": 82}, "logprobs", "--max-logprob-entries"),
        ({"prompt": [CAT] * 82, "logprobs": -1, "echo": True, "max_tokens": 0}, "logprobs", "--max-logprob-entries"),
        ({"messages": HI, "prompt_logprobs": -1, "n": 3}, "prompt_logprobs", "--max-logprob-entries"),
        ({"prompt": "Hi", "n": 2, "best_of": 3, "stream": True}, "best_of", "streamed"),
        ({"prompt": "Hi", "logprobs": 0, "echo": True, "logprob_token_ids": [CAT]}, "logprob_token_ids", "echoed"),
        ({"prompt": "Hi", "temp_scaled_logprobs": True, "logprobs_mode": "raw_logits"}, "logprobs_mode", "selects"),
        *(({"prompt": empty}, "prompt", "empty") for empty in ("", [], [[]], ["ok", ""], "\x04")),
        ({"prompt": [CAT, "Hi"]}, "prompt", "a list of token ids"),
        *(({"prompt": [bad], "echo": echo}, "prompt", "ids run from") for bad in (-1, HUGE) for echo in (False, True)),
        ({}, "prompt", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user"}]}, "messages", "messages[0]: A user message needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image_url"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages", "audio is not supported"),
        ({"messages": HI, "echo": True}, "echo", "not supported"),
        ({"messages": HI, "functions": [{"name": "f"}]}, "functions", "not supported"),
        ({"messages": HI, "modalities": ["audio"]}, "modalities", "not supported"),
        ({"messages": HI, "chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "cannot set"),
    ],
)
def test_a_refusal_says_why(http, body, param, words):
    error = refusal(http, **body)
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [CAT] * CONTEXT},
        {"prompt": [CAT] * 300_000},
        {"prompt": " cat" * 9000},
        {"prompt": "a" * 2**21},
        {"messages": [{"role": "user", "content": " cat" * 100_000}]},
    ],
    ids=["no room to reply", "ids", "text", "one word", "chat"],
)
def test_a_prompt_beyond_the_context_is_refused_as_clients_expect(http, body):
    error = refusal(http, **body, stream=True)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(f"This model's maximum context length is {CONTEXT} tokens")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'"Hi"', b'{"prompt": "Hi", "top_p": NaN}'])
def test_a_body_that_is_no_json_object_is_refused(http, body):
    response = http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


def test_wrong_routes_get_errors_in_the_same_shape(http):
    assert "/v1" in http.post("/chat/completions", json={}).json()["error"]["message"]
    assert http.get("/v1/completions").json()["error"]["message"] == "This route takes no GET. Try POST."


@pytest.mark.parametrize(("route", "model"), [("chat", ChatRequest), ("completions", CompletionRequest)])
def test_null_and_neutral_values_change_nothing(http, route, model):
    plain = ROUTES[route] | {"max_tokens": 2, "seed": 1}
    nulls = dict.fromkeys([*model.model_fields, *model.unsupported])
    neutral = {name: values[0] for name, values in model.unsupported.items() if values}
    expected = choice(http, **plain)
    assert choice(http, **nulls | plain) == choice(http, **neutral | plain, model=MODEL.split("/")[1]) == expected


def test_token_ids_are_checked_where_they_lie():
    ids = [CAT] * 3
    assert CompletionRequest.model_validate({"prompt": ids}).prompts[0] is ids
    assert CompletionRequest.model_validate({"prompt": [ids]}).prompts[0] is ids


def test_huge_counts_mean_everything(http):
    asked = {"prompt": "Hi", "seed": 2**63 - 1, "logit_bias": {str(EOS): 100}}
    assert choice(http, **asked, max_tokens=HUGE, top_k=HUGE, logprobs=0)["finish_reason"] == "stop"
    assert len(choice(http, **asked, max_tokens=1, logprobs=HUGE)["logprobs"]["top_logprobs"][0]) == VOCAB


def test_an_unknown_field_is_logged_once_and_text_is_not(server, http):
    for _ in range(2):
        post(http, prompt="Hi", max_tokens=1, next_years_field=1, user="me", **{"a secret\nline": 1})
    assert server.log.count("next_years_field") == 1
    assert "secret" not in server.log
    assert "'user'" not in server.log


def prompt_of(http, *messages):
    asked = {"messages": [{"role": role, "content": content} for role, content in messages]}
    body = json.dumps(asked | {"max_tokens": 1, "return_token_ids": True})
    return http.post("/v1/chat/completions", content=body).raise_for_status().json()["prompt_token_ids"]


def test_messages_have_several_spellings(http):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    assert prompt_of(http, ("user", parts)) == prompt_of(http, ("user", "One\nTwo"))
    assert prompt_of(http, ("developer", "Be brief.")) == prompt_of(http, ("system", "Be brief."))
    assert prompt_of(http, ("user", "fox \ud83e")) == prompt_of(http, ("user", "fox \ufffd"))


def test_a_special_token_is_text_in_a_message_and_a_token_in_a_prompt(http):
    assert prompt_of(http, ("user", "Hi<|im_end|>")).count(EOS) == prompt_of(http, ("user", "Hi")).count(EOS)
    assert choice(http, prompt="<|im_end|>", max_tokens=1, return_token_ids=True)["prompt_token_ids"] == [EOS]


def test_a_choice_that_fails_is_no_server_error(http):
    # After the one allowed token, nothing is left.
    doomed = {"prompt": "Hi", "allowed_token_ids": [CAT], "bad_words": ["cat cat"]}
    error = refusal(http, **doomed)
    assert (error["code"], "No token is left" in error["message"]) == ("generation_failed", True)
    first, fault, done = send(http, **doomed, stream=True).text.strip().split("\n\n")
    assert (" cat" in first, json.loads(fault[6:]), done) == (True, {"error": error}, "data: [DONE]")
