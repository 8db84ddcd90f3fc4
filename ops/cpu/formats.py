"""How floats lie in memory as weights: each format's packing, beside the instructions that read it back.

A matrix [N, K] is cut into panels of PANEL outputs, two vectors wide. A panel is one run of memory: chunks of inputs,
each a header and then steps. A step holds, for all the panel's outputs, the weights that one instruction multiplies.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from trueodds.ops.cpu import emit, rounding
from trueodds.ops.cpu.emit import F32, I32
from trueodds.ops.cpu.products import BF16, FLOATS, FP32, INT8, INT16, WORDS
from trueodds.ops.cpu.rounding import BLOCK, BLOCK_FLOATS, MAGIC, MAGIC_BITS
from trueodds.ops.cpu.target import LANES

PANEL = 2 * LANES
# The steps that an int8 product may sum in 16 bits, and where a chunk of activations has each such run's start.
RUN_STEPS, RUN_STARTS = 4, BLOCK + 12


class Format:
    """fp32, and the base of the others."""

    dtype = torch.float32
    product = FP32
    sums = FLOATS  # What the product adds to. Integer sums are scaled to floats after each chunk.
    chunk = 32  # Inputs.
    rounds = False  # Whether activations are rounded for it.
    header_bytes = 0
    trailer_bytes = 0  # After a chunk of a row of activations.
    _element: Any = F32

    @property
    def name(self) -> str:
        return f"{self.product.numbers}_{self.dtype}".replace("torch.", "")

    @property
    def steps(self) -> int:
        return self.chunk // self.product.per_lane

    @property
    def step_bytes(self) -> int:
        return PANEL * self.product.per_lane * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return self.header_bytes + self.steps * self.step_bytes

    @property
    def x_bytes(self) -> int:
        """Of a chunk of a row of activations, which has a 32-bit word for each step."""
        return 4 * self.steps + self.trailer_bytes

    def pack(self, weights: Tensor, target: Tensor) -> None:
        """Writes weights [panels, chunks, steps, PANEL] to the bytes target [panels, chunks, chunk_bytes]."""
        target.view(self.dtype).view(weights.shape).copy_(weights)

    def read_output(self, builder: Any, chunk: Any, output: Any, floats: Any) -> None:
        """Writes to `floats` the weights that one `output` of a panel has in the chunk at the pointer `chunk`."""
        with emit.loop(builder, 0, self.steps) as step:
            vectors = self.read_step(builder, emit.offset(builder, chunk, self.header_bytes, (step, self.step_bytes)))
            emit.write(builder, emit.offset(builder, floats, (step, 4)), _lane(builder, vectors, output))

    def read_step(self, builder: Any, step: Any) -> list[Any]:
        """The two vectors of weights at the byte pointer `step`, as the product takes them."""
        kind = ir.VectorType(self._element, LANES)
        halves = [emit.read(builder, emit.offset(builder, step, at), kind) for at in (0, self.step_bytes // 2)]
        return [self._widen(builder, half) for half in halves]

    def _widen(self, builder: Any, vector: Any) -> Any:
        return vector


class _Float16(Format):
    dtype = torch.float16
    _element = ir.HalfType()

    def _widen(self, builder: Any, vector: Any) -> Any:
        return builder.fpext(vector, FLOATS)


class _BFloat16(Format):
    """A word holds a lane of both vectors, so that a shift gives one and a mask the other."""

    dtype = torch.bfloat16

    def pack(self, weights: Tensor, target: Tensor) -> None:
        pairs = target.view(self.dtype).view(*weights.shape[:-1], LANES, 2)
        pairs[..., 0], pairs[..., 1] = weights[..., :LANES], weights[..., LANES:]

    def read_step(self, builder: Any, step: Any) -> list[Any]:
        pairs = emit.read(builder, step, WORDS)
        halves = builder.shl(pairs, WORDS([16] * LANES)), builder.and_(pairs, WORDS([-(2**16)] * LANES))
        return [builder.bitcast(half, FLOATS) for half in halves]


class Narrow(Format):
    """bf16 products, and the base of the others that round activations too. `pack` takes what `round` wrote."""

    dtype = torch.bfloat16
    product = BF16
    chunk = BLOCK
    rounds = True
    _element = I32

    def pack(self, weights: Tensor, target: Tensor) -> None:
        target.view(torch.int32).view(weights.shape).copy_(weights)

    def round(self, builder: Any, floats: Any, target: Any, of_weights: Any) -> None:
        """Writes the chunk at the pointer `floats` as `x_bytes` bytes, which the product takes."""
        self._round(builder, emit.read(builder, floats, BLOCK_FLOATS), target, of_weights)

    def read_output(self, builder: Any, chunk: Any, output: Any, floats: Any) -> None:
        super().read_output(builder, chunk, output, floats)
        emit.write(builder, floats, self._unround(builder, floats, chunk, output))

    def _round(self, builder: Any, block: Any, target: Any, of_weights: Any) -> None:
        emit.write(builder, target, rounding.to_bfloat16(builder, block))

    def _unround(self, builder: Any, words: Any, chunk: Any, output: Any) -> Any:
        """The floats of one output's chunk, from a pointer to its steps' words."""
        wide = ir.VectorType(I32, BLOCK)
        halves = builder.zext(emit.read(builder, words, ir.VectorType(ir.IntType(16), BLOCK)), wide)
        return builder.bitcast(builder.shl(halves, wide([16] * BLOCK)), BLOCK_FLOATS)


class Scaled(Narrow):
    """int16 products, and the base of int8's. A block is integers times a scale, and the sums within it are exact.

    The weights' scales are the header, in bf16. The activations' scale begins their trailer.
    """

    dtype = torch.int16
    product = INT16
    sums = WORDS
    header_bytes = 2 * PANEL
    trailer_bytes = 16

    def pack(self, weights: Tensor, target: Tensor) -> None:
        _BFloat16().pack(weights[:, :, self.steps, None].view(torch.float32), target[..., : self.header_bytes])
        body = target[..., self.header_bytes :]
        super().pack(weights[:, :, : self.steps], body)
        if self.product.unsigned:
            body ^= 128

    def read_scales(self, builder: Any, chunk: Any) -> list[Any]:
        return _BFloat16().read_step(builder, chunk)

    def _round(self, builder: Any, block: Any, target: Any, of_weights: Any) -> None:
        integers, scale = rounding.to_integers(builder, block, self._least_scale(builder, block, of_weights))
        emit.write(builder, target, builder.trunc(integers, self._integers))
        for index, value in enumerate(self._trailer(builder, integers, scale)):
            emit.write(builder, emit.offset(builder, target, 4 * (self.steps + index)), value)

    def _unround(self, builder: Any, words: Any, chunk: Any, output: Any) -> Any:
        integers = emit.read(builder, words, self._integers)
        if self.product.unsigned:
            integers = builder.xor(integers, self._integers([-128] * BLOCK))
        scale = _lane(builder, self.read_scales(builder, chunk), output)
        return builder.fmul(builder.sitofp(integers, BLOCK_FLOATS), emit.broadcast(builder, scale, BLOCK))

    def first_sums(self, builder: Any, x: Any) -> Any:
        """Where a chunk's sums start, for the row of activations at the pointer `x`."""
        return WORDS(None)

    def scale_sums(self, builder: Any, sums: Any, x: Any) -> Any:
        """A chunk's sums times the scale of `x`, as floats."""
        return builder.fmul(builder.sitofp(sums, FLOATS), self._of_trailer(builder, x, 0, F32))

    @property
    def _integers(self) -> Any:
        return ir.VectorType(ir.IntType(8 * self.dtype.itemsize), BLOCK)

    def _least_scale(self, builder: Any, block: Any, of_weights: Any) -> Any:
        return builder.fmul(rounding.largest(builder, block), F32(1 / 5792))  # The most at which a sum fits 32 bits.

    def _trailer(self, builder: Any, integers: Any, scale: Any) -> list[Any]:
        return [scale]

    def _of_trailer(self, builder: Any, x: Any, index: int, kind: Any) -> Any:
        return emit.broadcast(
            builder, emit.read(builder, emit.offset(builder, x, 4 * (self.steps + index)), kind), LANES
        )


