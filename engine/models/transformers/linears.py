"""Moves the linear layers of transformers' model onto the CPU kernels, which read weights in their own width."""

from functools import cached_property
from typing import Generic, cast

import torch
from torch import Tensor, nn

from trueodds.ops.protocol import Kernels, Matrix, Pool, Weight


class PackedLinear(nn.Module, Generic[Weight, Pool]):
    def __init__(self, matrix: Tensor, bias: Tensor | None, kernels: Kernels[Weight, Pool]) -> None:
        super().__init__()
        self.out_features, self.in_features = matrix.shape
        self.bias = bias
        self._kernels, self._packed = kernels, kernels.pack(Matrix([matrix], bias))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous()
        return self._kernels.linear(rows, self._packed).view(*x.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        """Unpacked for the few models that reach into a layer, as Mamba does."""
        return self._kernels.embed(torch.arange(self.out_features, dtype=torch.int32), self._packed)


def pack_linears(model: nn.Module, kernels: Kernels[Weight, Pool], dtype: torch.dtype, *, lossless: bool) -> None:
    """Narrows each matrix to `dtype`, unless that would round it and `lossless` forbids it. Frees each as it goes."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        linear = cast(nn.Linear, model.get_submodule(name))
        matrix = linear.weight.to(dtype)
        if lossless and not torch.equal(matrix.to(linear.weight.dtype), linear.weight):
            matrix = linear.weight
        model.set_submodule(name, PackedLinear(matrix, linear.bias, kernels))
