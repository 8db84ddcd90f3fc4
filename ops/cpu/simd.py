"""Vectors of LANES numbers, for compiled code. Each operation is exactly the one written: none is fused or reordered.

Vectors take + - * / & | ^ << >> ~ and comparisons, which give masks. A scalar beside a vector is cast to the vector's
element type. Memory is a contiguous array, indexed flat, or a pointer. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import I32, Definition, primitive
from trueodds.ops.cpu.target import LANES

# For annotations: values that exist only in compiled code.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = types.unliteral(dtype)
        super().__init__(f"Vector({self.dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


MASK = VectorType(types.boolean)


def _common(*kinds: Any) -> VectorType | None:
    """The one vector type among `kinds`, if the rest are scalars."""
    vectors = {kind for kind in kinds if not isinstance(kind, (types.Number, types.Boolean))}
    vector = vectors.pop() if len(vectors) == 1 else None
    return vector if isinstance(vector, VectorType) else None


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    vector: Any = _common(*kinds)
    return [
        value
        if isinstance(kind, VectorType)
        else emit.broadcast(builder, context.cast(builder, value, kind, vector.dtype), LANES)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _compare(builder: Any, dtype: Any, symbol: str, left: Any, right: Any) -> Any:
    if isinstance(dtype, types.Float):
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)


def _apply(builder: Any, dtype: Any, name: str, left: Any, right: Any) -> Any:
    if name in _COMPARISONS:
        return _compare(builder, dtype, _COMPARISONS[name], left, right)
    if name in ("max", "min"):
        return builder.select(_compare(builder, dtype, ">" if name == "max" else "<", left, right), left, right)
    if name == "rshift":
        return (builder.ashr if dtype.signed else builder.lshr)(left, right)
    return getattr(builder, _ARITHMETIC[name][isinstance(dtype, types.Float)])(left, right)


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# The IR builder's method for integers, then for floats.
_ARITHMETIC = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("", "fdiv"),
    "and_": ("and_", ""),
    "or_": ("or_", ""),
    "xor": ("xor", ""),
    "lshift": ("shl", ""),
}


def _define_binary(function: Callable[..., Any], name: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector: Any = _common(*signature.args)
        return _apply(builder, vector.dtype, name, *_operands(context, builder, signature.args, values))

    def result(left: Any, right: Any) -> VectorType | None:
        vector = _common(left, right)
        return MASK if vector and name in _COMPARISONS else vector

    type_callable(function)(lambda context: result)
    for kinds in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *kinds)(lower)


def _define_unary(function: Callable[..., Any], lower: Callable[[Any, Any], Any]) -> None:
    type_callable(function)(lambda context: lambda vector: _common(vector))
    lower_builtin(function, VectorType)(lambda context, builder, signature, values: lower(builder, values[0]))


for _name in [*_ARITHMETIC, "rshift"]:
    _define_binary(getattr(operator, _name), _name)
    _define_binary(getattr(operator, f"i{_name.rstrip('_')}"), _name)
for _name in _COMPARISONS:
    _define_binary(getattr(operator, _name), _name)
_define_unary(operator.neg, lambda builder, floats: builder.fneg(floats))
_define_unary(operator.invert, lambda builder, bits: builder.not_(bits))
_define_unary(abs, lambda builder, floats: emit.elementwise(builder, "fabs", floats))


def _extreme(name: str) -> Callable[..., Vector]:
    def define(typing: Any, left: Any, right: Any) -> Definition:
        vector: Any = _common(left, right)
        return vector(left, right), lambda context, builder, signature, values: _apply(
            builder, vector.dtype, name, *_operands(context, builder, signature.args, values)
        )

    return primitive(define)


# If either is NaN, the result is the second argument.
maximum, minimum = _extreme("max"), _extreme("min")


def _reduction(name: str) -> Callable[[Vector], Any]:
    def define(typing: Any, vector: Any) -> Definition:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (left,) = values
            while (half := left.type.count // 2) > 0:
                halves = (emit.shuffle(builder, left, range(start, start + half)) for start in (0, half))
                left = _apply(builder, vector.dtype, name, *halves)
            return builder.extract_element(left, I32(0))

        return vector.dtype(vector), lower

    return primitive(define)


# A vector to a scalar, by a fixed tree.
reduce_sum, reduce_max, reduce_min = _reduction("add"), _reduction("max"), _reduction("min")


@primitive
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Definition:
    """left * right + addend, rounded once."""
    vector: Any = _common(left, right, addend)
    return vector(left, right, addend), lambda context, builder, signature, values: emit.elementwise(
        builder, "fma", *_operands(context, builder, signature.args, values)
    )


@primitive
def select(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Definition:
    vector: Any = _common(chosen, otherwise)
    return vector(MASK, chosen, otherwise), lambda context, builder, signature, values: builder.select(
        values[0], *_operands(context, builder, signature.args[1:], values[1:])
    )


@primitive
def splat(typing: Any, scalar: Any) -> Definition:
    """The scalar, in its own type, in every lane."""
    vector = VectorType(scalar)
    return vector(vector.dtype), lambda context, builder, signature, values: emit.broadcast(builder, values[0], LANES)


@primitive
def lane_ids(typing: Any) -> Definition:
    """0, 1, 2... as int32."""
    return VectorType(types.int32)(), lambda *_: _lane_ids()


def _lane_ids() -> Any:
    return ir.VectorType(I32, LANES)(list(range(LANES)))


@primitive
def to_bits(typing: Any, mask: Any) -> Definition:
    """An int64 whose bit i is lane i of the mask."""
    return types.int64(MASK), lambda context, builder, signature, values: builder.zext(
        builder.bitcast(values[0], ir.IntType(LANES)), emit.I64
    )


@primitive
def from_bits(typing: Any, bits: Any) -> Definition:
    """The mask whose lane i is bit i."""
    return MASK(types.int64), lambda context, builder, signature, values: builder.bitcast(
        builder.trunc(values[0], ir.IntType(LANES)), context.get_value_type(MASK)
    )


@primitive
def bitcast(typing: Any, vector: Any, dtype: Any) -> Definition:
    """The same bits as another type of that width: bitcast(x, np.int32)."""
    result = VectorType(dtype.dtype)
    return result(vector, dtype), lambda context, builder, signature, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@primitive
def convert(typing: Any, vector: Any, dtype: Any) -> Definition:
    """The same values as another type: convert(x, np.float32). Floats become integers by truncation, and must fit."""
    source, target = vector.dtype, dtype.dtype
    signed = getattr(source, "signed", False)
    if isinstance(source, types.Float):
        if isinstance(target, types.Float):
            method = "fpext" if target.bitwidth > source.bitwidth else "fptrunc"
        else:
            method = "fptosi" if target.signed else "fptoui"
    elif isinstance(target, types.Float):
        method = "sitofp" if signed else "uitofp"
    else:
        method = "trunc" if target.bitwidth < getattr(source, "bitwidth", 1) else "sext" if signed else "zext"
    return VectorType(target)(vector, dtype), lambda context, builder, signature, values: getattr(builder, method)(
        values[0], context.get_value_type(signature.return_type)
    )


@primitive
def to_float16(typing: Any, floats: Any) -> Definition:
    """The nearest float16, as uint16: Numba has no such type."""
    result = VectorType(types.uint16)
    return result(floats), lambda context, builder, signature, values: builder.bitcast(
        builder.fptrunc(values[0], ir.VectorType(ir.HalfType(), LANES)), context.get_value_type(result)
    )


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """A pointer to memory[index], the first two arguments."""
    kind, memory = signature.args[0], values[0]
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError(f"Vectors need contiguous memory, not {kind}")
        memory = context.make_array(kind)(context, builder, memory).data
    return builder.gep(memory, [values[1]])


@primitive
def load(typing: Any, memory: Any, index: Any) -> Definition:
    """memory[index : index + LANES]"""
    return VectorType(memory.dtype)(memory, types.int64), lambda context, builder, signature, values: emit.read(
        builder, _element(context, builder, signature, values), context.get_value_type(signature.return_type)
    )


@primitive
def store(typing: Any, memory: Any, index: Any, vector: Any) -> Definition:
    """memory[index : index + LANES] = vector"""
    return types.void(
        memory, types.int64, VectorType(memory.dtype)
    ), lambda context, builder, signature, values: emit.write(
        builder, _element(context, builder, signature, values), values[2]
    )


@primitive
def gather(typing: Any, memory: Any, indices: Any) -> Definition:
    """memory[indices], from a pointer. Lane by lane, since some processors are slow at doing it in one instruction."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = context.get_value_type(signature.return_type)(ir.Undefined)
        for lane in map(I32, range(LANES)):
            element = builder.load(builder.gep(values[0], [builder.extract_element(values[1], lane)]))
            result = builder.insert_element(result, element, lane)
        return result

    return VectorType(memory.dtype)(memory, indices), lower


