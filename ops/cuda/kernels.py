"""The `Kernels` protocol on a CUDA card."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from trueodds.ops.batch import Batch, Spans
from trueodds.ops.cuda.attention import attend
from trueodds.ops.cuda.bidirectional import attend_both_ways
from trueodds.ops.cuda.convolution import convolve
from trueodds.ops.cuda.delta_rule import delta_rule
from trueodds.ops.cuda.experts import mix_experts
from trueodds.ops.cuda.graphs import DecodeGraphs, MixedGraphs, by_spans
from trueodds.ops.cuda.low_rank import add_low_rank
from trueodds.ops.cuda.matmul import matmul
from trueodds.ops.cuda.norm import normalize
from trueodds.ops.cuda.pointwise import finish
from trueodds.ops.cuda.pool import PagedPool
from trueodds.ops.cuda.recorder import GRAPHS, Recorder
from trueodds.ops.cuda.rotary import rotate_and_store
from trueodds.ops.dense import DenseBank, DenseStorage, DenseWeight
from trueodds.ops.protocol import Adapters, Attention, Convolution, DeltaRule, Experts, Forward, Norm

# Without a card, work is split as for a tiny one, so that the interpreter has few programs to run.
_INTERPRETED_PROCESSORS = 2


class CudaKernels(DenseStorage):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, exact: bool = False, enforce_eager: bool = False
    ) -> None:
        """`exact` makes a token's bits the same in every batch. `enforce_eager` records no CUDA graphs."""
        super().__init__(device, dtype)
        self.batch_invariant = exact
        self._enforce_eager = enforce_eager
        self._processors = _INTERPRETED_PROCESSORS
        if device.type == "cuda":
            self._processors = torch.cuda.get_device_properties(device).multi_processor_count
            # Otherwise cuBLAS may add partial sums in 16 bits. torch has no such setting for a single call.
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def allocate_kv(self, layers: Sequence[Attention], blocks: int) -> PagedPool:
        return PagedPool(layers, blocks, self.device, self.dtype)

    def embed(self, ids: Tensor, table: DenseWeight, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        return finish(self.take(table.matrix, ids), scale=None if scale == 1 else scale, residual=residual)

    def norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        return normalize(x, norm, residual)

    def linear(
        self,
        x: Tensor,
        weight: DenseWeight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        if norm is not None:
            x = self.norm(x, norm)
        bare = weight.bias is None and weight.activation is None and not weight.gated
        if self.batch_invariant:
            out = matmul(x, weight.matrix, weight.bias, self.dtype)
        elif bare and residual is not None and residual is not x:
            out, residual = residual.addmm_(x, weight.matrix.T), None
        else:
            out = functional.linear(x, weight.matrix, weight.bias)
        if adapters is not None:
            assert isinstance(adapters.bank, DenseBank)
            add_low_rank(out, x, adapters.bank, adapters)
        return finish(out, activation=weight.activation, gated=weight.gated, residual=residual)

    def multiply(self, x: Tensor, factor: Tensor | float, *, residual: Tensor | None = None) -> Tensor:
        if isinstance(factor, Tensor):
            return finish(x, factor=factor, residual=residual)
        return finish(x, scale=factor, residual=residual)

    def mix_experts(self, x: Tensor, routed: Tensor, experts: Experts[DenseWeight]) -> Tensor:
        return mix_experts(x, routed, experts)

    def logits(self, x: Tensor, weight: DenseWeight, *, soft_cap: float | None = None) -> Tensor:
        # Our matmul hands over its fp32 sums. Rounded to bf16, logits near 20 would lie 0.125 apart.
        out = matmul(x, weight.matrix, weight.bias, torch.float32)
        return finish(out, activation=weight.activation, gated=weight.gated, soft_cap=soft_cap)

    def store_kv(self, qkv: Tensor, attention: Attention, pool: PagedPool, layer: int, spans: Spans) -> Tensor:
        return rotate_and_store(qkv, attention, pool.layers[layer], spans)

    def attend(self, queries: Tensor, attention: Attention, pool: PagedPool, layer: int, spans: Spans) -> Tensor:
        launch = partial(attend, attention, pool.layers[layer], self._processors, self.batch_invariant)
        return by_spans(launch, spans, torch.empty_like(queries), queries)

    def attend_both_ways(self, qkv: Tensor, heads: int, scale: float, spans: Spans) -> Tensor:
        out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
        return by_spans(partial(attend_both_ways, heads, scale), spans, out, qkv)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        return by_spans(partial(convolve, convolution, states), batch, torch.empty_like(x), x)

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Tensor:
        out = qkv.new_empty(len(qkv), rule.value_heads * rule.value_dim)
        return by_spans(partial(delta_rule, rule, states), batch, out, qkv, gates)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)

    def capture(self, forward: Forward, max_tokens: int, block_table: Tensor) -> Forward:
        if self._enforce_eager or self.device.type not in GRAPHS:
            return forward
        recorder = Recorder(GRAPHS[self.device.type]())
        mixed = MixedGraphs(forward, max_tokens, block_table, recorder)
        return DecodeGraphs(forward, max_tokens, block_table, recorder, otherwise=mixed)
