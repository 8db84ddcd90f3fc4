"""Rows by index: of a packed table, and of activations."""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, Integers, address, decode, on_stack
from trueodds.ops.cpu.formats import PANEL
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.routines import run_routine
from trueodds.ops.cpu.simd import Pointer, at, load_first, store_first
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.weights import LONGEST_CHUNK, PackedWeight
from trueodds.ops.cpu.workers import for_each


@inline
def _all_below(indices: Pointer, count: int, limit: int) -> bool:
    inside = True
    for index in range(count):
        inside &= 0 <= indices[index] < limit
    return inside


class EmbedCall(NamedTuple):
    ids: Integers
    residual: Floats
    out: Floats
    scale: float
    reader: int
    table: PackedWeight


def run_embed(arguments: int, tokens: int, team: int) -> int:
    call = decode(arguments, EmbedCall)
    if not _all_below(call.ids, tokens, call.table.outputs):
        return 1
    for_each(team, tokens, _embed_token, (arguments,))
    return 0


@native
def _embed_token(token: int, thread: int, arguments: int) -> None:
    call = decode(arguments, EmbedCall)
    table, weights = call.table, on_stack(LONGEST_CHUNK, np.float32)
    panel, lane = call.ids[token] // PANEL, call.ids[token] % PANEL
    for chunk in range(table.chunks):
        source = at(table.data, (panel * table.chunks + chunk) * table.chunk_bytes)
        run_routine(call.reader, (address(source), lane, address(weights)))
        first = chunk * table.chunk
        for column in range(first, min(first + table.chunk, table.inputs)):
            place = token * table.inputs + (table.order[column] if address(table.order) else column)
            value = weights[column - first] * call.scale
            call.out[place] = value + call.residual[place] if address(call.residual) else value


class TakeCall(NamedTuple):
    x: Floats
    index_: Integers
    out: Floats
    x_rows: int
    width: int


def run_take(arguments: int, tokens: int, team: int) -> int:
    call = decode(arguments, TakeCall)
    if not _all_below(call.index_, tokens, call.x_rows):
        return 1
    for token in range(tokens):
        for column in range(0, call.width, LANES):
            values = load_first(call.x, call.index_[token] * call.width + column, call.width - column, 0.0)
            store_first(call.out, token * call.width + column, call.width - column, values)
    return 0
