"""A tile's arguments, and how it asks for its weights before it needs them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.coded import Layout
from trueodds.ops.cpu.emit import I64, offset
from trueodds.ops.cpu.target import CACHE_LINE, IS_AMD

STREAMS = 1 if IS_AMD else 4  # Intel's cores read memory faster from several places at once.
_PAGE_WALK_BYTES = 2**15  # One line this far ahead gets its page translated before the stream arrives.
_AHEAD_BYTES = 8192  # Over all of a tile's panels.

Fetch = Callable[[Any], None]


class Tile(NamedTuple):
    """The arguments of one multiplication: sums [rows, panels * PANEL] = x @ weights. Addresses are integers."""

    shape: Any  # From `shape_of`.
    x: Any  # [chunks][rows][x_bytes]
    x_chunk_bytes: Any
    weights: Any
    chunks: Any
    sums: Any
    # Unless the weights are read once, `pace` bytes from `ahead` on are fetched with each chunk.
    ahead: Any
    pace: Any


def start_chunk(
    builder: Any, layout: Layout, tile: Tile, chunk: Any, panels: int, once: bool, rounds: int
) -> list[tuple[Any, Fetch]]:
    """For each panel, a pointer to this chunk of it, and what each of so many `rounds` calls."""
    panel_bytes, done = (builder.mul(count, I64(layout.chunk_bytes)) for count in (tile.chunks, chunk))
    starts = [offset(builder, tile.weights, (panel, panel_bytes), done) for panel in range(panels)]
    if once:
        return [(start, _fetch_ahead(builder, layout, start, panels, done, panel_bytes, rounds)) for start in starts]
    return [(starts[0], _fetch_next_panel(builder, layout, tile.ahead, chunk, tile.pace, rounds))]


def fetch_lines(builder: Any, start: Any, round_: Any, round_bytes: int, locality: int = 3) -> None:
    for line in range(0, round_bytes, CACHE_LINE):
        emit.prefetch(builder, offset(builder, start, (round_, round_bytes), line), locality)


def _fetch_ahead(
    builder: Any, layout: Layout, start: Any, panels: int, done: Any, panel_bytes: Any, rounds: int
) -> Fetch:
    """For weights that are read once."""
    # They bypass the caches, which keeps Python's memory cached. On Intel that is slower.
    distance, locality = _AHEAD_BYTES // panels, 0 if IS_AMD else 3
    if IS_AMD:
        emit.prefetch(builder, offset(builder, start, distance + panels * _PAGE_WALK_BYTES), 2)
    # Near its end, a stream of a wide tile goes on to its panel in the next tile.
    ending = builder.icmp_signed(">", builder.add(done, I64(distance + CACHE_LINE)), panel_bytes)
    ahead = offset(builder, start, distance, builder.select(ending, builder.mul(panel_bytes, I64(panels - 1)), I64(0)))
    fetch_lines(builder, ahead, 0, layout.header_bytes, locality)
    body, round_bytes = (
        offset(builder, ahead, layout.header_bytes),
        (layout.chunk_bytes - layout.header_bytes) // rounds,
    )
    return lambda round_: fetch_lines(builder, body, round_, round_bytes, locality)


def _fetch_next_panel(builder: Any, layout: Layout, ahead: Any, chunk: Any, pace: Any, rounds: int) -> Fetch:
    """For one of several passes, which fetches at most half of a panel."""
    count = -(-layout.chunk_bytes // (2 * CACHE_LINE * rounds))
    stride = builder.udiv(builder.add(pace, I64(count * rounds - 1)), I64(count * rounds))

    def fetch(round_: Any) -> None:
        for index in range(count):
            place = offset(builder, ahead, (chunk, pace), (round_, builder.mul(stride, I64(count))), (index, stride))
            emit.prefetch(builder, place, 3 if IS_AMD else 2)

    return fetch
