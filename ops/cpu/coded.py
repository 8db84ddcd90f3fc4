"""How quantized weights lie in memory. One layout serves every Coding, and its instructions follow from the Coding.

A chunk of a panel holds each factor as [chunk / span][PANEL], and then groups of GROUP inputs. A group keeps its codes
in planes of 8, 4, 2 or 1 bits. A plane's word holds a byte's bits for each of 4 inputs, for as many quads as fit.
"""

import functools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from trueodds.ops.cpu import emit, rounding
from trueodds.ops.cpu.emit import F32, I64, offset
from trueodds.ops.cpu.formats import PANEL, Format
from trueodds.ops.cpu.jit import jit
from trueodds.ops.cpu.products import BYTES, FLOATS, FP32, WORDS, Product, look_up
from trueodds.ops.cpu.simd import at, convert, gather, lane_ids, pointer, store
from trueodds.ops.cpu.target import LANES
from trueodds.ops.quantized import Coding

GROUP, QUADS = 32, 8
CHAIN = 64  # Inputs whose fp32 products are summed before they join the total.
_I8, _I16 = ir.IntType(8), ir.IntType(16)


class Coded:
    """For fp32 products, or for int8 ones: then each group of activations becomes bytes, and floats for each block.

    Those are the block's scale, what `zero` adds to its sum of products, and its own sum for the offsets.
    """

    def __init__(self, coding: Coding, product: Product) -> None:
        self.coding, self.product, self.rounds = coding, product, product is not FP32
        self.name = f"{product.numbers}_{coding.bits}_bits_{zlib.crc32(repr(coding).encode()):08x}"
        spans = [factor.span for factor in coding.factors]
        self.largest = max(coding.table, default=2**coding.bits - 1)
        # x86 without VNNI adds two products in 16 bits. Beside large codes, all processors leave it room, so that their
        # bits agree. Shorter blocks win back the precision that this costs.
        self._leaves_room = self.rounds and self.largest > 127
        self.chunk, self.block = max(CHAIN, *spans), min(GROUP // (1 + self._leaves_room), *spans)
        self.blocks, self.groups = GROUP // self.block, self.chunk // GROUP
        sizes = [PANEL * self.chunk // factor.span * factor.dtype.itemsize for factor in coding.factors]
        self._factor_starts = [sum(sizes[:index]) for index in range(len(sizes))]
        self.header_bytes, self.group_bytes = sum(sizes), PANEL * GROUP * coding.bits // 8
        self.chunk_bytes = self.header_bytes + self.groups * self.group_bytes
        # Each plane's lowest bit, which is also its first word in a group, and its width.
        widths = [width for width in (8, 4, 2, 1) if coding.bits & width]
        self._planes = [(sum(widths[:index]), width) for index, width in enumerate(widths)]
        # Whole bytes are widened to floats fastest from [inputs][PANEL].
        self._by_input = coding.bits == 8 and not self.rounds

        signed_product = self._leaves_room and not product.unsigned
        self._signed = signed_product or (self._by_input and coding.zero == 128)  # Values are taken less 128.
        self.zero = coding.zero - 128 * self._signed
        self._trailer_bytes = 4 * (1 + bool(self.zero) + bool(coding.offsets))
        self.x_group_bytes = GROUP + self.blocks * self._trailer_bytes
        self.x_bytes = self.groups * self.x_group_bytes if self.rounds else 4 * self.chunk

    def pack(self, target: Tensor, codes: Tensor, *factors: Tensor) -> None:
        """Writes codes [panels, PANEL, K] and factors [panels, PANEL, K / span] to target [panels, chunks, bytes]."""
        for start, values, factor in zip(self._factor_starts, factors, self.coding.factors, strict=True):
            chunks = values.unflatten(2, (target.shape[1], -1)).permute(0, 2, 3, 1)
            place = target[..., start : start + chunks[0, 0].numel() * factor.dtype.itemsize]
            place.view(factor.dtype).view(chunks.shape).copy_(chunks)
        words = (codes ^ 128 if self._signed and not self.coding.table else codes).view(torch.int32).numpy()
        for low, width in self._planes:
            _pack_plane(words, target.view(torch.int32).numpy(), self.coding.bits, low, width, self._by_input)

    def read_factors(self, builder: Any, chunk: Any, group: Any, block: int, vector: int) -> tuple[Any, Any]:
        """The scales and the offsets, if there are any, of one of a panel's two vectors."""
        first, values = builder.add(builder.mul(group, I64(GROUP)), I64(block * self.block)), []
        for start, (dtype, span) in zip(self._factor_starts, self.coding.factors, strict=True):
            row = builder.udiv(first, I64(span)), PANEL * dtype.itemsize
            place = offset(builder, chunk, start + vector * LANES * dtype.itemsize, row)
            values.append(_read_floats(builder, place, dtype))
        scales, offsets = values[: len(self.coding.scales)], values[len(self.coding.scales) :]
        return functools.reduce(builder.fmul, scales), functools.reduce(builder.fmul, offsets) if offsets else None

    def read_quad(self, builder: Any, chunk: Any, group: Any, quad: int, vector: int) -> Any:
        """A word for each output, with the values of 4 inputs' codes in its bytes."""
        start, codes = self._group(builder, chunk, group), WORDS(None)
        for low, width in self._planes:
            word, field = divmod(quad, 8 // width)
            bits = emit.read(builder, offset(builder, start, 4 * ((low + word) * PANEL + vector * LANES)), WORDS)
            shift = field * width - low
            bits = (builder.lshr if shift > 0 else builder.shl)(bits, WORDS([abs(shift)] * LANES))
            mask = builder.bitcast(BYTES([(2**width - 1) << low] * 4 * LANES), WORDS)
            codes = builder.or_(codes, builder.and_(bits, mask))
        if table := self.coding.table:
            return look_up(builder, [value - 128 * self._signed for value in table], codes)
        return codes

    def read_weights(self, builder: Any, chunk: Any, group: Any) -> Iterator[tuple[int, list[Any]]]:
        """Yields each input of a group, with its two vectors of weights in fp32."""
        for block in range(self.blocks):
            factors = [self.read_factors(builder, chunk, group, block, vector) for vector in range(2)]
            if self.zero:
                factors = [(scale, scaled(builder, FLOATS([-self.zero] * LANES), scale, own)) for scale, own in factors]
            for index in range(block * self.block, (block + 1) * self.block):
                values = (self._read_values(builder, chunk, group, index, vector) for vector in range(2))
                yield index, [scaled(builder, value, *own) for value, own in zip(values, factors, strict=True)]

    def round(self, builder: Any, floats: Any, target: Any, of_weights: Any) -> None:
        with emit.loop(builder, 0, self.groups) as group:
            place = offset(builder, target, (group, self.x_group_bytes))
            for block in range(self.blocks):
                source = offset(builder, floats, (group, 4 * GROUP), 4 * block * self.block)
                values = emit.read(builder, source, ir.VectorType(F32, self.block))
                pairs = [builder.fadd(values, rounding.partners(builder, values, 1))] if self._leaves_room else []
                least_scale = builder.fmul(rounding.largest(builder, values, *pairs), F32(1 / 127))
                integers, scale = rounding.to_integers(builder, values, least_scale)
                narrow = builder.trunc(integers, ir.VectorType(_I8, self.block))
                emit.write(builder, offset(builder, place, block * self.block), narrow)
                # Exact, since the scale has only 8 bits.
                total = builder.fmul(builder.sitofp(emit.reduce(builder, "add", integers), F32), scale)
                trailer = scale, builder.fmul(total, F32(-self.zero)), total
                for own, value in zip(self._trailer(builder, place, block), trailer, strict=True):
                    if own is not None:
                        emit.write(builder, own, value)

    def read_trailer(self, builder: Any, x: Any, block: int) -> list[Any]:
        """A block's scale, addend and sum, of the group at `x`, in all lanes. None where there is no need."""
        places = self._trailer(builder, x, block)
        return [it and emit.broadcast(builder, emit.read(builder, it, F32), LANES) for it in places]

    def _trailer(self, builder: Any, x: Any, block: int) -> list[Any]:
        places = (offset(builder, x, GROUP + block * self._trailer_bytes + 4 * index) for index in range(3))
        return [next(places) if needed else None for needed in (True, self.zero, self.coding.offsets)]

    def read_output(self, builder: Any, chunk: Any, output: Any, floats: Any) -> None:
        with emit.loop(builder, 0, self.groups) as group:
            panel = emit.allocate(builder, GROUP * PANEL)
            self.write_weights(builder, chunk, group, panel)
            with emit.loop(builder, 0, GROUP) as index:
                weight = emit.read(builder, offset(builder, panel, (index, 4 * PANEL), (output, 4)), F32)
                emit.write(builder, offset(builder, floats, (group, 4 * GROUP), (index, 4)), weight)

    def write_weights(self, builder: Any, chunk: Any, group: Any, target: Any) -> None:
        """A group's, as floats [GROUP][PANEL]."""
        for index, vectors in self.read_weights(builder, chunk, group):
            for vector, weights in enumerate(vectors):
                emit.write(builder, offset(builder, target, 4 * (index * PANEL + vector * LANES)), weights)

    def _group(self, builder: Any, chunk: Any, group: Any) -> Any:
        return offset(builder, chunk, self.header_bytes, (group, self.group_bytes))

    def _read_values(self, builder: Any, chunk: Any, group: Any, index: int, vector: int) -> Any:
        if self._by_input:
            place = offset(builder, self._group(builder, chunk, group), index * PANEL + vector * LANES)
            dtype = torch.float8_e4m3fn if self.coding.fp8 else torch.int8 if self._signed else torch.uint8
            return _read_floats(builder, place, dtype)
        quad, byte = divmod(index, 4)
        top = builder.shl(self.read_quad(builder, chunk, group, quad, vector), WORDS([24 - 8 * byte] * LANES))
        return builder.sitofp((builder.ashr if self._signed else builder.lshr)(top, WORDS([24] * LANES)), FLOATS)


Layout = Format | Coded  # Any way to pack weights.


def scaled(builder: Any, values: Any, scale: Any, addend: Any) -> Any:
    return builder.fmul(values, scale) if addend is None else emit.elementwise(builder, "fma", values, scale, addend)


def _read_floats(builder: Any, place: Any, dtype: torch.dtype) -> Any:
    """A vector of numbers of `dtype`, as fp32."""
    bits = emit.read(builder, place, ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES))
    if not dtype.is_floating_point:
        return (builder.sitofp if dtype.is_signed else builder.uitofp)(bits, FLOATS)
    if dtype == torch.float8_e4m3fn:
        # With a 0 put in front of its exponent, it is a float16 that is 256 times too small.
        shorts = ir.VectorType(_I16, LANES)
        half = builder.and_(builder.shl(builder.sext(bits, shorts), shorts([7] * LANES)), shorts([~0x4000] * LANES))
        small = builder.fpext(builder.bitcast(half, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return builder.fmul(small, FLOATS([256] * LANES))
    if dtype == torch.float16:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if dtype == torch.bfloat16:
        bits = builder.shl(builder.zext(bits, WORDS), WORDS([16] * LANES))
    return builder.bitcast(bits, FLOATS)


@jit
def _pack_plane(
    words: NDArray[np.int32], target: NDArray[np.int32], bits: int, low: int, width: int, by_input: bool
) -> None:
    """words [panels, PANEL, K / 4] hold a code in each byte. The groups are the end of each of the target's chunks."""
    (panels, chunks, chunk_words), row_words = target.shape, words.shape[2]
    groups, fields = row_words // (QUADS * chunks), 8 // width
    mask, rows = (2**width - 1) * 0x01010101, lane_ids() * row_words
    for panel in range(panels):
        for group in range(chunks * groups):
            start = (panel * chunks + group // groups + 1) * chunk_words - (groups - group % groups) * bits * PANEL
            for lane in range(0, PANEL, LANES):
                source = at(words, (panel * PANEL + lane) * row_words + group * QUADS)
                for word in range(width):
                    packed = rows & 0
                    for field in range(fields):
                        packed |= (gather(at(source, word * fields + field), rows) >> low & mask) << field * width
                    place = start + (low + word) * PANEL
                    if by_input:
                        for byte in range(4):
                            codes = convert(packed >> 8 * byte, np.uint8)
                            store(pointer(target.ctypes.data + 4 * place, np.uint8), byte * PANEL + lane, codes)
                    else:
                        store(target, place + lane, packed)
