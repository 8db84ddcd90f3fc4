"""Splits a reply's text into reasoning, content and tool calls. It only appends: no part is ever taken back."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from trueodds.server.structured.cursor import Cursor, Reading, Sink, discard
from trueodds.server.structured.formats import ARGUMENTS_MARKER, ID_MARKER, CallFormat
from trueodds.server.structured.shape import ReplyShape

PartKind = Literal["reasoning", "content", "call", "arguments"]

_NEWLINES = re.compile(r"\n*")
_THOUGHT_LEADS = ("", " ", "\n", "\n\n")  # Few, so that a reply of only whitespace is not held back.
_NAME = re.compile(r"[\w.:-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")  # Models mix the two up.


@dataclass(frozen=True, slots=True)
class Part:
    """More text of one kind. A "call" holds a function's whole name; the "arguments" that follow are that call's."""

    kind: PartKind
    text: str
    start: int  # Where in the reply's text it was read.


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._reading = self._reply()
        self._called = False
        self._arguments_closed = False
        self.thought_end = 0  # How much of the text so far is the thought, with its markers.

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and the last of them is whole."""
        return self._called and self._arguments_closed

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Part]:
        """The parts that `text` makes certain. With `last`, `cut` says that a limit ended the reply."""
        self._cursor.text += text
        self._cursor.ended, self._cursor.cut = last, cut
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _sink(self, kind: PartKind) -> Sink:
        return lambda start, end: self._parts.append(Part(kind, self._cursor.text[start:end], start))

    def _reply(self) -> Reading[None]:
        cursor, calling, call_format = self._cursor, self._shape.calling, self._shape.call_format
        content = discard if calling == "only" else self._sink("content")
        yield from self._thought()
        if calling == "never" or call_format is None:
            yield from cursor.rest(content)
            return
        if call_format.bare:
            yield from self._try_block(call_format, marked=False)
        if calling == "or_answer" and not self._called and not (yield from self._try_block(call_format, marked=True)):
            yield from cursor.rest(content)  # An answer may quote a marker.
            return
        while (yield from cursor.until(call_format.opener, content)):
            start = cursor.at
            if not (yield from self._try_block(call_format, marked=True)):
                # No call after all, so the marker is text.
                yield from cursor.take_spaced(call_format.opener)
                content(start, cursor.at)

    def _thought(self) -> Reading[None]:
        cursor, thinking, thought = self._cursor, self._shape.thinking, self._shape.thought
        if thinking == "never":
            return
        for lead in _THOUGHT_LEADS:
            if (yield from cursor.take(lead + thought.opener)):
                break
        else:
            if thinking == "optional":
                return
        reasoning = self._sink("reasoning")

        def think(start: int, end: int) -> None:
            reasoning(start, end)
            self.thought_end = end

        yield from cursor.run(_NEWLINES)
        if (yield from cursor.until(thought.closer, think)):
            yield from cursor.take_spaced(thought.closer)
        self.thought_end = cursor.at
        # Skips only the blank line after a thought: an answer's grammar may ask for whitespace of its own.
        yield from cursor.take("\n")
        yield from cursor.take("\n")

    def _try_block(self, call_format: CallFormat, *, marked: bool) -> Reading[bool]:
        """Reads a block of calls, or what a limit left of one. What is not a call stays unread."""
        cursor = self._cursor
        start, cursor.starved, found = cursor.at, False, False
        opened = not marked or (yield from cursor.take_spaced(call_format.opener))
        if opened and (not call_format.begin or (yield from cursor.take_spaced(call_format.begin))):
            while (yield from self._call(call_format, marked)):
                start, found = cursor.at, True
                if not (call_format.separator and (yield from cursor.take_spaced(call_format.separator))):
                    yield from self._close_block(call_format)
                    return True
        if cursor.starved and (cursor.cut or (marked and opened)):
            cursor.at = len(cursor.text)
            return True
        cursor.at = start
        return found

    def _close_block(self, call_format: CallFormat) -> Reading[None]:
        cursor = self._cursor
        if call_format.end:
            yield from cursor.take_spaced(call_format.end)
        if cursor.starved:  # What is left can only be the start of the closing markup.
            cursor.at = len(cursor.text)
        yield from cursor.skip_space()

    def _call(self, call_format: CallFormat, marked: bool) -> Reading[bool]:
        """Returns whether it got as far as a name. From there on, whatever follows is that call's."""
        yield from self._cursor.skip_space()
        if call_format.arguments_key is None:
            return (yield from self._named_call())
        return (yield from self._object_call(marked))

    def _named_call(self) -> Reading[bool]:
        cursor = self._cursor
        start = cursor.at
        name = yield from cursor.run(_NAME)
        if (yield from cursor.take(ID_MARKER)):
            yield from cursor.run(_NAME)
        if not name or not ((yield from cursor.take(ARGUMENTS_MARKER)) or (yield from cursor.peek()) == "{"):
            return False
        self._begin_call(name, start)
        yield from self._arguments()
        return True

    def _object_call(self, marked: bool) -> Reading[bool]:
        """With no marker before it, an object is a call only if it begins by naming one of the tools."""
        cursor = self._cursor
        named = False
        arguments_at: int | None = None
        more = yield from cursor.take("{")
        while more and (key := (yield from self._string())) is not None and (yield from cursor.take_spaced(":")):
            yield from cursor.skip_space()
            start = cursor.at
            if key == "name" and not named:
                name = yield from self._string()
                if not name or not (marked or name in self._shape.tool_names):
                    return False
                named = True
                self._begin_call(name, start)
                if arguments_at is not None:  # They came first, and had to wait for the name.
                    resume, cursor.at = cursor.at, arguments_at
                    yield from self._arguments()
                    cursor.at = resume
            elif not (marked or named or key == "type"):
                return False
            elif key in _ARGUMENT_KEYS and arguments_at is None:
                arguments_at = start
                yield from self._arguments() if named else cursor.json_value()
            else:
                yield from cursor.json_value()
            more = yield from cursor.take_spaced(",")
        if named and (yield from cursor.take_spaced("}")) and arguments_at is None:
            self._parts.append(Part("arguments", "{}", cursor.at))
            self._arguments_closed = True
        return named

    def _begin_call(self, name: str, start: int) -> None:
        self._parts.append(Part("call", name, start))
        self._called, self._arguments_closed = True, False

    def _arguments(self) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        start = cursor.at
        if (yield from cursor.peek()) != '"':
            self._arguments_closed = yield from cursor.json_value(self._sink("arguments"))
        elif (quoted := (yield from self._string())) is not None:  # JSON inside a string, as on the wire.
            self._parts.append(Part("arguments", quoted or "{}", start))
            self._arguments_closed = True

    def _string(self) -> Reading[str | None]:
        """The value of the JSON string that comes next, if one does."""
        cursor = self._cursor
        yield from cursor.skip_space()
        start = cursor.at
        if (yield from cursor.peek()) != '"' or not (yield from cursor.json_value()):
            return None
        try:
            value: str = json.loads(cursor.text[start : cursor.at], strict=False)
        except ValueError:
            return None
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # An escape may be half a pair.
