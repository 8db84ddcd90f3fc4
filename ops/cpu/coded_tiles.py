"""The inner loops of matmul for quantized weights. Decoding them takes time, so their tiles are tall."""

from collections.abc import Sequence
from typing import Any

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.coded import CHAIN, GROUP, QUADS, Coded, scaled
from trueodds.ops.cpu.emit import I32, I64, offset
from trueodds.ops.cpu.fetching import STREAMS, Tile, start_chunk
from trueodds.ops.cpu.formats import PANEL
from trueodds.ops.cpu.products import FLOATS, WORDS, add_halves
from trueodds.ops.cpu.sums import MOST_SUMS, Sums
from trueodds.ops.cpu.target import LANES, REGISTERS
from trueodds.ops.cpu.tiles import MATMUL_ROWS, shape_of

_DECODING_ROWS = REGISTERS // 4  # Up to so many, fp32 sums leave enough registers to decode beside them.
_SUMMED_ROWS = MOST_SUMS // 2


def widest_tile(layout: Coded) -> int:
    """A lone row's fp32 sums wait for each other, unless there are four."""
    return STREAMS if layout.rounds else max(STREAMS, 2)


def multiply(builder: Any, layout: Coded, tile: Tile) -> None:
    """Any shape of tile. Most are told apart by their panels alone, and loop over their rows."""
    kind, below = (divide(builder.sub(tile.shape, I64(1)), I64(MATMUL_ROWS)) for divide in (builder.udiv, builder.urem))
    rows = builder.add(below, I64(1))
    if layout.rounds:
        for panels in emit.cases(builder, kind, range(widest_tile(layout) + 1)):
            _in_int8(builder, layout, tile, rows, max(panels, 1), panels > 0)
        return
    low = {
        shape_of.py_func(height, panels, True): (height, panels)  # type: ignore[attr-defined]
        for height in range(1, _DECODING_ROWS + 1)
        for panels in range(1, 1 + -(-widest_tile(layout) // height))
    }
    tall = builder.or_(builder.icmp_signed(">", rows, I64(_DECODING_ROWS)), builder.icmp_signed("==", kind, I64(0)))
    with builder.if_then(tall):
        _in_fp32_from_memory(builder, layout, tile, rows, builder.icmp_signed(">", kind, I64(0)))
    for shape in emit.cases(builder, tile.shape, low):
        _in_fp32(builder, layout, tile, *low[shape])


def _clear(builder: Any, tile: Tile, rows: Any, panels: int) -> None:
    with emit.loop(builder, 0, builder.mul(rows, I64(2 * panels))) as vector:
        emit.write(builder, offset(builder, tile.sums, (vector, 4 * LANES)), FLOATS(None))


def _in_fp32(builder: Any, layout: Coded, tile: Tile, rows: int, panels: int) -> None:
    """Multiplies each weight as it is decoded."""
    sums = Sums(builder, rows, 2 * panels, tile.sums, 4 * panels * PANEL)
    sums.store()
    with emit.loop(builder, 0, tile.chunks) as chunk:
        streams = start_chunk(builder, layout, tile, chunk, panels, True, layout.groups)
        with emit.loop(builder, 0, layout.groups) as group:
            for _, fetch in streams:
                fetch(group)
            x = offset(builder, tile.x, (chunk, tile.x_chunk_bytes), (group, 4 * GROUP))
            for inputs in zip(*(layout.read_weights(builder, start, group) for start, _ in streams), strict=True):
                for panel, (index, vectors) in enumerate(inputs):
                    sums.add(offset(builder, x, 4 * index), layout.x_bytes, vectors, 2 * panel)
            chain_ends = builder.icmp_unsigned("==", builder.urem(group, I64(CHAIN // GROUP)), I64(CHAIN // GROUP - 1))
            with builder.if_then(chain_ends):
                sums.fold()


def _in_fp32_from_memory(builder: Any, layout: Coded, tile: Tile, rows: Any, once: Any) -> None:
    """Decodes a chunk of a panel into the nearest cache, and multiplies all the rows by it."""
    weights = emit.allocate(builder, layout.chunk * PANEL)
    _clear(builder, tile, rows, 1)
    bands = builder.udiv(builder.add(rows, I64(_SUMMED_ROWS - 1)), I64(_SUMMED_ROWS))
    with emit.loop(builder, 0, tile.chunks) as chunk:
        for case in emit.cases(builder, builder.zext(once, I64), (0, 1)):
            [(start, fetch)] = start_chunk(builder, layout, tile, chunk, 1, bool(case), layout.groups)
            with emit.loop(builder, 0, layout.groups) as group:
                fetch(group)
                layout.write_weights(builder, start, group, offset(builder, weights, (group, 4 * GROUP * PANEL)))
        with emit.loop(builder, 0, bands) as band:
            first, end = (builder.udiv(builder.mul(rows, it), bands) for it in (band, builder.add(band, I64(1))))
            x = offset(builder, tile.x, (chunk, tile.x_chunk_bytes), (first, layout.x_bytes))
            for height in emit.cases(builder, builder.sub(end, first), range(1, _SUMMED_ROWS + 1)):
                sums = Sums(builder, height, 2, offset(builder, tile.sums, (first, 4 * PANEL)), 4 * PANEL)
                with emit.loop(builder, 0, layout.chunk // CHAIN) as chain:
                    with emit.loop(builder, 0, CHAIN // 2) as pair:
                        for step in range(2):
                            place = offset(builder, weights, (chain, 4 * CHAIN * PANEL), (pair, 8 * PANEL))
                            places = (offset(builder, place, 4 * (step * PANEL + at)) for at in (0, LANES))
                            column = offset(builder, x, (chain, 4 * CHAIN), (pair, 8), 4 * step)
                            sums.add(column, layout.x_bytes, [emit.read(builder, it, FLOATS) for it in places])
                    sums.fold()


def _in_int8(builder: Any, layout: Coded, tile: Tile, rows: Any, panels: int, once: bool) -> None:
    """A group's weights stay in registers while all the rows pass."""
    together = REGISTERS // (2 * QUADS)
    _clear(builder, tile, rows, panels)
    with emit.loop(builder, 0, tile.chunks) as chunk:
        streams = start_chunk(builder, layout, tile, chunk, panels, once, layout.groups)
        with emit.loop(builder, 0, layout.groups) as group:
            first_x = offset(builder, tile.x, (chunk, tile.x_chunk_bytes), (group, layout.x_group_bytes))
            for panel, (start, fetch) in enumerate(streams):
                fetch(group)
                for first in range(0, 2, together):
                    held = {
                        2 * panel + vector: (
                            [layout.read_quad(builder, start, group, quad, vector) for quad in range(QUADS)],
                            [layout.read_factors(builder, start, group, it, vector) for it in range(layout.blocks)],
                        )
                        for vector in range(first, first + together)
                    }
                    with emit.loop(builder, 0, rows) as row:
                        x = offset(builder, first_x, (row, layout.x_bytes))
                        for vector, (quads, factors) in held.items():
                            place = offset(builder, tile.sums, (row, 4 * panels * PANEL), 4 * LANES * vector)
                            total = emit.read(builder, place, FLOATS)
                            emit.write(builder, place, _add_group(builder, layout, total, x, quads, factors))


def _add_group(builder: Any, layout: Coded, total: Any, x: Any, quads: Sequence[Any], factors: Sequence[Any]) -> Any:
    count = QUADS // layout.blocks
    for block, (scale, weight_offset) in enumerate(factors):
        own = range(block * count, (block + 1) * count)
        words = [emit.broadcast(builder, emit.read(builder, offset(builder, x, 4 * it), I32), LANES) for it in own]
        sums = builder.sitofp(_exact_sums(builder, layout, [quads[it] for it in own], words), FLOATS)
        x_scale, addend, x_sum = layout.read_trailer(builder, x, block)
        total = emit.elementwise(builder, "fma", scaled(builder, sums, x_scale, addend), scale, total)
        if weight_offset is not None:
            total = emit.elementwise(builder, "fma", x_sum, weight_offset, total)
    return total


def _exact_sums(builder: Any, layout: Coded, quads: Sequence[Any], words: Sequence[Any]) -> Any:
    product, sums, pairs = layout.product, WORDS(None), list(zip(quads, words, strict=True))
    # As many products as cannot overflow 16 bits.
    run = max(1, (2**15 - 1) // (2 * 127 * layout.largest)) if product.in_halves else len(pairs)
    for first in range(0, len(pairs), run):
        part = WORDS(None)
        for quad, word in pairs[first : first + run]:
            part = product.add(builder, part, quad, word)
        sums = add_halves(builder, sums, part) if product.in_halves else part
    return sums
