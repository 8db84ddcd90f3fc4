"""What the methods share: checking a matrix's tensors against each other, and building it from its codes and scales."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trueodds.engine.checkpoint.weights import FLOATS, StoredTensor
from trueodds.engine.errors import StartupError
from trueodds.ops.quantized import (
    FP4_TABLE,
    FP4_ZERO,
    MXFP4,
    SPANS,
    Coding,
    Factor,
    Quantized,
    as_floats,
    mxfp4_scales,
    unpack_bits,
)

Settings = Mapping[str, Any]
Shape = tuple[int, ...]
Block = tuple[int, int]  # The outputs and the inputs that share a scale.

SCALES = tuple(FLOATS.values())


class Parts:
    """The tensors whose names begin with `prefix`. Those that are taken leave the checkpoint."""

    def __init__(self, tensors: dict[str, StoredTensor], prefix: str, codes: str) -> None:
        self._tensors, self._prefix = tensors, prefix
        self.codes = tensors.pop(prefix + codes)

    def __contains__(self, ending: str) -> bool:
        return self._prefix + ending in self._tensors

    def take(self, ending: str, dtypes: Sequence[torch.dtype], shape: Shape | None = None) -> StoredTensor:
        if ending not in self:
            raise self.error(f"has no {self._prefix}{ending} beside it")
        return self.checked(self._tensors.pop(self._prefix + ending), dtypes, shape)

    def checked(self, tensor: StoredTensor, dtypes: Sequence[torch.dtype], shape: Shape | None = None) -> StoredTensor:
        if tensor.format not in dtypes:
            raise self.error(f"is {tensor.format}, and should be {' or '.join(map(str, dtypes))}", tensor)
        if shape is not None and tensor.shape != shape:
            raise self.error(f"is {list(tensor.shape)}, and should be {list(shape)}", tensor)
        return tensor

    def matrix_shape(self, tensor: StoredTensor) -> tuple[int, int]:
        if len(tensor.shape) != 2 or not all(tensor.shape):
            raise self.error(f"is {list(tensor.shape)}, and should be a matrix", tensor)
        return tensor.shape[0], tensor.shape[1]

    def block_of(self, scales: StoredTensor, shape: Shape, stated: Sequence[Block]) -> Block:
        """The block that gives the scales their shape: one of the config's, or else a row or the whole matrix."""
        *stack, outputs, inputs = shape
        for rows, columns in (*stated, (1, inputs), (outputs, inputs)):
            counts = (*stack, -(-outputs // rows), -(-inputs // columns))
            if [size for size in scales.shape if size != 1] == [size for size in counts if size != 1]:
                return rows, min(columns, inputs)
        raise self.error(f"is {list(scales.shape)}, which fits no block of the config to {list(shape)}", scales)

    def span(self, columns: int, inputs: int) -> int:
        span = next((span for span in SPANS if columns % span == 0 and (span >= 64 or columns < inputs)), None)
        if span is None and columns < inputs:
            raise self.error(f"has groups of {columns}, which is no multiple of {SPANS[-1]}")
        return span or 64

    def order(self, groups: StoredTensor | None, size: int) -> Tensor | None:
        """With `desc_act` a group's inputs lie anywhere. This order brings them together, unless they are already."""
        if groups is None:
            return None
        ordered, order = values(groups).sort(stable=True)
        if not torch.equal(ordered.long(), torch.arange(len(order)) // size):
            raise self.error(f"does not put the inputs in groups of {size}", groups)
        return None if torch.equal(order, torch.arange(len(order))) else order

    def error(self, clause: str, tensor: StoredTensor | None = None) -> StartupError:
        tensor = tensor or self.codes
        return StartupError(f"The tensor {tensor.name} in {tensor.file} {clause}.")

    def stored(self, kind: str, shape: Shape, coding: Coding, read: Callable[[], Quantized]) -> StoredTensor:
        return StoredTensor(self.codes.file, self.codes.name, shape, coding, read, kind, outputs_first=True)


def values(tensor: StoredTensor) -> Tensor:
    return as_floats(tensor.read())


def unpack(words: Tensor, bits: int) -> Tensor:
    """The fields of `bits` bits along the last axis, as one run of bits from the lowest up."""
    packed = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return unpack_bits(packed, bits, -1).flatten(-2)
    # So many bytes hold 8 fields.
    runs = functional.pad(
        functional.pad(packed, (0, -packed.shape[-1] % bits)).unflatten(-1, (-1, bits)), (0, 8 - bits)
    )
    fields = runs.view(torch.int64) >> torch.arange(0, 8 * bits, bits)
    return fields.bitwise_and(2**bits - 1).to(torch.uint8).flatten(-2)


def spread(factors: Tensor, shape: Shape, block: Block, span: int) -> Tensor:
    """From one for each block to one for each row and span."""
    *stack, outputs, inputs = shape
    by_block = factors.reshape(*stack, -(-outputs // block[0]), -1)
    return by_block[..., torch.arange(outputs)[:, None] // block[0], torch.arange(0, inputs, span) // block[1]]


def integer_matrix(
    parts: Parts,
    kind: str,
    shape: Shape,
    bits: int,
    block: Block,
    scale_dtype: torch.dtype,
    read: Callable[[], tuple[Tensor, Tensor, Tensor | None, Tensor | None]],
    *,
    symmetric: bool,
    signed: bool = False,
) -> StoredTensor:
    """`read` gives words [N, ...] of packed codes, the blocks' scales and zero points, and the order of the columns.

    Codes count from the least value, or are bytes in two's complement if `signed`.
    """
    scale, inputs = Factor(scale_dtype, parts.span(block[1], shape[-1])), shape[-1]
    coding = Coding(bits, (scale,), (scale, Factor(torch.uint8, scale.span)))
    if symmetric:
        coding = Coding(bits, (scale,), zero=2 ** (bits - 1))

    def matrix() -> Quantized:
        words, scales, zeros, order = read()

        def decode(words: Tensor, *factors: Tensor) -> Sequence[Tensor]:
            codes = unpack(words, bits)[:, :inputs]
            codes = codes ^ 128 if signed else codes
            return codes if order is None else codes.index_select(1, order), *factors

        factors = [
            spread(it, shape, block, scale.span) for it in ([scales] if zeros is None else [scales, -scales, zeros])
        ]
        return Quantized(coding, shape, (words, *factors), decode, order)

    return parts.stored(kind, shape, coding, matrix)


def fp8_matrix(parts: Parts, scale_name: str, stated: Sequence[Block]) -> StoredTensor:
    shape = parts.checked(parts.codes, [torch.float8_e4m3fn]).shape
    if len(shape) != 3:  # Experts may be stacked.
        parts.matrix_shape(parts.codes)
    scales = parts.take(scale_name, [*SCALES, torch.uint8, torch.float8_e8m0fnu])
    block, powers = parts.block_of(scales, shape, stated), scales.format not in SCALES
    scale = Factor(torch.bfloat16 if powers else scales.dtype, parts.span(block[1], shape[-1]))
    coding = Coding(8, (scale,), fp8=True)

    def matrix() -> Quantized:
        own = 2 * mxfp4_scales(values(scales).view(torch.uint8)) if powers else values(scales)
        stored = values(parts.codes).view(torch.uint8), spread(own, shape, block, scale.span)
        return Quantized(coding, shape, stored, lambda *rows: rows)

    return parts.stored("FP8", shape, coding, matrix)


def _fp4_codes(packed: Tensor, *scales: Tensor) -> Sequence[Tensor]:
    return unpack(packed.flatten(1), 4), *scales


def mxfp4_matrix(parts: Parts, shape: Shape, exponents: StoredTensor) -> StoredTensor:
    def decode(packed: Tensor, exponents: Tensor) -> Sequence[Tensor]:
        return _fp4_codes(packed, mxfp4_scales(exponents))

    return parts.stored(
        "MXFP4", shape, MXFP4, lambda: Quantized(MXFP4, shape, (values(parts.codes), values(exponents)), decode)
    )


def nvfp4_matrix(parts: Parts, shape: Shape, scales: StoredTensor, divisor: StoredTensor) -> StoredTensor:
    whole = Factor(torch.float32, parts.span(shape[1], shape[1]))
    coding = Coding(4, (whole, Factor(torch.float16, 16)), zero=FP4_ZERO, table=FP4_TABLE)

    def matrix() -> Quantized:
        overall = (0.5 / values(divisor).float()).expand(shape[0], -(-shape[1] // whole.span))
        return Quantized(coding, shape, (values(parts.codes), overall, values(scales).half()), _fp4_codes)

    return parts.stored("NVFP4", shape, coding, matrix)
