"""The grammar of a whole chat reply: a thought, then free text, an answer or tool calls."""

import json
from collections.abc import Mapping

from trueodds.server.encoding import Json
from trueodds.server.structured.formats import GAP, THOUGHT_LEADS, CallFormat, Channels
from trueodds.server.structured.lark import ANY_TEXT, SPACE, Lark, either, lark_string
from trueodds.server.structured.parts import GrammarPart, json_part
from trueodds.server.structured.shape import ReplyShape
from trueodds.server.structured.value_grammar import ValueGrammar

_BLANK_LINE = r"/\n\n?/?"
_LEAD = either(*map(lark_string, filter(None, THOUGHT_LEADS))) + "?"


def reply_grammar(
    shape: ReplyShape,
    answer: GrammarPart | None,
    schemas: Mapping[str, Json],
    parallel: bool,
    added_ids: Mapping[str, int],
) -> list[GrammarPart]:
    """`schemas` has the arguments' schema of each tool that may be called. Without an `answer`, text is free."""
    headless = shape.channels is None or shape.continued
    if answer is not None and shape.thinking == "never" and shape.calling == "never" and headless:
        return [answer]
    lark = Lark(added_ids)
    writer = _Writer(lark, shape, None if answer is None else lark.part(answer), schemas, parallel)
    return lark.finish(writer.messages(shape.channels) if shape.channels else writer.inline())


class _Writer:
    def __init__(
        self, lark: Lark, shape: ReplyShape, answer: str | None, schemas: Mapping[str, Json], parallel: bool
    ) -> None:
        self._lark, self._shape, self._answer, self._schemas, self._parallel = lark, shape, answer, schemas, parallel

    def inline(self) -> str:
        """Where markers stand in the text."""
        lark, shape, call_format = self._lark, self._shape, self._shape.call_format
        assert call_format is not None or self._answer is not None
        calls = self._blocks(call_format) if call_format and shape.calling != "never" else ""

        def body(*other_starts: str) -> str:
            choices = [self._answer] if self._answer else []
            if call_format and not self._answer and shape.calling != "only":
                starts = [*other_starts, *([r"/\s*\{/"] if calls and call_format.bare else [])]
                exceptions = (f"~({start} {ANY_TEXT})" for start in starts)
                choices.append(text := lark.terminal(" & ".join([lark.text_without(call_format.openers), *exceptions])))
                choices += [f"{lark.markup(it, before=text)} {calls}" for it in call_format.openers if calls]
            elif call_format and calls:
                choices.append(f"{_BLANK_LINE} {either(*map(lark.markup, call_format.openers))} {calls}")
            return either(*choices, *([calls] if call_format and calls and call_format.bare else []))

        if shape.thinking == "never":
            return body()
        after_thought = f"{self._thought()} {_BLANK_LINE} {body()}"
        if shape.thinking == "open":
            return after_thought
        return either(after_thought, body(f"{_LEAD} {lark_string(shape.thought.opener)}"))

    def messages(self, channels: Channels) -> str:
        """Where a thought, a text and each call are messages of their own."""
        lark, shape = self._lark, self._shape
        closer, start = shape.thought.closer, lark.markup(channels.start)
        text, closing = lark.text_without([closer]), f"({lark.markup(closer)})?"
        answers, preamble = either(*(lark.markup(GAP + it) for it in channels.answers)), GAP + channels.preamble
        header = "" if shape.continued else answers
        choices = []
        if self._answer:
            choices.append(f"{header} {self._answer} {closing}")
        elif shape.calling != "only":
            choices.append(f"{header} {either(text, lark.markup(closer, before=text))}")
        if shape.calling != "never":
            call = f"{SPACE} {self._call(channels.call_format)}"
            between = f"{lark.markup(closer)} {start}"
            calls = f"{call} ({between} {call})*" if self._parallel and not channels.one_call else call
            before = between if shape.continued else ""
            if shape.calling == "after_text":
                said = f"{lark.markup(closer, before=text)} {start}"
                before = said if shape.continued else f"({lark.markup(preamble)} {said})?"
            choices.append(f"{before} {calls} {closing}")
        if shape.thinking == "never":
            return either(*choices)
        return f"({self._thought()} {start}){'?' if shape.thinking == 'optional' else ''} {either(*choices)}"

    def _thought(self) -> str:
        lark, thought = self._lark, self._shape.thought
        rest = lark.markup(thought.closer, before=lark.text_without([thought.closer]))
        return rest if self._shape.thinking == "open" else f"{lark.markup(thought.opener, before=_LEAD)} {rest}"

    def _blocks(self, call_format: CallFormat) -> str:
        """All that follows the first opener."""
        lark, call = self._lark, self._call(call_format)
        more = f"({lark.markup(call_format.separator + GAP)} {call})*"
        calls = f"{call} {more}" if self._parallel and call_format.separator else call
        block = f"{lark.markup(GAP + call_format.begin)} {calls} {lark.markup(GAP + call_format.end + GAP)}"
        if self._parallel and not call_format.separator:
            return lark.rule(f"{block} ({either(*map(lark.markup, call_format.openers))} {block})*")
        return lark.rule(block)

    def _call(self, call_format: CallFormat) -> str:
        lark = self._lark
        if not call_format.heads:
            calls = [_call_schema(name, call_format.arguments_key, it) for name, it in self._schemas.items()]
            return lark.part(json_part({"anyOf": calls}))
        options = []
        for name, schema in self._schemas.items():
            heads = either(*(lark.markup(head, hole=lark_string(name)) for head in call_format.heads))
            if call_format.notation is None:
                options.append(f"{heads} {lark.part(json_part(schema))}")
            else:
                values = ValueGrammar(lark, call_format, schema, self._shape.tools[name])
                options.append(f"{heads} {values.arguments()}")
        return lark.rule(f"{either(*options)} {lark.markup(call_format.tail)}")


def _call_schema(name: str, arguments_key: str, parameters: Json) -> Json:
    # With an $id, the parameters stay the root that their own $refs start from. Old drafts read $id differently.
    arguments = {"$id": f"urn:tool:{name}", **{key: value for key, value in parameters.items() if key != "$schema"}}
    if json.dumps(arguments).count(str(arguments["$id"])) == 1:  # Two tools may have the same one, if it is of no use.
        arguments["$id"] = f"urn:tool:{name}"
    return {
        "type": "object",
        "properties": {"name": {"const": name}, arguments_key: arguments},
        "required": ["name", arguments_key],
        "additionalProperties": False,
    }
