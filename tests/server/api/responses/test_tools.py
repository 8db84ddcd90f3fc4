"""Responses as coding agents use it: namespaces, tools that take free text, and the routes around a response."""

import json
import typing

import openai
import pytest
from openai.types import responses as types
from openai.types.responses import namespace_tool_param, response_create_params, response_input_param
from openai.types.shared_params import Reasoning

from tests.server.api.responses.test_output import TOOLS, respond
from tests.server.structured.families import CALLS
from tests.server.structured.serving import says
from tests.server.structured.test_lark_pattern import EDITS
from trueodds.server.structured.formats import HERMES
from trueodds.server.wire import items, response_tools
from trueodds.server.wire.responses import CacheOptions, ReasoningOptions, ResponsesRequest, TextOptions

EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": EDITS}}
DESK = {"type": "namespace", "name": "desk", "description": "On the desk.", "tools": [*TOOLS, EDIT]}
CHANGE = 'BEGIN\n+say("é 🦊\\")\n-a/b\nEND'


def editing(text, name="edit", ensure_ascii=False):
    call = json.dumps({"name": name, "arguments": {"input": text}}, ensure_ascii=ensure_ascii)
    return says(f"<tool_call>\n{call}\n</tool_call>")


def count(responses, **body):
    return responses.input_tokens.count(**body).input_tokens


def test_a_namespace_s_calls_name_it(tiny):
    (call,) = respond(tiny, tools=[DESK | {"tools": TOOLS}], **says(CALLS[HERMES] % 1))["output"]
    assert (call["namespace"], call["name"]) == ("desk", "dial")
    (call,) = respond(tiny, tools=[DESK], **says((CALLS[HERMES] % 1).replace("dial", "desk.dial")))["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "desk", "dial")
    (call,) = respond(tiny, tools=[DESK], **editing(CHANGE, "desk.edit"))["output"]
    assert (call["type"], call["namespace"], call["name"], call["input"]) == (
        "custom_tool_call",
        "desk",
        "edit",
        CHANGE,
    )


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "name": "dial"},
        {"type": "function", "name": "dial", "namespace": "desk"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "desk.dial"}]},
    ],
)
def test_a_member_can_be_demanded(tiny, tool_choice):
    fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (call,) = respond(tiny, tools=[DESK], tool_choice=tool_choice, **fields)["output"]
    assert (call["namespace"], call["name"]) == ("desk", "dial")


def test_free_text_comes_without_its_escapes(tiny):
    tools = [{"type": "custom", "name": "edit"}]
    (call,) = respond(tiny, tools=tools, **editing(CHANGE, ensure_ascii=True))["output"]
    assert (call["input"], call["status"]) == (CHANGE, "completed")


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (EDIT["format"], CHANGE, "BEGIN\n*\nEND"),
        ({"type": "grammar", "syntax": "regex", "definition": r'\d+|"'}, '"', '1"'),
    ],
)
def test_a_custom_tool_s_grammar_is_enforced(tiny, grammar, good, bad):
    body = {"input": "Hi", "tools": [EDIT | {"format": grammar}]}
    assert respond(tiny, **body, **editing(good))["output"][0]["input"] == good
    assert tiny.post("/v1/responses", json=body | editing(bad)).json()["error"]["code"] == "generation_failed"


def test_custom_calls_are_valid_input_stored_or_replayed(tiny, responses):
    first = responses.create(input="Hi", tools=[DESK], extra_body=editing(CHANGE, "desk.edit"))
    result = {"type": "custom_tool_call_output", "call_id": first.output[0].call_id, "output": "Done"}
    replayed = [{"role": "user", "content": "Hi"}, *first.output, result]
    stored = responses.create(input=[result], previous_response_id=first.id, max_output_tokens=1)
    function = {"name": "desk.edit", "arguments": json.dumps({"input": CHANGE})}
    messages = [
        replayed[0],
        {"role": "assistant", "tool_calls": [{"id": result["call_id"], "function": function}]},
        {"role": "tool", "tool_call_id": result["call_id"], "content": "Done"},
    ]
    in_chat = tiny.post("/tokenize", json={"messages": messages}).json()["count"]
    assert stored.usage.input_tokens == count(responses, input=replayed) == in_chat
    assert count(responses, input=[result], previous_response_id=first.id) == in_chat


def test_the_model_reads_what_describes_a_tool(responses):
    def length(tool):
        return count(responses, input="Hi", tools=[tool])

    assert length(DESK | {"description": "On the desk.abc"}) == length(DESK) + 3
    assert length(TOOLS[0] | {"output_schema": {"type": "string"}}) > length(TOOLS[0])
    assert length(EDIT) > length({"type": "custom", "name": "edit"}) + len(EDITS)


