"""The grammar of an object's members in any order: a Lark rule whose parameter has a bit for each that has come."""

from trueodds.server.structured.lark import Lark, either

_BITS = 64


def any_order(lark: Lark, separator: str, required: list[str], optional: list[str], others: str | None) -> str:
    """Each of `required` once, each of `optional` at most once, and any number of `others`.

    Past the parameter's bits, required members share the last one and keep their order, and optional ones may repeat.
    """
    if len(required) > _BITS:
        required = [*required[: _BITS - 1], f" {separator} ".join(required[_BITS - 1 :])]
    members = required + optional
    tracked, repeating = list(map(lark.rule, members[:_BITS])), members[_BITS:] + ([others] if others else [])
    first, rest = lark.new_name(), lark.new_name()
    loose = lark.rule(either(*repeating)) if repeating else ""
    more = loose and lark.rule(f"({separator} {loose})*")

    starts = [f"{member} {more} {rest}::{1 << bit:#x}" for bit, member in enumerate(tracked)]
    if loose:
        starts.append(f"{loose} {more} {rest}::0x0" if tracked else f"{loose} {more}")
    lark.define(first, *starts, *([] if required else ['""']))
    steps = (
        f"{lark.rule(f'{separator} {member}')} {more} {rest}::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(tracked)
    )
    if tracked:
        lark.define(f"{rest}::_", *steps, f'"" %if is_ones([0:{len(required)}])' if required else '""')
    return first
