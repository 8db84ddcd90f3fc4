"""An encoder's attention: each token sees all of its span, so nothing is cached.

A program takes one head and a tile of one span's queries. Tiles begin with the span, so a token's bits do not depend on
what else is in the batch.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from trueodds.ops.batch import Spans
from trueodds.ops.cuda.tilings import on_tensor_cores

_LOG2_E = math.log2(math.e)


def attend_both_ways(heads: int, scale: float, spans: Spans, out: Tensor, qkv: Tensor) -> None:
    if not len(spans.host):
        return
    head_dim = out.shape[1] // heads
    padded = max(16, triton.next_power_of_2(head_dim))
    tile = 64 if on_tensor_cores(qkv.dtype) and padded <= 64 else 32
    _attend_both_ways[len(spans.host), triton.cdiv(int(spans.host.lengths.max()), tile), heads](
        qkv,
        out,
        spans.starts,
        scale * _LOG2_E,
        HEADS=heads,
        HEAD_DIM=head_dim,
        PADDED=padded,
        TILE=tile,
        num_stages=2,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize_on_alignment=["starts"])
def _attend_both_ways(
    qkv: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    first = start + tl.program_id(1) * TILE
    if first >= end:
        return

    dims = tl.arange(0, PADDED)[None, :]
    columns = tl.program_id(2) * HEAD_DIM + dims
    tokens = (first + tl.arange(0, TILE)[:, None]).to(tl.int64)
    inside = (tokens < end) & (dims < HEAD_DIM)
    queries = tl.load(qkv + tokens * (3 * HEADS * HEAD_DIM) + columns, mask=inside, other=0.0)
    peak, mass = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, PADDED), tl.float32)
    for step in range(start, end, TILE):
        seen = step + tl.arange(0, TILE)
        keys = qkv + (3 * seen[:, None].to(tl.int64) + 1) * (HEADS * HEAD_DIM) + columns
        wanted = (seen[:, None] < end) & (dims < HEAD_DIM)
        scores = tl.dot(queries, tl.trans(tl.load(keys, mask=wanted, other=0.0)), input_precision="ieee")
        scores = tl.where(seen[None, :] < end, scores * scale, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - highest[:, None]), tl.exp2(peak - highest)
        values = tl.load(keys + HEADS * HEAD_DIM, mask=wanted, other=0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak, mass = highest, mass * decay + tl.sum(weights, 1)
    tl.store(out + tokens * (HEADS * HEAD_DIM) + columns, total / mass[:, None], mask=inside)
