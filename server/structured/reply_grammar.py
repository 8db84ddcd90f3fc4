"""The grammar of a whole chat reply: a thought, then free text, an answer or tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from trueodds.sampling.grammar import GrammarPart, json_part, lark_part
from trueodds.server.encoding import Json
from trueodds.server.structured.formats import ARGUMENTS_MARKER, CallFormat
from trueodds.server.structured.shape import ReplyShape

_GAP = r"/[ \n]/?"


def lark_string(text: str) -> str:
    # Lark's strings are JSON's, but may not hold a bare DEL.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def reply_grammar(
    shape: ReplyShape,
    answer: GrammarPart | None,
    schemas: Mapping[str, Mapping[str, Any]],
    parallel: bool,
    added_ids: Mapping[str, int],
) -> list[GrammarPart]:
    """`schemas` has the arguments' schema of each tool that may be called. Without an `answer`, text is free."""
    if answer is not None and shape.thinking == "never" and shape.calling == "never":
        return [answer]
    writer = _Writer(added_ids)
    call_format = shape.call_format
    choices = []
    if answer is not None:
        choices.append(writer.part(answer))
    elif call_format is not None and shape.calling == "never":
        choices.append(writer.text_without(call_format.opener))
    if call_format is not None and shape.calling != "never":
        opener = writer.marker(call_format.opener)
        if shape.calling == "after_text":
            text = writer.text_without(call_format.opener)
            if call_format.bare:  # A brace at the start begins a call.
                text = writer.terminal(rf"{text} & ~/\s*\{{(?s:.*)/")
            choices.append(text)
            opener = writer.ended_by(text, call_format.opener)
        calls = writer.calls(call_format, schemas, parallel)
        choices.append(f"({opener} {_GAP}){'?' if call_format.bare else ''} {calls}")
    return writer.finish(f"{writer.thought(shape)} ({' | '.join(choices)})")


class _Writer:
    """Collects the terminals and the parts that its methods' Lark expressions refer to."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self._added_ids = added_ids
        self._terminals: list[str] = []
        self._parts: list[GrammarPart] = []

    def finish(self, start: str) -> list[GrammarPart]:
        return [lark_part("\n".join([f"start: {start}", *self._terminals])), *self._parts]

    def part(self, part: GrammarPart) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({**part, "name": name})
        return f"@{name}"

    def terminal(self, expression: str) -> str:
        name = f"TERMINAL{len(self._terminals)}"
        self._terminals.append(f"{name}: {expression}")
        return name

    def marker(self, text: str) -> str:
        return f"<[{self._added_ids[text]}]>" if text in self._added_ids else lark_string(text)

    def text_without(self, marker: str) -> str:
        """Not even spelled in ordinary tokens: the parser could not tell that from the marker's own token."""
        pattern = re.escape(marker).replace("/", r"\/")
        return self.terminal(f"/(?s:.*)/ & ~/(?s:.*){pattern}(?s:.*)/")

    def ended_by(self, text: str, marker: str) -> str:
        if marker in self._added_ids:
            return f"{text} {self.marker(marker)}"
        # One terminal, because the lexer never gives back the start of a marker that it has read as text.
        return self.terminal(f"{text} {lark_string(marker)}")

    def thought(self, shape: ReplyShape) -> str:
        if shape.thinking == "never":
            return ""
        closer = shape.thought.closer
        rest = rf"{self.ended_by(self.text_without(closer), closer)} /\n\n?/?"
        return rest if shape.thinking == "open" else f"({self.marker(shape.thought.opener)} {rest})?"

    def calls(self, call_format: CallFormat, schemas: Mapping[str, Mapping[str, Any]], parallel: bool) -> str:
        """All that follows the first opener."""
        if key := call_format.arguments_key:
            call = self.part(json_part({"anyOf": [_call_schema(name, key, it) for name, it in schemas.items()]}))
        else:
            marker = self.marker(ARGUMENTS_MARKER)
            each = (f"{lark_string(name)} {marker} {self.part(json_part(it))}" for name, it in schemas.items())
            call = f"({' | '.join(each)})"
        block = call
        if parallel and call_format.separator:
            block += f" ({lark_string(call_format.separator)} {_GAP} {call})*"
        if call_format.begin:
            block = f"{lark_string(call_format.begin)} {block}"
        if call_format.end:
            block += f" {_GAP} {self.marker(call_format.end)}"
        if parallel and not call_format.separator:
            return f"{block} ({_GAP} {self.marker(call_format.opener)} {_GAP} {block})*"
        return block


def _call_schema(name: str, arguments_key: str, parameters: Mapping[str, Any]) -> Json:
    # With an $id, the parameters stay the root that their own $refs start from. Old drafts read $id differently.
    arguments = {"$id": f"urn:tool:{name}", **{key: value for key, value in parameters.items() if key != "$schema"}}
    return {
        "type": "object",
        "properties": {"name": {"const": name}, arguments_key: arguments},
        "required": ["name", arguments_key],
        "additionalProperties": False,
    }
