"""Norms and rotates a step's queries and keys, and stores its keys and values."""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, address, decode
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.norms import NormFields, moments, normed
from trueodds.ops.cpu.pool import Pages, all_mapped, keys_at
from trueodds.ops.cpu.simd import (
    Pointer,
    at,
    load_first,
    maximum,
    minimum,
    pointer,
    prefetch,
    store,
    store_first,
    to_bits,
    to_float16,
)
from trueodds.ops.cpu.target import CACHE_LINE, LANES
from trueodds.ops.cpu.workers import for_each
from trueodds.ops.paging import BLOCK_SIZE

_RUNS = 8  # For each head, where there are tokens enough.
_LARGEST_HALF = 65504.0


class StoreCall(NamedTuple):
    qkv: Floats
    queries: Floats
    scratch: Floats  # [threads, scratch_width], for a key and then a value.
    scratch_width: int
    heads: int
    qkv_width: int
    shares_kv: int
    angles: Floats  # [positions, rotated]
    positions: int
    rotated: int
    q_norm: NormFields
    k_norm: NormFields
    v_norm: NormFields
    pages: Pages


def run_store(arguments: int, tokens: int, team: int) -> int:
    call = decode(arguments, StoreCall)
    if not all_mapped(call.pages, tokens, call.positions):
        return 1
    size = min(BLOCK_SIZE, max(1, tokens // _RUNS))
    runs = -(-tokens // size)
    for_each(team, runs * call.pages.kv_heads, _store_run, (arguments, tokens, runs, size))
    return 0


@native
def _store_run(task: int, thread: int, arguments: int, tokens: int, runs: int, size: int) -> None:
    """A run of tokens for one KV head. Tasks are in attention's order, so that a core reads what it wrote."""
    call, head, first = decode(arguments, StoreCall), task // runs, task % runs * size
    end = min(first + size, tokens)
    for token in range(first, end):
        _fetch(call, head, token)
    for token in range(first, end):
        _store_head(call, head, token, thread)


@inline
def _fetch(call: StoreCall, head: int, token: int) -> None:
    pages = call.pages
    width, group, position = pages.head_dim, call.heads // pages.kv_heads, pages.positions[token]
    qkv = at(call.qkv, token * call.qkv_width)
    block = keys_at(pages, pages.rows[token], position, head)
    for column in range(head * group * width, (head + 1) * group * width, BLOCK_SIZE):
        prefetch(qkv, column)
        prefetch(call.queries, token * call.heads * width + column)
    for column in range(0, width, BLOCK_SIZE):
        prefetch(qkv, (call.heads + head) * width + column)
        prefetch(qkv, (call.heads + pages.kv_heads + head) * width + column)
        prefetch(block, ((BLOCK_SIZE + position % BLOCK_SIZE) * width + column) * pages.item)
    for line in range(0, BLOCK_SIZE * width * pages.item, CACHE_LINE):
        prefetch(block, line)


@inline
def _store_head(call: StoreCall, head: int, token: int, thread: int) -> None:
    """One token's key and value for one head, and the queries that read them."""
    pages = call.pages
    width, group, position = pages.head_dim, call.heads // pages.kv_heads, pages.positions[token]
    qkv = at(call.qkv, token * call.qkv_width)
    angles = at(call.angles, position * call.rotated)
    for query in range(head * group, (head + 1) * group):
        target = at(call.queries, (token * call.heads + query) * width)
        _turn(at(qkv, query * width), target, width, call.q_norm, angles, call.rotated // 2)
    if call.shares_kv:
        return

    key, value = at(call.scratch, thread * call.scratch_width), at(qkv, (call.heads + pages.kv_heads + head) * width)
    _turn(at(qkv, (call.heads + head) * width), key, width, call.k_norm, angles, call.rotated // 2)
    if address(call.v_norm.weight):
        _turn(value, at(key, width), width, call.v_norm, angles, 0)
        value = at(key, width)
    block, slot = address(keys_at(pages, pages.rows[token], position, head)), position % BLOCK_SIZE
    if pages.item == 4:
        _place(pointer(block, np.float32), slot, width, key, value)
    else:
        halves = pointer(address(key), np.uint16)  # Over the key, as it is read.
        _narrow(key, halves, width, pages.clamped)
        _narrow(value, at(halves, width), width, pages.clamped)
        _place(pointer(block, np.uint16), slot, width, halves, at(halves, width))


@inline
def _narrow(floats: Pointer, halves: Pointer, width: int, clamped: Pointer) -> None:
    for column in range(0, width, LANES):
        values = load_first(floats, column, width - column, 0.0)
        if to_bits(abs(values) > _LARGEST_HALF):
            values, clamped[0] = minimum(_LARGEST_HALF, maximum(-_LARGEST_HALF, values)), 1
        store(halves, column, to_float16(values))


@inline
def _place(block: Pointer, slot: int, width: int, key: Pointer, value: Pointer) -> None:
    for column in range(width):
        block[column * BLOCK_SIZE + slot] = key[column]
    for column in range(0, width, LANES):
        values = load_first(value, column, width - column, 0)
        store_first(block, (BLOCK_SIZE + slot) * width + column, width - column, values)


@inline
def _turn(source: Pointer, target: Pointer, width: int, norm: NormFields, angles: Pointer, half: int) -> None:
    mean, factor = moments(source, width, norm)
    for column in range(0, width, LANES):
        store_first(target, column, width - column, normed(source, column, width, norm, mean, factor))
    for column in range(0, half, LANES):
        left = half - column
        cos, sin = load_first(angles, column, left, 0.0), load_first(angles, half + column, left, 0.0)
        low, high = load_first(target, column, left, 0.0), load_first(target, half + column, left, 0.0)
        store_first(target, column, left, low * cos - high * sin)
        store_first(target, half + column, left, high * cos + low * sin)
