"""Quantizes floats while they load. Every operation is one that IEEE 754 fixes, so all processors agree."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from trueodds.ops.quantized import Coding, Factor, WeightFormat

Quantization = Literal["int8", "int4"]

_BLOCK = Factor(torch.bfloat16, 32)
INT8_BLOCKS, INT4_BLOCKS = Coding(8, (_BLOCK,), zero=128), Coding(4, (_BLOCK,), (_BLOCK,))


def can_be_quantized(stored: WeightFormat) -> bool:
    """Integer codes always stay as they are."""
    return not isinstance(stored, Coding) or stored.fp8


def held_as(stored: WeightFormat, quantization: Quantization | None, rounded_to: torch.dtype | None) -> WeightFormat:
    """The format of weights once they are loaded. torch.int8 leaves the layout open."""
    if quantization and can_be_quantized(stored):
        return torch.int8 if quantization == "int8" else INT4_BLOCKS
    return stored if isinstance(stored, Coding) else rounded_to or stored


def _blocks(rows: Tensor) -> Tensor:
    return functional.pad(rows.float(), (0, -rows.shape[1] % _BLOCK.span)).reshape(len(rows), -1, _BLOCK.span)


def _scales(ranges: Tensor, steps: int) -> Tensor:
    """Enlarged by bf16's rounding error, so that the range still fits once the scale is rounded."""
    return (ranges * ((1 + 2**-8) / steps)).clamp_min(2**-126).bfloat16()


def _to_int8(rows: Tensor) -> Sequence[Tensor]:
    blocks = _blocks(rows)
    scales = _scales(blocks.abs().amax(2, keepdim=True), 127)
    return (blocks / scales).round_().add_(128).to(torch.uint8).flatten(1), scales[..., 0]


def _to_int4(rows: Tensor) -> Sequence[Tensor]:
    blocks = _blocks(rows)
    offsets = blocks.amin(2, keepdim=True).bfloat16()
    scales = _scales(blocks.amax(2, keepdim=True) - offsets, 15)
    codes = (blocks - offsets).div_(scales).round_().clamp_(0, 15).to(torch.uint8)
    return codes.flatten(1), scales[..., 0], offsets[..., 0]


# From floats [n, K] to codes and factors.
QUANTIZERS: Mapping[Coding, Callable[[Tensor], Sequence[Tensor]]] = {INT8_BLOCKS: _to_int8, INT4_BLOCKS: _to_int4}
