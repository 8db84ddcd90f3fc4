"""Packs a checkpoint's matrices into panels, a slice at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trueodds.ops.cpu.calls import Bytes, Floats
from trueodds.ops.cpu.chunks import round_chunk
from trueodds.ops.cpu.formats import FORMATS, PANEL, Format, Narrow
from trueodds.ops.cpu.jit import jit
from trueodds.ops.cpu.memory import Arena
from trueodds.ops.cpu.simd import at
from trueodds.ops.cpu.tiles import multiplier, tallest_tile, widest_tile
from trueodds.ops.protocol import Activation, ClampedSwiglu, Matrix

_SLICE_ELEMENTS = 2**20  # Enough to outweigh the calls into torch, and little memory beside the weights.
_GELU = 2 * math.sqrt(2 / math.pi)
_SIGMOID_TERMS = {None: (0.0, 0.0), "silu": (1.0, 0.0), "sigmoid": (1.0, 0.0), "gelu_tanh": (_GELU, _GELU * 0.044715)}


class PackedWeight(NamedTuple):
    """If `gated`, a panel's first vector is of the gate and its second of the up projection."""

    data: Bytes  # [panels, chunks, the format's chunk_bytes]. Experts' panels follow each other, as do their biases.
    bias: Floats  # [panels, PANEL]
    inputs: int
    outputs: int
    panels: int
    chunks: int
    chunk: int
    chunk_bytes: int
    x_bytes: int
    format_index: int
    rounds: int  # Whether activations are rounded for it.
    tiles: int
    tallest_tile: int
    widest_tile: int
    gated: int
    # An activation is sigmoid(linear * x + cubic * x**3), perhaps times x. `linear` is 0 if there is none.
    linear: float
    cubic: float
    times_x: int
    limit: float  # Of a ClampedSwiglu, and otherwise 0.


def allocate_weight(matrix: Matrix, layout: Format, arena: Arena, experts: int = 1) -> PackedWeight:
    index, (inputs, outputs) = FORMATS.index(layout), _shape(matrix)
    panels, chunks = -(-outputs * (1 + matrix.gated) // PANEL), -(-inputs // layout.chunk)
    data = arena.take(experts * panels * chunks * layout.chunk_bytes).view(experts * panels, chunks, -1)
    bias = None if matrix.bias is None else torch.empty(experts * panels, PANEL, dtype=torch.float32)
    sizes = inputs, outputs, panels, chunks, layout.chunk, layout.chunk_bytes, layout.x_bytes
    tiles = index, isinstance(layout, Narrow), multiplier(index).address, tallest_tile(layout), widest_tile(layout)
    return PackedWeight(data, bias, *sizes, *tiles, matrix.gated, *_activation_terms(matrix.activation))


def _activation_terms(activation: Activation | None) -> tuple[float, float, bool, float]:
    if isinstance(activation, ClampedSwiglu):
        return activation.alpha, 0.0, True, activation.limit
    return *_SIGMOID_TERMS[activation], activation != "sigmoid", 0.0


def fill_weight(weight: PackedWeight, matrix: Matrix, layout: Format, expert: int = 0) -> PackedWeight:
    inputs, outputs = _shape(matrix)
    held = FORMATS[weight.format_index], weight.inputs, weight.outputs, weight.bias is None
    if held != (layout, inputs, outputs, matrix.bias is None):
        raise ValueError("The matrix has another shape, format or bias than the weight that it is to fill.")
    panels, step = range(weight.panels), max(1, _SLICE_ELEMENTS // (PANEL * inputs))
    own = slice(expert * weight.panels, (expert + 1) * weight.panels)
    for first in panels[::step]:
        rows = _panel_rows(matrix.parts, outputs, matrix.gated, panels[first : first + step])
        rows = rows.to(dtype=matrix.rounded_to)
        if inputs % layout.chunk:
            rows = functional.pad(rows, (0, -inputs % layout.chunk))
        chunks = rows.unflatten(2, (-1, layout.chunk))
        if weight.rounds:
            floats, chunks = chunks.float(), torch.empty(*chunks.shape[:-1], layout.x_bytes // 4, dtype=torch.int32)
            _round_chunks(weight.format_index, floats.flatten(0, 2).contiguous().numpy(), chunks.flatten(0, 2).numpy())
        layout.pack(chunks.permute(0, 2, 3, 1), weight.data[own][first : first + step])
    if matrix.bias is not None:
        weight.bias[own].copy_(_panel_rows([matrix.bias[:, None]], outputs, matrix.gated, panels)[..., 0])
    return weight


def _shape(matrix: Matrix) -> tuple[int, int]:
    """Its inputs and its outputs."""
    return matrix.parts[0].shape[1], sum(map(len, matrix.parts)) // (1 + matrix.gated)


@jit
def _round_chunks(format_index: int, floats: NDArray[np.float32], words: NDArray[np.int32]) -> None:
    for chunk in range(len(floats)):
        round_chunk(format_index, at(floats, chunk * floats.shape[1]), at(words, chunk * words.shape[1]), True)


def _panel_rows(parts: Sequence[Tensor], outputs: int, gated: bool, panels: range) -> Tensor:
    """[panels, PANEL, K]: the rows of the stacked `parts` that belong to `panels`, with zeros past the last."""
    width = PANEL // (1 + gated)
    first, end = panels.start * width, panels.stop * width
    halves = []
    for base in range(0, outputs * (1 + gated), outputs):
        rows = _stacked_rows(parts, base + first, base + min(end, outputs))
        if end > outputs:
            rows = functional.pad(rows, (0, 0, 0, end - outputs))
        halves.append(rows.unflatten(0, (len(panels), width)))
    return torch.cat(halves, 1)


def _stacked_rows(parts: Sequence[Tensor], first: int, end: int) -> Tensor:
    pieces = []
    for part in parts:
        if end > 0 and first < len(part):
            pieces.append(part[max(first, 0) : end].detach())
        first, end = first - len(part), end - len(part)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
