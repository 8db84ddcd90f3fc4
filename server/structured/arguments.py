"""Reads a call's arguments that are not JSON, and writes them as JSON."""

import re

from pydantic_core import from_json

from trueodds.server.structured.cursor import Cursor, Reading
from trueodds.server.structured.formats import GAP, JSON, CallFormat, Fields
from trueodds.server.structured.schemas.unquoted import ParameterTypes, ValueType
from trueodds.server.structured.values import ValueReader, Write, escaped

_STRING = ValueType(frozenset({"string"}))
_NO_STRING = ValueType(ValueType().types - {"string"})
_BEGINS_NO_STRING = frozenset("{[-0123456789tfnTFN")
_MAX_OVERSHOOTS = 8  # Each quote that never closes has the rest of the reply read again.


class ArgumentsReader:
    def __init__(self, cursor: Cursor, call_format: CallFormat, types: ParameterTypes, write: Write) -> None:
        self._cursor, self._format, self._types, self._write = cursor, call_format, types, write
        self._notation = call_format.notation or JSON
        self._values = ValueReader(cursor, self._notation, write)

    def read(self) -> Reading[bool]:
        """Returns whether they are whole."""
        if (fields := self._format.fields) is None:
            return (yield from self._values.read())
        cursor, lead = self._cursor, ""
        self._write("{")
        while True:
            cursor.starved = False
            if (found := (yield from self._key(fields))) is None:
                break
            key, expected = found
            self._write(f'{lead}"{escaped(key)}": ')
            if not (yield from self._unquoted(fields, expected) if fields.end else self._values.read()):
                return False
            yield from cursor.take_spaced(fields.separator)
            lead = ", "
        closing = self._format.tail or self._format.end
        if not (yield from cursor.sees(GAP + closing)) and (cursor.cut or (yield from self._goes_on())):
            return False
        self._write("}")
        return True

    def _goes_on(self) -> Reading[bool]:
        """Whether anything but the block's end follows. Models sometimes leave a closing tag out."""
        cursor = self._cursor
        if self._format.end and (yield from cursor.sees(GAP + self._format.end)):
            return False
        yield from cursor.skip_space()
        return bool((yield from cursor.peek()))

    def _key(self, fields: Fields) -> Reading[tuple[str, ValueType] | None]:
        characters = re.compile(f"{fields.key_character}*")
        if holes := (yield from self._cursor.markup(GAP + fields.key, key=characters)):
            key = holes["$key"]
            return key, _STRING if fields.typed_key else self._types.get(key) or self._types.get(None, ValueType())
        if fields.typed_key and (holes := (yield from self._cursor.markup(GAP + fields.typed_key, key=characters))):
            return holes["$key"], _NO_STRING
        return None

    def _unquoted(self, fields: Fields, expected: ValueType) -> Reading[bool]:
        """A string, unless the schema allows something else and the text reads as that."""
        cursor, ends = self._cursor, (fields.padding + fields.end, fields.end)
        yield from cursor.take(fields.padding)
        start, text_fits = cursor.at, "string" in expected.types
        other = not text_fits or (expected.types != _STRING.types and (yield from cursor.peek()) in _BEGINS_NO_STRING)
        if other and cursor.overshoots < _MAX_OVERSHOOTS:
            written: list[str] = []
            closed = yield from ValueReader(cursor, self._notation, written.append, bare_strings=False).read()
            text, value = cursor.text[start : cursor.at], "".join(written)
            ended = closed and (yield from self._end(ends, exactly=text_fits))
            if ended and _reads_as(value, text, expected):
                self._write(value)
                return True
            if not text_fits and cursor.starved and cursor.cut:
                self._write(value)
                return False
            cursor.at, cursor.overshoots = start, cursor.overshoots + (fields.end in text)
        return (yield from self._values.text(*ends))

    def _end(self, ends: tuple[str, str], *, exactly: bool) -> Reading[bool]:
        if not exactly:
            yield from self._cursor.skip_space()
        return (yield from self._cursor.take(ends[0])) or (yield from self._cursor.take(ends[1]))


def _reads_as(value: str, text: str, expected: ValueType) -> bool:
    """Whether `text` stands for the JSON `value`, and not for itself."""
    try:
        parsed = from_json(value, allow_inf_nan=False)
    except ValueError:
        return False
    return "string" not in expected.types or (expected.has(parsed) and text not in expected.words)
