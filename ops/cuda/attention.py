"""Paged causal attention, for any mix of prefill and decode.

A program takes one KV head, a tile of one span's (token, query head) pairs, and every n-th tile of its keys, where n
is the number of splits. Tiles of keys lie at fixed positions, and one that a token cannot see leaves its sums as they
were. So with the tiling and n fixed, a token's bits do not depend on what else is in the batch.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trueodds.ops.batch import Spans
from trueodds.ops.cuda.pointwise import capped
from trueodds.ops.cuda.pool import SLOTS, key_offsets
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.ops.protocol import Attention

# Prefill pays for each fixed split with an fp32 copy of its output.
_EXACT_SPLITS = 4
_MOST_SPLITS = 32
# About as many as fit at once. Some compute while the others wait for memory.
_PROGRAMS_PER_PROCESSOR = 4
_LOG2_E = tl.constexpr(math.log2(math.e))
_SPANS_AT_ONCE = tl.constexpr(256)


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


def choose_tiling(padded_dim: int, dtype: torch.dtype, decoding: bool) -> Tiling:
    """Tiles that spill no registers and fit every card's shared memory."""
    if dtype == torch.float32:
        return Tiling(16, 16, warps=4 if padded_dim <= 256 else 8, stages=1)
    # It takes three stages to load ahead through the block table.
    if padded_dim > 256:
        return Tiling(16, 16, warps=8, stages=3)
    if decoding and padded_dim <= 64:
        # Left to choose, ptxas spills to fit a fifth program.
        return Tiling(16, 64, warps=4, stages=3, registers=128)
    if decoding:
        return Tiling(16, 64 if padded_dim <= 128 else 32, warps=4, stages=3)
    if padded_dim <= 128:
        return Tiling(64, 64 if padded_dim <= 64 else 32, warps=4, stages=3)
    return Tiling(32, 32, warps=8, stages=3)


