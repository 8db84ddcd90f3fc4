"""Learns how a chat template handles tools and reasoning, by rendering a small conversation with it."""

import re
from dataclasses import dataclass

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.structured.formats import CALL_FORMATS, HERMES, THOUGHT_FORMATS, CallFormat, ThoughtFormat
from trueodds.server.text.prompts import Conversation, Prompts

_SYSTEM, _DESCRIPTION, _RESULT, _ID = "probesystem", "probedescription", "proberesult", "probe1234"
_USER = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS}}
_CALL = {"id": _ID, "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_ROUND_TRIP: list[Json] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": "probe"},
]


@dataclass(frozen=True)
class Conventions:
    call_format: CallFormat
    shows_tools: bool  # The template writes tools, calls and results, in `call_format`.
    shows_past_calls: bool  # It writes calls and results even when it is given no tools.
    shows_system: bool
    thought: ThoughtFormat | None  # None if the template knows no reasoning.

    @classmethod
    def probe(cls, prompts: Prompts) -> "Conventions":
        def rendered(messages: list[Json], tools: list[Json] | None = None) -> str:
            try:
                return re.sub(r"\s", "", prompts.render(Conversation(messages, tools)))
            except InvalidRequest:
                return ""

        template, with_tools = prompts.template or "", rendered(_ROUND_TRIP, [_TOOL])
        native = _format_of(with_tools) if _DESCRIPTION in with_tools else None
        return cls(
            call_format=native or HERMES,
            shows_tools=native is not None,
            shows_past_calls=native is not None and _format_of(rendered(_ROUND_TRIP)) is native,
            shows_system=_SYSTEM in rendered([{"role": "system", "content": _SYSTEM}, _USER]),
            thought=next((it for it in THOUGHT_FORMATS if it.opener in template or it.closer in template), None),
        )


def _format_of(prompt: str) -> CallFormat | None:
    return next((it for it in CALL_FORMATS if _RESULT in prompt and re.search(it.signature, prompt)), None)
