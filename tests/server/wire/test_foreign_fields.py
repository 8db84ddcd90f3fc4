"""Other servers' fields are honoured or refused, and what is ignored is named."""

import json
import logging
import re
from pathlib import Path

import pytest
from transformers import GenerationConfig

from tests.server.api.scoring.conftest import post, refusal
from tests.server.api.test_tiny_model import serving
from trueodds.engine import Engine, EngineConfig
from trueodds.server.wire.chat import ChatRequest
from trueodds.server.wire.foreign import FOREIGN_FIELDS, FOREIGN_MESSAGE_FIELDS, WRAPPERS

HEADER = "x-trueodds-ignored-fields"
TEMPLATE = (
    "{{ enable_thinking }}{{ reasoning_effort }}{{ other }}"
    "{% for it in messages %}{{ it.name }}{{ it.reasoning_content }}{{ it.content }}{% endfor %}"
)
HI = [{"role": "user", "content": "ab ab ab ab a"}]
COMPLETIONS, CHAT, RESPONSES, LOGPROBS = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/logprobs"
BODIES = {
    COMPLETIONS: {"prompt": "ab ab ab ab a", "seed": 1},
    CHAT: {"messages": HI, "seed": 1},
    RESPONSES: {"input": "ab ab ab ab a", "seed": 1},
    LOGPROBS: {"prompt": "ab ab", "continuations": [" a"]},
}
SCHEMA = {"enum": [1, 2]}
SHAPED = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
SHOWN = {"logprobs": -1, "max_tokens": 2, "return_token_ids": True}


def structured(**option):
    return {"structured_outputs": option}


def processors(**each):
    return {"logits_processors": [{"name": name, "args": args} for name, args in each.items()]}


