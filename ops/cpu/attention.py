"""Causal attention over the paged cache, one code for prefill and decode.

A task takes a few consecutive tokens of one sequence and one KV head; its rows are their queries for that head. It
walks the context in segments with a running softmax. Segments begin at fixed positions, and a hidden position adds an
exact zero, so a row's bits do not depend on the rows beside it.
"""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.attention_tiles import ATTENTION_ROWS, ATTENTION_WIDTH, CHAIN, add_values, score_keys
from trueodds.ops.cpu.calls import Floats, address, decode, on_stack
from trueodds.ops.cpu.elementary import exp, tanh
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.pool import UNLIMITED, Pages, all_mapped, keys_at
from trueodds.ops.cpu.simd import (
    Pointer,
    at,
    lane_ids,
    load,
    load_first,
    maximum,
    pointer,
    prefetch,
    reduce_max,
    reduce_sum,
    select,
    splat,
    store,
    store_first,
)
from trueodds.ops.cpu.target import CACHE_LINE, LANES, SUM_LANES
from trueodds.ops.cpu.workers import for_each
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.ops.protocol import Attention

_SEGMENT = 256
_SEGMENT_BLOCKS, _TILE_BLOCKS = _SEGMENT // BLOCK_SIZE, CHAIN // BLOCK_SIZE
_TASK_ROWS = 48
_LOWEST = np.finfo(np.float32).min  # Finite, so that a segment that a row cannot see scales it by exactly 1.
# A row of scratch: a segment's scores, the highest so far, the weights' sums by lane, then the query and the total.
_HIGHEST, _WEIGHT, _QUERY = _SEGMENT, _SEGMENT + SUM_LANES, _SEGMENT + 2 * SUM_LANES


class Tasks(NamedTuple):
    tokens: int  # The most in one task.
    group: int  # Queries to a KV head.
    total: int  # Where a row of scratch has its weighted sum of values.
    stride: int  # From one row of scratch to the next.


