"""RMS norm and layer norm: as an operation, and as the pieces that matmul and rotary fuse."""

import math
from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, address, decode
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.simd import Pointer, Vector, at, fma, gather, load_first, reduce_sum, splat, store_first
from trueodds.ops.cpu.target import LANES, SUM_LANES
from trueodds.ops.cpu.workers import for_each
from trueodds.ops.protocol import Norm


class NormFields(NamedTuple):
    weight: Floats  # None for no norm at all.
    bias: Floats
    eps: float
    centered: int


def norm_fields(norm: Norm | None, width: int) -> NormFields:
    if norm is None:
        return NormFields(None, None, 0, 0)
    if any(part is not None and part.shape != (width,) for part in (norm.weight, norm.bias)):
        raise ValueError(f"Expected a norm of width {width}, not {list(norm.weight.shape)}.")
    return NormFields(norm.weight, norm.bias, norm.eps, norm.centered)


@native
def moments(x: Pointer, width: int, norm: NormFields) -> tuple[np.float32, np.float32]:
    """What `normed` subtracts from the row x, and what it then multiplies by."""
    mean = np.float32(0)
    if not address(norm.weight):
        return mean, mean
    if norm.centered:
        mean = np.float32(row_sum(x, width, mean, False) / width)
    return mean, np.float32(1 / math.sqrt(row_sum(x, width, mean, True) / width + norm.eps))


@inline
def row_sum(x: Pointer, width: int, mean: np.float32, squared: bool) -> np.float32:
    """Of x - mean, or of its squares."""
    total = splat(np.float32(0))
    for lane in range(0, SUM_LANES, LANES):
        part = splat(np.float32(0))
        for column in range(lane, width, SUM_LANES):
            centered = load_first(x, column, width - column, mean) - mean
            part = fma(centered, centered, part) if squared else part + centered
        total += part
    return np.float32(reduce_sum(total))


@inline
def normed(x: Pointer, column: int, width: int, norm: NormFields, mean: np.float32, factor: np.float32) -> Vector:
    """A vector of the normed row, with zeros past its end."""
    left = width - column
    values = load_first(x, column, left, mean)
    if address(norm.weight):
        values = (values - mean) * factor * load_first(norm.weight, column, left, 0.0)
        if address(norm.bias):
            values += load_first(norm.bias, column, left, 0.0)
    return values


@inline
def normed_at(x: Pointer, columns: Vector, norm: NormFields, mean: np.float32, factor: np.float32) -> Vector:
    """As `normed`, of any columns."""
    values = gather(x, columns)
    if address(norm.weight):
        values = (values - mean) * factor * gather(norm.weight, columns)
        if address(norm.bias):
            values += gather(norm.bias, columns)
    return values


class NormCall(NamedTuple):
    x: Floats
    residual: Floats
    out: Floats
    width: int
    norm: NormFields


def run_norm(arguments: int, tokens: int, team: int) -> int:
    for_each(team, tokens, _norm_token, (arguments,))
    return 0


@native
def _norm_token(token: int, thread: int, arguments: int) -> None:
    call = decode(arguments, NormCall)
    width, first = call.width, token * call.width
    mean, factor = moments(at(call.x, first), width, call.norm)
    for column in range(0, width, LANES):
        values = normed(at(call.x, first), column, width, call.norm, mean, factor)
        if address(call.residual):
            values += load_first(call.residual, first + column, width - column, 0.0)
        store_first(call.out, first + column, width - column, values)
