"""Reads llama.cpp's GBNF into a graph of symbols. llguidance's reader takes `.` and some escapes otherwise."""

import re
from functools import cache

from trueodds.server.structured.symbols import REPEATS, RuleReader, Symbol, Times

_GAP = r"(?:\s|\#[^\r\n]*)*+"
_RULE = re.compile(rf"{_GAP}([\w-]+)[ \t]*::=")
_TOKEN = re.compile(
    rf"""{_GAP}(?P<token>
        "(?P<text>(?:\\.|[^"\\])*+)"
      | \[(?P<negated>\^?+)(?P<ranges>(?:\\.|[^\]\\])*+)\]
      | \{{{_GAP}(?P<least>[0-9]+){_GAP}(?:(?P<comma>,){_GAP}(?P<most>[0-9]*){_GAP})?\}}
      | (?P<name>[\w-]+)(?P<defines>[ \t]*::=)?
      | .?
    )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {same: same for same in '\\"[]-'}
_UNICODE = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # No text holds a surrogate.


def is_gbnf(text: str) -> bool:
    return _RULE.match(text) is not None


def read_gbnf(text: str) -> Symbol:
    """The rule `root`. Raises Refused, with the line at fault."""
    return _Reader(text).root()


class _Reader(RuleReader):
    def __init__(self, text: str) -> None:
        super().__init__(text, _TOKEN.finditer(text))
        # Equal texts share a symbol, so that a long list of words stays small.
        self._class = cache(self._new_class)
        self._literal = cache(self._spell)

    def root(self) -> Symbol:
        root = self._rule("root")
        while self._next["defines"]:
            rule = self._rule(self._take()["name"])
            rule.parts = [self._alternatives()]
        if self._next["token"]:
            self._fail("a token in GBNF needs Lark" if self._next["token"] in "<!" else "it is not GBNF")
        self._check_rules()
        return root

    def _group(self, parts: list[Symbol], *, one_of: bool = False) -> Symbol:
        return parts[0] if len(parts) == 1 else Symbol(parts, one_of)

    def _times(self) -> Times | None:
        token = self._next
        if token["least"] is None:
            return REPEATS.get(token["token"])
        least = int(token["least"])
        return least, int(token["most"]) if token["most"] else None if token["comma"] else least

    def _item(self) -> Symbol | None:
        token = self._next
        if token["text"] is not None:
            return self._literal(token["text"])
        if token["ranges"] is not None:
            ranges = [(self._code(low), self._code(high or low)) for low, high in _RANGE.findall(token["ranges"])]
            return self._class(tuple(ranges), token["negated"])
        if token["name"] and not token["defines"]:
            return self._rule(token["name"])
        if token["token"] == ".":
            return self._class(_UNICODE)
        if token["token"] != "(":
            return None
        self._take()
        group = self._alternatives()
        if self._next["token"] != ")":
            self._fail("a ) is missing")
        return group

    def _spell(self, text: str) -> Symbol:
        spelled = "".join(chr(self._code(each)) for each in re.findall(_CHARACTER, text, re.DOTALL))
        codes = map(ord, spelled.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))  # Joins pairs.
        return self._group([self._class(((code, code),)) for code in codes])

    def _new_class(self, ranges: tuple[tuple[int, int], ...], negated: str = "") -> Symbol:
        real = [(max(low, first), min(high, last)) for low, high in ranges for first, last in _UNICODE]
        spelled = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in real if low <= high)
        if not spelled:
            return self._class(_UNICODE) if negated else self._fail("no character can match")
        return Symbol(characters=f"[{negated}{spelled}]")

    def _code(self, character: str) -> int:
        if len(character) > 2:
            return int(character[2:], 16)
        if len(character) == 2 and character[1] not in _ESCAPES:
            self._fail(f"{character} is no escape")
        return ord(_ESCAPES[character[1]] if len(character) == 2 else character)
