"""Grammars in the sampler, with the real tokenizer. The model is random, so only the grammar keeps a reply in shape."""

import json
import math
import re

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.server.asking import CAT, DOG, EOS, HI, MODEL, NEWLINE, VOCAB, choice, post
from tests.server.structured.families import RING, record
from tests.server.structured.schemas import SCHEMAS
from tests.server.structured.serving import says, serving
from tests.tiny import write_checkpoint

REPLIES = 8  # For each schema.


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, tokenizer):
    folder = write_checkpoint(tmp_path_factory.mktemp("wide"), vocab_size=VOCAB, tie_word_embeddings=True)
    tokenizer.save_pretrained(folder)
    with serving(folder) as client:
        yield client


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def test_the_schemas_make_two_hundred_replies():
    assert len(SCHEMAS) >= 20 and len(SCHEMAS) * REPLIES >= 200


@pytest.mark.parametrize("name", SCHEMAS)
def test_sampled_replies_validate_or_end_with_length(tiny, tokenizer, name):
    # Left alone, a random model would seldom close a string or a number, and nothing would be validated.
    closers = {'"': 10, ",": 3, "]": 4, "}": 4, "<|im_end|>": 3}
    bias = {tokenizer.convert_tokens_to_ids(text): value for text, value in closers.items()}
    body = {"messages": HI, "response_format": json_format(SCHEMAS[name]), "logit_bias": bias, "max_tokens": 100}
    choices = post(tiny, **body, n=REPLIES, seed=7)["choices"]
    ended = [each["message"]["content"] for each in choices if each["finish_reason"] != "length"]
    assert len(ended) >= REPLIES // 2
    for text in ended:
        jsonschema.validate(json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"[a-c]{3}-\d\d"}, r"[a-c]{3}-[0-9]{2}"),
        ({"choice": ["yes", "nö"]}, "yes|nö"),
        ({"grammar": 'start: "(" /[xy]/ ")"'}, r"\([xy]\)"),
        ({"grammar": 'root ::= "(" [xy] ")"'}, r"\([xy]\)"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_completions_follow_each_kind_of_grammar(tiny, option, pattern):
    for each in post(tiny, prompt=["One", "Two"], n=2, seed=1, structured_outputs=option)["choices"]:
        assert each["finish_reason"] == "stop" and re.fullmatch(pattern, each["text"])


def test_whitespace_cannot_run_away(tiny):
    body = {"response_format": json_format(record(ok={"type": "boolean"})), "logit_bias": {NEWLINE: 100}}
    ended = choice(tiny, prompt="Hi", max_tokens=80, seed=1, **body)
    assert ended["finish_reason"] == "stop" and set(re.findall(r"\s+", ended["text"])) == {"\n" * 8}


def test_processed_logprobs_show_the_constrained_odds_and_raw_ones_do_not(tiny, tokenizer):
    def odds(**fields):
        body = {"prompt": "Hi", "max_tokens": 1, "seed": 1, "logprobs": -1, "return_tokens_as_token_ids": True}
        (top,) = choice(tiny, **body, **fields)["logprobs"]["top_logprobs"]
        return {int(token.removeprefix("token_id:")): logprob for token, logprob in top.items()}

    pets = {"structured_outputs": {"choice": [" cat", " dog"]}}
    raw, processed = odds(logprobs_mode="raw_logprobs"), odds(**pets)
    assert odds(**pets, logprobs_mode="raw_logprobs") == raw and len(raw) == VOCAB

    beginnings = [tokenizer.encode(pet[:size]) for pet in (" cat", " dog") for size in range(1, 5)]
    assert set(processed) == {ids[0] for ids in beginnings if len(ids) == 1} > {CAT, DOG}
    mass = math.log(sum(math.exp(raw[token]) for token in processed))
    assert processed == pytest.approx({token: raw[token] - mass for token in processed}, abs=1e-5)


def test_the_grammar_outranks_min_tokens(tiny):
    ended = choice(tiny, prompt="Hi", min_tokens=5, return_token_ids=True, structured_outputs={"choice": ["a"]})
    assert (ended["text"], ended["token_ids"][1:]) == ("a", [EOS])


def test_a_model_whose_template_knows_no_reasoning_may_still_think(tiny):
    message = choice(tiny, messages=HI, **says("<think>Hm.</think>Yes"))["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes")


def test_a_model_whose_template_knows_no_tools_is_held_to_one_required_call(tiny):
    def calls(**fields):
        body = {"messages": HI, "tools": [{"type": "function", "function": RING}], "tool_choice": "required"}
        return len(
            choice(tiny, **body, **fields, logit_bias={EOS: -100}, seed=1, max_tokens=150)["message"]["tool_calls"]
        )

    assert calls() == 1 < calls(parallel_tool_calls=True)


@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_keeps_the_bits_under_a_grammar(tiny_folder, temperature):
    schema = {"type": "array", "minItems": 12, "items": record(a_long_and_repeated_key={"enum": [1, 2]})}
    body = {"prompt": "Hi", "max_tokens": 200, "seed": 3, "temperature": temperature, "logprobs": 3}
    results, counts = [], []
    for speculation in (True, False):
        with serving(tiny_folder, speculation=speculation) as client:
            results.append(choice(client, **body, response_format=json_format(schema)))
            counts.append(client.engine.stats())
    assert results[0] == results[1]
    assert counts[0].drafted_tokens > counts[0].accepted_tokens > 0 == counts[1].drafted_tokens


@pytest.mark.parametrize(
    ("schema", "start", "digit", "pattern"),
    [
        ({"type": "integer"}, "", "3", "3{20}"),
        ({"type": "number"}, "0.", "3", r"0\.3{20}"),
        ({}, "1e", "3", "1e333"),
        ({"type": "number", "exclusiveMinimum": 0}, "0.", "0", r"0\.0{20}[1-9]"),
        ({"type": "integer", "multipleOf": 7}, "1", "0", "1[0-9]{1,18}"),
    ],
)
def test_a_number_ends(tiny, tokenizer, schema, start, digit, pattern):
    bias = {tokenizer.convert_tokens_to_ids(digit): 100, EOS: 50}
    body = {"response_format": json_format(schema), "logit_bias": bias, **says(start, end=False)}
    ended = choice(tiny, prompt="Hi", max_tokens=80, seed=1, **body)
    assert ended["finish_reason"] == "stop" and re.fullmatch(pattern, ended["text"])


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ({"json": {"type": "string"}}, f'"{"3" * 40}"'),
        ({"json": {"type": "string", "pattern": "^[0-9]+$"}}, f'"{"3" * 40}"'),
        ({"json": {"type": "string", "format": "uuid"}}, '"550e8400-e29b-41d4-a716-446655440000"'),
        ({"json": {"type": "string", "pattern": "^[01]{32}$"}}, f'"{"0" * 32}"'),
        ({"json": {"enum": ["1E123000", "1E123"]}}, '"1E123000"'),
        ({"json": {"type": "integer", "multipleOf": 1000, "minimum": 17 * 10**14}}, "1700000000001000"),
        ({"regex": r"\d+"}, "3" * 40),
    ],
)
def test_digits_in_a_text_go_on(tiny, option, text):
    assert choice(tiny, prompt="Hi", max_tokens=80, structured_outputs=option, **says(text))["text"] == text


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ({"json": {"properties": {f"k{index}": {"type": "integer"} for index in range(600)}}}, '{"k1": 2, "k599": 3}'),
        ({"json": {"enum": [f"{index * 7919 % 50021:x} {index}" for index in range(50_000)]}}, '"1eef 1"'),
        ({"regex": r"(\w+\s?){1,200}"}, "Zürich and the sea are far apart " * 12),
    ],
    ids=["properties", "enum", "regex"],
)
def test_a_grammar_beyond_llguidance_s_own_limits_works(tiny, option, text):
    assert choice(tiny, prompt="Hi", max_tokens=150, structured_outputs=option, **says(text))["text"] == text
