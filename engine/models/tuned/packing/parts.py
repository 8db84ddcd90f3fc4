"""Reads a layer's parts from a checkpoint, and packs them for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Generic

import torch
from torch import Tensor

from trueodds.engine.config import Quantization
from trueodds.engine.models.tuned.families import Projection
from trueodds.engine.models.tuned.linear import Linear, Origin
from trueodds.engine.models.tuned.packing.shelf import Shelf
from trueodds.engine.models.tuned.packing.tensors import Tensors
from trueodds.engine.models.tuned.shapes import Architecture
from trueodds.engine.models.tuned.step import Residual
from trueodds.ops.protocol import Activation, Kernels, Matrix, Norm, Pool, Weight
from trueodds.ops.quantized import Rows, split_rows


def for_tables(quantization: Quantization | None) -> Quantization | None:
    """Never int4, since a head's errors go straight into the odds."""
    return quantization and "int8"


@dataclass(frozen=True, eq=False)
class Projections(Matrix):
    origins: Sequence[Origin] = ()  # One for each part.

    def split_first(self, heights: Sequence[int]) -> "Projections":
        """The same rows, with the first part in several."""
        first, ends = self.origins[0], accumulate(heights)
        origins = [first._replace(rows=first.rows[end - it : end]) for it, end in zip(heights, ends, strict=True)]
        parts = split_rows(self.parts[0], heights)
        return replace(self, parts=[*parts, *self.parts[1:]], origins=[*origins, *self.origins[1:]])

    def select(self, chosen: Sequence[int]) -> "Projections":
        """Those of its parts, with their biases."""
        selected = replace(self, parts=[self.parts[at] for at in chosen], origins=[self.origins[at] for at in chosen])
        if self.bias is None:
            return selected
        biases = self.bias.split([len(part) for part in self.parts])
        return replace(selected, bias=torch.cat([biases[at] for at in chosen]))


@dataclass(frozen=True)
class Parts(Generic[Weight, Pool]):
    architecture: Architecture
    tensors: Tensors
    kernels: Kernels[Weight, Pool]
    quantization: Quantization | None
    shelf: Shelf[Weight]
    prefix: str = ""  # Of every name that it is given.

    def of_layer(self, index: int) -> "Parts[Weight, Pool]":
        return replace(self, prefix=f"{self.architecture.family.names.layers}.{index}.")

    def read(self, name: str, *shape: int) -> Tensor:
        return self.tensors.read(self.prefix + name, *shape)

    def rows(self, name: str, *shape: int, transposed: bool = False) -> Rows:
        return self.tensors.matrix(self.prefix + name, *shape, transposed=transposed)

    def floats(self, name: str, *shape: int) -> Tensor:
        """In fp32, on the kernels' device."""
        return self.read(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, width: int | None = None) -> Norm:
        family, width = self.architecture.family, width or self.architecture.hidden_size
        weight = self.floats(f"{name}.weight", width) + family.norm_offset
        bias = self.floats(f"{name}.bias", width) if family.layer_norm else None
        return Norm(weight, self.architecture.norm_eps, bias, family.layer_norm)

    def residual(self, norm: str | None) -> Residual:
        return Residual(self.norm(norm) if norm else None, self.architecture.residual_scale)

    def around(self, norm: str, after: str | None) -> tuple[Norm | None, Residual]:
        """What comes before half of a layer, and how its result is added."""
        if self.architecture.family.encoder:
            return None, Residual(sum_norm=self.norm(norm))
        return self.norm(norm), self.residual(after)

    def matrix(self, role: Projection | None, names: Sequence[str], widths: Sequence[int], inputs: int) -> Projections:
        """Stacks projections of `widths`, which are stored one to a name or all under one."""
        fused = len(names) == 1
        stored = list(zip(names, [sum(widths)] if fused else widths, strict=True))
        transposed = self.architecture.family.transposed
        parts = [self.rows(f"{name}.weight", width, inputs, transposed=transposed) for name, width in stored]
        bias = None
        if role in self.architecture.biased:
            bias = torch.cat([self.read(f"{name}.bias", width).float() for name, width in stored])
        origins = [Origin(self.prefix + name, (width, inputs), range(width)) for name, width in stored]
        stacked = replace(self.stack(parts, bias), origins=origins)
        return stacked.split_first(widths) if fused else stacked

    def stack(self, parts: Sequence[Rows], bias: Tensor | None = None) -> Projections:
        return Projections(parts, bias, quantization=self.quantization, rounded_to=self.tensors.rounded_to)

    def weight(self, name: str, matrix: Matrix) -> Weight:
        """`name` tells it from the others on the shelf, whichever way its tensors were saved."""
        return self.shelf.put(self.prefix + name, [matrix], partial(self.kernels.pack, matrix))

    def experts(self, name: str, matrices: Sequence[Matrix]) -> Weight:
        return self.shelf.put(self.prefix + name, matrices, partial(self.kernels.pack_experts, matrices))

    def table(self, name: str, rows: Rows) -> Weight:
        """An embedding or a head."""
        return self.weight(name, replace(self.stack([rows]), quantization=for_tables(self.quantization)))

    def pack(self, matrix: Projections, activation: Activation | None = None, *, gated: bool = False) -> Linear[Weight]:
        modules = " and ".join(dict.fromkeys(it.module.removeprefix(self.prefix) for it in matrix.origins))
        name = modules + (f" from row {first}" if (first := matrix.origins[0].rows.start) else "")
        return Linear(self.weight(name, replace(matrix, activation=activation, gated=gated)), matrix.origins)

    def output(self, role: Projection | None, name: str, inputs: int) -> Linear[Weight]:
        """A projection back to the residual stream."""
        return self.pack(self.matrix(role, [name], [self.architecture.hidden_size], inputs))
