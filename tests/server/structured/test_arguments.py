"""Arguments that are not JSON, as models write them without a grammar."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.structured.families import record, written
from tests.server.structured.reading import read, shape_for
from trueodds.server.structured.formats import CALL_FORMATS, GEMMA, GLM, HARMONY, LFM2, QWEN_XML, segments
from trueodds.server.structured.parser import ReplyParser

_TEXT = {"type": "string"}
SCHEMAS = {"set": record(text=_TEXT, count={"type": "integer"}, items={"type": "array"})}
CALLS = [("set", {"text": "a <b> 1", "count": 12, "items": [True, {"k": "}"}]}), ("set", {})]
each_format = pytest.mark.parametrize("call_format", [it for it in CALL_FORMATS if it.heads], ids=lambda it: it.name)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (_TEXT, "12", "12"),
        (_TEXT, '"quoted"', '"quoted"'),
        (_TEXT, "\n  indented\n", "\n  indented\n"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of them", "None of them"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"]}, "[a link](b)", "[a link](b)"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/$defs/Text"}, "true", "true"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "object"}, "{'a': (1}", "{'a': (1}"),
        ({"type": "object"}, "{'a': None, 'b': '\\x00\\U0001f98a'}", {"a": None, "b": "\0🦊"}),
        ({"type": "array"}, "[1, [2,],]", [1, [2]]),
        (_TEXT | {"required": True, "maxLength": None}, "12", "12"),
        (_TEXT | {"$ref": "#/nowhere"}, "12", "12"),
        ({}, "12", 12),
        ({}, "012", "012"),
        ({"$ref": "#/properties/v"}, "true", True),
    ],
)
def test_an_unquoted_value_takes_its_type_from_the_schema(schema, text, value):
    shape = shape_for(QWEN_XML, {"set": record(v=schema) | {"$defs": {"Text": _TEXT}}})
    reply = f"<tool_call>\n<function=set>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
    for chunks in ([reply], list(reply)):
        ((_, arguments),) = read(shape, chunks)[2]
        assert repr(json.loads(arguments)) == repr({"v": value})


@pytest.mark.parametrize(
    ("call_format", "text", "content", "arguments"),
    [
        (QWEN_XML, "<tool_call><function=set><parameter=text>a</parameter></tool_call>Done", "Done", {"text": "a"}),
        (GLM, "Write <tool_call> and a name.", "Write <tool_call> and a name.", None),
        (GLM, "Calls use the <tool_call> tag.", "Calls use the <tool_call> tag.", None),
        (HARMONY, ' to=functions.set<|channel|>analysis json<|message|>{"a": 1}', "", {"a": 1}),
        (HARMONY, "<|channel|>final json<|message|>{}", "{}", None),
        (GEMMA, '<|tool_call>call:set{text: "a", b: [None]}<tool_call|>', "", {"text": "a", "b": [None]}),
        (
            LFM2,
            "<|tool_call_start|>[set(text='it's', city=Rome)]<|tool_call_end|>Done",
            "Done",
            {"text": "it's", "city": "Rome"},
        ),
        (HARMONY, '<|channel|>commentary to=functions.set <|constrain|>json<|message|>{"a": 1}', "", {"a": 1}),
        (HARMONY, '<|channel|>analysis to=functions.set code<|message|>{"a": 1}', "", {"a": 1}),
        (HARMONY, "<|channel|>final<|message|>Write <|end|> there. ", "Write <|end|> there. ", None),
        (HARMONY, "<|channel|>other<|message|>Kept", "<|channel|>other<|message|>Kept", None),
    ],
)
def test_what_models_write_without_a_grammar(call_format, text, content, arguments):
    _, got, calls = read(shape_for(call_format, SCHEMAS), list(text))
    assert (got, [json.loads(each) for _, each in calls]) == (content, [] if arguments is None else [arguments])


@each_format
def test_a_call_cut_anywhere_leaks_no_markup_and_is_not_whole(call_format):
    script, shape = written(call_format, *CALLS), shape_for(call_format, SCHEMAS)
    whole = read(shape, [script])[2]
    assert [(name, json.loads(arguments)) for name, arguments in whole] == CALLS
    for size in range(2, len(script)):
        parser = ReplyParser(shape)
        parser.feed(script[:size], last=True, cut=True)
        _, content, calls = read(shape, [script[:size]], cut=True)
        assert content in ("", "<", "["), script[:size]
        for (name, arguments), (_, finished) in zip(calls, whole, strict=False):
            assert name == "set" and finished.startswith(arguments.removesuffix("<").removesuffix("\\n")), script[:size]
        assert not parser.made_calls or calls == whole[: len(calls)]


@each_format
def test_a_text_streams_as_it_arrives(call_format):
    script = written(call_format, ("set", {"text": "a long story"}))
    parts = ReplyParser(shape_for(call_format, SCHEMAS)).feed(script[: script.index(" story")])
    assert "".join(part.text for part in parts) == 'set{"text": "a long'


@each_format
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data(), cut=st.booleans(), calling=st.sampled_from(["after_text", "or_answer", "only", "never"]))
def test_every_split_of_broken_text_gives_one_result(call_format, data, cut, calling):
    script, shape = written(call_format, *CALLS), shape_for(call_format, SCHEMAS, thinking="optional", calling=calling)
    fragments = st.sampled_from([*segments(shape.markup), *"{}[](),:'\"\\< \nx1", "None", "\\u00e9"])
    start, end = (data.draw(st.integers(0, len(script))) for _ in range(2))
    text = script[:start] + "".join(data.draw(st.lists(fragments, max_size=6))) + script[end:]
    assert read(shape, list(text), cut) == read(shape, [text], cut)
