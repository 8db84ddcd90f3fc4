"""The inner loops of attention: queries times keys, and weights times values. KV is widened to fp32 as it is read."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import I64, Definition, offset, primitive
from trueodds.ops.cpu.products import FLOATS
from trueodds.ops.cpu.sums import MOST_SUMS, Sums
from trueodds.ops.cpu.target import LANES
from trueodds.ops.paging import BLOCK_SIZE

ATTENTION_ROWS, ATTENTION_WIDTH = MOST_SUMS // 4, 4 * LANES
CHAIN = 64  # The positions whose values are summed in one go, on every processor.
_FETCH = types.Tuple([types.CPointer(types.int64), types.int64, types.int64])


def _block(builder: Any, blocks: Any, position: Any) -> Any:
    return builder.load(builder.gep(blocks, [builder.udiv(position, I64(BLOCK_SIZE))]))


def _read(builder: Any, item: int, pointer: Any) -> Any:
    if item == 4:
        return emit.read(builder, pointer, FLOATS)
    return builder.fpext(emit.read(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), FLOATS)


def _tiles(builder: Any, rows: Any, item: Any, memory: Any, stride: Any) -> Iterator[tuple[Sums, int]]:
    """Yields sums for each count of `rows`, with each size of an `item` of KV."""
    for size in emit.cases(builder, item, (2, 4)):
        for count in emit.cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
            yield Sums(builder, count, ATTENTION_WIDTH // LANES, memory, builder.mul(stride, I64(4))), size


def _fetcher(builder: Any, fetch: Any, positions: int) -> Callable[[Any], None]:
    """`fetch` is (blocks, start, pace): step i of a loop asks for the byte start + i * pace of the first blocks."""
    blocks, start, pace = cgutils.unpack_tuple(builder, fetch)
    starts = [offset(builder, _block(builder, blocks, I64(at)), start) for at in range(0, positions, BLOCK_SIZE)]

    def at_step(step: Any) -> None:
        for block in starts:
            emit.prefetch(builder, offset(builder, block, (step, pace)))

    return at_step


@primitive
def score_keys(typing: Any, rows: Any, queries: Any, scores: Any, blocks: Any, sizes: Any, fetch: Any) -> Definition:
    """scores [rows, ATTENTION_WIDTH] = queries [rows, head_dim] @ keys, in head_dim steps.

    `blocks` points to the addresses of the keys' blocks. `sizes` is (head_dim, the rows' stride, an item's bytes).
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, queries, scores, blocks, sizes, fetch = values
        head_dim, stride, any_item = cgutils.unpack_tuple(builder, sizes)
        prefetch, row_bytes = _fetcher(builder, fetch, ATTENTION_WIDTH), builder.mul(stride, I64(4))
        keys = {at: _block(builder, blocks, I64(at)) for at in range(0, ATTENTION_WIDTH, LANES)}
        for sums, item in _tiles(builder, rows, any_item, scores, stride):
            with emit.loop(builder, 0, head_dim) as dimension:
                prefetch(dimension)
                line = dimension, item * BLOCK_SIZE
                vectors = [offset(builder, block, line, item * (at % BLOCK_SIZE)) for at, block in keys.items()]
                column = offset(builder, queries, (dimension, 4))
                sums.add_from(column, row_bytes, partial(_read, builder, item), vectors)
            sums.store()

    return types.void(types.int64, queries, scores, blocks, types.UniTuple(types.int64, 3), _FETCH), lower


@primitive
def add_values(typing: Any, rows: Any, weights: Any, totals: Any, blocks: Any, sizes: Any, fetch: Any) -> Definition:
    """totals [rows, ATTENTION_WIDTH] += weights [rows, first:end] @ values [first:end, column:], a step a position.

    `sizes` is (first, end, column), then as for `score_keys`. Columns past head_dim get garbage.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, weights, totals, blocks, sizes, fetch = values
        first, end, left, head_dim, stride, any_item = cgutils.unpack_tuple(builder, sizes)
        prefetch, row_bytes = _fetcher(builder, fetch, CHAIN), builder.mul(stride, I64(4))
        for sums, item in _tiles(builder, rows, any_item, totals, stride):
            head_bytes = builder.mul(head_dim, I64(item))
            with emit.loop(builder, first, end) as position:
                prefetch(builder.sub(position, first))
                slot = builder.add(builder.urem(position, I64(BLOCK_SIZE)), I64(BLOCK_SIZE))
                value = offset(builder, _block(builder, blocks, position), (slot, head_bytes), (left, item))
                vectors = [offset(builder, value, item * at) for at in range(0, ATTENTION_WIDTH, LANES)]
                column = offset(builder, weights, (position, 4))
                sums.add_from(column, row_bytes, partial(_read, builder, item), vectors)
            sums.fold()

    return types.void(types.int64, weights, totals, blocks, types.UniTuple(types.int64, 6), _FETCH), lower
