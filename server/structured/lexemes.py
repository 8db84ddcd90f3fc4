"""Writes a grammar of characters as Lark, so that llguidance's lexer changes nothing of its language.

The lexer is greedy and never backs up: with `word: /[a-z]+/`, `word "s"` could never end. Lexemes of one character are
always right, but a mask inside free text then takes a hundred times as long. So each part without recursion begins as
one lexeme, and is split only if it could read on past the end of a lexeme into a character that may follow that one.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from itertools import groupby

from llguidance import LLMatcher, LLTokenizer

from trueodds.server.structured.loops import gather_runs, loop_tail_recursion
from trueodds.server.structured.symbols import Symbol


def to_lark(root: Symbol) -> str:
    grammar = _Grammar(root)
    while greedy := grammar.greedy_lexemes():
        grammar.lexemes -= greedy
    return grammar.lark()


class _Grammar:
    """A set of characters is an int here, with the bit of each one-character symbol's number."""

    def __init__(self, root: Symbol) -> None:
        self._root = root
        self._rewrite()
        self._numbers = {symbol: number for number, symbol in enumerate(_below(root))}
        self._characters = [symbol for symbol in self._numbers if symbol.characters]
        self._regular = _regular(root)
        self.lexemes = set(self._regular)  # Those that are one lexeme wherever a rule names them.
        self._nullable = _fixed_point(root, _is_nullable)
        self._first = _fixed_point(root, self._first_characters)

    def lark(self) -> str:
        rules = [symbol for symbol in self._in_use() if symbol not in self.lexemes]
        lines = [f"{self._name(symbol)}: {_expansion(symbol, self._name)}" for symbol in rules]
        return "\n".join([f"start: {self._name(self._root)}", *lines, self._terminals()])

    def greedy_lexemes(self) -> set[Symbol]:
        """Those that match a text which begins with a whole lexeme and a character that may follow it."""
        used = [symbol for symbol in self._in_use() if symbol in self.lexemes]
        long, follow = [symbol for symbol in used if not symbol.characters], self._follow()
        ends = [f"({self._terminal(each)} & /(?s:.+)/) {self._any_of(follow[each])}" for each in used if follow[each]]
        if not (long and ends):
            return set()
        # llguidance allows a case's label only if some text can come after it.
        cases = [f'"{self._numbers[each]};" ({self._terminal(each)} & PAST_AN_END)' for each in long]
        question = f'start: CASE\nCASE: "none" | {" | ".join(cases)}\nPAST_AN_END: ({" | ".join(ends)}) /(?s:.*)/'
        matcher = LLMatcher(LLTokenizer("byte"), f"{question}\n{self._terminals()}", log_level=0)

        def can_match(label: bytes) -> bool:
            return matcher.validate_tokens(list(label)) == len(label) or matcher.is_error()

        return {each for each in long if can_match(b"%d;" % self._numbers[each])}

    def _rewrite(self) -> None:
        for rule in _below(self._root):
            if rule.named:
                loop_tail_recursion(rule)
        regular = _regular(self._root)
        for symbol in _below(self._root):
            gather_runs(symbol, regular)
        self._join_neighbours()

    def _join_neighbours(self) -> None:
        """Makes `quote text quote` one lexeme in a recursive rule too: alone, `text` would read on past most ends."""
        regular = _regular(self._root)
        for symbol in _below(self._root):
            if symbol not in regular and not symbol.one_of:
                runs = [(joined, list(run)) for joined, run in groupby(symbol.parts, regular.__contains__)]
                symbol.parts = [each for joined, run in runs for each in ([Symbol(run)] if joined and run[1:] else run)]

    def _in_use(self) -> list[Symbol]:
        return _below(self._root, self.lexemes)

    def _first_characters(self, symbol: Symbol, first: dict[Symbol, int]) -> int:
        found = 1 << self._numbers[symbol] if symbol.characters else 0
        for part in symbol.parts:
            found |= first[part]
            if not (symbol.one_of or self._nullable[part]):
                break
        return found

    def _follow(self) -> dict[Symbol, int]:
        follow: dict[Symbol, int] = defaultdict(int)
        waiting = self._in_use()
        while waiting:
            if (symbol := waiting.pop()) not in self.lexemes:
                for part, after in self._after_each_part(symbol, follow[symbol]):
                    if after & ~follow[part]:
                        follow[part] |= after
                        waiting.append(part)
        return follow

    def _after_each_part(self, symbol: Symbol, after: int) -> Iterator[tuple[Symbol, int]]:
        if symbol.most != 1:
            after |= self._first[symbol]
        for part in reversed(symbol.parts):
            yield part, after
            if not symbol.one_of:
                after = self._first[part] | (after if self._nullable[part] else 0)

    def _any_of(self, characters: int) -> str:
        names = (self._terminal(each) for each in self._characters if characters & self._first[each])
        return f"({' | '.join(names)})"

    def _terminals(self) -> str:
        return "\n".join(f"{self._terminal(each)}: {_expansion(each, self._terminal)}" for each in self._regular)

    def _terminal(self, symbol: Symbol) -> str:
        return f"T{self._numbers[symbol]}"

    def _name(self, symbol: Symbol) -> str:
        return self._terminal(symbol) if symbol in self.lexemes else f"r{self._numbers[symbol]}"


def _expansion(symbol: Symbol, name: Callable[[Symbol], str]) -> str:
    if symbol.characters:
        return f"/{symbol.characters}/"
    parts = (" | " if symbol.one_of else " ").join(map(name, symbol.parts)) or '""'
    return parts if symbol.least == symbol.most == 1 else f"{parts}{{{symbol.least},{symbol.most or ''}}}"


def _below(root: Symbol, leaves: Container[Symbol] = ()) -> list[Symbol]:
    """`root` and all that it leads to, short of the parts of `leaves`."""
    found, seen = [root], {root}
    for symbol in found:
        fresh = [] if symbol in leaves else [part for part in dict.fromkeys(symbol.parts) if part not in seen]
        found += fresh
        seen.update(fresh)
    return found


def _regular(root: Symbol) -> dict[Symbol, int]:
    """The symbols that lead to no recursion."""
    values = _fixed_point(root, lambda symbol, regular: all(regular[part] for part in symbol.parts))
    return {symbol: value for symbol, value in values.items() if value}


def _is_nullable(symbol: Symbol, nullable: dict[Symbol, int]) -> int:
    parts = (nullable[part] for part in symbol.parts)
    return not symbol.characters and (symbol.least == 0 or (any if symbol.one_of else all)(parts))


def _fixed_point(root: Symbol, rule: Callable[[Symbol, dict[Symbol, int]], int]) -> dict[Symbol, int]:
    """Each symbol's least value under `rule`, which derives it from those of its parts."""
    values = dict.fromkeys(reversed(_below(root)), 0)
    changed = True
    while changed:
        changed = False
        for symbol, old in values.items():
            values[symbol] = rule(symbol, values)
            changed |= values[symbol] != old
    return values
