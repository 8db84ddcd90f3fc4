"""Reads text that is still arriving.

Each method is a generator that yields whenever it needs more text to decide. So a parser built from them is
straight-line code, and cannot tell where the chunks broke.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from trueodds.server.structured.formats import GAP, segments

T = TypeVar("T")
Reading = Generator[None, None, T]
# Called with the start and end of each span of the text, as soon as that span is certain.
Sink = Callable[[int, int], None]

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.:-]*")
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
        self.unquoted = False  # It waits inside a value, and outside any string.
        self.overshoots = 0  # How often a reading has gone back over markup that it had taken for part of a value.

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
        return (yield from self.markup(GAP + literal)) is not None

    def markup(self, *forms: str, key: re.Pattern[str] = _NAME) -> Reading[dict[str, str] | None]:
        """Moves past the first of the `forms` that comes next, and returns what its holes held."""
        start = self.at
        for form in forms:
            holes = {}
            for segment in segments(form):
                if segment == GAP:
                    yield from self.skip_space()
                elif segment.startswith("$"):
                    holes[segment] = yield from self.run(key if segment == "$key" else _NAME)
                    if not holes[segment]:
                        break
                elif not (yield from self.take(segment)):
                    break
            else:
                return holes
            self.at = start
        return None

    def sees(self, *forms: str, key: re.Pattern[str] = _NAME) -> Reading[bool]:
        """As `markup`, but it stays where it is."""
        start = self.at
        found = yield from self.markup(*forms, key=key)
        self.at = start
        return found is not None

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

    def unquoted_run(self, characters: re.Pattern[str], sink: Sink = discard) -> Reading[str]:
        self.unquoted = True
        text = yield from self.run(characters, sink)
        self.unquoted = False
        return text

    def rest(self, sink: Sink) -> Reading[None]:
        self._advance(len(self.text), sink)
        while (yield from self._more()):
            self._advance(len(self.text), sink)

    def until(self, markers: Sequence[str], sink: Sink, *, trim: bool = True) -> Reading[bool]:
        """Moves up to one of the `markers`, or else to the end. Returns whether one came.

        With `trim`, it stops at the whitespace before the marker.
        """

        def advance(end: int) -> None:
            self._advance(self.at + len(self.text[self.at : end].rstrip()) if trim else end, sink)

        while not (found := [at for marker in markers if (at := self.text.find(marker, self.at)) >= 0]):
            begun = max(self._begun(marker) for marker in markers)
            advance(len(self.text) - begun)
            if not (yield from self._more()):
                # A marker that a limit cut short is dropped. Its first character alone stays text.
                self._advance(len(self.text), discard if self.cut and begun > 1 else sink)
                return False
        advance(min(found))
        return True

    def json_value(self, sink: Sink = discard) -> Reading[bool]:
        """Moves past a JSON value, going by its quotes and brackets alone. Returns whether it closed."""
        if (yield from self.peek()) not in ('"', "{", "["):
            return bool((yield from self.unquoted_run(_SCALAR, sink)))
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<"):
            self._advance(self.at + 1, sink)
            if character != '"':
                depth += 1 if character in "{[" else -1
            elif not (yield from self._rest_of_string(sink)):
                return False
            if depth == 0:
                return True
            yield from self.unquoted_run(_BETWEEN_BRACKETS, sink)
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

    def _begun(self, marker: str) -> int:
        """How much of `marker` the text ends in."""
        return next(size for size in range(len(marker) - 1, -1, -1) if self.text.endswith(marker[:size], self.at))
