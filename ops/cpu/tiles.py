"""The inner loop of matmul, for each format and each shape of a tile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import I64, Definition, offset, primitive
from trueodds.ops.cpu.formats import FORMATS, PANEL, RUN_STARTS, RUN_STEPS, Format, Scaled
from trueodds.ops.cpu.jit import c_function, inline
from trueodds.ops.cpu.products import FP32
from trueodds.ops.cpu.sums import MOST_SUMS, Sums
from trueodds.ops.cpu.target import CACHE_LINE, IS_AMD, IS_SKYLAKE, REGISTERS

_CHAIN_CHUNKS = 4  # Short chains gather less rounding error than one long one.
_PAGE_WALK_BYTES = 2**15  # One line this far ahead gets its page translated before the stream arrives.
_AHEAD_BYTES = 8192  # Over all of a tile's panels.
_NEAR_BYTES = 1024  # From the second-level cache to the first.
_STREAMS = 1 if IS_AMD else 4  # Intel's cores read memory faster from several places at once.

MATMUL_ROWS = MOST_SUMS // 2


def tallest_tile(layout: Format) -> int:
    return min(MATMUL_ROWS, (REGISTERS - layout.product.registers) // 2)


def widest_tile(layout: Format) -> int:
    """The panels that a lone row takes at once. Each step waits for the one before, so it should be a line's worth."""
    return max(_STREAMS, -(-CACHE_LINE // layout.step_bytes))


# shape, x, x_chunk_bytes, weights, chunks, sums, ahead, pace
_MULTIPLY = types.void(*[types.int64] * 8)


@inline
def shape_of(rows: int, panels: int, once: bool) -> int:
    """`once` says that no other tile reads these weights. Only then may there be several panels."""
    return rows + MATMUL_ROWS * panels * once


def _few_instructions(layout: Format, rows: int) -> bool:
    """Whether to spare instructions: where two threads share a Skylake core, issuing them is a tall tile's limit."""
    return layout.product is FP32 and IS_SKYLAKE and rows > MATMUL_ROWS // 2


def _steps_in_a_round(layout: Format, rows: int) -> int:
    """At least a cache line's worth of the inner loop; two for int8, whose tiles are low, or to spare instructions."""
    if layout.product.in_halves:
        return RUN_STEPS
    two = layout.product.per_lane == 4 or _few_instructions(layout, rows)
    return max(CACHE_LINE // layout.step_bytes, 2 if two else 1)


def _multiply(builder: Any, layout: Format, rows: int, panels: int, once: bool, arguments: Sequence[Any]) -> None:
    x, x_chunk_bytes, weights, chunks, target, ahead, pace = arguments
    panel_bytes = builder.mul(chunks, I64(layout.chunk_bytes))
    steps, sparing = _steps_in_a_round(layout, rows), _few_instructions(layout, rows)
    rounds, round_bytes = layout.steps // steps, steps * layout.step_bytes
    sums = Sums(builder, rows, 2 * panels, target, 4 * panels * PANEL, layout.product, layout.sums)
    sums.store()
    with emit.loop(builder, 0, chunks) as chunk:
        done = builder.mul(chunk, I64(layout.chunk_bytes))
        starts = [offset(builder, weights, (panel, panel_bytes), done) for panel in range(panels)]
        x_rows = [offset(builder, x, (chunk, x_chunk_bytes), row * layout.x_bytes) for row in range(rows)]
        if once:
            fetchers = [_fetch_ahead(builder, layout, start, panels, done, panel_bytes, rounds) for start in starts]
        else:
            fetchers = [_fetch_next_panel(builder, layout, ahead, chunk, pace, rounds)]
        headers = [layout.read_header(builder, start) for start in starts]
        if isinstance(layout, Scaled):
            sums.start(lambda row: layout.first_sums(builder, x_rows[row]))
        with emit.loop(builder, 0, rounds) as round_:
            if not (once or IS_AMD):
                if not sparing:
                    x_share = -(-rows * layout.x_bytes // rounds)
                    _fetch_lines(builder, offset(builder, x_rows[0], x_chunk_bytes), round_, x_share)
                _fetch_lines(builder, offset(builder, starts[0], _NEAR_BYTES * (1 + sparing)), round_, round_bytes)
            column = offset(builder, x_rows[0], (round_, 4 * steps))
            for panel, (start, header, fetch) in enumerate(zip(starts, headers, fetchers, strict=True)):
                fetch(round_)
                first = offset(builder, start, layout.header_bytes, (round_, round_bytes))
                places = (offset(builder, first, step * layout.step_bytes) for step in range(steps))
                run = (layout.read_step(builder, place, header) for place in places)
                if layout.product.in_halves:
                    run_starts = offset(builder, x_rows[0], RUN_STARTS, (round_, 4))
                    sums.add_run(column, layout.x_bytes, list(run), run_starts, 2 * panel)
                elif sparing:
                    alias = emit.disguised(builder, column)
                    for step, vectors in enumerate(run):
                        columns = offset(builder, column, 4 * step), offset(builder, alias, 4 * step)
                        sums.add_reading_twice(columns, layout.x_bytes, vectors, 2 * panel)
                else:
                    for step, vectors in enumerate(run):
                        sums.add(offset(builder, column, 4 * step), layout.x_bytes, vectors, 2 * panel)
        if isinstance(layout, Scaled):
            scales = [scale for start in starts for scale in layout.read_header(builder, start)]
            sums.merge(
                lambda held, own, row, vector: emit.elementwise(
                    builder, "fma", layout.scale_sums(builder, own, x_rows[row]), scales[vector], held
                )
            )
        else:
            following = builder.add(chunk, I64(1))
            chain_ends = builder.icmp_unsigned("==", builder.urem(following, I64(_CHAIN_CHUNKS)), I64(0))
            with builder.if_then(builder.or_(chain_ends, builder.icmp_unsigned("==", following, chunks))):
                sums.fold()


def _fetch_lines(builder: Any, start: Any, round_: Any, round_bytes: int, locality: int = 3) -> None:
    for line in range(0, round_bytes, CACHE_LINE):
        emit.prefetch(builder, offset(builder, start, (round_, round_bytes), line), locality)


def _fetch_ahead(
    builder: Any, layout: Format, start: Any, panels: int, done: Any, panel_bytes: Any, rounds: int
) -> Callable[[Any], None]:
    """For weights that are read once. Returns what each round of the chunk at `start` calls."""
    # They bypass the caches, which keeps Python's memory cached. On Intel that is slower.
    distance, locality = _AHEAD_BYTES // panels, 0 if IS_AMD else 3
    if IS_AMD:
        emit.prefetch(builder, offset(builder, start, distance + panels * _PAGE_WALK_BYTES), 2)
    # Near its end, a stream of a wide tile goes on to its panel in the next tile.
    ending = builder.icmp_signed(">", builder.add(done, I64(distance + CACHE_LINE)), panel_bytes)
    ahead = offset(builder, start, distance, builder.select(ending, builder.mul(panel_bytes, I64(panels - 1)), I64(0)))
    if layout.header_bytes:
        emit.prefetch(builder, ahead, locality)
    body, round_bytes = offset(builder, ahead, layout.header_bytes), layout.steps * layout.step_bytes // rounds
    return lambda round_: _fetch_lines(builder, body, round_, round_bytes, locality)


def _fetch_next_panel(
    builder: Any, layout: Format, ahead: Any, chunk: Any, pace: Any, rounds: int
) -> Callable[[Any], None]:
    """As `_fetch_ahead`, for one of several passes, which fetches at most half of a panel."""
    count = -(-layout.chunk_bytes // (2 * CACHE_LINE * rounds))
    stride = builder.udiv(builder.add(pace, I64(count * rounds - 1)), I64(count * rounds))

    def fetch(round_: Any) -> None:
        for index in range(count):
            place = offset(builder, ahead, (chunk, pace), (round_, builder.mul(stride, I64(count))), (index, stride))
            emit.prefetch(builder, place, 3 if IS_AMD else 2)

    return fetch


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
        for rows in range(1, tallest_tile(layout) + 1)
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

    `tiles` is from `multiplier` and `shape` from `shape_of`. x is [chunks][rows][x_bytes]. Unless the weights are read
    once, `pace` bytes from `ahead` on are fetched with each chunk.
    """
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(_MULTIPLY.args)).as_pointer()

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], kind), cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(_MULTIPLY.args))), lower
