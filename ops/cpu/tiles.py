"""The inner loop of matmul, for each format of floats and each shape of a tile."""

from typing import Any

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import I64, offset
from trueodds.ops.cpu.fetching import STREAMS, Tile, fetch_lines, start_chunk
from trueodds.ops.cpu.formats import PANEL, RUN_STARTS, RUN_STEPS, Format, Scaled
from trueodds.ops.cpu.jit import inline
from trueodds.ops.cpu.products import FP32
from trueodds.ops.cpu.sums import MOST_SUMS, Sums
from trueodds.ops.cpu.target import CACHE_LINE, IS_AMD, IS_SKYLAKE, REGISTERS

_CHAIN_CHUNKS = 4  # Short chains gather less rounding error than one long one.
_NEAR_BYTES = 1024  # From the second-level cache to the first.

MATMUL_ROWS = 48  # Of the tallest tile, which is one of quantized weights.


def tallest_tile(layout: Format) -> int:
    return min(MOST_SUMS, REGISTERS - layout.product.registers) // 2


def widest_tile(layout: Format) -> int:
    """The panels that a lone row takes at once. Each step waits for the one before, so it should be a line's worth."""
    return max(STREAMS, -(-CACHE_LINE // layout.step_bytes))


@inline
def shape_of(rows: int, panels: int, once: bool) -> int:
    """`once` says that no other tile reads these weights. Only then may there be several panels."""
    return rows + MATMUL_ROWS * panels * once


def _few_instructions(layout: Format, rows: int) -> bool:
    """Whether to spare instructions: where two threads share a Skylake core, issuing them is a tall tile's limit."""
    return layout.product is FP32 and IS_SKYLAKE and rows > MOST_SUMS // 4


def _steps_in_a_round(layout: Format, rows: int) -> int:
    """At least a cache line's worth of the inner loop; two for int8, whose tiles are low, or to spare instructions."""
    if layout.product.in_halves:
        return RUN_STEPS
    two = layout.product.per_lane == 4 or _few_instructions(layout, rows)
    return max(CACHE_LINE // layout.step_bytes, 2 if two else 1)


def multiply(builder: Any, layout: Format, tile: Tile) -> None:
    """Any shape of tile."""
    shapes = {
        shape_of.py_func(rows, panels, once): (rows, panels, once)  # type: ignore[attr-defined]
        for rows in range(1, tallest_tile(layout) + 1)
        for once in (False, True)
        for panels in range(1, 1 + (-(-widest_tile(layout) // rows) if once else 1))
    }
    for case in emit.cases(builder, tile.shape, shapes):
        _multiply(builder, layout, tile, *shapes[case])


def _multiply(builder: Any, layout: Format, tile: Tile, rows: int, panels: int, once: bool) -> None:
    x, x_chunk_bytes, chunks = tile.x, tile.x_chunk_bytes, tile.chunks
    steps, sparing = _steps_in_a_round(layout, rows), _few_instructions(layout, rows)
    rounds, round_bytes = layout.steps // steps, steps * layout.step_bytes
    sums = Sums(builder, rows, 2 * panels, tile.sums, 4 * panels * PANEL, layout.product, layout.sums)
    sums.store()
    with emit.loop(builder, 0, chunks) as chunk:
        streams = start_chunk(builder, layout, tile, chunk, panels, once, rounds)
        starts = [start for start, _ in streams]
        x_rows = [offset(builder, x, (chunk, x_chunk_bytes), row * layout.x_bytes) for row in range(rows)]
        if isinstance(layout, Scaled):
            sums.start(lambda row: layout.first_sums(builder, x_rows[row]))
        with emit.loop(builder, 0, rounds) as round_:
            if not (once or IS_AMD):
                if not sparing:
                    x_share = -(-rows * layout.x_bytes // rounds)
                    fetch_lines(builder, offset(builder, x_rows[0], x_chunk_bytes), round_, x_share)
                fetch_lines(builder, offset(builder, starts[0], _NEAR_BYTES * (1 + sparing)), round_, round_bytes)
            column = offset(builder, x_rows[0], (round_, 4 * steps))
            for panel, (start, fetch) in enumerate(streams):
                fetch(round_)
                first = offset(builder, start, layout.header_bytes, (round_, round_bytes))
                places = (offset(builder, first, step * layout.step_bytes) for step in range(steps))
                run = (layout.read_step(builder, place) for place in places)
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
            scales = [scale for start in starts for scale in layout.read_scales(builder, start)]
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
