"""Paged causal attention, for any mix of prefill and decode.

A program takes one KV head, a tile of one span's (token, query head) pairs, and every n-th tile of its keys, where n
is the span's number of splits. Tiles of keys lie at fixed positions, and one that a token cannot see leaves its sums as
they were. So with the tiling and n fixed, a token's bits do not depend on what else is in the batch.
"""

import math
from weakref import WeakSet

import torch
import triton
import triton.language as tl
from torch import Tensor

from trueodds.ops.batch import Spans
from trueodds.ops.cuda.pointwise import capped
from trueodds.ops.cuda.pool import SLOTS, key_offsets
from trueodds.ops.cuda.splits import divide, find_work, merge
from trueodds.ops.cuda.tilings import attention_tilings
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.ops.protocol import Attention

_LOG2_E = tl.constexpr(math.log2(math.e))
_compiled: WeakSet[Attention] = WeakSet()


def attend(
    attention: Attention, cache: Tensor, processors: int, exact: bool, spans: Spans, out: Tensor, queries: Tensor
) -> None:
    """`cache` is one layer of the pool. Short spans and long ones each have a launch, and split ones a third."""
    if not len(spans.host):
        return
    # A layer's first call makes every launch, if only with no programs, so that no later batch has to compile one.
    first_call = attention not in _compiled
    if first_call:
        _compiled.add(attention)
    group = attention.heads // attention.kv_heads
    padded = max(16, 1 << (attention.head_dim - 1).bit_length())
    longest = spans.block_table.shape[1] * BLOCK_SIZE
    window = min(attention.window or longest, longest)
    tilings = attention_tilings(padded, queries.dtype, exact)
    shares = divide(spans.host, tilings, group, attention.kv_heads, window, processors, exact)

    parts = queries.new_empty(sum(share.parts for share in shares), attention.head_dim, dtype=torch.float32)
    log_masses = parts.new_empty(len(parts))
    places = parts.new_empty(len(queries) * attention.heads, 2, dtype=torch.int32)
    first_part = 0
    for tiling, share in zip(tilings, shares, strict=True):
        if share.programs or first_call:
            _attend[share.programs, attention.kv_heads](
                queries,
                cache,
                out,
                parts,
                log_masses,
                places,
                spans.positions,
                spans.rows,
                spans.starts,
                spans.block_table,
                spans.block_table.stride(0),
                len(spans.host),
                first_part,
                *share.rule,
                window,
                float(attention.scale),
                None if attention.soft_cap is None else float(attention.soft_cap),
                attention.sinks,
                KV_HEADS=attention.kv_heads,
                GROUP=group,
                HEAD_DIM=attention.head_dim,
                PADDED=padded,
                ROWS=tiling.rows,
                KEYS=tiling.keys,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                maxnreg=tiling.registers,
                enable_fp_fusion=False,
            )
        first_part += share.parts
    if first_part or first_call:
        tokens = max(share.merged_tokens for share in shares)
        merge(parts, log_masses, places[: tokens * attention.heads], out, padded, exact)


@triton.jit(
    do_not_specialize=[
        "table_stride",
        "span_count",
        "first_part",
        "shortest",
        "longest",
        "spare",
        "fewest",
        "most",
        "window",
    ],
    do_not_specialize_on_alignment=["token_positions", "token_rows", "starts", "block_table"],
)
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    places: tl.tensor,
    token_positions: tl.tensor,
    token_rows: tl.tensor,
    starts: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    span_count: tl.tensor,
    first_part: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    spare: tl.tensor,
    fewest: tl.tensor,
    most: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    sinks: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    span, within, splits, earlier_parts = find_work(
        starts, token_positions, span_count, shortest, longest, spare, fewest, most, window, GROUP, ROWS
    )
    if span >= span_count:
        return

    kv_head, first_pair, split = tl.program_id(1), within // splits * ROWS, within % splits
    first_token = tl.load(starts + span)
    pair_count = (tl.load(starts + span + 1) - first_token) * GROUP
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
    place = first_part + earlier_parts * KV_HEADS + (kv_head * pair_count + pairs) * splits
    tl.store(places + 2 * heads, place, mask=real & (split == 0))
    tl.store(places + 2 * heads + 1, splits, mask=real & (split == 0))
    if splits == 1:
        tl.store(out + heads[:, None] * HEAD_DIM + dims, total, mask=inside)
    else:
        part = (place + split).to(tl.int64)
        tl.store(parts + part[:, None] * HEAD_DIM + dims, total, mask=inside)
        tl.store(log_masses + part, peak + tl.log2(mass), mask=real)
