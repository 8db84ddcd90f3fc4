"""Anthropic's route is one more view of chat's tokens, and a message is the sum of its events."""

import json
import re

import pytest

from tests.server.asking import HI, post
from tests.server.process import events_of, strict_json
from tests.server.structured.families import CALLS, DIAL, TEMPLATES, record
from tests.server.structured.serving import says, serving, write_marker_model
from trueodds.server.structured.formats import HERMES

TOOLS = [{"name": "dial", "description": DIAL["description"], "input_schema": DIAL["parameters"]}]
NO_THINKING = {"thinking": {"type": "disabled"}}
CACHED = {"cache_control": {"type": "ephemeral"}}
LETTERS = {"message_start": "<", "message_delta": "D", "message_stop": ">"}
LETTERS |= {"content_block_start": "(", "content_block_delta": "d", "content_block_stop": ")"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with serving(write_marker_model(tmp_path_factory.mktemp("markers")), TEMPLATES[HERMES], ["ours"]) as client:
        client.headers["x-api-key"] = "ours"
        yield client


def send(http, path="", **body):
    return http.post(f"/v1/messages{path}", json={"messages": HI, "max_tokens": 200, "seed": 5} | body)


def events(http, **body):
    reply = send(http, **body, stream=True)
    got = list(events_of(reply.text.split("\n")))
    assert re.findall("^event: (.*)$", reply.text, re.MULTILINE) == [event["type"] for event in got]
    return got


def message(http, **body):
    """The whole message, checked against its stream."""
    whole, got = send(http, **body).json(), events(http, **body)
    assert re.fullmatch(r"<(\(d*\))+D>", "".join(LETTERS[event["type"]] for event in got))
    for index, block in enumerate(whole["content"]):
        start, *deltas, _ = (event for event in got if event.get("index") == index)
        built = dict(start["content_block"], partial_json="")
        for delta in (event["delta"] for event in deltas):
            (key,) = delta.keys() - {"type"}
            built[key] += delta[key]
        if (arguments := built.pop("partial_json")) and whole["stop_reason"] != "max_tokens":
            built["input"] = json.loads(arguments)
        assert built | {"id": ""} == block | {"id": ""}
    assert got[-2]["delta"] == {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    assert got[-2]["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    return whole


def test_text_and_usage_are_those_of_chat(tiny):
    system = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind.", **CACHED}]
    got = message(tiny, system=system, temperature=0.7, top_k=40, max_tokens=30, **CACHED)
    messages = [{"role": "system", "content": "Be brief.\nBe kind."}, *HI]
    chat = post(tiny, messages=messages, temperature=0.7, top_k=40, max_tokens=30, seed=5)
    assert got["content"] == [{"type": "text", "text": chat["choices"][0]["message"]["content"]}]
    usage = send(tiny, system=system).json()["usage"]
    assert usage["cache_read_input_tokens"] > 0
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == chat["usage"]["prompt_tokens"]
    assert send(tiny, "/count_tokens", system=system).json() == {"input_tokens": chat["usage"]["prompt_tokens"]}


def test_thinking_text_and_calls_are_blocks_in_their_order(tiny):
    script = says(f"\nHm.\n</think>\n\nSo:\n{CALLS[HERMES] % 1}\n{CALLS[HERMES] % 2}")
    got = message(tiny, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 50}, **script)
    thought, text, *calls = got["content"]
    assert (thought["thinking"], text["text"], got["stop_reason"]) == ("Hm.", "So:", "tool_use")
    assert [(call["name"], call["input"]) for call in calls] == [("dial", {"level": 1}), ("dial", {"level": 2})]
    assert got["usage"]["output_tokens_details"] == {"thinking_tokens": 6}


@pytest.mark.parametrize("display", ["summarized", "omitted", "updates"])
def test_a_reply_is_valid_input_and_makes_the_prompt_of_chat(tiny, display):
    options = {"type": "adaptive", "display": display}
    blocks = message(tiny, tools=TOOLS, thinking=options, **says(f"Hm.</think>{CALLS[HERMES] % 1}"))["content"]
    assert blocks[0]["thinking"] == ("" if display == "omitted" else "Hm.")
    result = {"type": "tool_result", "tool_use_id": blocks[1]["id"], "content": [{"type": "text", "text": "Stuck"}]}
    turns = [{"role": "assistant", "content": blocks}]
    turns.append({"role": "user", "content": [result | {"is_error": True}, {"type": "text", "text": "Why?"}]})
    call = {"id": "a", "function": {"name": "dial", "arguments": '{"level": 1}'}}
    messages = [{"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": "Error: Stuck"}, {"role": "user", "content": "Why?"}]
    chat = post(tiny, messages=HI + messages, tools=[{"type": "function", "function": DIAL}], max_tokens=1)
    counted = send(tiny, "/count_tokens", messages=HI + turns, tools=TOOLS).json()
    assert counted == {"input_tokens": chat["usage"]["prompt_tokens"]}


@pytest.mark.parametrize(
    "tool_choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "dial"}]
)
def test_a_demanded_call_is_made(tiny, tool_choice):
    (call,) = message(tiny, tools=TOOLS, tool_choice=tool_choice, **NO_THINKING)["content"]
    assert call["name"] == "dial" and call["input"]["level"] in (1, 2, 3)


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it(tiny):
    def length(tools, found):
        search = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
        result = {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "tool_reference", "tool_name": found}],
        }
        messages = [*HI, search, {"role": "user", "content": [result]}]
        return send(tiny, "/count_tokens", messages=messages, tools=tools).json()["input_tokens"]

    deferred = [TOOLS[0] | {"defer_loading": True}]
    assert length(deferred, "ring") == length([], "ring") < length(deferred, "dial") == length(TOOLS, "dial")


