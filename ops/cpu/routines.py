"""Chooses a layout for each format of weights, and compiles its routines. Only those in use are ever compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from trueodds.ops.cpu import coded_tiles, tiles
from trueodds.ops.cpu.coded import Coded, Layout
from trueodds.ops.cpu.emit import I64, Definition, offset, primitive
from trueodds.ops.cpu.fetching import Tile
from trueodds.ops.cpu.formats import FORMATS, Narrow
from trueodds.ops.cpu.jit import c_function
from trueodds.ops.cpu.products import BF16, FP32, INT8, INT16
from trueodds.ops.cpu.target import IS_AMD, IS_X86
from trueodds.ops.protocol import Arithmetic
from trueodds.ops.quantized import Coding, WeightFormat
from trueodds.ops.quantizers import INT8_BLOCKS

# With a Tile; with the arguments of a layout's `round`; with those of its `read_output`.
Purpose = Literal["multiply", "round", "read"]

_ARGUMENTS = len(Tile._fields)
_WRITERS: dict[str, Callable[[Any, Sequence[Any]], None]] = {}  # Compiled code can name one only by a constant.


@functools.cache
def choose_layout(format: WeightFormat, arithmetic: Arithmetic) -> Layout:
    """Where the processor or the format has nothing like `arithmetic`, its products are fp32."""
    if isinstance(format, Coding):
        return Coded(format, INT8 if arithmetic == "int8" and not format.fp8 else FP32)
    if format == torch.int8 and arithmetic != "int8":
        return choose_layout(INT8_BLOCKS, "fp32")
    product = INT8 if format == torch.int8 else FP32
    if format != torch.int8 and arithmetic != "fp32":
        # On Intel's cores the bf16 instruction is slower than the int16 one.
        preferred = (INT16,) if IS_X86 and not IS_AMD else (BF16, INT16)
        product = next((it for it in preferred if it.instructions), FP32)
    return next(it for it in FORMATS if it.product is product and (product is not FP32 or it.dtype == format))


def tile_limits(layout: Layout) -> tuple[int, int]:
    """The most rows of a tile, and the panels that a lone row takes at once."""
    if isinstance(layout, Coded):
        return tiles.MATMUL_ROWS, coded_tiles.widest_tile(layout)
    return tiles.tallest_tile(layout), tiles.widest_tile(layout)


@functools.cache
def routine(purpose: Purpose, layout: Layout) -> Any:
    """A C function, whose `.address` is for `run_routine`."""
    name = f"{purpose}_{layout.name}"
    _WRITERS[name] = functools.partial(_write, purpose, layout)

    def function(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> None:
        _body(name, (a, b, c, d, e, f, g, h))

    function.__qualname__ = name  # Numba names the symbol and the cache's files after it.
    return c_function(function, types.void(*[types.int64] * _ARGUMENTS))


def _write(purpose: Purpose, layout: Layout, builder: Any, arguments: Sequence[Any]) -> None:
    source, second, third = offset(builder, arguments[0]), *arguments[1:3]
    if purpose == "round":
        assert isinstance(layout, Narrow | Coded)
        layout.round(builder, source, offset(builder, second), builder.trunc(third, ir.IntType(1)))
    elif purpose == "read":
        layout.read_output(builder, source, second, offset(builder, third))
    elif isinstance(layout, Coded):
        coded_tiles.multiply(builder, layout, Tile(*arguments))
    else:
        tiles.multiply(builder, layout, Tile(*arguments))


@primitive
def _body(typing: Any, name: Any, arguments: Any) -> Definition:
    if not isinstance(name, types.StringLiteral):
        return None  # type: ignore[return-value]  # Numba then asks again, with the constant.
    return types.void(name, arguments), lambda context, builder, signature, values: _WRITERS[name.literal_value](
        builder, cgutils.unpack_tuple(builder, values[1])
    )


@primitive
def run_routine(typing: Any, address: Any, arguments: Any) -> Definition:
    """Calls it with a tuple of integers."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * _ARGUMENTS).as_pointer()

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given = cgutils.unpack_tuple(builder, values[1])
        builder.call(builder.inttoptr(values[0], kind), [*given, *[I64(ir.Undefined)] * (_ARGUMENTS - len(given))])

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), lower
