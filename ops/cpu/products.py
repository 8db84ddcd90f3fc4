"""The instruction that multiplies each kind of number on this processor.

Each takes vectors of 32-bit lanes. A lane holds one, two or four numbers, and their products are added to its sum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import F32, I32
from trueodds.ops.cpu.target import FEATURES, LANES, REGISTERS

FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_SHORTS, BYTES = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.IntType(8), 4 * LANES)
_BITS = 32 * LANES


class Product(NamedTuple):
    numbers: str
    instructions: str | None  # None where portable code stands in for them.
    add: Callable[[Any, Any, Any, Any], Any]  # (builder, sums, weights, x) -> sums
    per_lane: int = 1
    fast: bool = False  # Well ahead of fp32.
    registers: int = 4  # That it needs beside a tile's sums.
    unsigned: bool = False  # It takes each weight plus 128.
    in_halves: bool = False  # It sums in 16 bits, and `add_halves` must take over after each run of a few steps.

    def __str__(self) -> str:
        return f"{self.numbers} products on {self.instructions or 'portable code'}"


def _fused(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    return emit.elementwise(builder, "fma", builder.bitcast(x, FLOATS), weights, sums)


def _x86(name: str, builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    return emit.call(builder, f"llvm.x86.{name}.{_BITS}", sums.type, [sums, weights, x])


def _neon(instruction: str, builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    """As assembly, since LLVM may not know that this processor has the extension."""
    llvm.initialize_native_asmparser()
    results = []
    for lanes in (range(4), range(4, 8)):
        parts = [emit.shuffle(builder, vector, lanes) for vector in (sums, weights, x)]
        kind = ir.FunctionType(parts[0].type, [part.type for part in parts])
        results.append(builder.asm(kind, f".arch_extension {instruction}", "=w,0,w,w", parts, side_effect=False))
    return emit.shuffle(builder, results[0], range(LANES), results[1])


def _pmaddwd(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(sums, emit.call(builder, name, WORDS, [builder.bitcast(it, _SHORTS) for it in (weights, x)]))


def _pmaddubsw(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    """Adds to the two halves of each lane, which wrap around. A pair of products must fit 16 bits, or it saturates."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    pairs = emit.call(builder, name, _SHORTS, [builder.bitcast(it, BYTES) for it in (weights, x)])
    return builder.add(builder.bitcast(sums, _SHORTS), pairs)


def add_halves(builder: Any, sums: Any, halves: Any) -> Any:
    return _pmaddwd(builder, sums, halves, _SHORTS([1] * 2 * LANES))


def look_up(builder: Any, table: Sequence[int], words: Any) -> Any:
    """Replaces each byte, which is below 16, by its entry in `table`."""
    indices, kind = builder.bitcast(words, BYTES), ir.VectorType(ir.IntType(8), 16)
    if _PMADD:
        name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
        return builder.bitcast(emit.call(builder, name, BYTES, [BYTES(list(table) * (LANES // 4)), indices]), WORDS)
    values = BYTES(ir.Undefined)
    for lane in map(I32, range(BYTES.count)):
        entry = builder.extract_element(kind(list(table)), builder.extract_element(indices, lane))
        values = builder.insert_element(values, entry, lane)
    return builder.bitcast(values, WORDS)


def _portable(bits: int, builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    """Takes each number of a lane in turn to the lane's top, where a bf16 is a float."""
    for shift in range(0, 32, bits):
        pair = [builder.shl(it, WORDS([shift] * LANES)) for it in (weights, x)]
        if sums.type == FLOATS:
            left, right = (builder.bitcast(builder.and_(it, WORDS([-(2**16)] * LANES)), FLOATS) for it in pair)
            sums = _fused(builder, sums, left, right)
        else:
            sums = builder.add(sums, builder.mul(*(builder.ashr(it, WORDS([32 - bits] * LANES)) for it in pair)))
    return sums


_VECTORS = next(
    (name for key, name in (("avx512f", "AVX-512"), ("avx2", "AVX2"), ("neon", "NEON")) if key in FEATURES), None
)
_VNNI = "avx512vnni" in FEATURES or (LANES == 8 and "avxvnni" in FEATURES)
_VNNI_NAME = "AVX-512 VNNI" if LANES == 16 else "AVX-VNNI"
_PMADD = ("avx512bw" if LANES == 16 else "avx2") in FEATURES


def _bfloat16() -> Product:
    if "avx512bf16" in FEATURES:
        return Product("bf16", "AVX-512 BF16", partial(_x86, "avx512bf16.dpbf16ps"), 2, fast=True)
    if "bf16" in FEATURES:
        return Product("bf16", "ARM's BFDOT", partial(_neon, "bf16\nbfdot $0.4s, $2.8h, $3.8h"), 2)
    return Product("bf16", None, partial(_portable, 16), 2, registers=8)


def _int16() -> Product:
    if _VNNI:
        return Product("int16", _VNNI_NAME, partial(_x86, "avx512.vpdpwssd"), 2, fast=True)
    if _PMADD:
        return Product("int16", _VECTORS, _pmaddwd, 2)
    return Product("int16", None, partial(_portable, 16), 2, registers=8)


def _int8() -> Product:
    if _VNNI:
        # A block's sums are scaled so often that their totals are best kept in registers, if there are 32.
        add = partial(_x86, "avx512.vpdpbusd")
        return Product("int8", _VNNI_NAME, add, 4, fast=True, registers=REGISTERS - 12, unsigned=True)
    if _PMADD:
        return Product(
            "int8", _VECTORS, _pmaddubsw, 4, fast=True, registers=REGISTERS // 2, unsigned=True, in_halves=True
        )
    if "dotprod" in FEATURES:
        return Product("int8", "ARM's SDOT", partial(_neon, "dotprod\nsdot $0.4s, $2.16b, $3.16b"), 4, fast=True)
    return Product("int8", None, partial(_portable, 8), 4, registers=8)


FP32, BF16, INT16, INT8 = Product("fp32", _VECTORS, _fused), _bfloat16(), _int16(), _int8()
