"""What follows a matmul or a look-up, in one pass: activation, gate, scale, factor, cap and residual."""

import triton
import triton.language as tl
from torch import Tensor

from trueodds.ops.protocol import Activation, ClampedSwiglu

_TILE = 1024


def finish(
    x: Tensor,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    scale: float | None = None,
    factor: Tensor | None = None,
    soft_cap: float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Applies those that are given to x [T, W], in this order. A gate is the first half of a row.

    `factor` has the result's shape, or one column.
    """
    if not gated and all(step is None for step in (activation, scale, factor, soft_cap, residual)):
        return x
    tokens, width = x.shape[0], x.shape[1] // (1 + gated)
    out = x.new_empty(tokens, width)
    columns = min(triton.next_power_of_2(width), _TILE)
    rows = _TILE // columns
    _finish[triton.cdiv(tokens, rows), triton.cdiv(width, columns)](
        x,
        factor,
        residual,
        out,
        None if scale is None else float(scale),
        None if soft_cap is None else float(soft_cap),
        tokens,
        width,
        *activation_arguments(activation),
        GATED=gated,
        ONE_FACTOR=factor is not None and factor.shape[1] == 1,
        ROWS=rows,
        COLUMNS=columns,
        enable_fp_fusion=False,
    )
    return out


def activation_arguments(activation: Activation | None) -> tuple[str | None, float, float]:
    """What `activated` takes after its values."""
    if isinstance(activation, ClampedSwiglu):
        return "clamped_swiglu", float(activation.alpha), float(activation.limit)
    return activation, 0.0, 0.0


@triton.jit
def activated(
    x: tl.tensor, up: tl.tensor | None, ACTIVATION: tl.constexpr, alpha: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    """activation(x) * up, in fp32."""
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = capped(x, 1.0)
    elif ACTIVATION == "clamped_swiglu":
        if up is not None:
            # The card's minimum and maximum would turn a NaN into the limit.
            x = tl.where(x > limit, limit, x)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0
        x *= tl.sigmoid(alpha * x)
    if up is not None:
        x *= up
    return x


@triton.jit
def capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap). The card's own tanh has only 11 good bits."""
    return (2.0 * tl.sigmoid(x * (2.0 / cap)) - 1.0) * cap


@triton.jit(do_not_specialize=["tokens"])
def _finish(
    source: tl.tensor,
    factor: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    scale: tl.tensor | None,
    soft_cap: tl.tensor | None,
    tokens: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    alpha: tl.tensor,
    limit: tl.tensor,
    GATED: tl.constexpr,
    ONE_FACTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < width)
    row_starts = rows.to(tl.int64) * width
    inputs = source + row_starts * (2 if GATED else 1) + columns
    x = tl.load(inputs, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(inputs + width, mask=inside, other=0.0).to(tl.float32) if GATED else None
    x = activated(x, up, ACTIVATION, alpha, limit)
    if scale is not None:
        x *= scale
    if ONE_FACTOR:
        x *= tl.load(factor + rows, mask=rows < tokens, other=0.0).to(tl.float32)
    elif factor is not None:
        x *= tl.load(factor + row_starts + columns, mask=inside, other=0.0).to(tl.float32)
    if soft_cap is not None:
        x = capped(x, soft_cap)
    if residual is not None:
        x += tl.load(residual + row_starts + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row_starts + columns, x, mask=inside)
