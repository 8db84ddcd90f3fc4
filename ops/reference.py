"""The kernels in plain torch: the specification of the other back ends, and the fall-back on any device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trueodds.ops.batch import Spans
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.ops.protocol import Activation, Attention, Forward, Matrix, Norm


@dataclass(frozen=True)
class DenseWeight:
    matrix: Tensor  # [N, K]
    bias: Tensor | None
    activation: Activation | None
    gated: bool


def pack_dense(matrix: Matrix, into: DenseWeight | None, device: torch.device, dtype: torch.dtype) -> DenseWeight:
    if matrix.quantization:
        raise ValueError(f"Only the CPU kernels have {matrix.quantization} weights.")
    heights = [len(part) for part in matrix.parts]
    if into is None:
        rows = torch.empty(sum(heights), matrix.parts[0].shape[1], dtype=dtype, device=device)
        bias = None if matrix.bias is None else rows.new_empty(len(rows))
        into = DenseWeight(rows, bias, matrix.activation, matrix.gated)
    if (into.bias is None) != (matrix.bias is None):
        raise ValueError("Only one of the matrix and the weight that it is to fill has a bias.")
    for target, source in zip((*into.matrix.split(heights), into.bias), (*matrix.parts, matrix.bias), strict=True):
        if target is not None and source is not None:
            target.copy_(source.detach())
    return into


@dataclass(frozen=True)
class DensePool:
    layers: list[Tensor]  # Each [blocks, 2, BLOCK_SIZE, kv_heads, head_dim]: keys, then values.

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        for layer in self.layers:
            for source, target in pairs:
                layer[target] = layer[source]


@dataclass(frozen=True)
class ReferenceKernels:
    device: torch.device
    dtype: torch.dtype = torch.float32

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def batch_invariant(self) -> bool:
        return False

    def pack(self, matrix: Matrix, into: DenseWeight | None = None) -> DenseWeight:
        return pack_dense(matrix, into, self.device, self.dtype)

    def packed_bytes(self, parameters: int, format: torch.dtype) -> int:
        return parameters * self.dtype.itemsize

    def allocate_kv(self, layers: Sequence[Attention], blocks: int) -> DensePool:
        shapes = [(blocks, 2, BLOCK_SIZE, layer.kv_heads, layer.head_dim) for layer in layers]
        return DensePool([torch.empty(shape, dtype=self.dtype, device=self.device) for shape in shapes])

    def embed(self, ids: Tensor, table: DenseWeight, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        return _add(table.matrix[ids] * scale, residual)

    def norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        wide = x.float()
        if norm.centered:
            wide = wide - wide.mean(-1, keepdim=True)
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return _add(_add(wide, norm.bias), residual).to(x.dtype)

    def linear(
        self, x: Tensor, weight: DenseWeight, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        out = functional.linear(x if norm is None else self.norm(x, norm), weight.matrix, weight.bias)
        if weight.gated:
            gate, up = out.chunk(2, -1)
            return _add(_activate(gate, weight.activation) * up, residual)
        return _add(_activate(out, weight.activation), residual)

    def logits(self, x: Tensor, weight: DenseWeight, *, soft_cap: float | None = None) -> Tensor:
        return _cap(self.linear(x, weight).float(), soft_cap)

    def store_kv(self, qkv: Tensor, attention: Attention, pool: DensePool, layer: int, spans: Spans) -> Tensor:
        counts = [attention.heads, attention.kv_heads, attention.kv_heads]
        queries, keys, values = qkv.unflatten(1, (sum(counts), attention.head_dim)).split(counts, 1)
        if attention.q_norm is not None:
            queries = self.norm(queries, attention.q_norm)
        if attention.k_norm is not None:
            keys = self.norm(keys, attention.k_norm)
        if attention.rotary is not None:
            angles = attention.rotary[spans.positions]
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        blocks, offsets = spans.block_table[spans.rows, spans.positions // BLOCK_SIZE], spans.positions % BLOCK_SIZE
        pool.layers[layer][blocks, :, offsets] = torch.stack([keys, values], 1)
        return torch.flatten(queries, 1).contiguous()

    def attend(self, queries: Tensor, attention: Attention, pool: DensePool, layer: int, spans: Spans) -> Tensor:
        out = torch.empty_like(queries)
        first = 0
        for row, start, length in spans.host:
            seen = torch.arange(start + length, device=self.device)
            stored = pool.layers[layer][spans.block_table[row, seen // BLOCK_SIZE], :, seen % BLOCK_SIZE]
            keys, values = stored.float().unbind(1)
            own = queries[first : first + length].float().view(length, attention.kv_heads, -1, attention.head_dim)
            scores = _cap(torch.einsum("qhgd,khd->hgqk", own, keys) * attention.scale, attention.soft_cap)
            distance = seen[start:, None] - seen
            hidden = (distance < 0) | (distance >= (attention.window or len(seen)))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[first : first + length] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
            first += length
        return out

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return x[index]

    def capture(self, forward: Forward, max_tokens: int, block_table: Tensor) -> Forward:
        return forward


def _add(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


def _cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


def _activate(x: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return x
    return functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """heads [T, H, D] turned by angles [T, R]."""
    cos, sin = angles[:, None].chunk(2, -1)
    half = cos.shape[-1]
    low, high, rest = heads.float().split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(heads.dtype)
