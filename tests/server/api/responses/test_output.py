"""A response is one more view of chat's tokens, and the sum of its events."""

import json
import re

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.asking import HI, choice, post
from tests.server.process import events_of
from tests.server.structured.families import CALLS, DIAL, record
from tests.server.structured.serving import says
from trueodds.server.structured.formats import HERMES

TOOLS = [{"type": "function", **DIAL}]
LOGPROBS = {"include": ["message.output_text.logprobs"]}
EVENT = TypeAdapter(ResponseStreamEvent)
# One letter an event, so that a regex can state their order.
LETTERS = {"created": "C", "in_progress": "P", "completed": "Z", "incomplete": "Z"}
LETTERS |= {"output_item.added": "<", "output_item.done": ">", "content_part.added": "(", "content_part.done": ")"}
LETTERS |= {"output_text.delta": "t", "output_text.done": "T", "reasoning_text.delta": "r", "reasoning_text.done": "R"}
LETTERS |= {"function_call_arguments.delta": "a", "function_call_arguments.done": "A"}
LETTERS |= {"custom_tool_call_input.delta": "a", "custom_tool_call_input.done": "A"}


def events(http, **body):
    reply = http.post("/v1/responses", json={"input": "Hi", "stream": True, **body})
    assert reply.status_code == 200, reply.text
    got = list(events_of(reply.text.split("\n")))
    assert re.findall("^event: (.*)$", reply.text, re.MULTILINE) == [event["type"] for event in got]
    assert [EVENT.validate_python(event).sequence_number for event in got] == list(range(len(got)))
    return got


def without_ids(value):
    return json.loads(re.sub(r'"(resp|msg|rs|fc|ctc|call)_[0-9a-f]{24,}', '"', json.dumps(value)))


def respond(http, **body):
    """The whole response, checked against its stream."""
    body = {"input": "Hi", "seed": 5, "store": False} | body
    whole, got = http.post("/v1/responses", json=body).json(), events(http, **body)
    Response.model_validate(whole)
    order = "".join(LETTERS[event["type"].removeprefix("response.")] for event in got)
    assert re.fullmatch(r"CP(<\(r+R\)>|<\(t*T\)>|<a*A>)+Z", order), order
    final = got[-1]["response"]
    assert got[-1]["type"] == f"response.{whole['status']}" and final["id"] == got[0]["response"]["id"]
    assert without_ids(final["output"]) == without_ids(whole["output"])
    assert final["usage"]["output_tokens_details"] == whole["usage"]["output_tokens_details"]
    for index, item in enumerate(final["output"]):
        added, *inner, done = (event for event in got if event.get("output_index") == index)
        assert done["item"] == item and {added["item"]["id"], *(event["item_id"] for event in inner)} == {item["id"]}
        assert added["item"].get("call_id") == item.get("call_id")
        deltas = [event for event in inner if "delta" in event]
        content = item["content"][0] if "content" in item else {"text": item.get("arguments", item.get("input"))}
        assert "".join(event["delta"] for event in deltas) == content["text"]
        assert [entry for event in deltas for entry in event.get("logprobs", ())] == content.get("logprobs", [])
    return whole


def summary(response):
    return [
        (item["type"], item["content"][0]["text"] if "content" in item else item["arguments"], item["status"])
        for item in response["output"]
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7, "top_k": 40},  # A random model's bytes: characters span tokens, or never end.
        {"logprobs_mode": "raw_logprobs", "logprobs_detail": True},
        {"stop": "stop", **says("é🦊 and stop here")},
        says("[ARGS]Skipped[ARGS] tokens[ARGS]"),
        says(""),
    ],
)
def test_text_logprobs_and_usage_are_those_of_chat(tiny, fields):
    response = respond(tiny, max_output_tokens=60, top_logprobs=10, **LOGPROBS, **fields)
    chat = post(tiny, messages=HI, seed=5, max_tokens=60, logprobs=10, **fields)
    ((content,),), (expected,) = [item["content"] for item in response["output"]], chat["choices"]
    assert (content["text"], content["logprobs"]) == (expected["message"]["content"], expected["logprobs"]["content"])
    usage = response["usage"]
    assert (usage["input_tokens"], usage["total_tokens"]) == (
        chat["usage"]["prompt_tokens"],
        chat["usage"]["total_tokens"],
    )


def test_logprobs_come_only_when_asked_for(tiny):
    def alternatives(**fields):
        entries = respond(tiny, **fields, max_output_tokens=1)["output"][0]["content"][0]["logprobs"]
        return [len(entry["top_logprobs"]) for entry in entries]

    assert [alternatives(), alternatives(**LOGPROBS), alternatives(top_logprobs=2)] == [[], [0], [2]]