class _RotatedInt8(Scaled):
    """Blocks are rotated first, or one outlier would leave its neighbours only a few of the 255 levels.

    Sums start at MAGIC's bits, so they are floats already, and one multiply-add both removes MAGIC and scales them.
    """

    dtype = torch.int8
    product = INT8
    trailer_bytes = 32 if INT8.in_halves else 16

    def _round(self, builder: Any, block: Any, target: Any, of_weights: Any) -> None:
        super()._round(builder, rounding.rotate(builder, block), target, of_weights)

    def _unround(self, builder: Any, words: Any, chunk: Any, output: Any) -> Any:
        return rounding.rotate_back(builder, super()._unround(builder, words, chunk, output))

    def first_sums(self, builder: Any, x: Any) -> Any:
        return self._of_trailer(builder, x, 2, I32)

    def scale_sums(self, builder: Any, sums: Any, x: Any) -> Any:
        scale, magic = (self._of_trailer(builder, x, index, F32) for index in (0, 1))
        return emit.elementwise(builder, "fma", builder.bitcast(sums, FLOATS), scale, magic)

    def _least_scale(self, builder: Any, block: Any, of_weights: Any) -> Any:
        """Leaves room for x86 without VNNI to be exact in 16 bits. All processors do, so that their bits agree.

        There, two neighbours of x times weights of up to 255 must not saturate, so their sum is at most 128. And half
        a lane holds 8 products in a run: rounded, their factors' lengths are below 216 and 151.5, so the sum fits.
        """

        def over(squares: Any, for_weights: float, for_x: float) -> Any:
            return builder.fmul(
                squares,
                emit.broadcast(builder, builder.select(of_weights, F32(for_weights**-2), F32(for_x**-2)), BLOCK),
            )

        squares, pairs = builder.fmul(block, block), builder.fadd(block, rounding.partners(builder, block, 1))
        bounds = (
            over(squares, 127, 127),
            over(builder.fmul(pairs, pairs), math.inf, 127),
            over(_run_sums(builder, builder.fadd, squares), 214, 150),
        )
        return emit.call(builder, "llvm.sqrt.f32", F32, [rounding.largest(builder, *bounds)])

    def _trailer(self, builder: Any, integers: Any, scale: Any) -> list[Any]:
        """Sums start lower by what the 128 in each unsigned weight will add."""
        scales = [scale, builder.fmul(scale, F32(-MAGIC))]
        if not self.product.in_halves:
            excess = builder.mul(emit.reduce(builder, "add", integers), I32(128 * self.product.unsigned))
            return [*scales, builder.sub(I32(MAGIC_BITS), excess)]
        shorts = builder.trunc(integers, ir.VectorType(ir.IntType(16), BLOCK))
        halves = [run + half for run in range(0, BLOCK, 4 * RUN_STEPS) for half in (0, 2)]
        totals = emit.shuffle(builder, _run_sums(builder, builder.add, shorts), halves)
        return [*scales, I32(MAGIC_BITS), builder.mul(totals, totals.type([-128] * len(halves)))]


def _run_sums(builder: Any, add: Callable[[Any, Any], Any], block: Any) -> Any:
    """For each input, the sum over those that share its half of a lane and its run."""
    for bit in (1, 4, 8):
        block = add(block, rounding.partners(builder, block, bit))
    return block


def _lane(builder: Any, vectors: list[Any], output: Any) -> Any:
    return builder.extract_element(emit.shuffle(builder, vectors[0], range(PANEL), vectors[1]), output)


FORMATS = (_BFloat16(), _Float16(), Format(), Narrow(), Scaled(), _RotatedInt8())
