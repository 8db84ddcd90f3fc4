"""The grammar and the parser are two readings of one format: whatever the first allows, the second must understand."""

import json
import random
from functools import cache

import jsonschema
import pytest

from tests.server.structured.families import CALLS, record
from tests.server.structured.reading import read
from tests.server.structured.vocabulary import ENDINGS, PADDING, allowed, described, matches, small_tokenizer
from trueodds.sampling.grammar import GrammarCompiler, grammar_source, json_part, lark_part
from trueodds.server.structured.formats import CALL_FORMATS, HERMES, LLAMA
from trueodds.server.structured.reply_grammar import reply_grammar
from trueodds.server.structured.shape import ReplyShape

# Both define "Level", differently, and one's name begins the other's.
SCHEMAS = {
    "dial": record(level={"$ref": "#/$defs/Level"}) | {"$defs": {"Level": {"enum": [1, 2]}}},
    "dial_up": record(level={"$ref": "#/definitions/Level"})
    | {
        "definitions": {"Level": {"type": "string", "maxLength": 2}},
        "$schema": "http://json-schema.org/draft-07/schema#",
    },
}
ANSWER = record(name={"const": "<tool_call>"})
each_format = pytest.mark.parametrize("call_format", CALL_FORMATS, ids=lambda it: it.name)
each_tokenizer = pytest.mark.parametrize("marker_tokens", [True, False], ids=["marker-tokens", "plain-markers"])


@cache
def tools_for(marker_tokens):
    tokenizer = small_tokenizer(marker_tokens)
    return tokenizer, GrammarCompiler(*described(tokenizer), ENDINGS)


def build(marker_tokens, call_format, calling, thinking="never", parallel=True):
    tokenizer, compiler = tools_for(marker_tokens)
    shape = ReplyShape(thinking=thinking, calling=calling, call_format=call_format, tool_names=frozenset(SCHEMAS))
    answer = json_part(ANSWER) if calling == "or_answer" else None
    parts = reply_grammar(shape, answer, SCHEMAS, parallel, compiler.added_ids)
    return tokenizer, shape, compiler.compile(grammar_source(parts))


def walk(grammar, tokenizer, start, source):
    """A random reply that begins with `start`."""
    matcher, tokens = grammar.start(), tokenizer.encode(start, add_special_tokens=False)
    for token in tokens:
        matcher.accept(token)
    while (token := int(source.choice(allowed(matcher, len(tokenizer) + PADDING)))) not in ENDINGS:
        matcher.accept(token)
        tokens.append(token)
    return tokenizer.decode(tokens)


@each_format
@each_tokenizer
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    ("calling", "thinking"), [("only", "never"), ("or_answer", "open"), ("after_text", "optional")]
)
def test_any_allowed_reply_parses_to_valid_calls(call_format, marker_tokens, parallel, calling, thinking):
    tokenizer, shape, grammar = build(marker_tokens, call_format, calling, thinking, parallel)
    start = {"never": "", "open": "Hm.</think>", "optional": f"<think>Hm.</think>So: {call_format.opener}"}[thinking]
    source = random.Random(0)
    for _ in range(6):
        text = walk(grammar, tokenizer, start, source)
        reasoning, content, calls = read(shape, [text])
        assert parallel or len(calls) <= 1, text
        assert reasoning == ("" if thinking == "never" else "Hm."), text
        if calls:
            assert content == ("So:" if calling == "after_text" else ""), text
        else:
            assert calling == "or_answer", text
            jsonschema.validate(json.loads(content), ANSWER)
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@each_format
@each_tokenizer
@pytest.mark.parametrize("parallel", [True, False])
def test_a_second_call_needs_parallel_calls(call_format, marker_tokens, parallel):
    tokenizer, _, grammar = build(marker_tokens, call_format, "only", parallel=parallel)
    first, second = CALLS[call_format] % 1, CALLS[call_format] % 2
    if call_format.separator:
        first = first.removesuffix(call_format.end) + call_format.separator
        second = second.removeprefix(call_format.opener + call_format.begin)
    assert matches(grammar, tokenizer, first + second) == parallel


@each_format
@each_tokenizer
def test_text_is_free_and_calls_are_strict(call_format, marker_tokens):
    tokenizer, _, grammar = build(marker_tokens, call_format, "after_text")
    call = CALLS[call_format]
    good = ["", "No <tool needed [here].", call % 1, "Sure.\n" + call % 2]
    bad = [call % 3, (call % 1).replace("dial", "ring"), "Sure. " + call_format.opener]
    assert [text for text in good + bad if matches(grammar, tokenizer, text)] == good


@each_format
@each_tokenizer
def test_no_call_can_begin_where_none_is_allowed(call_format, marker_tokens):
    tokenizer, _, grammar = build(marker_tokens, call_format, "never")
    assert matches(grammar, tokenizer, '{"Hello": 1}')
    assert not matches(grammar, tokenizer, CALLS[call_format] % 1)


def test_a_special_marker_cannot_be_spelled_to_slip_past_the_grammar():
    tokenizer, _, grammar = build(True, HERMES, "after_text")
    matcher = grammar.start()
    for character in "<tool_call":
        matcher.accept(tokenizer.convert_tokens_to_ids(character))
    assert tokenizer.convert_tokens_to_ids(">") not in allowed(matcher, len(tokenizer) + PADDING)


@pytest.mark.parametrize("calling", ["after_text", "or_answer", "only"])
def test_llama_calls_need_no_opener(calling):
    tokenizer, _, grammar = build(True, LLAMA, calling)
    bare = CALLS[LLAMA].removeprefix(LLAMA.opener)
    assert matches(grammar, tokenizer, bare % 1) and not matches(grammar, tokenizer, bare % 3)


@each_tokenizer
@pytest.mark.parametrize("thinking", ["optional", "open"])
def test_an_answer_starts_after_the_thought(marker_tokens, thinking):
    tokenizer, compiler = tools_for(marker_tokens)
    parts = reply_grammar(ReplyShape(thinking=thinking), json_part({"type": "array"}), {}, True, compiler.added_ids)
    grammar = compiler.compile(grammar_source(parts))
    thought = "<think>" * (thinking == "optional") + "\nNot [1, but\n"
    assert matches(grammar, tokenizer, thought + "</think>\n\n[2]")
    assert matches(grammar, tokenizer, "[2]") == (thinking == "optional")
    for unfinished in (thought, thought + "</think>", thought + "</think>\n\n\n[2]", thought + "</think>No"):
        assert not matches(grammar, tokenizer, unfinished)


def test_a_thought_s_own_token_opens_a_thought_even_where_it_could_begin_the_answer():
    tokenizer, compiler = tools_for(True)
    parts = reply_grammar(ReplyShape(thinking="optional"), lark_part("start: /.+/"), {}, True, compiler.added_ids)
    grammar = compiler.compile(grammar_source(parts))
    assert matches(grammar, tokenizer, "<think>Hm.</think>Yes")
    assert not matches(grammar, tokenizer, "<think>Hm.")
