"""Packs a checkpoint's matrices into panels, a slice at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trueodds.ops.cpu.calls import Bytes, Floats, Integers
from trueodds.ops.cpu.coded import Coded, Layout
from trueodds.ops.cpu.formats import PANEL, Format
from trueodds.ops.cpu.jit import jit
from trueodds.ops.cpu.memory import Arena
from trueodds.ops.cpu.routines import routine, run_routine, tile_limits
from trueodds.ops.protocol import Activation, ClampedSwiglu, Matrix
from trueodds.ops.quantized import SLICE_ELEMENTS, SPANS, Coding, Quantized, Rows, WeightFormat, as_floats
from trueodds.ops.quantizers import QUANTIZERS

logger = logging.getLogger("trueodds.engine")

LONGEST_CHUNK = max(SPANS)
_GELU = 2 * math.sqrt(2 / math.pi)
_SIGMOID_TERMS = {"silu": (1.0, 0.0), "sigmoid": (1.0, 0.0), "gelu_tanh": (_GELU, _GELU * 0.044715)}


class PackedWeight(NamedTuple):
    """If `gated`, a panel's first vector is of the gate and its second of the up projection."""

    data: Bytes  # [panels, chunks, the format's chunk_bytes]. Experts' panels follow each other, as do their biases.
    bias: Floats  # [panels, PANEL]
    order: Integers  # [inputs] for each expert, if its columns are not in the order of the inputs.
    inputs: int
    outputs: int
    panels: int
    chunks: int
    chunk: int
    chunk_bytes: int
    x_bytes: int
    # The addresses of its layout's routines. There is no rounder for fp32 products.
    multiplier: int
    rounder: int
    tallest_tile: int
    widest_tile: int
    gated: int
    gelu: int
    tanh: int
    # Any other activation is sigmoid(linear * x + cubic * x**3), perhaps times x. `linear` is 0 if there is none.
    linear: float
    cubic: float
    times_x: int
    limit: float  # Of a ClampedSwiglu, and otherwise 0.


class Segment(NamedTuple):
    """Consecutive outputs of a matrix that have one layout. A file may quantize queries and values differently."""

    layout: Layout
    weight: PackedWeight


def segments_of(matrix: Matrix) -> Iterator[Matrix]:
    """A gate shares its panels with its up projection, so those two are never cut apart."""
    first, height = 0, 0
    for end in range(1, len(matrix.parts) + 1):
        if end == len(matrix.parts) or not (matrix.gated or _alike(matrix, *matrix.parts[end - 1 : end + 1])):
            parts = matrix.parts[first:end]
            rows = slice(height, height := height + sum(map(len, parts)))
            yield replace(matrix, parts=parts, bias=None if matrix.bias is None else matrix.bias[rows])
            first = end


def common_format(matrices: Sequence[Matrix]) -> WeightFormat:
    """One that holds all their parts. It is fp32 if they are quantized in different ways."""
    formats = {matrix.format_of(part) for matrix in matrices for part in matrix.parts}
    if dtypes := [it for it in formats if isinstance(it, torch.dtype)]:
        if len(dtypes) == len(formats):
            return reduce(torch.promote_types, dtypes)
    elif len(formats) == 1:
        if all(_alike(it, it.parts[0], part) for it in matrices for part in it.parts):
            return formats.pop()
        # The plan tells of differing formats, but this shows only once the tensors are read.
        logger.warning("A gate and its up projection order their inputs differently, so they are widened to float32.")
    return torch.float32


def _alike(matrix: Matrix, first: Rows, second: Rows) -> bool:
    formats, (one, other) = {matrix.format_of(first), matrix.format_of(second)}, map(_order, (first, second))
    if not any(isinstance(it, Coding) for it in formats):
        return True
    return len(formats) == 1 and (one is other if one is None or other is None else torch.equal(one, other))


def _order(part: Rows) -> Tensor | None:
    return part.order if isinstance(part, Quantized) else None


def _is_kept(part: Rows, layout: Layout) -> bool:
    return isinstance(part, Quantized) and isinstance(layout, Coded) and part.coding == layout.coding


