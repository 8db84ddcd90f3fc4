"""Ways to rearrange a conversation that a template would refuse, or write only in part. None changes its argument."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from trueodds.server.encoding import Json
from trueodds.server.structured.formats import HERMES, CallFormat
from trueodds.server.structured.templates.spelling import as_object, inert_json, spelled
from trueodds.server.text.prompts import Conversation

Repair = Callable[[Conversation, CallFormat], Conversation]

_GUIDE = """You can call the functions described here:
<tools>
{tools}
</tools>
To call one, write its name and arguments{manner}, like this:
{example}"""
_RESULTS = "\nEach result comes back between <tool_response> tags."
_EXAMPLE = {"name": "the function's name", "arguments": {"a parameter": "its value"}}


def tools_in_full(chat: Conversation, call_format: CallFormat) -> Conversation:
    """Some templates take for granted that a function has a description and parameters."""
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [{**tool, "function": tool["function"] | blanks | tool["function"]} for tool in chat.tools or ()]
    return replace(chat, tools=tools or None)


def arguments_as_objects(chat: Conversation, call_format: CallFormat) -> Conversation:
    return with_arguments(chat, as_object)


def one_system_message(chat: Conversation, call_format: CallFormat) -> Conversation:
    """Those at the start become one. A later one keeps its place, and so the cached prefix, as a user's turn."""
    leading = list(takewhile(lambda message: message["role"] == "system", chat.messages))
    return replace(chat, messages=[*_merged(leading), *map(_not_system, chat.messages[len(leading) :])])


def alternating_roles(chat: Conversation, call_format: CallFormat) -> Conversation:
    return replace(chat, messages=_merged(chat.messages))


def text_before_calls(chat: Conversation, call_format: CallFormat) -> Conversation:
    messages = []
    for message in chat.messages:
        if message["content"] and "tool_calls" in message:
            messages += [_without_calls(message), _calling(message["tool_calls"])]
        else:
            messages.append(message)
    return replace(chat, messages=messages)


def one_call_a_turn(chat: Conversation, call_format: CallFormat) -> Conversation:
    """Each call is followed by its own result."""
    messages: list[Json] = []
    waiting = chat.messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results: dict[str | None, list[Json]] = {}
        while waiting and waiting[-1]["role"] == "tool":
            results.setdefault(waiting[-1].get("tool_call_id"), []).append(waiting.pop())
        for call in calls:
            messages.append({**message, "tool_calls": [call]} if call is calls[0] else _calling([call]))
            messages += results.pop(call["id"], ())
        messages += [result for unclaimed in results.values() for result in unclaimed]
    return replace(chat, messages=messages)


def calls_as_text(chat: Conversation, call_format: CallFormat) -> Conversation:
    def written(message: Json) -> Json:
        calls = spelled(_inline(call_format), [call["function"] for call in message["tool_calls"]])
        return _without_calls(message) | {"content": "\n".join(filter(None, [message["content"], calls]))}

    return replace(chat, messages=[written(it) if "tool_calls" in it else it for it in chat.messages])


def results_as_text(chat: Conversation, call_format: CallFormat) -> Conversation:
    """Results make one user turn, with the user's words if those come next: many templates want roles to alternate."""
    turns: list[Json] = []
    results: list[str] = []
    for message in chat.messages:
        if message["role"] == "tool":
            result = {key: message[key] for key in ("name", "content") if key in message}
            results.append(f"<tool_response>\n{inert_json(result)}\n</tool_response>")
            continue
        if results and message["role"] == "user":
            message = {**message, "content": "\n".join([*results, message["content"]])}
        elif results:
            turns.append({"role": "user", "content": "\n".join(results)})
        results = []
        turns.append(message)
    return replace(chat, messages=[*turns, {"role": "user", "content": "\n".join(results)}] if results else turns)


def tools_as_text(chat: Conversation, call_format: CallFormat) -> Conversation:
    if not chat.tools:
        return chat
    guide = _GUIDE.format(
        tools="\n".join(inert_json(tool["function"]) for tool in chat.tools),
        manner="" if call_format.heads else " as JSON",
        example=spelled(call_format, [_EXAMPLE]) if call_format.openers else _spelled_head(call_format),
    )
    system = {"role": "system", "content": guide + (_RESULTS if call_format is HERMES else "")}
    leading = chat.messages[:1] if chat.messages[0]["role"] == "system" else []
    return replace(chat, messages=[*_merged([*leading, system]), *chat.messages[len(leading) :]], tools=None)


def no_system_message(chat: Conversation, call_format: CallFormat) -> Conversation:
    return replace(chat, messages=_merged(list(map(_not_system, chat.messages))))


# From the mildest on. They are applied in this order.
REPAIRS: tuple[Repair, ...] = (
    *(tools_in_full, arguments_as_objects, one_system_message, alternating_roles, text_before_calls, one_call_a_turn),
    *(tools_as_text, calls_as_text, results_as_text, no_system_message),
)


def with_arguments(chat: Conversation, change: Callable[[object], object]) -> Conversation:
    def changed(call: Json) -> Json:
        return {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}

    messages = [
        {**it, "tool_calls": list(map(changed, it["tool_calls"]))} if "tool_calls" in it else it for it in chat.messages
    ]
    return replace(chat, messages=messages)


def _inline(call_format: CallFormat) -> CallFormat:
    """A call that is a message of its own cannot be written inside another."""
    return call_format if call_format.openers else HERMES


def _spelled_head(call_format: CallFormat) -> str:
    return spelled(replace(call_format, openers=("",)), [_EXAMPLE])


def _not_system(message: Json) -> Json:
    return {**message, "role": "user"} if message["role"] == "system" else message


def _without_calls(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _calling(calls: list[Json]) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _merged(messages: list[Json]) -> list[Json]:
    """Neighbours of one role become one message. Calls end a message, and each result stays its own."""
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if message["role"] == last.get("role") != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        {key: value for message in run for key, value in message.items()}
        | {"content": "\n\n".join(filter(None, (message["content"] for message in run)))}
        for run in runs
    ]
