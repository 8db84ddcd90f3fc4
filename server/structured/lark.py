"""Writes a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby

from trueodds.server.structured.formats import GAP, segments
from trueodds.server.structured.parts import GrammarPart, lark_part
from trueodds.server.text.patterns import any_of

SPACE = r"/[ \n]/?"
ANY_TEXT = "/(?s:.*)/"


def lark_string(text: str) -> str:
    # Lark's strings are JSON's, but may not hold a bare DEL.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(*options: str) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


class Lark:
    """Collects the rules, terminals and parts that its methods' expressions refer to."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        """Markup is written with these tokens wherever it spells one."""
        self._added_ids = added_ids
        self._tokens = re.compile(f"({any_of(added_ids)})")
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}
        self._parts: dict[str, GrammarPart] = {}
        self._names = 0

    def finish(self, start: str) -> list[GrammarPart]:
        terminals = (f"{name}: {expression}" for expression, name in self._terminals.items())
        return [lark_part("\n".join([f"start: {start}", *self._lines, *terminals])), *self._parts.values()]

    def new_name(self) -> str:
        self._names += 1
        return f"rule{self._names}"

    def define(self, name: str, *options: str) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(options))

    def rule(self, expression: str) -> str:
        self.define(name := self.new_name(), expression)
        return name

    def part(self, part: GrammarPart) -> str:
        return "@" + str(self._parts.setdefault(json.dumps(part), {**part, "name": f"part{len(self._parts)}"})["name"])

    def terminal(self, expression: str) -> str:
        return self._terminals.setdefault(expression, f"TERMINAL{len(self._terminals)}")

    def markup(self, markup: str, *, before: str = "", after: str = "", hole: str = "") -> str:
        """With the terminal `hole` in its holes. `before` and `after` are terminals that join its lexemes.

        Neighbours are one lexeme, because the lexer never gives back the start of a marker that it has read as text.
        """
        pieces = [before]
        for segment in segments(markup):
            if segment == GAP or segment.startswith("$"):
                pieces.append(SPACE if segment == GAP else hole)
            else:
                pieces += [self._literal(text) for text in self._tokens.split(segment) if text]
        runs = groupby(filter(None, [*pieces, after]), lambda piece: piece == SPACE or piece.startswith("<["))
        return " ".join(" ".join(run) if apart else self.terminal(" ".join(run)) for apart, run in runs)

    def text_without(self, markers: Sequence[str]) -> str:
        """Not even spelled in ordinary tokens: the parser could not tell that from a marker's own token."""
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {either(*map(lark_string, markers))} {ANY_TEXT})")

    def _literal(self, text: str) -> str:
        return f"<[{self._added_ids[text]}]>" if text in self._added_ids else lark_string(text)