def split_into_tasks(attention: Attention) -> Tasks:
    group, padded = attention.heads // attention.kv_heads, attention.head_dim + -attention.head_dim % ATTENTION_WIDTH
    return Tasks(max(1, _TASK_ROWS // group), group, _QUERY + padded, _QUERY + 2 * padded)


class AttendCall(NamedTuple):
    queries: Floats
    out: Floats
    scratch: Floats  # [threads * tasks.tokens * tasks.group, tasks.stride]
    scale: float
    soft_cap: float  # 0 for none.
    window: int
    sinks: Floats
    tasks: Tasks
    pages: Pages


def run_attend(arguments: int, tokens: int, team: int) -> int:
    pages = decode(arguments, AttendCall).pages
    if not all_mapped(pages, tokens, UNLIMITED):
        return 1
    for_each(team, tokens * pages.kv_heads, _attend, (arguments, tokens))
    return 0


@inline
def _joins_previous(call: AttendCall, token: int, tokens: int) -> bool:
    """Whether `token` is in the task of the one before it."""
    rows, positions = call.pages.rows, call.pages.positions
    if token == 0 or token == tokens or rows[token] != rows[token - 1]:
        return False
    return bool(positions[token] == positions[token - 1] + 1 and positions[token] % call.tasks.tokens != 0)


@native
def _attend(task: int, thread: int, arguments: int, tokens: int) -> None:
    call = decode(arguments, AttendCall)
    pages, tasks, head, token = call.pages, call.tasks, task // tokens, task % tokens
    if _joins_previous(call, token, tokens):
        return
    count = 1
    while _joins_previous(call, token + count, tokens):
        count += 1
    width, rows, position = pages.head_dim, count * tasks.group, pages.positions[token]
    scratch = at(call.scratch, thread * tasks.tokens * tasks.group * tasks.stride)
    token_floats = pages.kv_heads * tasks.group * width
    place = token * token_floats + head * tasks.group * width
    for own in range(place, place + count * token_floats, token_floats):
        for column in range(own, own + tasks.group * width, CACHE_LINE // 4):
            prefetch(call.queries, column)
    for index in range(count):
        for member in range(tasks.group):
            query = at(call.queries, place + index * token_floats + member * width)
            _begin_row(
                call, at(scratch, (index * tasks.group + member) * tasks.stride), query, head * tasks.group + member
            )
    for own in range(place, place + count * token_floats, token_floats):
        for column in range(own, own + tasks.group * width, CACHE_LINE // 4):
            prefetch(call.out, column)

    blocks, ahead = on_stack(_SEGMENT_BLOCKS, np.int64), on_stack(_SEGMENT_BLOCKS, np.int64)
    lowest, end = max(0, position + 1 - call.window), position + count
    for start in range(lowest - lowest % _SEGMENT, end, _SEGMENT):
        first, last = max(lowest - start, 0), min(end - start, _SEGMENT)
        _find_blocks(pages, pages.rows[token], head, start, end, blocks, _SEGMENT_BLOCKS)
        if start + _SEGMENT < end:
            _find_blocks(pages, pages.rows[token], head, start + _SEGMENT, end, ahead, _TILE_BLOCKS)
        else:  # Probably what the next task will read.
            other, other_head = (task + count) % tokens, (task + count) // tokens % pages.kv_heads
            _find_blocks(pages, pages.rows[other], other_head, 0, pages.positions[other] + 1, ahead, _TILE_BLOCKS)
        _score_segment(scratch, rows, tasks.stride, width, pages.item, blocks, first, last)
        aligned = first - first % SUM_LANES
        for index in range(count):
            seen = position + index + 1 - start
            for row in range(index * tasks.group, (index + 1) * tasks.group):
                _bound(call, at(scratch, row * tasks.stride), aligned, last, seen - call.window, seen)
        for row in range(rows):
            _weigh(call, at(scratch, row * tasks.stride), aligned, last)
        _add_segment(scratch, rows, tasks, width, pages.item, blocks, ahead, first, last)

    for index in range(count):
        for member in range(tasks.group):
            out = at(call.out, place + index * token_floats + member * width)
            _end_row(call, at(scratch, (index * tasks.group + member) * tasks.stride), out)


@inline
def _end_row(call: AttendCall, own: Pointer, out: Pointer) -> None:
    weights = load(own, _WEIGHT)
    for lane in range(LANES, SUM_LANES, LANES):
        weights += load(own, _WEIGHT + lane)
    share, width = np.float32(1) / reduce_sum(weights), call.pages.head_dim
    for column in range(0, width, LANES):
        store_first(out, column, width - column, load(own, call.tasks.total + column) * share)


@inline
def _begin_row(call: AttendCall, own: Pointer, query: Pointer, head: int) -> None:
    zeros = splat(np.float32(0))
    own[_HIGHEST] = _LOWEST
    for lane in range(0, SUM_LANES, LANES):
        store(own, _WEIGHT + lane, zeros)
    if address(call.sinks):
        own[_HIGHEST], own[_WEIGHT] = call.sinks[head], 1
    for column in range(0, call.tasks.total - _QUERY, LANES):
        store(own, _QUERY + column, load_first(query, column, call.pages.head_dim - column, 0.0) * call.scale)
        store(own, call.tasks.total + column, zeros)


@inline
def _find_blocks(pages: Pages, row: int, head: int, start: int, end: int, addresses: Pointer, count: int) -> None:
    """`count` blocks from position `start` on. The sequence's last stands in for those past its `end`."""
    for index in range(count):
        addresses[index] = address(keys_at(pages, row, min(start + index * BLOCK_SIZE, end - 1), head))


@native
def _score_segment(
    scratch: Pointer, rows: int, stride: int, width: int, item: int, blocks: Pointer, first: int, last: int
) -> None:
    """Each tile of rows fetches a share of the next keys, or of the first values, so that memory never idles."""
    begin, pace = first - first % ATTENTION_WIDTH, -(-item * BLOCK_SIZE // -(-rows // ATTENTION_ROWS))
    for key in range(begin, last, ATTENTION_WIDTH):
        following, done = (
            (key + ATTENTION_WIDTH, 0) if key + ATTENTION_WIDTH < last else (begin, item * BLOCK_SIZE * width)
        )
        for row in range(0, rows, ATTENTION_ROWS):
            own, tile = at(scratch, row * stride), min(ATTENTION_ROWS, rows - row)
            fetch = at(blocks, following // BLOCK_SIZE), done, pace
            score_keys(tile, at(own, _QUERY), at(own, key), at(blocks, key // BLOCK_SIZE), (width, stride, item), fetch)
            done += width * pace


@native
def _add_segment(
    scratch: Pointer,
    rows: int,
    tasks: Tasks,
    width: int,
    item: int,
    blocks: Pointer,
    ahead: Pointer,
    first: int,
    last: int,
) -> None:
    """As `_score_segment`, for the values. After the last come the keys of the blocks `ahead`."""
    half, pace = item * BLOCK_SIZE * width, -(-item * ATTENTION_WIDTH // (_TILE_BLOCKS * -(-rows // ATTENTION_ROWS)))
    for key in range(first - first % CHAIN, last, CHAIN):
        start, stop = max(key, first), min(key + CHAIN, last)
        following, done = (at(blocks, stop // BLOCK_SIZE), half) if stop < last else (ahead, 0)
        end = done + half
        for row in range(0, rows, ATTENTION_ROWS):
            own, tile = at(scratch, row * tasks.stride), min(ATTENTION_ROWS, rows - row)
            for column in range(0, width, ATTENTION_WIDTH):
                sizes = start, stop, column, width, tasks.stride, item
                add_values(tile, own, at(own, tasks.total + column), blocks, sizes, (following, done, pace))
                done += (stop - start) * pace
        for missed in range(done, end, CACHE_LINE):
            for block in range(_TILE_BLOCKS):
                prefetch(pointer(following[block], np.uint8), missed)


@inline
def _bound(call: AttendCall, own: Pointer, first: int, last: int, low: int, high: int) -> None:
    """Caps a row's scores [first, last), hides those outside [low, high), and rescales its sums to the new highest."""
    if call.soft_cap:
        for key in range(first, last, LANES):
            store(own, key, tanh(load(own, key) / call.soft_cap) * call.soft_cap)
    if low > first or high < _SEGMENT:
        for key in range(first, last, LANES):
            keys = lane_ids() + key
            store(own, key, select((keys >= max(low, 0)) & (keys < high), load(own, key), -np.inf))
    before = splat(own[_HIGHEST])
    highests = before
    for key in range(first, last, LANES):
        highests = maximum(load(own, key), highests)
    highest = own[_HIGHEST] = reduce_max(highests)
    factor = exp(before - highest)
    for lane in range(_WEIGHT, _WEIGHT + SUM_LANES, LANES):
        store(own, lane, load(own, lane) * factor)
    for column in range(call.tasks.total, call.tasks.total + call.pages.head_dim, LANES):
        store(own, column, load(own, column) * factor)


@inline
def _weigh(call: AttendCall, own: Pointer, first: int, last: int) -> None:
    """Turns a row's scores into weights. Separate from `_bound`, so that rows do not wait for each other."""
    highest = own[_HIGHEST]
    for lane in range(0, SUM_LANES, LANES):
        sums = load(own, _WEIGHT + lane)
        for key in range(first + lane, last, SUM_LANES):
            weights = exp(load(own, key) - highest)
            store(own, key, weights)
            sums += weights
        store(own, _WEIGHT + lane, sums)