def test_reasoning_text_and_calls_are_items_in_their_order(tiny):
    script = f"<think>\nHm.\n</think>\n\nSo:\n{CALLS[HERMES] % 1}\n{CALLS[HERMES] % 2} Bye"
    response = respond(tiny, tools=TOOLS, **LOGPROBS, **says(script))
    assert response["status"] == "completed"
    assert [entry[:2] for entry in summary(response)] == [
        *[("reasoning", "Hm."), ("message", "So:")],
        *[("function_call", '{"level": 1}'), ("function_call", '{"level": 2}'), ("message", "Bye")],
    ]
    assert {item["status"] for item in response["output"]} == {"completed"}
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 7  # Two markers and "\nHm.\n".
    for message in (response["output"][1], response["output"][4]):
        (content,) = message["content"]
        assert "".join(entry["token"] for entry in content["logprobs"]) == content["text"]


@pytest.mark.parametrize(
    ("script", "max_output_tokens", "item"),
    [
        ("Hello", 3, ("message", "Hel", "incomplete")),
        ("<think>Hmm", 3, ("reasoning", "Hm", "incomplete")),
        (CALLS[HERMES] % 1, 5, ("message", "", "incomplete")),
        (CALLS[HERMES] % 1, 35, ("function_call", '{"lev', "incomplete")),
    ],
)
def test_a_cut_response_says_so(tiny, script, max_output_tokens, item):
    response = respond(tiny, tools=TOOLS, max_output_tokens=max_output_tokens, **says(script))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert summary(response) == [item]


@pytest.mark.parametrize(
    "tool_choice",
    [
        "required",
        {"type": "function", "name": "dial"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "dial"}]},
    ],
)
def test_a_demanded_call_is_made(tiny, tool_choice):
    fields = {"parallel_tool_calls": False, "chat_template_kwargs": {"enable_thinking": False}}
    response = respond(tiny, tools=TOOLS, tool_choice=tool_choice, **fields)
    (call,) = response["output"]
    assert call["name"] == "dial" and json.loads(call["arguments"])["level"] in (1, 2, 3)
    assert response["tool_choice"] == tool_choice and response["tools"][0]["parameters"] == DIAL["parameters"]


def test_a_text_format_is_chats_response_format(tiny):
    named = {"name": "ok", "schema": record(ok={"type": "boolean"})}
    fields = {"chat_template_kwargs": {"enable_thinking": False}, "seed": 5}
    response = respond(tiny, text={"format": {"type": "json_schema", **named}}, **fields)
    chat = choice(tiny, messages=HI, response_format={"type": "json_schema", "json_schema": named}, **fields)
    assert summary(response) == [("message", chat["message"]["content"], "completed")]
    assert list(json.loads(chat["message"]["content"])) == ["ok"]
    assert response["text"]["format"]["schema"] == named["schema"]


def test_a_fault_in_a_stream_is_an_error_and_a_failed_response(tiny):
    body = {"input": "Hi", "structured_outputs": {"regex": "ab"}, **says("ac")}
    *_, error, failed = events(tiny, **body)
    assert (error["type"], error["error"]["code"]) == ("error", "generation_failed")
    assert (failed["type"], failed["response"]["error"]["message"]) == ("response.failed", error["message"])
    assert tiny.post("/v1/responses", json=body).json()["error"] == error["error"]


@pytest.mark.parametrize(
    ("param", "word", "fields"),
    [
        ("background", "not supported", {"background": True}),
        ("truncation", "not supported", {"truncation": "auto"}),
        ("conversation", "not supported", {"conversation": "conv_1"}),
        ("max_tokens", "not supported", {"max_tokens": 5}),
        ("tools", "web_search", {"tools": [{"type": "web_search"}]}),
        ("tool_choice", "function", {"tool_choice": {"type": "file_search"}}),
        ("tool_choice", "spin", {"tools": TOOLS, "tool_choice": {"type": "function", "name": "spin"}}),
        ("input", "empty", {"input": []}),
        ("input", "input_image", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}),
        ("input", "web_search_call", {"input": [{"type": "web_search_call", "id": "ws_1"}]}),
        ("input", "maximum context length", {"input": "x" * 3000}),
        ("max_output_tokens", "1", {"max_output_tokens": 0}),
        ("min_tokens", "max_output_tokens", {"max_output_tokens": 1, "min_tokens": 2}),
        ("temperature", "between", {"temperature": 3}),
        ("text.format", "not", {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}),
    ],
)
def test_a_refusal_names_this_routes_field(tiny, param, word, fields):
    reply = tiny.post("/v1/responses", json={"input": "Hi", "stream": True, **fields})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param) and word in error["message"], error


@pytest.mark.parametrize("field", [{"logprobs_detail": True}, {"logprob_token_ids": [5]}])
def test_a_field_that_needs_logprobs_is_refused_without_them(tiny, field):
    reply = tiny.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1} | field)
    assert reply.status_code == 400 and "logprobs" in reply.json()["error"]["message"]