DRY = {"multiplier": 2, "base": 3, "allowed_length": 1, "penalty_last_n": 9, "sequence_breakers": ["x"]}
# Their fields, ours, and what both requests hold besides.
SPELLINGS = [
    *(({name: 3}, {"max_tokens": 3}, {}) for name in ("max_new_tokens", "n_predict", "num_predict")),
    ({"min_new_tokens": 2}, {"min_tokens": 2}, {"logit_bias": {"2": 100}}),
    *(({name: 2}, {"n": 2}, {}) for name in ("n_cmpl", "num_return_sequences")),
    *(({name: ["b"]}, {"stop": ["b"]}, structured(choice=["abc"])) for name in ("stop_sequences", "stop_strings")),
    ({"no_stop_trim": True}, {"include_stop_str_in_output": True}, {"stop": "b", **structured(choice=["abc"])}),
    ({"sampling_seed": 2}, {"seed": 2}, {"seed": None}),
    ({"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repetition_penalty": 1.5}, SHOWN),
    ({"do_sample": False}, {"temperature": 0}, {}),
    ({f"dry_{name}": value for name, value in DRY.items()}, processors(dry=DRY), SHOWN),
    (
        {"xtc_probability": 1, "xtc_threshold": 0.01, "top_n_sigma": 2},
        processors(top_n_sigma={"n": 2}, xtc={"probability": 1, "threshold": 0.01}),
        SHOWN,
    ),
    *(({name: 2}, {"logprobs": 2}, {}) for name in ("n_probs", "top_n_tokens", "top_logprobs_num")),
    ({"return_logprob": True, "token_ids_logprob": [7]}, {"logprobs": 0, "logprob_token_ids": [7]}, {}),
    ({"post_sampling_probs": False}, {"logprobs_mode": "raw_logprobs"}, {"temperature": 0.5, **SHOWN}),
    *(({name: True}, {"return_token_ids": True}, {}) for name in ("return_tokens", "return_prompt_token_ids")),
    *(({name: 'root ::= "yes"'}, structured(choice=["yes"]), {}) for name in ("grammar", "ebnf", "guided_grammar")),
    *(({name: "y.s"}, structured(regex="y.s"), {}) for name in ("regex", "guided_regex")),
    *(({name: SCHEMA}, SHAPED, {}) for name in ("json_schema", "guided_json", "format")),
    ({"json_schema": '{"enum": [1, 2]}'}, SHAPED, {}),
    ({"grammar": {"type": "json", "value": SCHEMA}}, SHAPED, {}),
    ({"grammar": {"type": "json_schema", "value": {"schema": SCHEMA}}}, SHAPED, {}),
    *(({"response_format": {"type": "json_object", key: SCHEMA}}, SHAPED, {}) for key in ("schema", "value")),
    ({"json_schema": SCHEMA, "format": "json", **SHAPED}, SHAPED, {}),
    ({"format": "json"}, structured(json_object=True), {}),
    ({"guided_choice": ["yes"]}, structured(choice=["yes"]), {}),
    *(({name: {"top_k": 2, "num_predict": 3, "n": None}}, {"top_k": 2, "max_tokens": 3}, {}) for name in WRAPPERS),
    ({"extra_body": {"options": {"top_k": 2}}, "top_k": 2}, {"top_k": 2}, {}),
]
ONE_ROUTE = [
    (COMPLETIONS, {"return_full_text": True}, {"echo": True}, {}),
    (COMPLETIONS, {"n_predict": -1}, {"max_tokens": 64}, {"ignore_eos": True}),
    *(
        (CHAT, {name: False}, {"chat_template_kwargs": {"enable_thinking": False}}, SHOWN)
        for name in ("think", "enable_thinking")
    ),
    (
        CHAT,
        {"think": True, "chat_template_kwargs": {"other": 1}},
        {"chat_template_kwargs": {"other": 1, "enable_thinking": True}},
        SHOWN,
    ),
    (CHAT, {"think": "low"}, {"reasoning_effort": "low"}, SHOWN),
    (CHAT, {"reasoning": {"effort": "low", "exclude": False}}, {"reasoning_effort": "low"}, SHOWN),
    (
        CHAT,
        {"messages": [{**HI[0], "thinking": "x", "tool_name": "y"}]},
        {"messages": [{**HI[0], "reasoning_content": "x", "name": "y"}]},
        SHOWN,
    ),
    (RESPONSES, {"max_new_tokens": 3}, {"max_output_tokens": 3}, {}),
    (RESPONSES, {"return_logprob": True}, {"include": ["message.output_text.logprobs"]}, {}),
    (RESPONSES, {"n_probs": 2}, {"top_logprobs": 2}, {}),
    (RESPONSES, {"json_schema": SCHEMA}, structured(json=SCHEMA), {}),
    (LOGPROBS, {"n_probs": 2}, {"top_logprobs": 2}, {}),
]
# What clients of llama.cpp, Ollama and transformers send when the user has changed nothing.
UNTOUCHED = json.loads("""{
    "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "typical_p": 1.0, "tfs_z": 1, "min_keep": 0,
    "dry_multiplier": 0, "dry_base": 1.75, "xtc_probability": 0, "xtc_threshold": 0.1, "top_n_sigma": -1,
    "dynatemp_range": 0, "dynatemp_exponent": 1, "adaptive_target": -1, "repeat_penalty": 1, "repeat_last_n": 64,
    "n_probs": 0, "grammar": "", "format": "", "options": {}, "n_keep": 4, "penalize_nl": false, "images": [],
    "num_beams": 1, "early_stopping": true, "no_repeat_ngram_size": 0, "do_sample": true
}""")


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return Engine(EngineConfig(tiny_folder, device="cpu", threads=1, max_model_len=64, kv_cache_memory=2**21))


@pytest.fixture
def tiny(engine):
    with serving(engine, chat_template=TEMPLATE) as client:
        yield client


def output(client, route, fields):
    reply = client.post(route, json=BODIES[route] | fields)
    assert (reply.status_code, reply.headers.get(HEADER)) == (200, None), (fields, reply.text)
    return re.sub(r'"(id|created\w*|completed_at|cached_tokens)":[^,}]*', "", reply.text)


