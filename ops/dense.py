"""Weights, adapters and states as plain tensors of one dtype, as the reference and the CUDA kernels both hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trueodds.ops.protocol import Activation, LowRank, Matrix
from trueodds.ops.quantized import WeightFormat


@dataclass(frozen=True)
class DenseWeight:
    matrix: Tensor  # [N, K]. Experts have a first axis before that, as has their bias.
    bias: Tensor | None
    activation: Activation | None
    gated: bool

    def of_expert(self, expert: int) -> "DenseWeight":
        return replace(self, matrix=self.matrix[expert], bias=None if self.bias is None else self.bias[expert])


class DenseBank:
    def __init__(self, weight: DenseWeight, slots: int, rank: int) -> None:
        matrix, (outputs, inputs) = weight.matrix, weight.matrix.shape
        self.down, self.up = matrix.new_empty(slots, rank, inputs), matrix.new_empty(slots, outputs, rank)
        self.ranks = matrix.new_zeros(slots, dtype=torch.int32)
        self.nbytes = self.down.nbytes + self.up.nbytes

    def fill(self, slot: int, change: LowRank) -> None:
        self.ranks[slot] = rank = len(change.down)
        self.down[slot, :rank], self.up[slot, :, :rank] = change


class DenseStorage:
    """The part of `Kernels` that packs and allocates, but for the KV pool."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.dtype = self.kv_dtype = dtype

    def pack(self, matrix: Matrix, into: DenseWeight | None = None) -> DenseWeight:
        if matrix.quantization:
            raise ValueError(f"Only the CPU kernels have {matrix.quantization} weights.")
        into = into or self._allocate(matrix)
        if (into.bias is None) != (matrix.bias is None):
            raise ValueError("Only one of the matrix and the weight that it is to fill has a bias.")
        for target, part in zip(into.matrix.split(list(map(len, matrix.parts))), matrix.parts, strict=True):
            target.copy_(matrix.floats(part))
        if into.bias is not None and matrix.bias is not None:
            into.bias.copy_(matrix.bias.detach())
        return into

    def pack_experts(self, matrices: Sequence[Matrix], into: DenseWeight | None = None) -> DenseWeight:
        into = into or self._allocate(matrices[0], len(matrices))
        for expert, matrix in enumerate(matrices):
            self.pack(matrix, into.of_expert(expert))
        return into

    def held_format(self, format: WeightFormat) -> WeightFormat:
        return self.dtype

    def packed_bytes(self, parameters: int, format: WeightFormat) -> int:
        return parameters * self.dtype.itemsize

    def allocate_states(self, slots: int, floats: int) -> Tensor:
        return torch.empty(slots, floats, dtype=torch.float32, device=self.device)

    def allocate_bank(self, weight: DenseWeight, slots: int, rank: int) -> DenseBank:
        return DenseBank(weight, slots, rank)

    def _allocate(self, like: Matrix, *experts: int) -> DenseWeight:
        shape = *experts, sum(map(len, like.parts)), like.parts[0].shape[1]
        rows = torch.empty(shape, dtype=self.dtype, device=self.device)
        return DenseWeight(rows, None if like.bias is None else rows.new_empty(shape[:-1]), like.activation, like.gated)
