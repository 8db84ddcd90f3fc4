"""The grammar and the parser are two readings of one format: whatever the first allows, the second must understand."""

import json
import random
from functools import cache

import jsonschema
import pytest

from tests.server.structured.families import CALLS, record, written
from tests.server.structured.published import tokenizer_for
from tests.server.structured.reading import grammar_for, read, shape_for
from tests.server.structured.schemas import SCHEMAS as EVERY_KEYWORD
from tests.server.structured.vocabulary import ENDINGS, PADDING, allowed, described, matches, small_tokenizer
from trueodds.sampling.grammar import GrammarCompiler
from trueodds.server.structured.formats import CALL_FORMATS, GEMMA, GLM, HERMES, LFM2, LLAMA, QWEN_XML, THOUGHT_FORMATS
from trueodds.server.structured.parts import Refused, json_part, lark_part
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
INLINE = [call_format for call_format in CALL_FORMATS if call_format.openers]
each_format = pytest.mark.parametrize("call_format", CALL_FORMATS, ids=lambda it: it.name)
each_thought = pytest.mark.parametrize("thought", THOUGHT_FORMATS, ids=lambda it: it.opener)
each_tokenizer = pytest.mark.parametrize("marker_tokens", [True, False], ids=["marker-tokens", "plain-markers"])


@cache
def tools_for(marker_tokens):
    shapes = [shape_for(it, {}) for it in CALL_FORMATS] + [
        ReplyShape(thinking="open", thought=it) for it in THOUGHT_FORMATS
    ]
    tokenizer = tokenizer_for(" ".join(shape.markup for shape in shapes), marker_tokens)
    return tokenizer, GrammarCompiler(*described(tokenizer), ENDINGS)


def build(marker_tokens, call_format, calling, thinking="never", parallel=True, schemas=SCHEMAS):
    tokenizer, compiler = tools_for(marker_tokens)
    shape = shape_for(call_format, schemas, thinking=thinking, calling=calling)
    answer = json_part(ANSWER) if calling == "or_answer" else None
    return tokenizer, shape, grammar_for(compiler, shape, schemas, answer, parallel)


def walk(grammar, tokenizer, start, source, ending=()):
    """A random reply that begins with `start`. It leans to the tokens that go on with one of the `ending` texts."""
    matcher, tokens = grammar.start(), tokenizer.encode(start, add_special_tokens=False)
    endings = [tokenizer.encode(text, add_special_tokens=False) for text in ending if text]
    for token in tokens:
        matcher.accept(token)
    planned = []
    while True:
        options = allowed(matcher, len(tokenizer) + PADDING)
        if not (planned and planned[0] in options):
            fitting = [ids for ids in endings if ids[0] in options]
            planned = list(source.choice(fitting)) if fitting and source.random() < 0.3 else [source.choice(options)]
        if (token := int(planned.pop(0))) in ENDINGS:
            return tokenizer.decode(tokens)
        matcher.accept(token)
        tokens.append(token)


def endings_of(call_format):
    fields = call_format.fields
    markup = [fields.padding + fields.end] if fields else []
    return [*markup, *call_format.markup, *"\"']},", "1", "null", "True"]


@each_format
@each_tokenizer
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    ("calling", "thinking"), [("only", "never"), ("or_answer", "open"), ("after_text", "optional")]
)
def test_any_allowed_reply_parses_to_valid_calls(call_format, marker_tokens, parallel, calling, thinking):
    tokenizer, shape, grammar = build(marker_tokens, call_format, calling, thinking, parallel)
    start = {"never": "", "open": "Hm.", "optional": f"{shape.thought.opener}Hm."}[thinking]
    start += shape.thought.ending if start else ""
    if calling == "after_text":
        channels = shape.channels
        start += f"{channels.preamble}So:{shape.thought.ending}" if channels else f"So: {call_format.openers[-1]}"
    source = random.Random(0)
    for _ in range(4):
        text = walk(grammar, tokenizer, start, source, endings_of(call_format))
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


