"""Reads a layer's parts from a checkpoint, and packs them for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

import torch
from torch import Tensor

from trueodds.engine.config import Quantization
from trueodds.engine.models.tuned.families import Projection
from trueodds.engine.models.tuned.packing.tensors import Tensors
from trueodds.engine.models.tuned.shapes import Architecture
from trueodds.engine.models.tuned.step import Residual
from trueodds.ops.protocol import Activation, Kernels, Matrix, Norm, Pool, Weight
from trueodds.ops.quantized import Rows, split_rows


def for_tables(quantization: Quantization | None) -> Quantization | None:
    """Never int4, since a head's errors go straight into the odds."""
    return quantization and "int8"


@dataclass(frozen=True)
class Parts(Generic[Weight, Pool]):
    architecture: Architecture
    tensors: Tensors
    kernels: Kernels[Weight, Pool]
    quantization: Quantization | None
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

    def matrix(self, role: Projection | None, names: Sequence[str], widths: Sequence[int], inputs: int) -> Matrix:
        """Stacks projections of `widths`, which are stored one to a name or all under one."""
        fused = len(names) == 1
        stored = list(zip(names, [sum(widths)] if fused else widths, strict=True))
        transposed = self.architecture.family.transposed
        parts = [self.rows(f"{name}.weight", width, inputs, transposed=transposed) for name, width in stored]
        bias = None
        if role in self.architecture.biased:
            bias = torch.cat([self.read(f"{name}.bias", width).float() for name, width in stored])
        return self.stack(split_rows(parts[0], widths) if fused else parts, bias)

    def stack(self, parts: Sequence[Rows], bias: Tensor | None = None) -> Matrix:
        return Matrix(parts, bias, quantization=self.quantization, rounded_to=self.tensors.rounded_to)

    def table(self, rows: Rows) -> Weight:
        """An embedding or a head."""
        return self.kernels.pack(replace(self.stack([rows]), quantization=for_tables(self.quantization)))

    def pack(self, matrix: Matrix, activation: Activation | None = None, *, gated: bool = False) -> Weight:
        return self.kernels.pack(replace(matrix, activation=activation, gated=gated))

    def output(self, role: Projection | None, name: str, inputs: int) -> Weight:
        """A projection back to the residual stream."""
        return self.pack(self.matrix(role, [name], [self.architecture.hidden_size], inputs))
