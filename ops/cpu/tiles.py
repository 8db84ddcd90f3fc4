"""The inner loops of matmul and attention: a block of sums that stays in registers.

Every sum is made of chains of fused multiply-adds that begin at fixed indices and run in order, whatever the shape of
the tile that holds it. That is why a token's bits do not depend on its batch.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import F32, I64, Definition, offset, primitive
from trueodds.ops.cpu.formats import CHUNK, FLOATS, FORMATS, PANEL, Format
from trueodds.ops.cpu.jit import c_function, inline
from trueodds.ops.cpu.target import CACHE_LINE, IS_AMD, LANES, REGISTERS
from trueodds.ops.paging import BLOCK_SIZE

_SUMS = REGISTERS * 3 // 4  # The other registers hold the factors.
_VECTOR_BYTES = 4 * LANES
_CHAIN_CHUNKS = 4  # Short chains gather less rounding error than one long one.

MATMUL_ROWS = _SUMS // 2
ATTENTION_ROWS, ATTENTION_WIDTH = _SUMS // 4, 4 * LANES
PREFETCH_BYTES = 8192  # Over all of a tile's panels.
_PAGE_WALK_BYTES = 2**15  # One line this far ahead gets its page translated before the stream arrives.
FULL_PACE = 256


class _Sums:
    """[rows][vectors] sums, which belong at the pointer `memory`, in rows `row_bytes` apart."""

    def __init__(self, builder: Any, rows: int, vectors: int, memory: Any, row_bytes: Any) -> None:
        self._builder, self._rows, self._memory, self._row_bytes = builder, rows, memory, row_bytes
        self._cells = {
            (row, vector): cgutils.alloca_once(builder, FLOATS) for row in range(rows) for vector in range(vectors)
        }
        self._clear()

    def _place(self, row: int, vector: int) -> Any:
        return offset(self._builder, self._memory, (row, self._row_bytes), vector * _VECTOR_BYTES)

    def _clear(self) -> None:
        for cell in self._cells.values():
            self._builder.store(FLOATS([0.0] * LANES), cell)

    def store(self) -> None:
        for index, cell in self._cells.items():
            emit.write(self._builder, self._place(*index), self._builder.load(cell))

    def fold(self) -> None:
        """Adds the sums to what memory holds, and starts them again."""
        for index, cell in self._cells.items():
            held = emit.read(self._builder, self._place(*index), FLOATS)
            emit.write(self._builder, self._place(*index), self._builder.fadd(held, self._builder.load(cell)))
        self._clear()

    def add(self, scalars: Any, row_bytes: Any, vectors: Sequence[Any]) -> None:
        """Adds the outer product of `vectors` and a column of floats, which begins at the pointer `scalars`."""
        for row in range(self._rows):
            scalar = self._broadcast(scalars, row, row_bytes)
            for column, vector in enumerate(vectors):
                self._add_product(row, column, scalar, vector)

    def add_from(self, scalars: Any, row_bytes: Any, pointers: Sequence[Any]) -> None:
        """As `add`, for vectors in memory. Where they would not all fit in registers, the scalars stay instead."""
        if len(self._cells) + len(pointers) < REGISTERS:
            self.add(scalars, row_bytes, [emit.read(self._builder, pointer, FLOATS) for pointer in pointers])
            return
        spread = [self._broadcast(scalars, row, row_bytes) for row in range(self._rows)]
        for column, pointer in enumerate(pointers):
            vector = emit.read(self._builder, pointer, FLOATS)
            for row, scalar in enumerate(spread):
                self._add_product(row, column, scalar, vector)

    def _broadcast(self, scalars: Any, row: int, row_bytes: Any) -> Any:
        builder = self._builder
        return emit.broadcast(builder, emit.read(builder, offset(builder, scalars, (row, row_bytes)), F32), LANES)

    def _add_product(self, row: int, column: int, scalar: Any, vector: Any) -> None:
        builder, cell = self._builder, self._cells[row, column]
        builder.store(emit.elementwise(builder, "fma", scalar, vector, builder.load(cell)), cell)


def widest_tile(layout: Format) -> int:
    """The panels that a lone row takes at once. Each step waits for the one before, so it should be a line's worth."""
    return -(-CACHE_LINE // layout.step_bytes)


# shape, x, x_chunk_bytes, weights, chunks, sums, ahead, pace
_MULTIPLY = types.void(*[types.int64] * 8)


@inline
def shape_of(rows: int, panels: int, once: bool) -> int:
    """`once` says that no other tile reads these weights. Only then may there be several panels."""
    return rows + MATMUL_ROWS * panels * once


def _multiply(builder: Any, layout: Format, rows: int, panels: int, once: bool, arguments: Sequence[Any]) -> None:
    x, x_chunk_bytes, weights, chunks, target, ahead, pace = arguments
    panel_bytes = builder.mul(chunks, I64(layout.chunk_bytes))
    steps = max(1, CACHE_LINE // layout.step_bytes)  # In one round of the loop.
    round_bytes = steps * layout.step_bytes
    # Weights that are read once bypass the caches, which keeps Python's memory cached. On Intel that is slower.
    locality = 0 if once and IS_AMD else 3
    sums = _Sums(builder, rows, 2 * panels, target, 4 * panels * PANEL)
    sums.store()
    with emit.loop(builder, 0, chunks) as chunk:
        done = builder.mul(chunk, I64(layout.chunk_bytes))
        # Near its end, a stream of a wide tile goes on to its panel in the next tile.
        ending = builder.icmp_signed(">", builder.add(done, I64(PREFETCH_BYTES // panels + CACHE_LINE)), panel_bytes)
        leap = builder.select(ending, builder.mul(panel_bytes, I64(panels - 1)), I64(0))

        def prefetch(within: Any) -> None:
            paced = builder.udiv(builder.mul(builder.add(done, within), pace), I64(FULL_PACE))
            for panel in range(panels):
                emit.prefetch(builder, offset(builder, ahead, leap, (panel, panel_bytes), paced), locality)

        starts = [offset(builder, weights, (panel, panel_bytes), done) for panel in range(panels)]
        for panel in range(panels):
            emit.prefetch(builder, offset(builder, ahead, (panel, panel_bytes), done, (panels, _PAGE_WALK_BYTES)), 2)
        headers = [layout.read_header(builder, start) for start in starts]
        if layout.header_bytes:
            prefetch(I64(0))
        with emit.loop(builder, 0, CHUNK // steps) as round_:
            within = builder.add(builder.mul(round_, I64(round_bytes)), I64(layout.header_bytes))
            for line in range(0, round_bytes, CACHE_LINE):
                prefetch(builder.add(within, I64(line)))
            for step in range(steps):
                vectors = []
                for start, header in zip(starts, headers, strict=True):
                    vectors += layout.read_step(
                        builder, offset(builder, start, within, step * layout.step_bytes), header
                    )
                sums.add(offset(builder, x, (chunk, x_chunk_bytes), (round_, 4 * steps), 4 * step), 4 * CHUNK, vectors)
        following = builder.add(chunk, I64(1))
        chain_ends = builder.icmp_unsigned("==", builder.urem(following, I64(_CHAIN_CHUNKS)), I64(0))
        with builder.if_then(builder.or_(chain_ends, builder.icmp_unsigned("==", following, chunks))):
            sums.fold()


@functools.cache
def multiplier(format_index: int) -> Any:
    """A format's tiles, whose `.address` is for `multiply`. Only the formats in use are ever compiled."""

    def tiles(shape: int, x: int, x_chunk: int, weights: int, chunks: int, sums: int, ahead: int, pace: int) -> None:
        _multiply_any_shape(format_index, shape, (x, x_chunk, weights, chunks, sums, ahead, pace))

    tiles.__qualname__ = f"tiles_{format_index}"  # Numba names the symbol and the cache's files after it.
    return c_function(tiles, _MULTIPLY)


@primitive
def _multiply_any_shape(typing: Any, format_index: Any, shape: Any, arguments: Any) -> Definition:
    if not isinstance(format_index, types.IntegerLiteral):
        return None  # type: ignore[return-value]  # Numba then asks again, with the constant.
    layout = FORMATS[format_index.literal_value]
    shapes = {
        shape_of.py_func(rows, panels, once): (rows, panels, once)  # type: ignore[attr-defined]
        for rows in range(1, MATMUL_ROWS + 1)
        for once in (False, True)
        for panels in range(1, 1 + (-(-widest_tile(layout) // rows) if once else 1))
    }

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = cgutils.unpack_tuple(builder, values[2])
        for case in emit.cases(builder, values[1], shapes):
            _multiply(builder, layout, *shapes[case], unpacked)

    return types.void(format_index, shape, arguments), lower


@primitive
def multiply(typing: Any, tiles: Any, arguments: Any) -> Definition:
    """sums [rows, panels * PANEL] = x @ weights, given (shape, x, x_chunk_bytes, weights, chunks, sums, ahead, pace).

    `tiles` is from `multiplier` and `shape` from `shape_of`. x is [chunks][rows][CHUNK]. Meanwhile memory is fetched
    from `ahead` on, at pace / FULL_PACE of the rate at which the weights are read.
    """
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(_MULTIPLY.args)).as_pointer()

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], kind), cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(_MULTIPLY.args))), lower


@primitive
def read_chunk(typing: Any, format_index: Any, chunk: Any, target: Any) -> Definition:
    """target [CHUNK, PANEL] = the weights of the chunk at the pointer `chunk`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for case in emit.cases(builder, values[0], range(len(FORMATS))):
            layout = FORMATS[case]
            header = layout.read_header(builder, values[1])
            with emit.loop(builder, 0, CHUNK) as step:
                source = offset(builder, values[1], layout.header_bytes, (step, layout.step_bytes))
                for half, vector in enumerate(layout.read_step(builder, source, header)):
                    emit.write(builder, offset(builder, values[2], (step, 4 * PANEL), half * _VECTOR_BYTES), vector)

    return types.void(types.int64, chunk, target), lower


def _block(builder: Any, blocks: Any, position: Any) -> Any:
    return builder.load(builder.gep(blocks, [builder.udiv(position, I64(BLOCK_SIZE))]))


def _attention_sums(builder: Any, rows: Any, memory: Any, stride: Any) -> Iterator[_Sums]:
    """Yields sums for each count of `rows`."""
    for count in emit.cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
        yield _Sums(builder, count, ATTENTION_WIDTH // LANES, memory, builder.mul(stride, I64(4)))


def _fetcher(builder: Any, fetch: Any) -> Callable[[Any], None]:
    """`fetch` is (blocks, start, pace): step i of a loop asks for the byte start + i * pace of a tile's blocks."""
    blocks, start, pace = cgutils.unpack_tuple(builder, fetch)
    starts = [offset(builder, _block(builder, blocks, I64(at)), start) for at in range(0, ATTENTION_WIDTH, BLOCK_SIZE)]

    def at_step(step: Any) -> None:
        for block in starts:
            emit.prefetch(builder, offset(builder, block, (step, pace)))

    return at_step


_FETCH = types.Tuple([types.CPointer(types.int64), types.int64, types.int64])


@primitive
def score_keys(typing: Any, rows: Any, queries: Any, scores: Any, blocks: Any, sizes: Any, fetch: Any) -> Definition:
    """scores [rows, ATTENTION_WIDTH] = queries [rows, head_dim] @ keys, in head_dim steps.

    `blocks` points to the addresses of the keys' blocks. `sizes` is (head_dim, the stride of queries and scores).
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, queries, scores, blocks, sizes, fetch = values
        (head_dim, stride), prefetch = cgutils.unpack_tuple(builder, sizes), _fetcher(builder, fetch)
        firsts = range(0, ATTENTION_WIDTH, LANES)
        keys = [offset(builder, _block(builder, blocks, I64(at)), 4 * (at % BLOCK_SIZE)) for at in firsts]
        for sums in _attention_sums(builder, rows, scores, stride):
            with emit.loop(builder, 0, head_dim) as dimension:
                prefetch(dimension)
                vectors = [offset(builder, key, (dimension, 4 * BLOCK_SIZE)) for key in keys]
                sums.add_from(offset(builder, queries, (dimension, 4)), builder.mul(stride, I64(4)), vectors)
            sums.store()

    return types.void(types.int64, queries, scores, blocks, types.UniTuple(types.int64, 2), _FETCH), lower


@primitive
def add_values(typing: Any, rows: Any, weights: Any, totals: Any, blocks: Any, sizes: Any, fetch: Any) -> Definition:
    """totals [rows, ATTENTION_WIDTH] += weights [rows, first:end] @ values [first:end, column:], a step a position.

    `sizes` is (first, end, column, head_dim, the stride of weights and totals). Columns past head_dim get garbage.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, weights, totals, blocks, sizes, fetch = values
        first, end, column, head_dim, stride = cgutils.unpack_tuple(builder, sizes)
        head_bytes, prefetch = builder.mul(head_dim, I64(4)), _fetcher(builder, fetch)
        for sums in _attention_sums(builder, rows, totals, stride):
            with emit.loop(builder, first, end) as position:
                prefetch(builder.sub(position, first))
                slot = builder.add(builder.urem(position, I64(BLOCK_SIZE)), I64(BLOCK_SIZE))
                value = offset(builder, _block(builder, blocks, position), (slot, head_bytes), (column, 4))
                firsts = range(0, ATTENTION_WIDTH, LANES)
                vectors = [offset(builder, value, 4 * at) for at in firsts]
                sums.add_from(offset(builder, weights, (position, 4)), builder.mul(stride, I64(4)), vectors)
            sums.fold()

    return types.void(types.int64, weights, totals, blocks, types.UniTuple(types.int64, 5), _FETCH), lower