@pytest.mark.parametrize("call_format", [QWEN_XML, GLM, GEMMA, LFM2], ids=lambda it: it.name)
@pytest.mark.parametrize("name", EVERY_KEYWORD)
def test_values_that_are_not_json_are_held_to_every_keyword(call_format, name):
    text = json.dumps(EVERY_KEYWORD[name]).replace('"$ref": "#', '"$ref": "#/properties/value')
    schema, source = record(value=json.loads(text)), random.Random(0)
    for marker_tokens in (True, False):
        tokenizer, shape, grammar = build(marker_tokens, call_format, "only", parallel=False, schemas={"set": schema})
        for _ in range(4):
            text = walk(grammar, tokenizer, "", source, endings_of(call_format))
            ((_, arguments),) = read(shape, [text])[2]
            assert read(shape, list(text))[2] == [("set", arguments)]
            jsonschema.validate(json.loads(arguments), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("call_format", [it for it in CALL_FORMATS if it.notation], ids=lambda it: it.name)
@each_tokenizer
def test_keys_come_in_any_order_once_and_the_required_ones_always(call_format, marker_tokens):
    schema = {
        "type": "object",
        "properties": {key: {"type": "integer"} for key in ("a", "ab", "c")},
        "required": ["ab"],
    }
    tokenizer, _, grammar = build(marker_tokens, call_format, "only", schemas={"set": schema})
    good = [["ab"], ["c", "ab", "a"], ["a", "ab"]]
    for keys in [*good, [], ["a", "c"], ["ab", "d"], ["ab", "a", "a2"]]:
        text = written(call_format, ("set", dict.fromkeys(keys, 1))).replace("a2", "a")
        assert matches(grammar, tokenizer, text) == (keys in good), text


@pytest.mark.parametrize("count", [63, 64, 65, 70])
def test_every_required_key_of_a_wide_object_is_required(count):
    keys = [f"k{index}" for index in range(count)]
    schema = record(**{key: {"type": "integer"} for key in [*keys, "a", "b"]}) | {"required": keys}
    tokenizer, _, grammar = build(True, GEMMA, "only", schemas={"set": schema})
    for given, fits in ((keys, True), (["b", *keys, "a"], True), (keys[1:], False), (keys[:-1], False)):
        assert matches(grammar, tokenizer, written(GEMMA, ("set", dict.fromkeys(given, 1)))) == fits


@pytest.mark.parametrize(
    ("cause", "schema"),
    [
        ("cannot spell the key", record(**{"a>b": {}})),
        ("minProperties", {"minProperties": 1}),
        ("cannot tell", {"anyOf": [record(v={"type": "string", "pattern": "^[1-9]$"}), record(v={"type": "integer"})]}),
        ("cannot tell", {"anyOf": [record(a={}, v={"enum": ["1"]}), record(v={"type": "integer"})]}),
        ("not a JSON Schema", record(v={"prefixItems": [{"$ref": "#/properties/w"}]}, w={}) | {"$defs": []}),
    ],
)
def test_what_a_format_cannot_spell_is_refused(cause, schema):
    with pytest.raises(Refused, match=f"the tool set, at #: .*{cause}"):
        build(True, QWEN_XML, "only", schemas={"set": schema})


@each_format
@pytest.mark.parametrize("ref", ["#digit", "urn:digit", "https://example.org/set#/$defs/Digit"])
def test_a_ref_may_name_its_definition(call_format, ref):
    digit = {"enum": [1], **({"$id": ref} if ref.startswith("urn") else {"$anchor": "digit"})}
    schema = record(v={"$ref": ref}) | {"$id": "https://example.org/set", "$defs": {"Digit": digit}}
    tokenizer, _, grammar = build(True, call_format, "only", schemas={"set": schema})
    assert [matches(grammar, tokenizer, written(call_format, ("set", {"v": it}))) for it in (1, 2)] == [True, False]


def test_two_tools_with_one_id_keep_their_own_definitions():
    schemas = {
        f"n{it}": record(v={"$ref": "#/$defs/V"}) | {"$id": "urn:same", "$defs": {"V": {"const": it}}} for it in (1, 2)
    }
    tokenizer, _, grammar = build(True, HERMES, "only", schemas=schemas)
    calls = [(f"n{tool}", {"v": it}) for tool in (1, 2) for it in (1, 2)]
    assert [matches(grammar, tokenizer, written(HERMES, call)) for call in calls] == [True, False, False, True]


@each_format
@each_tokenizer
@pytest.mark.parametrize("parallel", [True, False])
def test_a_second_call_needs_parallel_calls(call_format, marker_tokens, parallel):
    tokenizer, shape, grammar = build(marker_tokens, call_format, "only", parallel=parallel)
    text = written(call_format, ("dial", {"level": 1}), ("dial", {"level": 2}))
    assert matches(grammar, tokenizer, text) == (parallel and not (shape.channels and shape.channels.one_call))


@pytest.mark.parametrize("call_format", INLINE, ids=lambda it: it.name)
@each_tokenizer
def test_text_is_free_and_calls_are_strict(call_format, marker_tokens):
    tokenizer, _, grammar = build(marker_tokens, call_format, "after_text")
    one, two, three = (written(call_format, ("dial", {"level": level})) for level in (1, 2, 3))
    good = ["", "No <tool needed [here].", one, f"Sure.\n{two}"]
    bad = [three, one.replace("dial", "ring"), "Sure. " + call_format.openers[0]]
    assert [text for text in good + bad if matches(grammar, tokenizer, text)] == good


@each_format
@each_tokenizer
def test_no_call_can_begin_where_none_is_allowed(call_format, marker_tokens):
    tokenizer, shape, grammar = build(marker_tokens, call_format, "never")
    assert matches(grammar, tokenizer, (shape.channels.answers[0] if shape.channels else "") + '{"Hello": 1}')
    assert not matches(grammar, tokenizer, written(call_format, ("dial", {"level": 1})))


def test_a_special_marker_cannot_be_spelled_to_slip_past_the_grammar():
    tokenizer, _, grammar = build(True, HERMES, "after_text")
    matcher = grammar.start()
    for character in "<tool_call":
        matcher.accept(tokenizer.convert_tokens_to_ids(character))
    assert tokenizer.convert_tokens_to_ids(">") not in allowed(matcher, len(tokenizer) + PADDING)


@pytest.mark.parametrize("calling", ["after_text", "or_answer", "only"])
def test_llama_calls_need_no_opener(calling):
    tokenizer, _, grammar = build(True, LLAMA, calling)
    bare = CALLS[LLAMA].removeprefix(LLAMA.openers[0])
    assert matches(grammar, tokenizer, bare % 1) and not matches(grammar, tokenizer, bare % 3)


@each_tokenizer
@each_thought
@pytest.mark.parametrize("thinking", ["optional", "open"])
def test_an_answer_starts_after_the_thought(marker_tokens, thought, thinking):
    tokenizer, compiler = tools_for(marker_tokens)
    shape = ReplyShape(thinking=thinking, thought=thought)
    grammar = grammar_for(compiler, shape, {}, json_part({"type": "array"}))
    begun, header = thought.opener * (thinking == "optional") + "\nNot [1, but\n", ""
    if thought.channels:
        header = thought.channels.answers[0]
    ended = begun + thought.ending + (header or "\n\n")
    assert matches(grammar, tokenizer, ended + "[2]")
    assert read(shape, list(ended + "[2]")) == ("Not [1, but", "[2]", [])
    assert matches(grammar, tokenizer, header + "[2]") == (thinking == "optional")
    for unfinished in (begun, ended, ended + "\n[2]", ended + "No"):
        assert not matches(grammar, tokenizer, unfinished)


@each_tokenizer
@pytest.mark.parametrize("lead", ["", " ", "\n", "\n\n", "\n\n\n", "So "])
def test_both_read_what_comes_before_a_thought_alike(marker_tokens, lead):
    tokenizer, shape, grammar = build(marker_tokens, HERMES, "after_text", "optional")
    text = f"{lead}<think>Hm.</think>"
    is_thought = lead in ("", " ", "\n", "\n\n")
    assert (read(shape, [f"{lead}<think>Hm."])[0] == "Hm.") == is_thought
    if is_thought:
        assert matches(grammar, tokenizer, text + CALLS[HERMES] % 1)
        assert not matches(grammar, tokenizer, f"{lead}<think>Hm.")  # Only an answer may end a reply.
    else:
        assert matches(grammar, tokenizer, f"{lead}<think>Hm.") == (not marker_tokens)


def test_a_thought_s_own_token_opens_a_thought_even_where_it_could_begin_the_answer():
    tokenizer = small_tokenizer(marker_tokens=True)
    compiler = GrammarCompiler(*described(tokenizer), ENDINGS)
    grammar = grammar_for(compiler, ReplyShape(thinking="optional"), {}, lark_part("start: /(?s:.+)/"))
    for lead in ("", "\n"):
        assert matches(grammar, tokenizer, f"{lead}<think>Hm.</think>Yes")
        assert not matches(grammar, tokenizer, f"{lead}<think>Hm.")
