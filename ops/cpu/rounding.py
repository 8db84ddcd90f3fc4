"""Rounds blocks of floats for narrow products, as LLVM IR. Weights and activations take the same way.

A block is one vector, whatever the processor's width, and its bits depend on that block alone.
"""

from functools import partial, reduce
from typing import Any

from llvmlite import ir

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import F32, I32

BLOCK = 64
BLOCK_FLOATS, _WORDS = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
# MAGIC + n, for an integer n below 2**22 in size, is the float whose bits are MAGIC_BITS + n.
MAGIC, MAGIC_BITS = 1.5 * 2**23, 0x4B400000
_LEAST_SCALE_BITS = (127 - 60) << 23  # Below this, squares and products of scales would underflow.
# Without these signs, a block of like values would turn into one outlier. 1/8 makes the rotation keep lengths.
_SIGN_BITS = 0x9E3779B97F4A7C15
_SIGNS = BLOCK_FLOATS([-0.125 if _SIGN_BITS >> lane & 1 else 0.125 for lane in range(BLOCK)])


def rotate(builder: Any, block: Any) -> Any:
    """Spreads each value over the block. Two rotated blocks have the dot product that they had, and no outliers."""
    return _hadamard(builder, builder.fmul(block, _SIGNS))


def rotate_back(builder: Any, block: Any) -> Any:
    return builder.fmul(_hadamard(builder, block), _SIGNS)


def largest(builder: Any, first: Any, *others: Any) -> Any:
    """The largest size in these blocks. It is NaN if any value is."""
    words = ir.VectorType(I32, first.type.count)
    sizes = [builder.and_(builder.bitcast(it, words), words([2**31 - 1] * words.count)) for it in (first, *others)]
    return builder.bitcast(emit.reduce(builder, "smax", reduce(partial(emit.elementwise, builder, "smax"), sizes)), F32)


def partners(builder: Any, block: Any, bit: int) -> Any:
    """In each lane, the value of the lane whose index differs in `bit`."""
    return emit.shuffle(builder, block, [lane ^ bit for lane in range(block.type.count)])


def to_integers(builder: Any, block: Any, least_scale: Any) -> tuple[Any, Any]:
    """int32s and their scale, which a bf16 holds exactly. A NaN or an infinity stays in the scale."""
    # Enlarged by what the cut to 8 bits may take away.
    bits = builder.and_(builder.bitcast(builder.fmul(least_scale, F32(1 + 2**-7)), I32), I32(0x7FFF0000))
    scale = builder.bitcast(emit.call(builder, "llvm.smax.i32", I32, [bits, I32(_LEAST_SCALE_BITS)]), F32)
    count, words = block.type.count, ir.VectorType(I32, block.type.count)
    inverse = emit.broadcast(builder, builder.fdiv(F32(1), scale), count)
    rounded = emit.elementwise(builder, "fma", block, inverse, block.type([MAGIC] * count))
    return builder.sub(builder.bitcast(rounded, words), words([MAGIC_BITS] * count)), scale


def to_bfloat16(builder: Any, block: Any) -> Any:
    """As 16-bit integers: the nearest, or the even one of two."""
    bits, sixteen = builder.bitcast(block, _WORDS), _WORDS([16] * BLOCK)
    odd = builder.and_(builder.lshr(bits, sixteen), _WORDS([1] * BLOCK))
    nearest = builder.lshr(builder.add(builder.add(bits, odd), _WORDS([0x7FFF] * BLOCK)), sixteen)
    kept = builder.select(builder.fcmp_unordered("uno", block, block), _WORDS([0x7FC0] * BLOCK), nearest)
    return builder.trunc(kept, ir.VectorType(ir.IntType(16), BLOCK))


def _hadamard(builder: Any, block: Any) -> Any:
    for bit in (1 << power for power in range(BLOCK.bit_length() - 1)):
        signs = BLOCK_FLOATS([-1.0 if lane & bit else 1.0 for lane in range(BLOCK)])
        block = emit.elementwise(builder, "fma", block, signs, partners(builder, block, bit))
    return block
