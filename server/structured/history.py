"""Puts tools, calls and results in the form that a chat template takes, so that none is dropped."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from trueodds.server.encoding import Json
from trueodds.server.structured.conventions import Conventions
from trueodds.server.structured.formats import HERMES, CallFormat

_GUIDE = """You can call the functions described here:
<tools>
{tools}
</tools>
To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Each result comes back between <tool_response> tags."""
_OPENS_A_TAG = re.compile(r"<(?=/?tool)")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def for_template(
    messages: list[Json], tools: list[Json], conventions: Conventions
) -> tuple[list[Json], list[Json] | None]:
    """The messages and the tools to render. The arguments are in OpenAI's chat form, and are not changed."""
    messages = _with_names_and_values(messages)
    if not (conventions.shows_tools if tools else conventions.shows_past_calls):
        return _with_guide(_as_plain_turns(messages), tools, conventions), None
    if conventions.call_format.one_call_a_turn:
        messages = _one_call_a_turn(messages)
    return [_with_ids_for(conventions.call_format, message) for message in messages], tools or None


def _with_names_and_values(messages: list[Json]) -> list[Json]:
    """Templates want a call's arguments as a value, and some want the function's name on its result."""
    names: dict[str, str] = {}
    result = []
    for message in messages:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
            names |= {call["id"]: call["function"]["name"] for call in calls}
        elif message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
        result.append(message)
    return result


def _with_parsed_arguments(call: Json) -> Json:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        # A call that was cut short, or that the model got wrong, is shown as its text.
        with suppress(ValueError):
            arguments = from_json(arguments or "{}")  # Unlike json.loads, it refuses lone surrogates and deep nesting.
    return {**call, "function": {"name": call["function"]["name"], "arguments": arguments}}


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """The calls keep their order, and so do the results after them."""
    return [
        turn
        for message in messages
        for turn in [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
    ]


def _with_ids_for(call_format: CallFormat, message: Json) -> Json:
    def short(call_id: str) -> str:
        return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if call_format.short_ids and "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    if call_format.short_ids and message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    return message


def _as_plain_turns(messages: list[Json]) -> list[Json]:
    turns: list[Json] = []
    results: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            result = {key: message[key] for key in ("name", "content") if key in message}
            results.append(f"<tool_response>\n{_inert_json(result)}\n</tool_response>")
            continue
        # Results make one user turn, with the user's words if those come next: many templates want roles to alternate.
        if results and message["role"] == "user":
            message = {**message, "content": "\n".join([*results, message["content"]])}
        elif results:
            turns.append({"role": "user", "content": "\n".join(results)})
        results = []
        calls = [
            f"{HERMES.opener}\n{_inert_json(call['function'])}\n{HERMES.end}" for call in message.get("tool_calls", ())
        ]
        if calls:
            content = "\n".join(filter(None, [message.get("content"), *calls]))
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        turns.append(message)
    return [*turns, {"role": "user", "content": "\n".join(results)}] if results else turns


def _with_guide(messages: list[Json], tools: list[Json], conventions: Conventions) -> list[Json]:
    if not tools:
        return messages
    guide = _GUIDE.format(tools="\n".join(_inert_json(tool["function"]) for tool in tools))
    first, *others = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{guide}"}, *others]
    if conventions.shows_system:
        return [{"role": "system", "content": guide}, *messages]
    return [{**first, "content": f"{guide}\n\n{first['content']}"}, *others]


def _inert_json(value: Any) -> str:
    """JSON whose strings cannot close the tag around it, or open another."""
    return _OPENS_A_TAG.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))
