"""out = residual + x * factor, for gates and multipliers."""

from typing import NamedTuple

from trueodds.ops.cpu.calls import Floats, address, decode
from trueodds.ops.cpu.jit import native
from trueodds.ops.cpu.simd import load_first, splat, store_first
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.workers import for_each


class MultiplyCall(NamedTuple):
    x: Floats
    residual: Floats
    out: Floats
    width: int
    factors: Floats
    factor_width: int  # `width`, 1, or 0 for the constant.
    constant: float


def run_multiply(arguments: int, tokens: int, team: int) -> int:
    for_each(team, tokens, _multiply_token, (arguments,))
    return 0


@native
def _multiply_token(token: int, thread: int, arguments: int) -> None:
    call = decode(arguments, MultiplyCall)
    factor, end = splat(call.factors[token] if call.factor_width == 1 else call.constant), (token + 1) * call.width
    for index in range(token * call.width, end, LANES):
        if call.factor_width > 1:
            factor = load_first(call.factors, index, end - index, 0.0)
        values = load_first(call.x, index, end - index, 0.0) * factor
        if address(call.residual):
            values += load_first(call.residual, index, end - index, 0.0)
        store_first(call.out, index, end - index, values)
