"""Reads text that is still arriving.

Each method is a generator that yields whenever it needs more text to decide. So a parser built from them is
straight-line code, and cannot tell where the chunks broke.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
# Called with the start and end of each span of the text, as soon as that span is certain.
Sink = Callable[[int, int], None]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_INSIDE_STRING = re.compile(r'[^"\\]*')
# "<" is no part of JSON: it is the closing marker of a call whose braces do not balance.
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')


def discard(start: int, end: int) -> None:
    """The sink for text that is only passed over."""


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False  # No more text will come.
        self.cut = False  # It ended at a limit, not by the model's choice.
        self.starved = False  # Some reading wanted text beyond the end.

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text):
            if not (yield from self._more()):
                return ""
        return self.text[self.at]

    def take(self, literal: str) -> Reading[bool]:
        """Moves past `literal` if it comes next."""
        while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
            if not (literal.startswith(ahead) and (yield from self._more())):
                return False
        self.at += len(literal)
        return True

    def take_spaced(self, literal: str) -> Reading[bool]:
        """As `take`, but whitespace may come first."""
        start = self.at
        yield from self.skip_space()
        if (yield from self.take(literal)):
            return True
        self.at = start
        return False

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACE)

    def run(self, characters: re.Pattern[str], sink: Sink = discard) -> Reading[str]:
        """Moves past a run of one class of characters, and returns it."""
        start = self.at
        while True:
            found = characters.match(self.text, self.at)
            self._advance(found.end() if found else self.at, sink)
            if self.at < len(self.text) or not (yield from self._more()):
                return self.text[start : self.at]

    def rest(self, sink: Sink) -> Reading[None]:
        self._advance(len(self.text), sink)
        while (yield from self._more()):
            self._advance(len(self.text), sink)

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Moves up to `marker` and the whitespace before it, or else to the end. Returns whether it came."""
        while (found := self.text.find(marker, self.at)) < 0:
            begun = next(size for size in range(len(marker) - 1, -1, -1) if self.text.endswith(marker[:size], self.at))
            self._advance_to_space_before(len(self.text) - begun, sink)
            if not (yield from self._more()):
                # A marker that a limit cut short is dropped. Its first character alone stays text.
                self._advance(len(self.text), discard if self.cut and begun > 1 else sink)
                return False
        self._advance_to_space_before(found, sink)
        return True

    def json_value(self, sink: Sink = discard) -> Reading[bool]:
        """Moves past a JSON value, going by its quotes and brackets alone. Returns whether it closed."""
        if (yield from self.peek()) not in ('"', "{", "["):
            return bool((yield from self.run(_SCALAR, sink)))
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<"):
            self._advance(self.at + 1, sink)
            if character != '"':
                depth += 1 if character in "{[" else -1
            elif not (yield from self._rest_of_string(sink)):
                return False
            if depth == 0:
                return True
            yield from self.run(_BETWEEN_BRACKETS, sink)
        return False

    def _rest_of_string(self, sink: Sink) -> Reading[bool]:
        while True:
            yield from self.run(_INSIDE_STRING, sink)
            if not (character := (yield from self.peek())):
                return False
            self._advance(self.at + 1, sink)
            if character == '"':
                return True
            if (yield from self.peek()):
                self._advance(self.at + 1, sink)

    def _more(self) -> Reading[bool]:
        if self.ended:
            self.starved = True
            return False
        yield
        return True

    def _advance(self, end: int, sink: Sink) -> None:
        if end > self.at:
            sink(self.at, end)
            self.at = end

    def _advance_to_space_before(self, end: int, sink: Sink) -> None:
        self._advance(self.at + len(self.text[self.at : end].rstrip()), sink)
