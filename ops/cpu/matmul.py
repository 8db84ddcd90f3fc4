"""out = residual + cap(activation(norm(x) @ weight + bias)), over packed weights.

Rows go in bands, each as tall as a tile, and bands in groups that fit a core's cache. A task multiplies one group by
one tile's panels. A thread norms a group into scratch of its own when it first meets it, and finishes each tile's sums
while they are still in the nearest cache.
"""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, address, decode, on_stack
from trueodds.ops.cpu.elementary import exp, tanh
from trueodds.ops.cpu.formats import CHUNK, PANEL
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.norms import NormFields, moments, normed
from trueodds.ops.cpu.simd import Pointer, at, fma, load, load_first, prefetch, store, store_first
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.tiles import FULL_PACE, MATMUL_ROWS, PREFETCH_BYTES, multiply, shape_of
from trueodds.ops.cpu.weights import PackedWeight
from trueodds.ops.cpu.workers import for_each

_CACHED_X_BYTES = 384 * 2**10  # Of a core's second-level cache.
_FEWEST_BANDS = 4  # With fewer, reading the weights would take longer than multiplying them.
_TILE_SUMS = MATMUL_ROWS * PANEL
_BANDS = 32


class MatmulCall(NamedTuple):
    x: Floats
    residual: Floats
    out: Floats
    scratch: Floats  # For each thread: which group it holds, then from _BANDS on [bands][chunks][height][CHUNK].
    threads: int
    scratch_width: int
    group_bands: int  # The most bands in a group.
    soft_cap: float  # 0 for none.
    norm: NormFields
    weight: PackedWeight


def split_into_groups(weight: PackedWeight) -> tuple[int, int]:
    """`scratch_width` and `group_bands`."""
    band = MATMUL_ROWS * weight.chunks * CHUNK
    bands = max(_FEWEST_BANDS, _CACHED_X_BYTES // (4 * band))
    return _BANDS + bands * band, bands


@inline
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size


def run_matmul(arguments: int, tokens: int, team: int) -> int:
    if tokens == 0:
        return 0
    call = decode(arguments, MatmulCall)
    bands = _ceil(tokens, MATMUL_ROWS)
    height, groups = _ceil(tokens, bands), _ceil(bands, call.group_bands)
    # A multiple of the threads, so that they finish together.
    columns = _ceil(call.weight.panels, _ceil(call.weight.widest_tile, height) * call.threads) * call.threads
    columns = min(columns, call.weight.panels)
    for thread in range(call.threads):
        call.scratch[thread * call.scratch_width] = -1
    for_each(team, groups * columns, _multiply_group, (arguments, tokens, height, groups, columns))
    return 0


@native
def _multiply_group(
    task: int, thread: int, arguments: int, tokens: int, height: int, groups: int, columns: int
) -> None:
    call = decode(arguments, MatmulCall)
    weight, scratch, sums = call.weight, at(call.scratch, thread * call.scratch_width), on_stack(_TILE_SUMS, np.float32)
    group, column, bands = task // columns, task % columns, _ceil(tokens, height)
    first, end = bands * group // groups * height, min(tokens, bands * (group + 1) // groups * height)
    if scratch[0] != group:
        scratch[0] = group
        _lay_out(arguments, at(scratch, _BANDS), first, end, height)

    panel = weight.panels * column // columns
    panels = weight.panels * (column + 1) // columns - panel
    passes, panel_bytes = _ceil(end - first, height), weight.chunks * weight.chunk_bytes
    weights = address(weight.data) + panel * panel_bytes
    # One pass fetches just ahead of itself. Several share the fetching of the next panel, so memory never idles.
    ahead, pace = weights + (PREFETCH_BYTES // panels if passes == 1 else panel_bytes), _ceil(FULL_PACE, passes)
    for row in range(first, end, height):
        rows, x = min(height, end - row), address(at(scratch, _BANDS + (row - first) * weight.chunks * CHUNK))
        for index in range(row, row + rows):
            prefetch(call.out, index * weight.outputs + (panel * PANEL >> weight.gated))
            prefetch(call.out, index * weight.outputs + ((panel * PANEL + LANES) >> weight.gated))
        shape = shape_of(rows, panels, passes == 1)
        multiply(weight.tiles, (shape, x, 4 * height * CHUNK, weights, weight.chunks, address(sums), ahead, pace))
        ahead += panel_bytes * pace // FULL_PACE
        _finish(call, sums, row, rows, panel, panels)


@native
def _lay_out(arguments: int, bands: Pointer, first: int, end: int, height: int) -> None:
    call = decode(arguments, MatmulCall)
    width, padded = call.weight.inputs, call.weight.chunks * CHUNK
    for row in range(end - first):
        x, target = at(call.x, (first + row) * width), at(bands, (row - row % height) * padded + row % height * CHUNK)
        mean, factor = moments(x, width, call.norm)
        for column in range(0, padded, LANES):
            prefetch(x, width + column)
            within = column % CHUNK
            store(target, (column - within) * height + within, normed(x, column, width, call.norm, mean, factor))


@inline
def _finish(call: MatmulCall, sums: Pointer, row: int, rows: int, panel: int, panels: int) -> None:
    """Takes sums [rows, panels * PANEL] through the bias, the activation, the cap and the residual, to `out`."""
    weight, width = call.weight, panels * PANEL
    step = PANEL if weight.gated else LANES
    if address(weight.bias):
        for index in range(0, rows * width, LANES):
            store(sums, index, load(sums, index) + load(weight.bias, panel * PANEL + index % width))
    if weight.linear or weight.gated:
        for index in range(0, rows * width, step):
            values = load(sums, index)
            if weight.linear:
                values /= exp(-values * fma(values * weight.cubic, values, weight.linear)) + 1.0
            store(sums, index, values * load(sums, index + LANES) if weight.gated else values)
    if call.soft_cap:
        for index in range(0, rows * width, step):
            store(sums, index, tanh(load(sums, index) / call.soft_cap) * call.soft_cap)
    for first in range(0, width, step):
        column = (panel * PANEL + first) >> weight.gated
        left = weight.outputs - column
        for index in range(rows):
            values, target = load(sums, index * width + first), (row + index) * weight.outputs + column
            if address(call.residual):
                values += load_first(call.residual, target, left, 0.0)
            store_first(call.out, target, left, values)
