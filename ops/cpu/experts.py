"""A mixture of experts: routes the tokens, sorts them by expert, and multiplies each group by its expert alone.

Experts go in waves, in the order of their ids, with as many rows as stay in the cache. A decode step is one wave. A
token adds up its experts in that order, wherever the waves happen to end.
"""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, Integers, address, decode
from trueodds.ops.cpu.elementary import exp
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.matmul import CACHED_X_BYTES, MatmulCall, grid_for, lay_out_row, multiply_task
from trueodds.ops.cpu.simd import Pointer, at, fma, load_first, splat, store_first
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.weights import PackedWeight
from trueodds.ops.cpu.workers import for_each

_COLUMNS = 256  # That one task adds up.


class Routes(NamedTuple):
    """A pair is a token and one of its experts, numbered token * top_k + rank."""

    scores: Floats  # [tokens, experts], which are overwritten.
    scales: Floats
    experts: int
    top_k: int
    renormalize: int
    chosen: Integers  # By pair.
    shares: Floats  # By pair.
    pairs: Integers  # Sorted by expert.
    starts: Integers  # [experts + 2]: where each expert's begin among those.


class ExpertsCall(NamedTuple):
    routes: Routes
    up: MatmulCall  # From the tokens to a wave's rows. Both have bands for twice as many rows as a wave.
    down: MatmulCall
    out: Floats
    wave_rows: int  # A wave has no more, unless it is of one expert.
    tasks: Integers  # [experts + 1]: where each expert's begin among its wave's.


def wave_rows(up: PackedWeight, threads: int) -> int:
    return threads * CACHED_X_BYTES // (up.chunks * up.x_bytes)


def run_experts(arguments: int, tokens: int, team: int) -> int:
    call = decode(arguments, ExpertsCall)
    for_each(team, tokens, _route, (arguments,))
    _sort(call.routes, tokens * call.routes.top_k)
    starts, first = call.routes.starts, 0
    while starts[first] < starts[call.routes.experts]:
        end = first + 1
        while end < call.routes.experts and (
            starts[end] == starts[first] or starts[end + 1] - starts[first] <= call.wave_rows
        ):
            end += 1
        for stage in range(2):
            matmul = call.down if stage else call.up
            call.tasks[first] = 0
            for expert in range(first, end):
                rows = starts[expert + 1] - starts[expert]
                grid = grid_for(matmul, max(rows, 1))
                call.tasks[expert + 1] = call.tasks[expert] + (grid.groups * grid.columns if rows else 0)
            for_each(team, starts[end] - starts[first], _lay_out, (arguments, stage, first))
            for_each(team, call.tasks[end], _multiply, (arguments, stage, first))
        for_each(team, -(-call.down.weight.outputs // _COLUMNS), _add_up, (arguments, starts[first], starts[end]))
        first = end
    return 0


@native
def _route(token: int, thread: int, arguments: int) -> None:
    """Also clears the token's sum."""
    call = decode(arguments, ExpertsCall)
    routes, width = call.routes, call.down.weight.outputs
    scores, chosen = at(routes.scores, token * routes.experts), at(routes.chosen, token * routes.top_k)
    for rank in range(routes.top_k):
        best = -1
        for expert in range(routes.experts):
            if (best < 0 or scores[expert] > scores[best]) and not _is_among(expert, chosen, rank):
                best = expert
        chosen[rank] = best
    highest, total = scores[chosen[0]], np.float32(0)
    for expert in range(0, routes.experts, LANES):
        left = routes.experts - expert
        store_first(scores, expert, left, exp(load_first(scores, expert, left, 0.0) - highest))
    for index in range(routes.top_k if routes.renormalize else routes.experts):
        total += scores[chosen[index] if routes.renormalize else index]
    for rank in range(routes.top_k):
        scale = routes.scales[chosen[rank]] if address(routes.scales) else np.float32(1)
        routes.shares[token * routes.top_k + rank] = scores[chosen[rank]] / total * scale
    for column in range(0, width, LANES):
        store_first(call.out, token * width + column, width - column, splat(np.float32(0)))


@inline
def _is_among(expert: int, chosen: Pointer, count: int) -> bool:
    found = False
    for rank in range(count):
        found |= chosen[rank] == expert
    return found


@inline
def _sort(routes: Routes, pairs: int) -> None:
    """A counting sort. An expert's place is kept one entry late, so that it ends as the next one's start."""
    starts = routes.starts
    for index in range(routes.experts + 2):
        starts[index] = 0
    for pair in range(pairs):
        starts[routes.chosen[pair] + 2] += 1
    for index in range(2, routes.experts + 2):
        starts[index] += starts[index - 1]
    for pair in range(pairs):
        routes.pairs[starts[routes.chosen[pair] + 1]] = pair
        starts[routes.chosen[pair] + 1] += 1


@inline
def _bands(matmul: MatmulCall, first_row: int) -> int:
    """The address of an expert's bands. They lie twice their rows apart, since the last may not be full."""
    return int(address(matmul.bands) + 2 * first_row * matmul.weight.chunks * matmul.weight.x_bytes)


@native
def _lay_out(row: int, thread: int, arguments: int, stage: int, first: int) -> None:
    call = decode(arguments, ExpertsCall)
    routes, matmul = call.routes, call.down if stage else call.up
    pair = routes.pairs[routes.starts[first] + row]
    start, end = routes.starts[routes.chosen[pair]], routes.starts[routes.chosen[pair] + 1]
    first_row, source = start - routes.starts[first], row if stage else pair // routes.top_k
    height = grid_for(matmul, end - start).height
    lay_out_row(matmul, source, _bands(matmul, first_row), row - first_row, height, routes.chosen[pair])


@native
def _multiply(task: int, thread: int, arguments: int, stage: int, first: int) -> None:
    call = decode(arguments, ExpertsCall)
    starts, matmul, expert = call.routes.starts, call.down if stage else call.up, first
    while call.tasks[expert + 1] <= task:
        expert += 1
    grid, first_row = grid_for(matmul, starts[expert + 1] - starts[expert]), starts[expert] - starts[first]
    multiply_task(matmul, grid, task - call.tasks[expert], _bands(matmul, first_row), expert, first_row)


@native
def _add_up(task: int, thread: int, arguments: int, start: int, end: int) -> None:
    call = decode(arguments, ExpertsCall)
    routes, width = call.routes, call.down.weight.outputs
    for row in range(end - start):
        pair = routes.pairs[start + row]
        own, total = at(call.down.out, row * width), at(call.out, pair // routes.top_k * width)
        for column in range(task * _COLUMNS, min(width, (task + 1) * _COLUMNS), LANES):
            left = width - column
            added = fma(load_first(own, column, left, 0.0), routes.shares[pair], load_first(total, column, left, 0.0))
            store_first(total, column, left, added)