def test_a_prompt_beyond_the_context_is_still_counted(responses):
    assert count(responses, input="x" * 3000) == count(responses, input="x") + 2999


def test_the_reasoning_of_earlier_turns_can_be_left_out(responses):
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    asked, said = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
    history, kept = [asked, thought, said, asked, thought, said], [asked, said, asked, thought, said]
    current = count(responses, input=history, reasoning={"context": "current_turn"})
    assert current == count(responses, input=kept) < count(responses, input=history)


def test_input_items_are_listed_in_pages(responses):
    first = responses.create(input="One", tools=[EDIT], extra_body=editing(CHANGE))
    result = {"type": "custom_tool_call_output", "call_id": first.output[0].call_id, "output": "Done"}
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    more = [result, thought, {"role": "assistant", "content": "Two"}, {"role": "developer", "content": "Three"}]
    second = responses.create(input=more, previous_response_id=first.id, max_output_tokens=1)
    listed = list(responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.type for item in listed] == [
        *("message", "custom_tool_call", "custom_tool_call_output", "reasoning", "message", "message")
    ]
    assert [item.content[0].text for item in listed if item.type == "message"] == ["One", "Two", "Three"]
    assert list(responses.input_items.list(second.id)) == listed[::-1]
    references = [{"type": "item_reference", "id": item.id} for item in listed]
    assert count(responses, input=listed) == count(responses, input=references) == second.usage.input_tokens
    with pytest.raises(openai.NotFoundError):
        responses.input_items.list(second.id, extra_headers={"authorization": "Bearer theirs"})
    with pytest.raises(openai.BadRequestError, match="after"):
        responses.input_items.list(second.id, after="msg_1")


@pytest.mark.parametrize(
    ("word", "fields"),
    [
        ("reasoning.context", {"reasoning": {"context": "all_turns"}}),
        ("mode", {"reasoning": {"mode": "pro"}}),
        ("allowed_callers", {"tools": [TOOLS[0] | {"allowed_callers": ["programmatic"]}]}),
        ("defer_loading", {"tools": [DESK | {"tools": [EDIT | {"defer_loading": True}]}]}),
        ("prewarm", {"prompt_cache_options": {"prewarm": True}}),
        ("two functions named desk.dial", {"tools": [DESK, TOOLS[0] | {"name": "desk.dial"}]}),
        (
            "the tool edit, in its grammar: the rule a",
            {"tools": [EDIT | {"format": EDIT["format"] | {"definition": "start: a"}}]},
        ),
        ("apply_patch", {"tool_choice": {"type": "apply_patch"}}),
        ("additional_tools", {"input": [{"type": "additional_tools", "role": "developer", "tools": []}]}),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tiny, word, fields):
    reply = tiny.post("/v1/responses", json={"input": "Hi", **fields})
    assert reply.status_code == 400 and word in reply.json()["error"]["message"], reply.text


@pytest.mark.parametrize(
    "path", ["responses/compact", "responses/resp_1/cancel", "conversations", "conversations/c/items"]
)
def test_so_is_a_route(tiny, path):
    error = tiny.post(f"/v1/{path}", json={}).json()["error"]
    assert error["code"] == "unsupported_route" and error["message"].split()[0] in path


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
        (types.InputTokenCountParams, ResponsesRequest),
        (response_create_params.PromptCacheOptions, CacheOptions),
        (Reasoning, ReasoningOptions),
        (types.ResponseTextConfigParam, TextOptions),
        (types.FunctionToolParam, response_tools.FunctionTool),
        (namespace_tool_param.ToolFunction, response_tools.FunctionTool),
        (types.CustomToolParam, response_tools.CustomTool),
        (types.NamespaceToolParam, response_tools.Namespace),
        (types.ResponseOutputMessageParam, items.MessageItem),
        (types.ResponseReasoningItemParam, items.ReasoningItem),
        (types.ResponseFunctionToolCallParam, items.CallItem),
        (types.ResponseCustomToolCallParam, items.CustomCallItem),
        (response_input_param.FunctionCallOutput, items.ResultItem),
        (types.ResponseCustomToolCallOutputParam, items.ResultItem),
    ],
    ids=lambda it: it.__name__,
)
def test_every_field_of_the_sdk_is_known(theirs, ours):
    assert typing.get_type_hints(theirs).keys() - ours.own - ours.unsupported.keys() - ours.ignored == set()
