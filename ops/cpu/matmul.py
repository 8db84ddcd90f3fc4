"""out = residual + cap(activation(norm(x) @ (weight + adapter) + bias)), over packed weights.

Rows go in bands, each as tall as a tile, and bands in groups that fit a core's cache. First the threads norm the rows,
round them if the products are narrow, and lay them out. Then a task multiplies one group by one tile's panels, and
finishes each tile's sums while they are still in the nearest cache.
"""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, address, decode, on_stack
from trueodds.ops.cpu.elementary import exp, gelu, tanh
from trueodds.ops.cpu.formats import PANEL
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.low_rank import NO_EXPANSION, Expansion, expand
from trueodds.ops.cpu.norms import NormFields, moments, normed, normed_at
from trueodds.ops.cpu.routines import run_routine
from trueodds.ops.cpu.simd import (
    Pointer,
    at,
    fma,
    lane_ids,
    load,
    load_first,
    maximum,
    minimum,
    pointer,
    prefetch,
    select,
    store,
    store_first,
)
from trueodds.ops.cpu.target import CACHE_LINE, LANES
from trueodds.ops.cpu.tiles import MATMUL_ROWS, shape_of
from trueodds.ops.cpu.weights import LONGEST_CHUNK, PackedWeight
from trueodds.ops.cpu.workers import for_each

CACHED_X_BYTES = 384 * 2**10  # Of a core's second-level cache.
_FEWEST_BANDS = 4  # With fewer, reading the weights would take longer than multiplying them.
_OWN_BANDS = 8  # With so many for each thread, it keeps to the rows that it laid out.
_TILE_SUMS = MATMUL_ROWS * PANEL


class MatmulCall(NamedTuple):
    x: Floats
    residual: Floats
    out: Floats
    bands: Floats  # Scratch of `scratch_shape`, for [bands][chunks][height][x_bytes].
    threads: int
    soft_cap: float  # 0 for none.
    # The weight's outputs may be only some of the columns of `out` and `residual`.
    first_column: int
    out_width: int
    norm: NormFields
    weight: PackedWeight
    expansion: Expansion = NO_EXPANSION


def scratch_shape(tokens: int, weight: PackedWeight) -> tuple[int, int]:
    """In floats. The last band has room for a whole tile."""
    return tokens + MATMUL_ROWS, weight.chunks * weight.x_bytes // 4


@inline
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size


class Grid(NamedTuple):
    """How rows are cut into bands, and into groups * columns tasks."""

    tokens: int
    height: int
    groups: int
    columns: int


