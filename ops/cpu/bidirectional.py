"""An encoder's attention: each token sees all of its span, so nothing is cached or masked.

A vector's lanes are neighbouring queries. Every sum then runs down one lane in the order of its terms, so a token's
bits depend on neither its neighbours nor the vector's width, and keys and values need no transposing.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.calls import Floats, Integers, decode
from trueodds.ops.cpu.elementary import exp
from trueodds.ops.cpu.emit import I64, Definition, offset, primitive
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.products import FLOATS
from trueodds.ops.cpu.simd import Pointer, at, load, load_first, maximum, prefetch, splat, store, store_first
from trueodds.ops.cpu.sums import MOST_SUMS, Sums
from trueodds.ops.cpu.target import CACHE_LINE, LANES
from trueodds.ops.cpu.workers import for_each

_ROWS, _QUERIES = MOST_SUMS // 2, 2 * LANES  # A tile.
_TASK_QUERIES = 256  # Each task copies its head's keys and values, which so many queries repay.
_AHEAD = 8  # Tokens.


class BidirectionalCall(NamedTuple):
    qkv: Floats
    out: Floats
    starts: Integers  # Of the spans, and the end of the last.
    pieces: Integers  # Scratch [tokens, 2]: for each run of queries, its span and its first token.
    scratch: Floats  # [threads, scratch_width]
    scratch_width: int
    heads: int
    head_dim: int
    scale: float


def scratch_floats(tokens: int, head_dim: int) -> int:
    """A thread's: a tile of queries, and for each token of the span its scores, its key and its value."""
    floats = head_dim * _QUERIES + tokens * (_QUERIES + 2 * head_dim)
    return floats + -floats % CACHE_LINE


def run_bidirectional(arguments: int, tokens: int, team: int) -> int:
    call, span, count = decode(arguments, BidirectionalCall), 0, 0
    while call.starts[span] < tokens:
        if not call.starts[span] < call.starts[span + 1] <= tokens:
            return 1
        for first in range(call.starts[span], call.starts[span + 1], _TASK_QUERIES):
            call.pieces[2 * count], call.pieces[2 * count + 1] = span, first
            count += 1
        span += 1
    for_each(team, count * call.heads, _attend, (arguments,))
    return 0


@native
def _attend(task: int, thread: int, arguments: int) -> None:
    call = decode(arguments, BidirectionalCall)
    piece, width, hidden = at(call.pieces, 2 * (task // call.heads)), call.head_dim, call.heads * call.head_dim
    start, end, column = call.starts[piece[0]], call.starts[piece[0] + 1], task % call.heads * width
    length, tile = end - start, at(call.scratch, thread * call.scratch_width)
    scores = at(tile, width * _QUERIES)
    keys = at(scores, length * _QUERIES)
    values = at(keys, length * width)
    for token in range(length):
        own = at(call.qkv, (start + token) * 3 * hidden + column)
        for index in range(0, width, LANES):
            for part in range(3):
                prefetch(own, (3 * _AHEAD + part) * hidden + index)
            prefetch(call.out, (start + token) * hidden + column + index)
            left, place = width - index, token * width + index
            store_first(keys, place, left, load_first(own, hidden + index, left, 0.0) * call.scale)
            store_first(values, place, left, load_first(own, 2 * hidden + index, left, 0.0))

    for first in range(piece[1], min(end, piece[1] + _TASK_QUERIES), _QUERIES):
        for lane in range(_QUERIES):  # Past the end, the last query stands in.
            query = at(call.qkv, min(first + lane, end - 1) * 3 * hidden + column)
            for index in range(width):
                tile[index * _QUERIES + lane] = query[index]
        for key in range(0, length, _ROWS):
            sizes = min(_ROWS, length - key), width, width, 1
            _multiply(at(scores, key * _QUERIES), at(keys, key * width), tile, sizes)
        low, high = _softmax(scores, length)
        rows = -(-width // -(-width // _ROWS))
        for index in range(0, width, rows):
            _multiply(
                at(tile, index * _QUERIES), at(values, index), scores, (min(rows, width - index), length, 1, width)
            )
        for index in range(0, width * _QUERIES, _QUERIES):
            store(tile, index, load(tile, index) * low)
            store(tile, index + LANES, load(tile, index + LANES) * high)
        for lane in range(min(_QUERIES, end - first)):
            out = at(call.out, (first + lane) * hidden + column)
            for index in range(width):
                out[index] = tile[index * _QUERIES + lane]


@inline
def _softmax(scores: Pointer, length: int) -> tuple[Any, Any]:
    """Turns scores [length, _QUERIES] into weights. Returns the two vectors that would make them sum to 1."""
    low, high = load(scores, 0), load(scores, LANES)
    for index in range(0, length * _QUERIES, _QUERIES):
        low, high = maximum(load(scores, index), low), maximum(load(scores, index + LANES), high)
    low_sum = high_sum = splat(np.float32(0))
    for index in range(0, length * _QUERIES, _QUERIES):
        low_weights, high_weights = exp(load(scores, index) - low), exp(load(scores, index + LANES) - high)
        store(scores, index, low_weights)
        store(scores, index + LANES, high_weights)
        low_sum, high_sum = low_sum + low_weights, high_sum + high_weights
    return 1.0 / low_sum, 1.0 / high_sum


@primitive
def _multiply(typing: Any, out: Any, left: Any, right: Any, sizes: Any) -> Definition:
    """out [rows, _QUERIES] = left [rows, steps] @ right [steps, _QUERIES]. `sizes` is those two, and left's strides."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, left, right, sizes = values
        any_rows, steps, *strides = cgutils.unpack_tuple(builder, sizes)
        row_bytes, step_bytes = (builder.mul(stride, I64(4)) for stride in strides)
        for rows in emit.cases(builder, any_rows, range(1, _ROWS + 1)):
            sums = Sums(builder, rows, 2, out, 4 * _QUERIES)
            with emit.loop(builder, 0, steps) as step:
                places = (offset(builder, right, (step, 4 * _QUERIES), 4 * lane) for lane in (0, LANES))
                vectors = [emit.read(builder, place, FLOATS) for place in places]
                sums.add(offset(builder, left, (step, step_bytes)), row_bytes, vectors)
            sums.store()

    return types.void(out, left, right, types.UniTuple(types.int64, 4)), lower
