"""Each token's own adapter, in two launches that depend on the count of tokens alone.

A program takes one slot's part of a tile of tokens, and ends at once if that is empty. A token's sums run in one order
whatever its neighbours are, and one without an adapter is never written.
"""

import triton
import triton.language as tl
from torch import Tensor

from trueodds.ops.cuda.matmul import tile_product
from trueodds.ops.dense import DenseBank
from trueodds.ops.protocol import Adapters

_ROWS, _NARROW, _WIDE = 16, 16, 64


def add_low_rank(out: Tensor, x: Tensor, bank: DenseBank, adapters: Adapters) -> None:
    """out += up(down(x)), in place."""
    tokens, (slots, rank, _) = len(x), bank.down.shape
    inner = x.new_empty(tokens, rank)
    for source, matrices, target, columns, step in (
        (x, bank.down, inner, _NARROW, _WIDE),
        (inner, bank.up, out, _WIDE, _NARROW),
    ):
        _, outputs, depth = matrices.shape
        _low_rank[triton.cdiv(tokens, _ROWS), triton.cdiv(outputs, columns), slots - 1](
            source,
            matrices,
            target,
            adapters.rows,
            adapters.slots,
            bank.ranks,
            tokens,
            outputs,
            depth,
            EXPANDS=target is out,
            ROWS=_ROWS,
            COLUMNS=columns,
            STEP=step,
            enable_fp_fusion=False,
        )


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["table_rows"])
def _low_rank(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    table_rows: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    EXPANDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows, slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2) + 1
    own = tl.load(slots + tl.load(table_rows + rows, mask=rows < tokens, other=0), mask=rows < tokens, other=0) == slot
    # Past its rank, a slot holds what an earlier adapter left.
    rank = tl.load(ranks + slot)
    used_outputs, used_depth = (outputs, rank) if EXPANDS else (rank, depth)
    if (tl.max(own.to(tl.int32)) == 0) | (rank == 0) | (tl.program_id(1) * COLUMNS >= used_outputs):
        return

    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real_columns = columns < used_outputs
    left, right = x + rows.to(tl.int64) * depth, matrices + (slot.to(tl.int64) * outputs + columns) * depth
    total = tile_product(left, own, right, real_columns, used_depth, STEP)
    target = out + rows.to(tl.int64) * outputs + columns
    if EXPANDS:
        total += tl.load(target, mask=own & real_columns, other=0.0).to(tl.float32)
        tl.debug_barrier()  # No warp may still have the old values to read.
    tl.store(target, total, mask=own & real_columns)
