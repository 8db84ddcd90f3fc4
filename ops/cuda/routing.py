"""Which experts each token goes to, and which tokens each expert gets. The host learns neither.

Pair p is token p // top_k with the expert that it ranks at p % top_k.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trueodds.ops.cuda.matmul import matmul
from trueodds.ops.dense import DenseWeight
from trueodds.ops.protocol import Experts


@dataclass(frozen=True)
class Routes:
    shares: Tensor  # fp32 [T, top_k]
    counts: Tensor  # int32 [experts]
    members: Tensor  # int32 [experts, T]. A row begins with the expert's pairs, of which a token has at most one.


def route(routed: Tensor, experts: Experts[DenseWeight]) -> Routes:
    scores = matmul(routed, experts.router.matrix, experts.router.bias, torch.float32)
    tokens, count = scores.shape
    chosen = scores.new_empty(tokens, experts.top_k, dtype=torch.int32)
    routes = Routes(scores.new_empty(chosen.shape), chosen.new_empty(count), chosen.new_empty(count, tokens))
    padded = triton.next_power_of_2(count)
    rows = max(1, 512 // padded)
    _choose[(triton.cdiv(tokens, rows),)](
        scores,
        experts.scales,
        chosen,
        routes.shares,
        tokens,
        EXPERTS=count,
        TOP_K=experts.top_k,
        RENORMALIZE=experts.renormalize,
        PADDED=padded,
        ROWS=rows,
        enable_fp_fusion=False,
    )
    _group[(count,)](chosen, routes.counts, routes.members, tokens, TOP_K=experts.top_k, TILE=1024)
    return routes


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    all_scores: tl.tensor,
    scales: tl.tensor | None,
    chosen: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    ids = tl.arange(0, PADDED)[None, :]
    inside = (rows < tokens) & (ids < EXPERTS)
    scores = tl.load(all_scores + rows * EXPERTS + ids, mask=inside, other=-float("inf"))
    # A NaN equals no maximum, and its token would be left without experts. As in torch, it ranks first.
    keys = tl.where(scores == scores, scores, float("inf"))
    ranks = tl.full((ROWS, PADDED), TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = ranks == TOP_K
        best = tl.max(tl.where(free, keys, -float("inf")), 1, keep_dims=True)
        first = tl.min(tl.where(free & (keys == best), ids, PADDED), 1, keep_dims=True)
        ranks = tl.where(ids == first, rank, ranks)

    taken = ranks < TOP_K
    weights = tl.exp(scores - tl.max(keys, 1, keep_dims=True))
    if RENORMALIZE:
        weights = tl.where(taken, weights, 0.0)
    weights /= tl.sum(weights, 1, keep_dims=True)
    if scales is not None:
        weights *= tl.load(scales + ids, mask=ids < EXPERTS, other=0.0)
    tl.store(chosen + rows * TOP_K + ranks, ids, mask=inside & taken)
    tl.store(shares + rows * TOP_K + ranks, weights, mask=inside & taken)


@triton.jit(do_not_specialize=["tokens"])
def _group(
    chosen: tl.tensor, counts: tl.tensor, members: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Each program reads every pair and keeps one expert's, which takes neither a sort nor an atomic."""
    expert = tl.program_id(0)
    own = members + expert.to(tl.int64) * tokens
    count = 0
    for first in range(0, tokens * TOP_K, TILE):
        pairs = first + tl.arange(0, TILE)
        mine = tl.load(chosen + pairs, mask=pairs < tokens * TOP_K, other=-1) == expert
        tl.store(own + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pairs, mask=mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)
