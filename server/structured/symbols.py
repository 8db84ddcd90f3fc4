"""A grammar as a graph of symbols, and what GBNF's reader and Lark's have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from trueodds.server.structured.parts import Refused

Times = tuple[int, int | None]  # The least and the most.
REPEATS: dict[str, Times] = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(eq=False)
class Symbol:
    """One character of `characters`, a regex class. Or else its `parts`, `least` to `most` times over."""

    parts: list["Symbol"] = field(default_factory=list)
    one_of: bool = False  # One of the parts, in place of all in turn.
    least: int = 1
    most: int | None = 1
    characters: str = ""
    named: bool = False  # A rule, whose one part is its body.


class RuleReader(ABC):
    """Reads a grammar's tokens in turn. Each has a group `token`, which is empty at the text's end."""

    def __init__(self, text: str, tokens: Iterator[re.Match[str]]) -> None:
        self._text, self._tokens = text, tokens
        self._next = next(tokens)
        self._rules: dict[str, Symbol] = {}

    @abstractmethod
    def _item(self) -> Symbol | None:
        """Reads up to the next item's last token. None if no item comes."""

    @abstractmethod
    def _times(self) -> Times | None:
        """What the next token says, if it is a repetition."""

    def _group(self, parts: list[Symbol], *, one_of: bool = False) -> Symbol:
        return Symbol(parts, one_of)

    def _alternatives(self) -> Symbol:
        options = [self._sequence()]
        while self._next["token"] == "|":
            self._take()
            options.append(self._sequence())
        return self._group(options, one_of=True)

    def _sequence(self) -> Symbol:
        parts: list[Symbol] = []
        while True:
            if parts and (times := self._times()):
                least, most = times
                if most is not None and most < least:
                    self._fail("a repetition ends before it begins")
                parts[-1] = Symbol([parts[-1]], least=least, most=most) if most != 0 else Symbol()
            elif part := self._item():
                parts.append(part)
            else:
                return self._group(parts)
            self._take()

    def _check_rules(self) -> None:
        for name, rule in self._rules.items():
            if not rule.parts:
                raise Refused(f"the rule {name} is missing")

    def _rule(self, name: str) -> Symbol:
        return self._rules.setdefault(name, Symbol(named=True))

    def _take(self) -> re.Match[str]:
        taken, self._next = self._next, next(self._tokens, self._next)
        return taken

    def _fail(self, cause: str) -> NoReturn:
        at = self._next.start("token")
        line = self._text.count("\n", 0, at) + 1
        raise Refused(f"{cause} at line {line}, {self._text[at : at + 20]!r}")
