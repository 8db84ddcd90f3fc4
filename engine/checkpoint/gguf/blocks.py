"""ggml's quantized types, which GGUF files hold. Each decoder takes blocks as bytes [rows, blocks, a block's bytes]."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trueodds.ops.quantized import MXFP4, Coding, Factor, mxfp4_scales, unpack_bits


def _half(pairs: Tensor) -> Tensor:
    return pairs.contiguous().view(torch.float16).flatten(1)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """[rows, inputs]. Each `run` of bytes holds that many inputs in its lowest bits, then as many in the next."""
    return unpack_bits(packed.unflatten(2, (-1, run)), bits, 3).flatten(1)


def _q8_0(blocks: Tensor) -> Sequence[Tensor]:
    scale, codes = blocks.split([2, 32], 2)
    return (codes ^ 128).flatten(1), _half(scale)


def _q4(blocks: Tensor) -> Sequence[Tensor]:
    """Q4_0 and IQ4_NL begin with a scale, and Q4_1 with a scale and an offset."""
    return _fields(blocks[..., -16:], 4, 16), *map(_half, blocks[..., :-16].split(2, 2))


def _q5(blocks: Tensor) -> Sequence[Tensor]:
    """As `_q4`, with the fifth bits before the others."""
    codes = _fields(blocks[..., -16:], 4, 16) | _FIFTH_BITS[blocks[..., -20:-16].flatten(1).int()].view(torch.uint8)
    return codes, *map(_half, blocks[..., :-20].split(2, 2))


# Spreads a byte over eight.
_FIFTH_BITS = (unpack_bits(torch.arange(256, dtype=torch.uint8), 1, 1) << 4).view(torch.int64)[:, 0]


def _mxfp4(blocks: Tensor) -> Sequence[Tensor]:
    return _fields(blocks[..., 1:], 4, 16), mxfp4_scales(blocks[..., 0])


def _q2_k(blocks: Tensor) -> Sequence[Tensor]:
    fine, codes, scale, minimum = blocks.split([16, 64, 2, 2], 2)
    return _fields(codes, 2, 32), _half(scale), (fine & 15).flatten(1), -_half(minimum), (fine >> 4).flatten(1)


def _q3_k(blocks: Tensor) -> Sequence[Tensor]:
    high, low, fine_low, fine_high, scale = blocks.split([32, 64, 8, 4, 2], 2)
    fine = (_fields(fine_low, 4, 8) | _fields(fine_high, 2, 4) << 4).view(torch.int8) - 32
    return _fields(low, 2, 32) | _fields(high, 1, 32) << 2, _half(scale), fine


def _k_factors(blocks: Tensor) -> Sequence[Tensor]:
    """Q4_K and Q5_K have 8 fine scales and 8 minimums of 6 bits. The last 4 of each take the first 4's spare bits."""
    scale, minimum, scales, minimums, rest = blocks[..., :16].split([2, 2, 4, 4, 4], 2)
    fine = [
        torch.cat([first & 63, low | first >> 6 << 4], 2).flatten(1)
        for first, low in ((scales, rest & 15), (minimums, rest >> 4))
    ]
    return _half(scale), fine[0], -_half(minimum), fine[1]


def _q4_k(blocks: Tensor) -> Sequence[Tensor]:
    return _fields(blocks[..., 16:], 4, 32), *_k_factors(blocks)


def _q5_k(blocks: Tensor) -> Sequence[Tensor]:
    return _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4, *_k_factors(blocks)


def _q6_k(blocks: Tensor) -> Sequence[Tensor]:
    low, high, fine, scale = blocks.split([128, 64, 16, 2], 2)
    return _fields(low, 4, 64) | _fields(high, 2, 32) << 4, _half(scale), fine.flatten(1).view(torch.int8)


def _iq4_xs(blocks: Tensor) -> Sequence[Tensor]:
    scale, fine_high, fine_low, codes = blocks.split([2, 2, 4, 128], 2)
    fine = (_fields(fine_low, 4, 1) | _fields(fine_high, 2, 1) << 4).view(torch.int8) - 32
    return _fields(codes, 4, 16), _half(scale), fine


class BlockType(NamedTuple):
    coding: Coding
    decode: Callable[[Tensor], Sequence[Tensor]]


def _two_levels(fine: torch.dtype, span: int) -> tuple[Factor, ...]:
    return Factor(torch.float16, 256), Factor(fine, span)


_HALF = (Factor(torch.float16, 32),)
_IQ4 = tuple(128 + value for value in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

BLOCK_TYPES: Mapping[str, BlockType] = {
    "Q8_0": BlockType(Coding(8, _HALF, zero=128), _q8_0),
    "Q4_0": BlockType(Coding(4, _HALF, zero=8), _q4),
    "Q4_1": BlockType(Coding(4, _HALF, _HALF), _q4),
    "Q5_0": BlockType(Coding(5, _HALF, zero=16), _q5),
    "Q5_1": BlockType(Coding(5, _HALF, _HALF), _q5),
    "IQ4_NL": BlockType(Coding(4, _HALF, zero=128, table=_IQ4), _q4),
    "MXFP4": BlockType(MXFP4, _mxfp4),
    "Q2_K": BlockType(Coding(2, _two_levels(torch.uint8, 16), _two_levels(torch.uint8, 16)), _q2_k),
    "Q3_K": BlockType(Coding(3, _two_levels(torch.int8, 16), zero=4), _q3_k),
    "Q4_K": BlockType(Coding(4, _two_levels(torch.uint8, 32), _two_levels(torch.uint8, 32)), _q4_k),
    "Q5_K": BlockType(Coding(5, _two_levels(torch.uint8, 32), _two_levels(torch.uint8, 32)), _q5_k),
    "Q6_K": BlockType(Coding(6, _two_levels(torch.int8, 16), zero=32), _q6_k),
    "IQ4_XS": BlockType(Coding(4, _two_levels(torch.int8, 32), zero=128, table=_IQ4), _iq4_xs),
}