def allocate_weight(matrices: Sequence[Matrix], layout: Layout, arena: Arena) -> PackedWeight:
    """For one matrix, or for experts."""
    matrix, experts, (inputs, outputs) = matrices[0], len(matrices), _shape(matrices[0])
    panels, chunks = -(-outputs * (1 + matrix.gated) // PANEL), -(-inputs // layout.chunk)
    data = arena.take(experts * panels * chunks * layout.chunk_bytes).view(experts * panels, chunks, -1)
    bias = None if matrix.bias is None else torch.empty(experts * panels, PANEL, dtype=torch.float32)
    order = (
        torch.empty(experts, inputs, dtype=torch.int32) if any(_is_reordered(it, layout) for it in matrices) else None
    )
    sizes = inputs, outputs, panels, chunks, layout.chunk, layout.chunk_bytes, layout.x_bytes
    rounder: int = routine("round", layout).address if layout.rounds else 0
    tiles: tuple[int, int, int, int] = routine("multiply", layout).address, rounder, *tile_limits(layout)
    gelu, tanh = matrix.activation == "gelu", matrix.activation == "tanh"
    return PackedWeight(data, bias, order, *sizes, *tiles, matrix.gated, gelu, tanh, *_sigmoid_terms(matrix.activation))


def _is_reordered(matrix: Matrix, layout: Layout) -> bool:
    return _is_kept(matrix.parts[0], layout) and _order(matrix.parts[0]) is not None


def _sigmoid_terms(activation: Activation | None) -> tuple[float, float, bool, float]:
    if isinstance(activation, ClampedSwiglu):
        return activation.alpha, 0.0, True, activation.limit
    return *_SIGMOID_TERMS.get(activation or "", (0.0, 0.0)), activation != "sigmoid", 0.0


def fits(segment: Segment, matrix: Matrix, layout: Layout) -> bool:
    weight = segment.weight
    held = segment.layout.name, weight.inputs, weight.outputs, weight.bias is None
    has_order = weight.order is not None or not _is_reordered(matrix, layout)
    return has_order and held == (layout.name, *_shape(matrix), matrix.bias is None)


def fill_weight(segment: Segment, matrix: Matrix, expert: int = 0) -> None:
    """The matrix must fit it."""
    layout, weight = segment
    panels, step = range(weight.panels), max(1, SLICE_ELEMENTS // (PANEL * weight.inputs))
    own = slice(expert * weight.panels, (expert + 1) * weight.panels)
    for first in panels[::step]:
        target = weight.data[own][first : first + step]
        runs = _panel_runs(matrix.parts, weight, panels[first : first + step])
        if isinstance(layout, Coded):
            _fill_codes(target, [[_codes(it, matrix, layout) for it in run] for run in runs], layout)
        else:
            floats = [[matrix.floats(it) for it in run] for run in runs]
            _fill_floats(target, _panels(floats, len(target), weight.chunks * layout.chunk), layout, weight.rounder)
    if matrix.bias is not None:
        weight.bias[own].copy_(in_panels(matrix.bias[:, None], weight)[..., 0])
    if weight.order is not None:
        order = _order(matrix.parts[0])
        weight.order[expert] = torch.arange(weight.inputs) if order is None else order


def in_panels(rows: Tensor, weight: PackedWeight) -> Tensor:
    """[panels, PANEL, columns], from a row for each of the matrix's own."""
    runs = _panel_runs([rows], weight, range(weight.panels))
    return _panels([list(map(as_floats, run)) for run in runs], weight.panels, rows.shape[1])


def _shape(matrix: Matrix) -> tuple[int, int]:
    """Its inputs and its outputs."""
    return matrix.parts[0].shape[1], sum(map(len, matrix.parts)) // (1 + matrix.gated)


def _codes(rows: Rows, matrix: Matrix, layout: Coded) -> Sequence[Tensor]:
    if isinstance(rows, Quantized) and _is_kept(rows, layout):
        return rows.decode(*rows.stored)
    return QUANTIZERS[layout.coding](matrix.floats(rows))


def _fill_codes(target: Tensor, runs: Sequence[Sequence[Sequence[Tensor]]], layout: Coded) -> None:
    spans, inputs = [1, *(factor.span for factor in layout.coding.factors)], target.shape[1] * layout.chunk
    fields = (
        _panels([[piece[index] for piece in run] for run in runs], len(target), inputs // span)
        for index, span in enumerate(spans)
    )
    layout.pack(target, *fields)


def _fill_floats(target: Tensor, rows: Tensor, layout: Format, rounder: int) -> None:
    chunks = rows.unflatten(2, (-1, layout.chunk))
    if rounder:
        floats, chunks = chunks.float(), torch.empty(*chunks.shape[:-1], layout.x_bytes // 4, dtype=torch.int32)
        _round_chunks(rounder, floats.flatten(0, 2).contiguous().numpy(), chunks.flatten(0, 2).numpy())
    layout.pack(chunks.permute(0, 2, 3, 1), target)


@jit
def _round_chunks(rounder: int, floats: NDArray[np.float32], words: NDArray[np.int32]) -> None:
    for chunk in range(len(floats)):
        source, target = floats.ctypes.data + chunk * floats.strides[0], words.ctypes.data + chunk * words.strides[0]
        run_routine(rounder, (source, target, 1))


def _panel_runs(parts: Sequence[Rows], weight: PackedWeight, panels: range) -> list[list[Rows]]:
    """The pieces of the stacked `parts` that belong to `panels`: one run of rows, or the gate's and the up's."""
    width, outputs = PANEL // (1 + weight.gated), weight.outputs
    first, end = panels.start * width, min(panels.stop * width, outputs)
    return [list(_pieces(parts, base + first, base + end)) for base in range(0, outputs * (1 + weight.gated), outputs)]


def _pieces(parts: Sequence[Rows], first: int, end: int) -> Iterator[Rows]:
    for part in parts:
        if end > 0 and first < len(part):
            yield part[max(first, 0) : end]
        first, end = first - len(part), end - len(part)


def _panels(runs: Sequence[Sequence[Tensor]], panels: int, columns: int) -> Tensor:
    """[panels, PANEL, columns], filled up with zeros. Each run has its share of every panel."""
    height, halves = panels * PANEL // len(runs), []
    for run in runs:
        rows = run[0] if len(run) == 1 else torch.cat(list(run))
        if rows.shape != (height, columns):
            rows = functional.pad(rows, (0, columns - rows.shape[1], 0, height - len(rows)))
        halves.append(rows.unflatten(0, (panels, -1)))
    return torch.cat(halves, 1) if halves[1:] else halves[0].contiguous()