def _masked(builder: Any, verb: str, pointer: Any, count: Any, vector: Any) -> Any:
    """A masked load or store of the first `count` lanes. Whole vectors bypass it, since it is slow on some CPUs."""
    result = cgutils.alloca_once_value(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", count, emit.I64(LANES)), likely=True) as (whole, part):
        with whole:
            if verb == "load":
                builder.store(emit.read(builder, pointer, vector.type), result)
            else:
                emit.write(builder, pointer, vector)
        with part:
            mask = builder.icmp_signed("<", _lane_ids(), emit.broadcast(builder, builder.trunc(count, I32), LANES))
            name = f"llvm.masked.{verb}.{emit.suffix(vector.type)}.p0"
            pointer = builder.bitcast(pointer, vector.type.as_pointer())
            if verb == "load":
                builder.store(emit.call(builder, name, vector.type, [pointer, I32(1), mask, vector]), result)
            else:
                emit.call(builder, name, ir.VoidType(), [vector, pointer, I32(1), mask])
    return builder.load(result)


@primitive
def load_first(typing: Any, memory: Any, index: Any, count: Any, fill: Any) -> Definition:
    """As `load`, but lanes from `count` on are `fill`, and their memory is not touched. `count` may exceed LANES."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _element(context, builder, signature, values)
        return _masked(builder, "load", pointer, values[2], emit.broadcast(builder, values[3], LANES))

    return VectorType(memory.dtype)(memory, types.int64, types.int64, memory.dtype), lower


@primitive
def store_first(typing: Any, memory: Any, index: Any, count: Any, vector: Any) -> Definition:
    """As `store`, of at most `count` lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _masked(builder, "store", _element(context, builder, signature, values), values[2], values[3])

    return types.void(memory, types.int64, types.int64, VectorType(memory.dtype)), lower


@primitive
def prefetch(typing: Any, memory: Any, index: Any) -> Definition:
    """Asks for the cache line of memory[index], which need not exist."""
    return types.void(memory, types.int64), lambda context, builder, signature, values: emit.prefetch(
        builder, _element(context, builder, signature, values)
    )


@primitive
def pointer(typing: Any, address: Any, dtype: Any) -> Definition:
    """An integer address as a pointer: pointer(address, np.float32)."""
    result = types.CPointer(dtype.dtype)
    return result(types.int64, dtype), lambda context, builder, signature, values: builder.inttoptr(
        values[0], context.get_value_type(result)
    )


@primitive
def at(typing: Any, memory: Any, index: Any) -> Definition:
    """A pointer to memory[index]."""
    return types.CPointer(memory.dtype)(memory, types.int64), _element
