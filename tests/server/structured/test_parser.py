import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.structured.reading import read
from trueodds.server.structured.formats import HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED
from trueodds.server.structured.parser import ReplyParser
from trueodds.server.structured.shape import ReplyShape

TRICKY = r'{"a": ["}", "\"]", "</tool_call>[TOOL_CALLS]\\"], "é": {}}'
CALLS = [("dial", TRICKY), ("ring", "{}")]
# Two calls, as each family's models write them.
SCRIPTS = {
    HERMES: f'<tool_call>\n{{"name": "dial", "arguments": {TRICKY}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>',
    LLAMA: f'<|python_tag|>{{"name": "dial", "parameters": {TRICKY}}}; {{"name": "ring", "parameters": {{}}}}',
    MISTRAL_LIST: f'[TOOL_CALLS] [{{"name": "dial", "arguments": {TRICKY}, "id": "abcdefghi"}}, '
    '{"name": "ring", "arguments": {}}]',
    MISTRAL_NAMED: f"[TOOL_CALLS]dial[ARGS]{TRICKY}[TOOL_CALLS]ring[CALL_ID]abcdefghi[ARGS]{{}}",
}
each_format = pytest.mark.parametrize("call_format", SCRIPTS, ids=lambda it: it.name)


def shape_of(call_format, **changes):
    tools = {"dial": {}, "ring": {}}
    shape = ReplyShape(thinking="optional", calling="after_text", call_format=call_format, tools=tools)
    return replace(shape, **changes)


def chunks(text, cuts):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]


@each_format
def test_every_split_gives_one_result(call_format):
    text = f"<think>\nIs 1 < 2?\n</think>\n\nOne [moment] <b>.\n{SCRIPTS[call_format]}"
    shape, expected = shape_of(call_format), ("Is 1 < 2?", "One [moment] <b>.", CALLS)
    assert read(shape, list(text)) == expected
    for cuts in itertools.combinations_with_replacement(range(len(text)), 2):
        # Each place alone, and with every other place that a marker or a key could reach.
        if cuts[1] - cuts[0] <= 16:
            assert read(shape, chunks(text, cuts)) == expected, cuts


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *('{"name": "dial"', '{"name": "dial", "arguments": ', '"arguments": ', '"name":', '{"a": 1}', "dial", "<tool"),
    *'{}[]",;<\\ \nx',
]


@each_format
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    opened=st.booleans(),
    thinking=st.sampled_from(["never", "optional", "open"]),
    calling=st.sampled_from(["after_text", "or_answer"]),
    cut=st.booleans(),
)
def test_every_split_of_broken_text_gives_one_result(call_format, fragments, opened, thinking, calling, cut):
    text = (call_format.openers[0] + call_format.begin) * opened + "".join(fragments)
    shape = shape_of(call_format, thinking=thinking, calling=calling)
    whole = read(shape, [text], cut)
    assert read(shape, list(text), cut) == whole
    for place in range(len(text)):
        assert read(shape, chunks(text, [place]), cut) == whole


@each_format
@pytest.mark.parametrize("calling", ["after_text", "or_answer", "only"])
def test_a_call_cut_anywhere_leaks_no_markup(call_format, calling):
    script = SCRIPTS[call_format]
    for size in range(2, len(script) + 1):
        _, content, calls = read(shape_of(call_format, calling=calling), [script[:size]], cut=True)
        # A marker's first character cannot be told from text, unless text is ruled out.
        assert content in ({""} if calling == "only" else {"", call_format.openers[0][0]}), script[:size]
        for (name, arguments), (whole_name, whole_arguments) in zip(calls, CALLS, strict=False):
            assert name == whole_name and whole_arguments.startswith(arguments)


@each_format
def test_arguments_stream_as_they_arrive(call_format):
    script = SCRIPTS[call_format]
    parts = ReplyParser(shape_of(call_format)).feed(script[: script.index(TRICKY) + 9])
    assert "".join(part.text for part in parts) == "dial" + TRICKY[:9]


@pytest.mark.parametrize(
    ("call_format", "text", "content", "calls"),
    [
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "dial"}</tool_call>', "", [("dial", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "dial"}</tool_call> Done.', "Done.", [("dial", "{}")]),
        (HERMES, r'<tool_call>{"name": "dial", "arguments": "{\"a\": 1}"}</tool_call>', "", [("dial", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "dial", "arguments": {"a": 1\n</tool_call>', "", [("dial", '{"a": 1\n')]),
        (HERMES, r'<tool_call>{"name": "\ud83e", "arguments": {}}', "", [("\ufffd", "{}")]),
        (HERMES, '<tool_call>{"name": "dial", "arguments": {}}}\n</tool_call>', "", [("dial", "{}")]),
        (HERMES, "Write <tool_call> and then JSON.", "Write <tool_call> and then JSON.", []),
        (HERMES, "It ends in <tool", "It ends in <tool", []),
        (HERMES, "Spaces stay \n", "Spaces stay \n", []),
        (LLAMA, ' {"type": "function", "name": "dial", "parameters": {}}', "", [("dial", "{}")]),
        (LLAMA, '{"name": "Bob", "parameters": {}}', '{"name": "Bob", "parameters": {}}', []),
        (LLAMA, '{"age": 3, "name": "dial"}', '{"age": 3, "name": "dial"}', []),
        (MISTRAL_NAMED, '[TOOL_CALLS]dial{"a": 1}', "", [("dial", '{"a": 1}')]),
    ],
)
def test_what_models_write_without_a_grammar(call_format, text, content, calls):
    assert read(shape_of(call_format), list(text)) == ("", content, calls)


def test_an_answer_may_quote_a_call():
    text = '{"example": "<tool_call>{\\"name\\": \\"dial\\"}</tool_call>"}'
    assert read(shape_of(HERMES, calling="or_answer"), list(text)) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "cut", "reasoning", "content"),
    [
        ("optional", "<think>\n\n</think>\n\nYes", False, "", "Yes"),
        ("optional", " No <think>a</think>", False, "", " No <think>a</think>"),
        ("optional", "<thin", False, "", "<thin"),
        ("open", "So.\n</think>\n\n Yes</think>", False, "So.", " Yes</think>"),
        ("open", "<think>\nSo.</think>Yes", False, "So.", "Yes"),
        ("open", "So.\n</thi", True, "So.", ""),
        ("never", "<think>a</think>", False, "", "<think>a</think>"),
    ],
)
def test_a_thought_stands_at_the_start(thinking, text, cut, reasoning, content):
    assert read(ReplyShape(thinking=thinking), list(text), cut) == (reasoning, content, [])