def test_another_spelling_gives_the_reply_of_ours(tiny):
    for route, theirs, ours, both in [
        (route, *case) for route in (COMPLETIONS, CHAT) for case in SPELLINGS
    ] + ONE_ROUTE:
        expected = output(tiny, route, both | ours)
        assert output(tiny, route, both | theirs) == expected != output(tiny, route, both), (route, theirs)


def test_extra_key_divides_the_cache(tiny):
    def cached(key):
        reply = post(tiny, COMPLETIONS, **BODIES[COMPLETIONS], extra_key=key)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a") > 0, cached("b")] == [0, True, 0]


@pytest.mark.parametrize("route", BODIES)
def test_neutral_values_and_the_settings_of_samplers_that_are_off_change_nothing(tiny, route):
    assert output(tiny, route, UNTOUCHED) == output(tiny, route, {})


@pytest.mark.parametrize(
    ("route", "ours", "theirs"),
    [
        (COMPLETIONS, {"echo": True, "stop": "a"}, {"return_full_text": False, "stop_sequences": []}),
        (CHAT, {"include_stop_str_in_output": True, "n": 2}, {"no_stop_trim": False, "num_return_sequences": 1}),
        (CHAT, {"repetition_penalty": 1.2, "max_tokens": 2}, {"repeat_penalty": 1, "n_predict": -1}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"json_schema": SCHEMA}),
        (LOGPROBS, {"temperature": 0.5}, {"do_sample": False}),
    ],
)
def test_a_value_that_adds_nothing_does_not_contradict_ours(tiny, route, ours, theirs):
    assert output(tiny, route, ours | theirs) == output(tiny, route, ours)


def test_no_listed_field_takes_a_strange_value_in_silence(tiny):
    settings = {name for name, read in FOREIGN_FIELDS.items() if read is FOREIGN_FIELDS["mirostat_tau"]}
    for name in [*FOREIGN_FIELDS.keys() - settings, *WRAPPERS]:
        route = COMPLETIONS if name == "return_full_text" else CHAT
        error = refusal(tiny, route, **BODIES[route], presence_penalty=1, **{name: [{"strange": 7}]})
        assert (error["param"], name in error["message"]) == (name, True), error


REFUSED = [
    (CHAT, {"mirostat": 2, "mirostat_tau": 5}, "mirostat", "use top_k, top_p, min_p"),
    (RESPONSES, {"typical_p": 0.9}, "typical_p", "--logits-processor"),
    (COMPLETIONS, {"repeat_last_n": 64, "repeat_penalty": 1.1}, "repeat_last_n", "the whole sequence"),
    (COMPLETIONS, {"options": {"mirostat": 1}}, "mirostat", "use top_k"),
    (COMPLETIONS, {"max_tokens": 2, "n_predict": 3}, "n_predict", "gives max_tokens another value"),
    (CHAT, {"max_completion_tokens": 2, "max_new_tokens": 3}, "max_new_tokens", "gives max_completion_tokens another"),
    (RESPONSES, {"input": [{**HI[0], "images": ["abc"]}]}, "images", "only text"),
    (COMPLETIONS, {"top_k": 2, "extra_body": {"top_k": 3}}, "top_k", "another value"),
    (COMPLETIONS, {"temperature": 0.7, "do_sample": False}, "do_sample", "gives temperature another value"),
    (COMPLETIONS, {"regex": "a", **SHAPED}, "regex", "response_format asks for another"),
    (COMPLETIONS, {"regex": "a", **structured(json=SCHEMA)}, "regex", "another value"),
    (CHAT, {"return_full_text": True}, "return_full_text", "stands for echo"),
    (LOGPROBS, {"repeat_penalty": 1.1}, "repeat_penalty", "stands for repetition_penalty"),
    (CHAT, {"messages": [{**HI[0], "images": ["abc"]}]}, "images", "only text"),
]


