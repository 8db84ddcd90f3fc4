"""Writing LLVM IR from Python, for what Numba cannot express."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)

# (Numba's context, the IR builder, the call's signature, its arguments) -> the result
Emitter = Callable[[Any, Any, Any, Any], Any]
# What a primitive returns for its arguments' types.
Definition = tuple[Any, Emitter]


def primitive(define: Callable[..., Definition]) -> Callable[..., Any]:
    """Makes `define(typing_context, *types) -> (signature, emitter)` a function that compiled code can call."""
    function: Callable[..., Any] = intrinsic(define)
    return function


def call(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Calls an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def suffix(kind: Any) -> str:
    """How an intrinsic's name spells a vector type: v8f32."""
    return f"v{kind.count}{kind.element.intrinsic_name}"


def elementwise(builder: Any, name: str, *vectors: Any) -> Any:
    return call(builder, f"llvm.{name}.{suffix(vectors[0].type)}", vectors[0].type, vectors)


def reduce(builder: Any, name: str, integers: Any) -> Any:
    """For integers only: LLVM chooses the order, which would change a sum of floats."""
    return call(builder, f"llvm.vector.reduce.{name}.{suffix(integers.type)}", integers.type.element, [integers])


def shuffle(builder: Any, vector: Any, lanes: Sequence[int], second: Any = None) -> Any:
    """The chosen `lanes` of `vector` followed by `second`."""
    second = vector.type(ir.Undefined) if second is None else second
    return builder.shuffle_vector(vector, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, first, [0] * lanes)


def read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def allocate(builder: Any, count: int, kind: Any = F32) -> Any:
    """A pointer to so many elements on the stack, from the start of a cache line."""
    memory = cgutils.alloca_once(builder, kind, size=count)
    memory.align = 64
    return memory


def prefetch(builder: Any, pointer: Any, locality: int = 3) -> None:
    """Asks for the cache line at `pointer`, which may be any address. Locality runs from 0, one use, to 3."""
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, I32(0), I32(locality), I32(1)])


def forget_memory(builder: Any) -> None:
    """From here on LLVM reads memory anew. It would rather keep copies, and spill those that no register holds."""
    llvm.initialize_native_asmparser()
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def disguised(builder: Any, pointer: Any) -> Any:
    """The same pointer, but LLVM cannot tell, and so does not merge a read through it with one through the other."""
    llvm.initialize_native_asmparser()
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def offset(builder: Any, pointer: Any, *terms: Any) -> Any:
    """A byte pointer to `pointer`, or an integer address, plus `terms`: each an integer or a pair to multiply."""
    cast = builder.inttoptr if isinstance(pointer.type, ir.IntType) else builder.bitcast
    result = cast(pointer, cgutils.voidptr_t)
    for term in terms:
        amount = builder.mul(*map(_integer, term)) if isinstance(term, tuple) else _integer(term)
        result = builder.gep(result, [amount])
    return result


def _integer(value: Any) -> Any:
    return I64(value) if isinstance(value, int) else value


@contextlib.contextmanager
def loop(builder: Any, start: Any, stop: Any) -> Iterator[Any]:
    """Yields the index of a loop that runs at least once. LLVM is told not to unroll it, which only costs it time."""
    before, body, after = builder.block, builder.append_basic_block("loop"), builder.append_basic_block("after")
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(_integer(start), before)
    yield index
    following = builder.add(index, I64(1))
    index.add_incoming(following, builder.block)
    again = builder.cbranch(builder.icmp_signed("<", following, _integer(stop)), body, after)
    # A loop's metadata must name itself first, which llvmlite offers no way to say.
    hints = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    hints.operands = (hints, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    again.set_metadata("llvm.loop", hints)
    builder.position_at_end(after)


def cases(builder: Any, value: Any, choices: Iterable[int]) -> Iterator[int]:
    """Yields each choice, with the builder in a block that runs when `value` equals it."""
    after = builder.append_basic_block("after")
    switch = builder.switch(value, after)
    for choice in choices:
        block = builder.append_basic_block("case")
        switch.add_case(I64(choice), block)
        builder.position_at_end(block)
        yield choice
        builder.branch(after)
    builder.position_at_end(after)
