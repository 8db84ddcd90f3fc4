"""Reads a value in a model's own notation, and writes it as JSON while it arrives."""

import json
import re
from collections.abc import Callable

from trueodds.server.structured.cursor import Cursor, Reading
from trueodds.server.structured.formats import Notation

Write = Callable[[str], None]

NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
LITERALS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
# Some templates escape nothing, so their models write 'it's'. A quote that this follows does not end its string.
GOES_ON = " ?[A-Za-z0-9]"

_WORD = re.compile(r"""[^\n,:(){}\[\]<"']*""")
_INSIDE = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_ESCAPES = {"'": "'"} | {letter: f"\\{letter}" for letter in '"\\/bfnrt'}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """As it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    def __init__(self, cursor: Cursor, notation: Notation, write: Write, *, bare_strings: bool = True) -> None:
        """Without `bare_strings`, a word that has no quotes is passed on as it is, which is no JSON."""
        self._cursor, self._notation, self._write, self._bare_strings = cursor, notation, write, bare_strings

    def read(self) -> Reading[bool]:
        """Goes by quotes and brackets alone. Returns whether the value closed."""
        cursor, depth, comma = self._cursor, 0, False
        while True:
            yield from cursor.skip_space()
            character = yield from cursor.peek()
            if comma and character not in ("}", "]"):  # JSON has none after the last item.
                self._write(", ")
            if comma := bool(depth) and character == ",":
                cursor.at += 1
            elif character in ("{", "[") or (depth and character in ("}", "]", ":")):
                depth += (character in "{[") - (character in "}]")
                cursor.at += 1
                self._write(": " if character == ":" else character)
            elif not (yield from self._scalar(character)):
                return False
            if not depth:
                return True

    def text(self, *ends: str) -> Reading[bool]:
        """A string in which nothing is escaped, up to one of its `ends` and past it."""
        cursor = self._cursor
        self._write('"')
        if (yield from cursor.until(ends, self._copy, trim=False)):
            self._write('"')
            for end in ends:
                if (yield from cursor.take(end)):
                    return True
        return False

    def _scalar(self, character: str) -> Reading[bool]:
        cursor, fence = self._cursor, self._notation.fence
        if character in _INSIDE:
            return (yield from self._quoted(character))
        if fence and (yield from cursor.take(fence)):
            return (yield from self.text(fence))
        start = cursor.at
        word = (yield from cursor.unquoted_run(_WORD)).rstrip()
        after = yield from cursor.peek()
        if not word or (not after and cursor.cut):
            return False
        cursor.at = start + len(word)
        is_string = word not in LITERALS and not re.fullmatch(NUMBER, word)
        quoted = self._bare_strings and (is_string or after == ":")
        self._write(f'"{escaped(word)}"' if quoted else LITERALS.get(word, word))
        return True

    def _quoted(self, quote: str) -> Reading[bool]:
        cursor = self._cursor
        cursor.at += 1
        self._write('"')
        while True:
            yield from cursor.run(_INSIDE[quote], self._copy)
            if not (character := (yield from cursor.peek())):
                return False
            cursor.at += 1
            if character == "\\":
                yield from self._escape()
            elif self._notation.python and re.match(GOES_ON, (yield from self._ahead(2))):
                self._write(escaped(quote))
            else:
                self._write('"')
                return True

    def _escape(self) -> Reading[None]:
        cursor = self._cursor
        letter = yield from cursor.peek()
        size = _HEX_DIGITS.get(letter, 0)
        digits = (yield from self._ahead(1 + size))[1:]
        if letter in _ESCAPES:
            self._write(_ESCAPES[letter])
        elif size and re.fullmatch(f"[0-9A-Fa-f]{{{size}}}", digits) and int(digits, 16) <= 0x10FFFF:
            self._write(json.dumps(chr(int(digits, 16)))[1:-1])  # Half of a pair stays an escape.
        else:
            self._write(escaped("\\"))
            return
        cursor.at += 1 + size

    def _ahead(self, count: int) -> Reading[str]:
        cursor = self._cursor
        start = cursor.at
        while cursor.at < start + count and (yield from cursor.peek()):
            cursor.at += 1
        text, cursor.at = cursor.text[start : cursor.at], start
        return text

    def _copy(self, start: int, end: int) -> None:
        self._write(escaped(self._cursor.text[start:end]))