def attend(queries: Tensor, attention: Attention, cache: Tensor, spans: Spans, processors: int, exact: bool) -> Tensor:
    """`cache` is one layer of the pool. The launch depends on the counts of tokens and spans, not on their lengths."""
    out = torch.empty_like(queries)
    tokens, span_count = len(queries), len(spans.host)
    if tokens == 0:
        return out
    group = attention.heads // attention.kv_heads
    padded = max(16, triton.next_power_of_2(attention.head_dim))
    tiling = choose_tiling(padded, queries.dtype, decoding=tokens == span_count and not exact)
    # The most rows that a span's last tile can leave empty.
    slack = tiling.rows - math.gcd(tiling.rows, group)
    tiles = (tokens * group + span_count * slack) // tiling.rows
    longest = spans.block_table.shape[1] * BLOCK_SIZE
    window = min(attention.window or longest, longest)
    filling = triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, tiles * attention.kv_heads)
    splits = _EXACT_SPLITS if exact else min(filling, triton.cdiv(window, tiling.keys), _MOST_SPLITS)

    pairs = tokens * attention.heads if splits > 1 else 1
    parts = queries.new_empty(pairs, splits, attention.head_dim, dtype=torch.float32)
    log_masses = queries.new_empty(pairs, splits, dtype=torch.float32)
    _attend[tiles, attention.kv_heads, splits](
        queries,
        cache,
        out,
        parts,
        log_masses,
        spans.positions,
        spans.rows,
        spans.starts,
        spans.block_table,
        spans.block_table.stride(0),
        span_count,
        window,
        float(attention.scale),
        None if attention.soft_cap is None else float(attention.soft_cap),
        attention.sinks,
        KV_HEADS=attention.kv_heads,
        GROUP=group,
        HEAD_DIM=attention.head_dim,
        PADDED=padded,
        ROWS=tiling.rows,
        SLACK=slack,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
        enable_fp_fusion=False,
    )
    if splits > 1:
        most = _EXACT_SPLITS if exact else _MOST_SPLITS
        rows = max(1, 4096 // (most * padded))
        _merge[(triton.cdiv(pairs, rows),)](
            parts,
            log_masses,
            out,
            pairs,
            splits,
            HEAD_DIM=attention.head_dim,
            PADDED=padded,
            ROWS=rows,
            MOST=most,
            num_warps=8 if most * padded > 8192 else 4,
            enable_fp_fusion=False,
        )
    return out


@triton.jit
def _span_of(
    tile: tl.tensor,
    starts: tl.tensor,
    span_count: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SLACK: tl.constexpr,
) -> tl.tensor:
    """Span s begins at tile (starts[s] * GROUP + s * SLACK) // ROWS, which leaves each one enough, with no scan."""
    begun = 0
    for first in range(0, span_count, _SPANS_AT_ONCE):
        spans = first + tl.arange(0, _SPANS_AT_ONCE)
        real = spans < span_count
        first_tiles = (tl.load(starts + spans, mask=real, other=0) * GROUP + spans * SLACK) // ROWS
        begun += tl.sum((real & (first_tiles <= tile)).to(tl.int32))
    return begun - 1


@triton.jit(
    do_not_specialize=["table_stride", "span_count", "window"],
    do_not_specialize_on_alignment=["token_positions", "token_rows", "starts", "block_table"],
)
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    token_positions: tl.tensor,
    token_rows: tl.tensor,
    starts: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    span_count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    sinks: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    SLACK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    span = _span_of(tile, starts, span_count, GROUP, ROWS, SLACK)
    first_token = tl.load(starts + span)
    pair_count = (tl.load(starts + span + 1) - first_token) * GROUP
    first_pair = (tile - (first_token * GROUP + span * SLACK) // ROWS) * ROWS
    if first_pair >= pair_count:
        return

    pairs = first_pair + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    real = pairs < pair_count
    inside = real[:, None] & (dims < HEAD_DIM)
    heads = ((first_token + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    own = tl.load(queries + heads[:, None] * HEAD_DIM + dims, mask=inside, other=0.0)

    start = tl.load(token_positions + first_token)
    positions = start + pairs // GROUP
    oldest = tl.maximum(start + first_pair // GROUP - window + 1, 0)
    newest = start + (tl.minimum(first_pair + ROWS, pair_count) - 1) // GROUP
    blocks_of_row = block_table + tl.load(token_rows + first_token).to(tl.int64) * table_stride
    first_step = oldest // KEYS
    first_step += (split + splits - first_step % splits) % splits

    # Finite, so that a row which has seen nothing yet takes no difference of infinities.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        # The first split alone counts it, so that the merge does so once.
        sink = tl.load(sinks + kv_head * GROUP + pairs % GROUP, mask=split == 0, other=-float("inf")) * _LOG2_E
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for step in range(first_step, newest // KEYS + 1, splits):
        seen = step * KEYS + tl.arange(0, KEYS)
        # What lies before the window or past the end is not even loaded: a weight of zero would not cancel a NaN.
        stored = (seen >= oldest) & (seen <= newest)
        blocks = tl.load(blocks_of_row + seen // SLOTS, mask=stored, other=0)
        keys = cache + key_offsets(blocks, seen, kv_head, KV_HEADS, HEAD_DIM)[:, None] + dims
        wanted = stored[:, None] & (dims < HEAD_DIM)
        scores = tl.dot(own, tl.trans(tl.load(keys, mask=wanted, other=0.0)), input_precision="ieee")
        scores = scores * (scale * _LOG2_E) if soft_cap is None else capped(scores * scale, soft_cap) * _LOG2_E
        distance = positions[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        values = tl.load(keys + KV_HEADS * SLOTS * HEAD_DIM, mask=wanted, other=0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")

    total *= (1.0 / tl.where(mass == 0, 1.0, mass))[:, None]
    if splits == 1:
        tl.store(out + heads[:, None] * HEAD_DIM + dims, total, mask=inside)
    else:
        part = heads * splits + split
        tl.store(parts + part[:, None] * HEAD_DIM + dims, total, mask=inside)
        tl.store(log_masses + part, peak + tl.log2(mass), mask=real)


@triton.jit(do_not_specialize=["pair_count", "splits"])
def _merge(
    parts: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    pair_count: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """The mean of each pair's parts, weighted by their masses. A split that saw nothing has a mass of zero."""
    pairs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    split = tl.arange(0, MOST)[None, :, None]
    dims = tl.arange(0, PADDED)[None, None, :]
    part, real = pairs * splits + split, (pairs < pair_count) & (split < splits)
    logs = tl.load(log_masses + part, mask=real, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    means = tl.load(parts + part * HEAD_DIM + dims, mask=real & (dims < HEAD_DIM), other=0.0)
    merged = tl.sum(means * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + pairs * HEAD_DIM + dims, merged, mask=(pairs < pair_count) & (dims < HEAD_DIM))
