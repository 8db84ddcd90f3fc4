"""Learns how a chat template handles tools and reasoning, by rendering small conversations with it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.structured.formats import CALL_FORMATS, HERMES, THOUGHT_FORMATS, CallFormat, ThoughtFormat
from trueodds.server.structured.parser import ReplyParser
from trueodds.server.structured.shape import ReplyShape
from trueodds.server.text.prompts import Conversation, Prompts

_QUESTION, _DESCRIPTION, _VALUE, _ID = "probequestion", "probedescription", "probevalue", "probe1234"
_USER = {"role": "user", "content": _QUESTION}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS}}]
_ARGUMENTS = f'{{"key":"{_VALUE}"}}'
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Conventions:
    writes_messages: bool  # False if it renders the same text whatever the user says.
    call_format: CallFormat
    knows_tools: bool  # `call_format` is the model's own. Otherwise the prompt teaches it.
    writes_calls: bool
    arguments_as_text: bool
    # Where the template takes tools: as its variable, as JSON in a system message's `tools`, or nowhere.
    takes_tools: Literal["variable", "message"] | None
    thought: ThoughtFormat | None  # None if the template knows no reasoning.
    thinking_switch: str | None  # The variable that turns thinking on and off.
    no_effort: Literal["obeyed", "passed over", "refused"]  # What becomes of `reasoning_effort="none"`.

    @classmethod
    def probe(cls, prompts: Prompts) -> "Conventions":
        def rendered(messages: list[Json], tools: list[Json] | None = None, /, **variables: Any) -> str:
            try:
                return prompts.render(Conversation(messages, tools, variables))
            except InvalidRequest:
                return ""

        source, asking = prompts.template or "", rendered([_USER], _TOOLS)
        in_message = _DESCRIPTION in rendered([{"role": "system", "content": "Hi", "tools": _DESCRIPTION}, _USER])
        takes_tools: Any = "variable" if _DESCRIPTION in asking else "message" if in_message else None
        thought = next((it for it in THOUGHT_FORMATS if _is_in(it, source)), None)

        as_value = rendered(_round_trip({"key": _VALUE}), _TOOLS)
        called = as_value or rendered(_round_trip(_ARGUMENTS), _TOOLS)
        if thought and thought.channels:
            own: CallFormat | None = thought.channels.call_format
        elif _VALUE in called:
            own = _format_of(called, asking)
        else:
            own = next((it for it in CALL_FORMATS if it.hint and it.hint in source), None)

        effortless = rendered([_USER], reasoning_effort="none")
        switches = (it for it in _SWITCHES if rendered([_USER], **{it: True}) != rendered([_USER], **{it: False}))
        obeyed = re.search("""["']none["']""", source) and effortless != rendered([_USER], reasoning_effort="high")
        return cls(
            writes_messages=not (plain := rendered([_USER])) or plain != rendered([{**_USER, "content": "Hi"}]),
            call_format=own or HERMES,
            knows_tools=own is not None,
            writes_calls=own is not None and _VALUE in called,
            arguments_as_text=not as_value,
            takes_tools=takes_tools if own else None,
            thought=thought,
            thinking_switch=next(switches, None),
            no_effort="refused" if not effortless else "obeyed" if obeyed else "passed over",
        )

    @property
    def summary(self) -> str:
        """For the start-up plan."""
        origin = (
            "the model's own" if self.knows_tools else "taught in the prompt, as the template has none that is known"
        )
        reasoning = f"reasoning after {self.thought.opener}" if self.thought else "the template knows no reasoning"
        return f"tool calls in the {self.call_format.name} format ({origin}); {reasoning}"


def _is_in(thought: ThoughtFormat, source: str) -> bool:
    return thought.opener in source or (thought.channels is None and thought.closer in source)


def _round_trip(arguments: Json | str) -> list[Json]:
    call = {"id": _ID, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    result = {"role": "tool", "content": "Done", "tool_call_id": _ID, "name": "probe"}
    return [_USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def _format_of(called: str, asking: str) -> CallFormat | None:
    """The format whose parser reads back the call that the template wrote."""
    parting = next((at for at, (a, b) in enumerate(zip(called, asking, strict=False)) if a != b), len(asking))
    for reply in (called[parting:], called.rpartition(_QUESTION)[2]):
        for call_format in (it for it in CALL_FORMATS if it.openers):
            parser = ReplyParser(ReplyShape(calling="after_text", call_format=call_format, tools={"probe": {}}))
            read = "".join(part.text for part in parser.feed(reply, last=True) if part.kind in ("call", "arguments"))
            # The parser forgives a wrong key, but a grammar would insist on this one.
            has_key = call_format.heads or f'"{call_format.arguments_key}"' in reply
            if has_key and re.sub(r"\s", "", read) == f"probe{_ARGUMENTS}":
                return call_format
    return None
