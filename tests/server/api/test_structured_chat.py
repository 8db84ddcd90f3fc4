"""Tools and reasoning through the chat route."""

import json
from contextlib import ExitStack
from functools import cache

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from tests.server.asking import HI, choice, post, refusal, stream
from tests.server.structured.families import CALLS, DIAL, RING, TEMPLATES, record
from tests.server.structured.serving import says, serving, write_marker_model
from trueodds.server.structured.formats import HERMES

TOOLS = [{"type": "function", "function": function} for function in (DIAL, RING)]
STRICT = [{"type": "function", "function": DIAL | {"strict": True}}]
OK = {"type": "json_schema", "json_schema": {"name": "ok", "schema": record(ok={"type": "boolean"})}}
each_format = pytest.mark.parametrize("call_format", TEMPLATES, ids=lambda it: it.name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("markers"))


@pytest.fixture(scope="module")
def family(folder):
    with ExitStack() as stack:
        yield cache(lambda call_format: stack.enter_context(serving(folder, TEMPLATES[call_format])))


@pytest.fixture
def hermes(family):
    return family(HERMES)


def named(name):
    return {"type": "function", "function": {"name": name}}


def replies(http, **fields):
    """Each choice's (reasoning, content, calls, finish_reason), which must be the same whole and streamed."""
    body = {"messages": HI, "seed": 1, "max_tokens": 300} | fields
    whole = [
        (
            getattr(each.message, "reasoning_content", ""),
            each.message.content or "",
            [(call.function.name, call.function.arguments) for call in each.message.tool_calls or ()],
            each.finish_reason,
        )
        for each in ChatCompletion.model_validate(post(http, **body)).choices
    ]
    streamed = [["", "", [], None] for _ in whole]
    for chunk in stream(http, **body):
        (each,) = ChatCompletionChunk.model_validate(chunk).choices
        total = streamed[each.index]
        total[0] += getattr(each.delta, "reasoning_content", "")
        total[1] += each.delta.content or ""
        total[3] = each.finish_reason
        for call in each.delta.tool_calls or ():
            assert (call.id is not None) == (call.function.name is not None) == (call.index == len(total[2]))
            name, arguments = total[2].pop(call.index) if call.id is None else (call.function.name, "")
            total[2].append((name, arguments + call.function.arguments))
    assert list(map(tuple, streamed)) == whole
    return whole


def reply(http, **fields):
    (only,) = replies(http, **fields)
    return only


@each_format
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
def test_text_and_then_a_call(family, call_format, tools):
    got = reply(family(call_format), tools=tools, **says("Sure. " + CALLS[call_format] % 2))
    assert got == ("", "Sure.", [("dial", '{"level": 2}')], "tool_calls")


@each_format
@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"dial", "ring"}),
        (named("dial"), {"dial"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("ring")]}}, {"ring"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_random_model_makes_the_call_that_is_demanded(family, call_format, tool_choice, names):
    fields = {"tool_choice": tool_choice, "parallel_tool_calls": False, "n": 8, "temperature": 2}
    got = replies(family(call_format), tools=TOOLS, chat_template_kwargs={"enable_thinking": False}, **fields)
    assert {name for _, _, calls, _ in got for name, _ in calls} <= names
    for _, content, ((name, arguments),), finish_reason in got:
        assert (content, finish_reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(arguments), DIAL["parameters"] if name == "dial" else record())


def test_parallel_calls_have_ids_of_their_own_and_are_valid_input(hermes):
    script = says(CALLS[HERMES] % 1 + "\n" + CALLS[HERMES] % 3)
    assert reply(hermes, tools=TOOLS, **script)[2] == [("dial", '{"level": 1}'), ("dial", '{"level": 3}')]
    message = choice(hermes, messages=HI, tools=TOOLS, **script)["message"]
    assert message["content"] is None and len({call["id"] for call in message["tool_calls"]}) == 2
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in message["tool_calls"]]
    assert reply(hermes, messages=[*HI, message, *results], tools=TOOLS, **says("Both."))[1] == "Both."


@pytest.mark.parametrize(
    ("fields", "script"),
    [
        ({"tools": STRICT}, CALLS[HERMES] % 4),
        ({"tools": TOOLS, "tool_choice": "none"}, CALLS[HERMES] % 1),
        ({"tools": TOOLS, "parallel_tool_calls": False}, CALLS[HERMES] % 1 * 2),
    ],
    ids=["strict", "none", "one-call"],
)
def test_what_the_request_rules_out_cannot_be_drawn(hermes, fields, script):
    assert reply(hermes, tools=TOOLS, **says(script))[3] == "tool_calls"
    assert refusal(hermes, messages=HI, **fields, **says(script))["code"] == "generation_failed"