def test_a_number_beyond_any_float_leaves_the_reply_json(tiny):
    reply = send(tiny, tools=TOOLS, **says(CALLS[HERMES] % "1e999"))
    assert strict_json(reply.text)["content"][0]["input"] == {"level": "Infinity"}


def test_arguments_that_are_no_object_cannot_be_drawn(tiny):
    assert send(tiny, tools=TOOLS, **says(CALLS[HERMES] % "one")).status_code == 400
    *_, last = events(tiny, tools=TOOLS, **says(CALLS[HERMES] % "one"))
    assert (last["type"], last["error"]["type"]) == ("error", "invalid_request_error")


def test_a_budget_closes_the_thought(tiny):
    got = message(tiny, thinking={"type": "enabled", "budget_tokens": 3}, max_tokens=6, **says("Hmm", end=False))
    assert got["content"][0]["thinking"] == "Hmm"


def test_an_output_format_holds_the_text(tiny):
    output = {"format": {"type": "json_schema", "schema": record(ok={"type": "boolean"})}}
    (block,) = message(tiny, output_config=output, **NO_THINKING)["content"]
    assert list(json.loads(block["text"])) == ["ok"]


def test_a_last_turn_of_the_assistant_is_continued(tiny):
    begun = [*HI, {"role": "assistant", "content": "Once"}]
    chat = post(tiny, messages=begun, continue_final_message=True, max_tokens=9, seed=5)
    assert message(tiny, messages=begun, max_tokens=9)["content"][0]["text"] == chat["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("fields", "block", "reason", "sequence"),
    [
        (says(""), {"text": ""}, "end_turn", None),
        ({"stop_sequences": ["b"], **says("abc")}, {"text": "a"}, "stop_sequence", "b"),
        ({"max_tokens": 2, **says("abc")}, {"text": "ab"}, "max_tokens", None),
        ({"max_tokens": 35, "tools": TOOLS, **says(CALLS[HERMES] % 1)}, {"input": {}}, "max_tokens", None),
        ({"system": "x" * 1900, **says("a" * 99)}, {}, "model_context_window_exceeded", None),
    ],
)
def test_the_stop_reason(tiny, fields, block, reason, sequence):
    got = message(tiny, **fields)
    assert block.items() <= got["content"][0].items()
    assert (got["stop_reason"], got["stop_sequence"]) == (reason, sequence)


@pytest.mark.parametrize(
    ("status", "kind", "word", "fields"),
    [
        (400, "invalid_request_error", "max_tokens", {"max_tokens": None}),
        (400, "invalid_request_error", "image", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
        (400, "invalid_request_error", "web_search_20250305", {"tools": [{"type": "web_search_20250305"}]}),
        (400, "invalid_request_error", "stop_sequences", {"stop_sequences": ["x" * 5000]}),
        (400, "invalid_request_error", "container", {"container": "a"}),
        (400, "invalid_request_error", "maximum context length", {"system": "x" * 3000}),
        (404, "not_found_error", "other", {"model": "other"}),
        (404, "not_found_error", "no such route", {"path": "/batches"}),
    ],
)
def test_a_refusal_has_anthropic_s_shape(tiny, status, kind, word, fields):
    reply = send(tiny, stream=True, **fields)
    body = reply.json()
    assert (reply.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert word in body["error"]["message"]


def test_either_header_may_hold_the_key(tiny):
    def count(**headers):
        return tiny.post("/v1/messages/count_tokens", json={"messages": HI}, headers={"x-api-key": "wrong"} | headers)

    assert (count().status_code, count().json()["error"]["type"]) == (401, "authentication_error")
    assert count(authorization="Bearer ours").status_code == 200
