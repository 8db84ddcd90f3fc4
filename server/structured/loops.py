"""Rewrites that keep a grammar's language, and turn its common forms of free text into one lexeme.

Left as they are, both forms can cut a text anywhere, and a parser would keep every way in which it did.
"""

from collections.abc import Container

from trueodds.server.structured.symbols import Symbol


def loop_tail_recursion(rule: Symbol) -> None:
    """`r ::= a r | b` becomes `r ::= a* b`."""
    again, ends = _tails(rule.parts[0], rule)
    if again and ends:
        rule.parts = [Symbol([_any_number(_one_of(again)), _one_of(ends)])]


def loop_head_recursion(rule: Symbol) -> None:
    """`r ::= r a | b` becomes `r ::= b a*`."""
    options = rule.parts[0].parts if rule.parts[0].one_of else []
    again = [Symbol(each.parts[1:]) for each in options if each.parts[:1] == [rule]]
    starts = [each for each in options if each.parts[:1] != [rule]]
    if again and starts:
        rule.parts = [Symbol([_one_of(starts), _any_number(_one_of(again))])]


def gather_runs(loop: Symbol, regular: Container[Symbol]) -> None:
    """`(text | tree)*` becomes `text* (tree text*)*`, in which no run of text follows another."""
    if loop.most is not None or loop.least > 1 or loop in regular:
        return
    options = _options(loop.parts[0], regular)
    texts, trees = [each for each in options if each in regular], [each for each in options if each not in regular]
    if texts and trees:
        text = _one_of(texts)
        tree_and_run = Symbol([_one_of(trees), _any_number(text)])
        start = _one_of([Symbol([text], least=loop.least, most=None), tree_and_run])
        loop.parts, loop.least, loop.most = [start, _any_number(tree_and_run)], 1, 1


def _tails(symbol: Symbol, rule: Symbol) -> tuple[list[Symbol], list[Symbol]]:
    """What comes before `rule` where that ends `symbol`, and the other ways to match `symbol`."""
    if symbol is rule:
        return [Symbol()], []
    if symbol.named or symbol.most != 1 or not symbol.parts:
        return [], [symbol]
    before, last = ([], symbol.parts) if symbol.one_of else (symbol.parts[:-1], symbol.parts[-1:])
    again: list[Symbol] = []
    ends = [Symbol()] if symbol.least == 0 else []
    for own_again, own_ends in (_tails(each, rule) for each in last):
        again += own_again
        ends += own_ends
    if not again:
        return [], [symbol]
    return [Symbol([*before, _one_of(again)])], [Symbol([*before, _one_of(ends)])] if ends else []


def _options(choice: Symbol, regular: Container[Symbol]) -> list[Symbol]:
    """The alternatives of `choice`, through any rules and groups that only choose."""
    found, seen, options = [choice], {choice}, []
    for symbol in found:
        if symbol not in regular and symbol.least == symbol.most == 1 and (symbol.one_of or len(symbol.parts) == 1):
            found += [part for part in dict.fromkeys(symbol.parts) if part not in seen]
            seen.update(symbol.parts)
        else:
            options.append(symbol)
    return options


def _one_of(options: list[Symbol]) -> Symbol:
    return options[0] if len(options) == 1 else Symbol(options, one_of=True)


def _any_number(symbol: Symbol) -> Symbol:
    return Symbol([symbol], least=0, most=None)
