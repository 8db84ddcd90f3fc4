"""Quantized weights, whatever file they come from: a code for each weight, and factors that runs of weights share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

SLICE_ELEMENTS = 2**20  # Enough to outweigh the calls into torch, and little memory beside the weights.
SPANS = (256, 128, 64, 32, 16)


class Factor(NamedTuple):
    dtype: torch.dtype  # A float, int8 or uint8.
    span: int  # How many consecutive inputs share one. It is one of SPANS.


@dataclass(frozen=True)
class Coding:
    """A weight is (its code's value - zero) * the product of its scales + the product of its offsets, in fp32."""

    bits: int  # Of a code: 1 to 8.
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...] = ()
    zero: int = 0  # 0 or a power of two, so that it takes no rounding to scale it.
    table: tuple[int, ...] = ()  # The values of 4-bit codes, from 0 to 255. Without one, a code is its own value.
    fp8: bool = False  # A code's value is the float8_e4m3fn with its bits.

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.offsets

    @property
    def exact_dtype(self) -> torch.dtype:
        """A float that holds every weight."""
        return torch.bfloat16 if self == MXFP4 else torch.float32

    def floats(self, codes: Tensor, *factors: Tensor) -> Tensor:
        """fp32 [N, K], from what a `Quantized` decodes to."""
        if self.table:
            codes = torch.tensor(self.table, dtype=torch.uint8)[codes.int()]
        values = (codes.view(torch.float8_e4m3fn) if self.fp8 else codes).float() - self.zero
        spread = [
            own.float()[..., None].expand(-1, -1, factor.span).flatten(1)[:, : codes.shape[1]]
            for own, factor in zip(factors, self.factors, strict=True)
        ]
        scaled = values * math.prod(spread[: len(self.scales)])
        return scaled + math.prod(spread[len(self.scales) :]) if self.offsets else scaled


WeightFormat = torch.dtype | Coding

# The values of FP4 (E2M1), doubled to make them integers. So a scale is half of the format's own.
FP4_ZERO = 16
FP4_TABLE = tuple(FP4_ZERO + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
MXFP4 = Coding(4, (Factor(torch.bfloat16, 32),), zero=FP4_ZERO, table=FP4_TABLE)
_HALVED_POWERS = torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)], dtype=torch.float64).bfloat16()


def mxfp4_scales(exponents: Tensor) -> Tensor:
    """From the format's own, which are bytes."""
    return _HALVED_POWERS[exponents.int()]


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix [N, K], or a stack of them, as its file holds it. Rows are picked as a tensor's are, and decode later.

    `decode` takes rows of each of `stored`, and returns uint8 codes [n, K], then [n, ceil(K / span)] for each factor.
    """

    coding: Coding
    shape: tuple[int, ...]
    stored: tuple[Tensor, ...]  # Each begins with the axes of shape[:-1], and then runs along the inputs.
    decode: Callable[..., Sequence[Tensor]]
    order: Tensor | None = None  # [K]: the input that each column of codes belongs to, if they are not in order.

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Tensor) -> "Quantized":
        stored = tuple(own[index] for own in self.stored)
        axes = len(self.shape) - 1 - isinstance(index, int)
        return replace(self, shape=(*stored[0].shape[:axes], self.shape[-1]), stored=stored)

    def floats(self) -> Tensor:
        """In fp32, with the inputs in order."""
        floats = torch.empty(self.shape, dtype=torch.float32)
        step = 1 if floats.ndim > 2 else max(1, SLICE_ELEMENTS // self.shape[-1])
        places = None if self.order is None else self.order.argsort()
        for first in range(0, len(self), step):
            if floats.ndim > 2:
                floats[first] = self[first].floats()
            else:
                rows = self.coding.floats(*self.decode(*self[first : first + step].stored))
                floats[first : first + step] = rows if places is None else rows.gather(1, places.expand_as(rows))
        return floats


Rows = Tensor | Quantized


def as_floats(rows: Rows) -> Tensor:
    return rows.floats() if isinstance(rows, Quantized) else rows.detach()


def split_rows(rows: Rows, heights: Sequence[int]) -> list[Rows]:
    return [rows[sum(heights[:index]) : sum(heights[: index + 1])] for index in range(len(heights))]


def columns(matrix: Rows, first: int, end: int) -> Rows:
    """Those inputs alone. They stay quantized if the cuts fall between blocks."""
    if isinstance(matrix, Quantized) and matrix.order is None:
        inputs, span = matrix.shape[1], max(factor.span for factor in matrix.coding.factors)
        if not (first % span or end % span or inputs % span):
            stored = (own[:, own.shape[1] * first // inputs : own.shape[1] * end // inputs] for own in matrix.stored)
            return replace(matrix, shape=(len(matrix), end - first), stored=tuple(stored))
    return as_floats(matrix)[:, first:end]


def unpack_bits(packed: Tensor, bits: int, axis: int) -> Tensor:
    """The fields of `bits` bits in each byte, from the lowest, along a new `axis`."""
    fields = [packed >> shift if shift else packed for shift in range(0, 8, bits)]
    return torch.stack([*(field & (2**bits - 1) for field in fields[:-1]), fields[-1]], axis)