@pytest.mark.parametrize(("max_tokens", "calls"), [(1, []), (12, []), (35, [("dial", '{"lev')])])
def test_a_call_cut_by_max_tokens_leaks_no_markup(hermes, max_tokens, calls):
    assert reply(hermes, tools=TOOLS, max_tokens=max_tokens, **says(CALLS[HERMES] % 1)) == ("", "", calls, "length")


def test_with_tools_and_a_format_the_reply_is_one_or_the_other(hermes):
    fields = {"tools": TOOLS, "response_format": OK}
    assert reply(hermes, **fields, **says('{"ok": true}')) == ("", '{"ok": true}', [], "stop")
    assert reply(hermes, **fields, **says(CALLS[HERMES] % 1))[1:] == ("", [("dial", '{"level": 1}')], "tool_calls")
    assert refusal(hermes, messages=HI, **fields, **says("Hello"))["code"] == "generation_failed"


@pytest.mark.parametrize("constraint", [{}, {"response_format": OK}], ids=["free", "grammar"])
@pytest.mark.parametrize(
    ("fields", "thought", "reasoning"),
    [
        ({}, "<think>\nNot {.\n</think>\n\n", "Not {."),
        ({}, "", ""),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "Opened.</think>", "Opened."),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "", ""),
        (
            {"messages": [*HI, {"role": "assistant", "content": "<think>Be"}], "continue_final_message": True},
            "gun.</think>",
            "gun.",
        ),
    ],
)
def test_reasoning_comes_apart_from_the_answer(hermes, constraint, fields, thought, reasoning):
    got = reply(hermes, **fields, **constraint, **says(thought + '{"ok": true}'))
    assert got == (reasoning, '{"ok": true}', [], "stop")


def test_the_prompt_is_the_templates_own(hermes, folder):
    tools = [{"function": {"parameters": record(), "x-note": "kept", "name": "dial"}, "type": "function"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        HI, tools, chat_template=TEMPLATES[HERMES], add_generation_prompt=True, return_dict=False
    )
    assert post(hermes, messages=HI, tools=tools, max_tokens=1, return_token_ids=True)["prompt_token_ids"] == expected


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
UNIQUE_TOOL = [{"type": "function", "function": {"name": "a", "parameters": UNIQUE}}]
STRICT_UNIQUE_TOOL = [{"type": "function", "function": UNIQUE_TOOL[0]["function"] | {"strict": True}}]
UNIQUE_FORMAT = {"type": "json_schema", "json_schema": {"schema": UNIQUE}}


@pytest.mark.parametrize(
    ("param", "word", "fields"),
    [
        ("tool_choice", "no tools", {"tool_choice": "required"}),
        ("tool_choice", "spin", {"tools": TOOLS, "tool_choice": named("spin")}),
        ("tool_choice", "required", {"tools": TOOLS, "tool_choice": "any"}),
        ("tools", "two functions", {"tools": TOOLS * 2}),
        ("tools", "name", {"tools": [named("a b")]}),
        ("tools", "function", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}),
        ("tools", "object", {"tools": [{"type": "function", "function": RING | {"parameters": {"type": "string"}}}]}),
        ("tools", "the tool a, at #/properties/a/uniqueItems", {"tools": TOOLS + STRICT_UNIQUE_TOOL}),
        ("response_format", "uniqueItems", {"tools": TOOLS, "response_format": UNIQUE_FORMAT}),
        ("response_format", "json_schema", {"response_format": {"type": "json_schema"}}),
        ("response_format", "schema", {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}),
        ("structured_outputs", "not both", {"response_format": OK, "structured_outputs": {"regex": "a"}}),
        ("structured_outputs", "exactly one", {"structured_outputs": {"regex": "a", "choice": ["a"]}}),
        ("structured_outputs", "choice", {"structured_outputs": {"choice": []}}),
        ("structured_outputs", "backslash", {"structured_outputs": {"regex": "a\\"}}),
        ("structured_outputs", "json", {"structured_outputs": {"json": "{"}}),
        ("structured_outputs", "structural_tag", {"structured_outputs": {"structural_tag": "{}"}}),
        ("ignore_eos", "grammar", {"response_format": OK, "ignore_eos": True}),
    ],
)
def test_a_refusal_names_its_cause_before_a_stream_begins(hermes, param, word, fields):
    error = refusal(hermes, messages=HI, stream=True, **fields)
    assert error["param"] == param and word in error["message"], error


def test_neutral_values_and_unenforced_schemas_are_served(hermes):
    neutral = {"tool_choice": "none", "response_format": {"type": "text"}, "structured_outputs": {}, "tools": []}
    assert reply(hermes, **neutral, ignore_eos=True, max_tokens=2)[3] == "length"
    assert reply(hermes, tools=UNIQUE_TOOL, **says("Hi"))[1] == "Hi"