def test_the_rest_is_refused_with_our_way(tiny):
    for route, fields, name, advice in REFUSED:
        error = refusal(tiny, route, **BODIES[route] | fields)
        assert f"{name} cannot be honoured" in error["message"] and advice in error["message"], error


def test_the_flag_ignores_what_would_be_refused_and_still_honours_the_rest(engine):
    with serving(engine, chat_template=TEMPLATE, ignore_foreign_fields=True) as lenient:
        for route, fields, name, _ in REFUSED:
            reply = lenient.post(route, json=BODIES[route] | fields)
            assert (reply.status_code, reply.headers[HEADER]) == (200, name)
        reply = post(lenient, COMPLETIONS, **BODIES[COMPLETIONS], mirostat=2, n_predict=2, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 2
        assert refusal(lenient, COMPLETIONS, **BODIES[COMPLETIONS], suffix="end")["param"] == "suffix"


@pytest.mark.parametrize("field", [{"repeat_penalty": 0}, {"grammar": "root ::= missing"}, {"max_new_tokens": -5}])
@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_a_later_refusal_names_the_field_that_was_sent(tiny, route, field):
    error, [name] = refusal(tiny, route, **BODIES[route], **field), field
    assert (error["param"], error["message"].startswith(f"{name} is read as ")) == (name, True)


def test_every_setting_of_transformers_that_bears_on_the_output_is_known():
    no_bearing = "cache|assistant|lookup|matching|lookbehind|speculation|mtp|compile|batching|chunk|low_memory|^_"
    no_bearing += "|version|return_dict|renormalize|remove_invalid|^(pad|bos|decoder_start)_token_id"
    known = {*FOREIGN_FIELDS, *ChatRequest.model_fields, *ChatRequest.unsupported}
    assert [name for name in GenerationConfig().to_dict().keys() - known if not re.search(no_bearing, name)] == []


def test_the_manual_lists_every_field():
    listed = re.findall(r"`(\w+)", (Path(__file__).parents[3] / "docs/migration.md").read_text())
    assert {*FOREIGN_FIELDS, *FOREIGN_MESSAGE_FIELDS, *WRAPPERS} - set(listed) == set()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        *BODIES.items(),
        (CHAT, BODIES[CHAT] | {"stream": True}),
        (RESPONSES, BODIES[RESPONSES] | {"stream": True}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
        ("/v1/decisions", {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]}),
    ],
)
def test_an_unknown_field_is_named_on_every_route(tiny, route, body):
    reply = tiny.post(route, json=body | {"temprature": 1, "keep_alive": "5m", "unset": None})
    assert (reply.status_code, reply.headers[HEADER]) == (200, "temprature, keep_alive")
    assert HEADER not in tiny.post(route, json=body).headers


def test_so_is_one_inside_the_body_or_beside_an_error(tiny):
    inside = {"messages": [{**HI[0], "nmae": "a"}], "extra_body": {"sede": 1}, "user": "me", "max_tokens": 1}
    assert tiny.post(CHAT, json=inside).headers[HEADER] == "sede, nmae"
    assert tiny.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"think": True}).headers[HEADER] == "think"
    refused = tiny.post(COMPLETIONS, json={"promt": "a"})
    assert (refused.status_code, refused.headers[HEADER]) == (400, "promt")


def test_the_header_is_plain_and_bounded(tiny):
    names = ["a\r\nSet-Cookie: b", "é, ", "", "x" * 9999, *(f"n{count}" for count in range(500))]
    named = tiny.post("/tokenize", json={"prompt": "a", **dict.fromkeys(names, 1)}).headers[HEADER].split(", ")
    assert named == ["a??Set-Cookie??b", "???", "?", "x" * 64, *names[4:16], "..."]


def test_the_log_suggests_the_nearest_field(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        post(tiny, COMPLETIONS, **BODIES[COMPLETIONS], presense_penalty=1, quite_unlike=1)
    assert caplog.messages == [
        "Ignoring the unknown request field 'presense_penalty'. Did you mean presence_penalty?",
        "Ignoring the unknown request field 'quite_unlike'.",
    ]