@inline
def grid_for(call: MatmulCall, tokens: int) -> Grid:
    weight, bands = call.weight, _ceil(tokens, call.weight.tallest_tile)
    height = _ceil(tokens, bands)
    groups = _ceil(bands, max(_FEWEST_BANDS, CACHED_X_BYTES // (height * weight.chunks * weight.x_bytes)))
    if bands >= _OWN_BANDS * call.threads:
        groups = _ceil(groups, call.threads) * call.threads
    panels = _ceil(weight.widest_tile, height) if bands == 1 else 1  # Only a lone band has tiles of several panels.
    # A multiple of the threads, so that they finish together.
    columns = min(weight.panels, _ceil(weight.panels, panels * call.threads) * call.threads)
    return Grid(tokens, height, groups, columns)


def run_matmul(arguments: int, tokens: int, team: int) -> int:
    if tokens == 0:
        return 0
    grid = grid_for(decode(arguments, MatmulCall), tokens)
    for_each(team, tokens, _lay_out, (arguments, grid.height))
    for_each(team, grid.groups * grid.columns, _multiply, (arguments, grid))
    return 0


@native
def _lay_out(row: int, thread: int, arguments: int, height: int) -> None:
    call = decode(arguments, MatmulCall)
    lay_out_row(call, row, address(call.bands), row, height, 0)


@native
def _multiply(task: int, thread: int, arguments: int, grid: Grid) -> None:
    call = decode(arguments, MatmulCall)
    multiply_task(call, grid, task, address(call.bands), 0, 0)


@inline
def lay_out_row(call: MatmulCall, source: int, bands: int, row: int, height: int, expert: int) -> None:
    """Makes x[source] that `row` of the bands at the address `bands`, for one `expert` of the weight."""
    weight, width, floats = call.weight, call.weight.inputs, on_stack(LONGEST_CHUNK, np.float32)
    x, within = at(call.x, source * width), row % height
    mean, factor = moments(x, width, call.norm)
    for chunk in range(weight.chunks):
        place = (row - within) * weight.chunks + chunk * height + within
        target, first = pointer(bands + place * weight.x_bytes, np.float32), chunk * weight.chunk
        for line in range(0, weight.x_bytes, CACHE_LINE):  # Of the next band: scattered stores wait for their lines.
            prefetch(target, (height * weight.chunks * weight.x_bytes + line) // 4)
        for column in range(0, weight.chunk, LANES):
            prefetch(x, width + first + column)
            if address(weight.order):
                left = width - first - column
                columns = load_first(weight.order, expert * width + first + column, left, 0)
                values = select(lane_ids() < left, normed_at(x, columns, call.norm, mean, factor), 0.0)
            else:
                values = normed(x, first + column, width, call.norm, mean, factor)
            store(floats if weight.rounder else target, column, values)
        if weight.rounder:
            run_routine(weight.rounder, (address(floats), address(target), 0))


@inline
def multiply_task(call: MatmulCall, grid: Grid, task: int, bands: int, expert: int, first_row: int) -> None:
    """With the bands at the address `bands`, and one `expert` of the weight. Results go to out[first_row:]."""
    weight, sums, (tokens, height, groups, columns) = call.weight, on_stack(_TILE_SUMS, np.float32), grid
    group, column, count = task // columns, task % columns, _ceil(tokens, height)
    first, end = count * group // groups * height, min(tokens, count * (group + 1) // groups * height)
    panel = weight.panels * column // columns
    panels = weight.panels * (column + 1) // columns - panel
    passes, panel_bytes = _ceil(end - first, height), weight.chunks * weight.chunk_bytes
    weights = address(weight.data) + (expert * weight.panels + panel) * panel_bytes
    # Several passes share the fetching of the next panel, so memory never idles.
    ahead, pace = weights + panel_bytes, _ceil(weight.chunk_bytes, passes)
    for row in range(first, end, height):
        rows, x = min(height, end - row), bands + row * weight.chunks * weight.x_bytes
        for index in range(first_row + row, first_row + row + rows):
            prefetch(call.out, index * call.out_width + call.first_column + (panel * PANEL >> weight.gated))
            prefetch(call.out, index * call.out_width + call.first_column + ((panel * PANEL + LANES) >> weight.gated))
        shape, x_chunk_bytes = shape_of(rows, panels, passes == 1), height * weight.x_bytes
        run_routine(weight.multiplier, (shape, x, x_chunk_bytes, weights, weight.chunks, address(sums), ahead, pace))
        ahead += weight.chunks * pace
        if address(call.expansion.up):
            expand(call.expansion, sums, first_row + row, rows, panel, panels)
        _finish(call, sums, first_row + row, rows, expert, panel, panels)


@inline
def _finish(call: MatmulCall, sums: Pointer, row: int, rows: int, expert: int, panel: int, panels: int) -> None:
    """Takes sums [rows, panels * PANEL] through the bias, the activation, the cap and the residual, to `out`."""
    weight, width = call.weight, panels * PANEL
    step = PANEL if weight.gated else LANES
    if address(weight.bias):
        for first in range(0, width, LANES):
            bias = load(weight.bias, (expert * weight.panels + panel) * PANEL + first)
            for index in range(rows):
                store(sums, index * width + first, load(sums, index * width + first) + bias)
    if weight.limit:
        for index in range(0, rows * width, PANEL):
            store(sums, index, minimum(weight.limit, load(sums, index)))
            store(sums, index + LANES, minimum(weight.limit, maximum(-weight.limit, load(sums, index + LANES))) + 1.0)
    if weight.gelu:
        for index in range(0, rows * width, step):
            store(sums, index, gelu(load(sums, index)))
    if weight.tanh:
        for index in range(0, rows * width, step):
            store(sums, index, tanh(load(sums, index)))
    if weight.linear or weight.gated:
        for index in range(0, rows * width, step):
            values = load(sums, index)
            if weight.linear:
                divisor = exp(-values * fma(values * weight.cubic, values, weight.linear)) + 1.0
                values = values / divisor if weight.times_x else 1.0 / divisor
            store(sums, index, values * load(sums, index + LANES) if weight.gated else values)
    if call.soft_cap:
        for index in range(0, rows * width, step):
            store(sums, index, tanh(load(sums, index) / call.soft_cap) * call.soft_cap)
    for first in range(0, width, step):
        column = (panel * PANEL + first) >> weight.gated
        left = weight.outputs - column
        for index in range(rows):
            values, target = (
                load(sums, index * width + first),
                (row + index) * call.out_width + call.first_column + column,
            )
            if address(call.residual):
                values += load_first(call.residual, target, left, 0.0)
            store_first(call.out, target, left, values)
