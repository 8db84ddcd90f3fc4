"""A mixture of experts, in launches that depend on the count of tokens alone.

A program takes a tile of one expert's pairs, so an expert that no token chose is never read. Tiles depend on the
weights alone, each pair has a row of its own, and a token's rows are added by rank: its bits are the same in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trueodds.ops.cuda.matmul import tile_of_program
from trueodds.ops.cuda.pointwise import activated, activation_arguments
from trueodds.ops.cuda.routing import Routes, route
from trueodds.ops.cuda.tilings import on_tensor_cores
from trueodds.ops.dense import DenseWeight
from trueodds.ops.protocol import Experts

_TILE = 1024


def mix_experts(x: Tensor, routed: Tensor, experts: Experts[DenseWeight]) -> Tensor:
    out = torch.empty_like(x)
    tokens, width = x.shape
    if tokens == 0:
        return out
    routes = route(routed, experts)
    inner = through_experts(x, experts.up, routes, pairs_per_row=experts.top_k)
    parts = through_experts(inner, experts.down, routes, pairs_per_row=1)
    columns = min(triton.next_power_of_2(width), _TILE)
    rows = _TILE // columns
    _add_shares[triton.cdiv(tokens, rows), triton.cdiv(width, columns)](
        parts,
        routes.shares,
        out,
        tokens,
        width,
        TOP_K=experts.top_k,
        ROWS=rows,
        COLUMNS=columns,
        enable_fp_fusion=False,
    )
    return out


def through_experts(x: Tensor, weight: DenseWeight, routes: Routes, pairs_per_row: int) -> Tensor:
    """A row for each pair: its expert's `weight` applied to its row of x, with the bias and the activation."""
    count, height, depth = weight.matrix.shape
    pairs, outputs = routes.shares.numel(), height // (1 + weight.gated)
    out = x.new_empty(pairs, outputs)
    rows, columns, step = (64, 64, 64) if on_tensor_cores(x.dtype) else (32, 32, 16)
    columns //= 1 + weight.gated  # Each takes two sums then, and registers hold no more.
    # Enough for any routing: at worst, the last tile of each chosen expert holds one pair.
    row_tiles = (pairs + min(count, pairs) * (rows - 1)) // rows
    _expert_matmul[(row_tiles * triton.cdiv(outputs, columns),)](
        x,
        weight.matrix,
        weight.bias,
        out,
        routes.counts,
        routes.members,
        len(routes.shares),
        row_tiles,
        outputs,
        depth,
        *activation_arguments(weight.activation),
        GATED=weight.gated,
        PAIRS_PER_ROW=pairs_per_row,
        EXPERTS=count,
        PADDED=triton.next_power_of_2(count),
        ROWS=rows,
        COLUMNS=columns,
        STEP=step,
        num_stages=4,
        maxnreg=255,  # As for the dense matmul.
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["tokens", "row_tiles"])
def _expert_matmul(
    x: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor | None,
    out: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    row_tiles: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    ACTIVATION: tl.constexpr,
    alpha: tl.tensor,
    limit: tl.tensor,
    GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row_tile, column_tile = tile_of_program(row_tiles, tl.cdiv(outputs, COLUMNS))
    ids = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(counts + ids, mask=ids < EXPERTS, other=0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int64))
    if expert >= EXPERTS:
        return

    places = (row_tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real_rows, real_columns = places < tl.load(counts + expert), columns < outputs
    pairs = tl.load(members + expert * tokens + places, mask=real_rows, other=0)
    # Rows of all the experts' matrices, as if stacked. An up projection's are `outputs` after its gate's.
    lines = expert * outputs * (2 if GATED else 1) + columns

    steps = tl.arange(0, STEP)
    left = x + (pairs // PAIRS_PER_ROW).to(tl.int64) * depth + steps[None, :]
    right = matrices + lines * depth + steps[:, None]
    up_right = matrices + (lines + outputs) * depth + steps[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, depth, STEP):
        remains = steps < depth - first
        inputs = tl.load(left + first, mask=real_rows & remains[None, :], other=0.0)
        wanted = real_columns & remains[:, None]
        total = tl.dot(inputs, tl.load(right + first, mask=wanted, other=0.0), total, input_precision="ieee")
        if GATED:
            up = tl.dot(inputs, tl.load(up_right + first, mask=wanted, other=0.0), up, input_precision="ieee")
    if biases is not None:
        total += tl.load(biases + lines, mask=real_columns, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(biases + lines + outputs, mask=real_columns, other=0.0).to(tl.float32)
    total = activated(total, up if GATED else None, ACTIVATION, alpha, limit)
    tl.store(out + pairs.to(tl.int64) * outputs + columns, total, mask=real_rows & real_columns)


@triton.jit(do_not_specialize=["tokens"])
def _add_shares(
    parts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < width)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for rank in tl.static_range(TOP_K):
        pairs = rows * TOP_K + rank
        share = tl.load(shares + pairs, mask=rows < tokens, other=0.0)
        total += share * tl.load(parts + pairs * width + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + rows * width + columns, total, mask=inside)
