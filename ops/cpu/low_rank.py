"""Each token's own adapter, in fp32 whatever the matrix is: `shrink` before the matmul, and `expand` inside it.

Both take a run of consecutive tokens with one adapter at a time. Every sum is one chain, whatever the run's length.
"""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, Integers, decode, on_stack
from trueodds.ops.cpu.formats import PANEL
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.norms import NormFields, moments, normed
from trueodds.ops.cpu.simd import Pointer, at, fma, load, prefetch, splat, store
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.workers import for_each

STRIP = 16  # The ranks that one task of `shrink` computes.
_RUN = 6  # Tokens. Their sums fill AVX2's registers.
_CHUNK = 64  # Inputs that are normed at once.
_NORMED, _STRIP_SUMS, _VECTOR_SUMS = _RUN * _CHUNK, _RUN * STRIP, _RUN * LANES
_AHEAD = 512  # Floats.


class Inner(NamedTuple):
    """What lies between the two."""

    values: Floats  # [tokens, width]. None for a matmul without adapters.
    width: int
    rows: Integers  # [tokens], of the state table.
    slots: Integers  # By row.


class ShrinkCall(NamedTuple):
    x: Floats
    inputs: int
    norm: NormFields
    down: Floats  # [slots, strips, inputs, STRIP]
    ranks: Integers  # By slot.
    inner: Inner


class Expansion(NamedTuple):
    """A vector of outputs belongs to one projection of several, so it skips the ranks of the others."""

    inner: Inner
    up: Floats  # [slots, slot_floats]: for each vector of outputs in turn, [its ranks, LANES].
    slot_floats: int
    extents: Integers  # [slots, vectors, 3]: its first rank, how many it has, and how many come before it in `up`.
    vectors: int


NO_EXPANSION = Expansion(Inner(None, 0, None, None), None, 0, None, 0)


@inline
def _run_from(inner: Inner, token: int, end: int) -> tuple[int, int]:
    """The token's slot, and how many from it on share that."""
    slot, count = inner.slots[inner.rows[token]], 1
    while count < min(_RUN, end - token) and inner.slots[inner.rows[token + count]] == slot:
        count += 1
    return slot, count


def run_shrink(arguments: int, tokens: int, team: int) -> int:
    inner, rank = decode(arguments, ShrinkCall).inner, 0
    for token in range(tokens):
        rank = max(rank, decode(arguments, ShrinkCall).ranks[inner.slots[inner.rows[token]]])
    runs = (tokens + _RUN - 1) // _RUN
    for_each(team, runs * ((rank + STRIP - 1) // STRIP), _shrink, (arguments, tokens, runs))
    return 0


@native
def _shrink(task: int, thread: int, arguments: int, tokens: int, runs: int) -> None:
    call = decode(arguments, ShrinkCall)
    strip, token = task // runs, task % runs * _RUN
    end = min(tokens, token + _RUN)
    while token < end:
        slot, count = _run_from(call.inner, token, end)
        if strip * STRIP < call.ranks[slot]:
            down = at(call.down, (slot * call.inner.width + strip * STRIP) * call.inputs)
            _shrink_run(call, down, token, count, at(call.inner.values, token * call.inner.width + strip * STRIP))
        token += count


@inline
def _shrink_run(call: ShrinkCall, down: Pointer, token: int, count: int, out: Pointer) -> None:
    width, x, sums = call.inputs, on_stack(_NORMED, np.float32), on_stack(_STRIP_SUMS, np.float32)
    means, factors = on_stack(_RUN, np.float32), on_stack(_RUN, np.float32)
    for row in range(count):
        means[row], factors[row] = moments(at(call.x, (token + row) * width), width, call.norm)
    for index in range(count * _CHUNK, _NORMED, LANES):
        store(x, index, splat(np.float32(0)))
    for index in range(0, _STRIP_SUMS, LANES):
        store(sums, index, splat(np.float32(0)))
    for first in range(0, width, _CHUNK):
        left = min(_CHUNK, width - first)
        for row in range(count):
            own = at(call.x, (token + row) * width)
            for column in range(0, left, LANES):
                store(x, row * _CHUNK + column, normed(own, first + column, width, call.norm, means[row], factors[row]))
        for column in range(left):
            weights = at(down, (first + column) * STRIP)
            prefetch(weights, _AHEAD)
            for row in range(_RUN):
                for lane in range(0, STRIP, LANES):
                    index = row * STRIP + lane
                    store(sums, index, fma(load(weights, lane), x[row * _CHUNK + column], load(sums, index)))
    for row in range(_RUN):
        for lane in range(0, STRIP, LANES):
            if row < count:
                store(out, row * call.inner.width + lane, load(sums, row * STRIP + lane))


@native
def expand(expansion: Expansion, tile: Pointer, token: int, tokens: int, panel: int, panels: int) -> None:
    """Adds to a tile's sums [tokens, panels * PANEL]."""
    inner, sums, done = expansion.inner, on_stack(_VECTOR_SUMS, np.float32), 0
    while done < tokens:
        slot, count = _run_from(inner, token + done, token + tokens)
        for vector in range(2 * panels):
            extent = at(expansion.extents, 3 * (slot * expansion.vectors + 2 * panel + vector))
            if not extent[1]:
                continue
            values = at(inner.values, (token + done) * inner.width + extent[0])
            up = at(expansion.up, slot * expansion.slot_floats + extent[2] * LANES)
            for row in range(_RUN):
                store(sums, row * LANES, splat(np.float32(0)))
            for rank in range(extent[1]):
                prefetch(up, rank * LANES + _AHEAD)
                for row in range(_RUN):
                    value = values[min(row, count - 1) * inner.width + rank]
                    store(sums, row * LANES, fma(load(up, rank * LANES), value, load(sums, row * LANES)))
            for row in range(_RUN):
                if row < count:
                    index = (done + row) * panels * PANEL + vector * LANES
                    store(tile, index, load(tile, index) + load(sums, row * LANES))
        done += count
