"""The kernel protocol on the CPU. Activations between kernels are fp32; each matrix keeps its own format."""

import logging
import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueodds.ops.batch import Batch, Spans
from trueodds.ops.cpu import calls
from trueodds.ops.cpu.attention import AttendCall, run_attend, split_into_tasks
from trueodds.ops.cpu.bank import CpuBank
from trueodds.ops.cpu.bidirectional import BidirectionalCall, run_bidirectional, scratch_floats
from trueodds.ops.cpu.convolution import CHANNELS, ConvolveCall, run_convolve
from trueodds.ops.cpu.delta_rule import DeltaCall, run_delta
from trueodds.ops.cpu.experts import ExpertsCall, Routes, run_experts, wave_rows
from trueodds.ops.cpu.formats import PANEL
from trueodds.ops.cpu.gather import EmbedCall, TakeCall, run_embed, run_take
from trueodds.ops.cpu.low_rank import NO_EXPANSION, Expansion, Inner, ShrinkCall, run_shrink
from trueodds.ops.cpu.matmul import MatmulCall, run_matmul, scratch_shape
from trueodds.ops.cpu.memory import Arena, reserve
from trueodds.ops.cpu.norms import NormCall, norm_fields, run_norm
from trueodds.ops.cpu.pointwise import MultiplyCall, run_multiply
from trueodds.ops.cpu.pool import UNLIMITED, CpuPool
from trueodds.ops.cpu.recording import Recording
from trueodds.ops.cpu.rotary import StoreCall, run_store
from trueodds.ops.cpu.routines import choose_layout, routine
from trueodds.ops.cpu.states import state_fields
from trueodds.ops.cpu.target import CACHE_LINE
from trueodds.ops.cpu.weights import (
    PackedWeight,
    Segment,
    allocate_weight,
    common_format,
    fill_weight,
    fits,
    segments_of,
)
from trueodds.ops.cpu.workers import Workers
from trueodds.ops.protocol import (
    Adapters,
    Arithmetic,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Forward,
    Matrix,
    Norm,
)
from trueodds.ops.quantized import WeightFormat

logger = logging.getLogger("trueodds.engine")

CpuWeight = Sequence[Segment]  # Tables, routers and experts are in one piece.


class CpuKernels:
    """For one caller at a time."""

    device = torch.device("cpu")
    dtype = torch.float32
    batch_invariant = True

    def __init__(self, threads: int, arithmetic: Arithmetic = "fp32", kv_dtype: torch.dtype = torch.float32) -> None:
        self.workers = Workers(threads)
        self.kv_dtype = kv_dtype
        self._arithmetic = arithmetic
        self._arena = Arena()
        self._clamped, self._warned = np.zeros(1, np.int32), False
        self._logits = self._bands = torch.empty(0, dtype=self.dtype)
        self._recording: Recording | None = None

    def pack(self, matrix: Matrix, into: CpuWeight | None = None) -> CpuWeight:
        cut = [(own, choose_layout(common_format([own]), self._arithmetic)) for own in segments_of(matrix)]
        segments = into or [Segment(layout, allocate_weight([own], layout, self._arena)) for own, layout in cut]
        if len(segments) != len(cut) or not all(fits(it, *own) for it, own in zip(segments, cut, strict=True)):
            raise ValueError("The matrix has another shape, format or bias than the weight that it is to fill.")
        for segment, (own, _) in zip(segments, cut, strict=True):
            fill_weight(segment, own)
        return segments

    def pack_experts(self, matrices: Sequence[Matrix], into: CpuWeight | None = None) -> CpuWeight:
        layout = choose_layout(common_format(matrices), self._arithmetic)
        [segment] = segments = into or [Segment(layout, allocate_weight(matrices, layout, self._arena))]
        if not all(fits(segment, matrix, layout) for matrix in matrices):
            raise ValueError("The experts differ in their shapes or their biases.")
        for expert, matrix in enumerate(matrices):
            fill_weight(segment, matrix, expert)
        return segments

    def held_format(self, format: WeightFormat) -> WeightFormat:
        return format

    def packed_bytes(self, parameters: int, format: WeightFormat) -> int:
        layout = choose_layout(format, self._arithmetic)
        return parameters * layout.chunk_bytes // (layout.chunk * PANEL)

    def allocate_kv(self, layers: Sequence[Attention], blocks: int) -> CpuPool:
        return CpuPool(layers, blocks, self.kv_dtype, torch.from_numpy(self._clamped), self.workers)

    def allocate_states(self, slots: int, floats: int) -> Tensor:
        return reserve(4 * slots * floats, huge_pages=True).view(self.dtype).view(slots, floats)

    def allocate_bank(self, weight: CpuWeight, slots: int, rank: int) -> CpuBank:
        return CpuBank([segment.weight for segment in weight], slots, rank)

    def embed(self, ids: Tensor, table: CpuWeight, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        [(layout, weight)] = table
        out = self._result(len(ids), weight.inputs, residual)
        self._call(run_embed, len(ids), EmbedCall(ids, residual, out, scale, routine("read", layout).address, weight))
        return out

    def norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        tokens, width = _shape(x, len(norm.weight))
        out = self._result(tokens, width, residual)
        self._call(run_norm, tokens, NormCall(x, residual, out, width, norm_fields(norm, width)))
        return out

    def linear(
        self,
        x: Tensor,
        weight: CpuWeight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        expansions = () if adapters is None else self._shrink(x, norm, adapters)
        out = self._result(len(x), _outputs(weight), residual)
        return self._matmul(x, weight, norm, residual, out, None, expansions)

    def multiply(self, x: Tensor, factor: Tensor | float, *, residual: Tensor | None = None) -> Tensor:
        tokens, width = x.shape
        by: tuple[Tensor | None, int, float]
        if isinstance(factor, Tensor):
            by = factor, _shape(factor, 1 if factor.shape[1] == 1 else width, tokens)[1], 0.0
        else:
            by = None, 0, factor
        out = self._result(tokens, width, residual)
        self._call(run_multiply, tokens, MultiplyCall(x, residual, out, width, *by))
        return out

    def mix_experts(self, x: Tensor, routed: Tensor, experts: Experts[CpuWeight]) -> Tensor:
        [(_, up)], [(_, down)], count, top_k = experts.up, experts.down, _outputs(experts.router), experts.top_k
        if not (0 < top_k <= count == len(up.data) // up.panels == len(down.data) // down.panels):
            raise ValueError(f"Cannot choose {top_k} of these experts with a router for {count}.")
        tokens, _ = _shape(x, up.inputs, len(routed))
        scores, shares = self.linear(routed, experts.router), self._empty(tokens, top_k)
        chosen, pairs = (self._empty(tokens, top_k).view(torch.int32) for _ in range(2))
        starts, tasks = (self._empty(1, count + 2).view(torch.int32) for _ in range(2))
        routes = Routes(scores, experts.scales, count, top_k, experts.renormalize, chosen, shares, pairs, starts)
        wave = wave_rows(up, self.workers.count)
        rows = max(wave, tokens)
        inner, each, out = (
            self._empty(rows, down.inputs),
            self._empty(rows, down.outputs),
            self._empty(tokens, down.outputs),
        )
        _shape(inner, up.outputs)
        stages = self._matmul_call(x, up, inner, 2 * rows), self._matmul_call(inner, down, each, 2 * rows)
        self._call(run_experts, tokens, ExpertsCall(routes, *stages, out, wave, tasks))
        return out

    def logits(self, x: Tensor, weight: CpuWeight, *, soft_cap: float | None = None) -> Tensor:
        if self._clamped[0] and not self._warned:
            self._warned = True
            logger.warning("Keys or values beyond ±65504 were clamped, which moves the odds. Use a float32 KV cache.")
        rows, width = x.shape[0], _outputs(weight)
        size = rows * width
        if size > self._logits.shape[0]:  # Kept, since fresh pages cost as much as the arithmetic.
            self._logits = reserve(2 * 4 * size).view(self.dtype)
        return self._matmul(x, weight, None, None, self._logits.as_strided((rows, width), (width, 1)), soft_cap)

    def store_kv(self, qkv: Tensor, attention: Attention, pool: CpuPool, layer: int, spans: Spans) -> Tensor:
        heads, head_dim, angles = attention.heads, attention.head_dim, attention.rotary
        tokens, _ = _shape(qkv, attention.qkv_width, len(spans.positions))
        queries = self._empty(tokens, heads * head_dim)
        scratch = self._empty(self.workers.count, 2 * head_dim + CACHE_LINE)
        positions, rotated = (UNLIMITED, 0) if angles is None else angles.shape
        q_norm, k_norm, v_norm = (
            norm_fields(it, head_dim) for it in (attention.q_norm, attention.k_norm, attention.v_norm)
        )
        widths = scratch.shape[1], heads, attention.qkv_width, attention.shares_kv
        pages = pool.pages(attention, layer, spans)
        call = StoreCall(qkv, queries, scratch, *widths, angles, positions, rotated, q_norm, k_norm, v_norm, pages)
        self._call(run_store, tokens, call)
        return queries

    def attend(self, queries: Tensor, attention: Attention, pool: CpuPool, layer: int, spans: Spans) -> Tensor:
        tokens, width = _shape(queries, attention.heads * attention.head_dim, len(spans.positions))
        out, tasks = self._empty(tokens, width), split_into_tasks(attention)
        scratch = self._empty(self.workers.count * tasks.tokens * tasks.group, tasks.stride)
        rule = attention.scale, attention.soft_cap or 0.0, attention.window or UNLIMITED, attention.sinks
        self._call(
            run_attend, tokens, AttendCall(queries, out, scratch, *rule, tasks, pool.pages(attention, layer, spans))
        )
        return out

    def attend_both_ways(self, qkv: Tensor, heads: int, scale: float, spans: Spans) -> Tensor:
        head_dim = qkv.shape[1] // (3 * heads)
        tokens, _ = _shape(qkv, 3 * heads * head_dim, len(spans.positions))
        out, pieces = self._empty(tokens, heads * head_dim), self._empty(tokens, 2).view(torch.int32)
        scratch = self._empty(self.workers.count, scratch_floats(tokens, head_dim))
        call = BidirectionalCall(qkv, out, spans.starts, pieces, scratch, scratch.shape[1], heads, head_dim, scale)
        self._call(run_bidirectional, tokens, call)
        return out

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        taps, channels = convolution.weight.shape
        tokens, _ = _shape(x, channels, len(batch.saves))
        out, earlier = self._empty(tokens, channels), self._empty(self.workers.count * taps, CHANNELS)
        rule = convolution.weight, convolution.bias, taps, channels, convolution.silu
        self._call(
            run_convolve,
            tokens,
            ConvolveCall(x, out, earlier, *rule, state_fields(states, convolution.state_floats, batch)),
        )
        return out

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Tensor:
        width = rule.value_heads * rule.value_dim
        tokens, _ = _shape(qkv, 2 * rule.key_heads * rule.key_dim + width, len(batch.saves))
        _shape(gates, width + 2 * rule.value_heads, tokens)
        out, unsaved = self._empty(tokens, width), self._empty(self.workers.count, rule.key_dim * rule.value_dim)
        sizes = rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim
        weights = rule.log_rates, rule.step_biases, norm_fields(rule.norm, rule.value_dim)
        self._call(
            run_delta,
            tokens,
            DeltaCall(qkv, gates, out, unsaved, *sizes, *weights, state_fields(states, rule.state_floats, batch)),
        )
        return out

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        out = self._empty(len(index), x.shape[1])
        self._call(run_take, len(index), TakeCall(x, index, out, len(x), x.shape[1]))
        return out

    def capture(self, forward: Forward, max_tokens: int, block_table: Tensor) -> Forward:
        self._recording = recording = Recording(max_tokens, block_table, self.workers)
        try:
            recording.finish(forward(recording.batch))
        finally:
            self._recording = None
        return recording.replay

    def _shrink(self, x: Tensor, norm: Norm | None, adapters: Adapters) -> list[Expansion]:
        bank = adapters.bank
        assert isinstance(bank, CpuBank)
        tokens, inputs = _shape(x, bank.down.shape[2], len(adapters.rows))
        inner = Inner(self._empty(tokens, bank.width), bank.width, adapters.rows, adapters.slots)
        self._call(run_shrink, tokens, ShrinkCall(x, inputs, norm_fields(norm, inputs), bank.down, bank.ranks, inner))
        return bank.expansions(inner)

    def _matmul(
        self,
        x: Tensor,
        segments: CpuWeight,
        norm: Norm | None,
        residual: Tensor | None,
        out: Tensor,
        cap: float | None,
        expansions: Sequence[Expansion] = (),
    ) -> Tensor:
        first = 0
        for (_, weight), expansion in zip(segments, expansions or repeat(NO_EXPANSION), strict=False):
            tokens, _ = _shape(x, weight.inputs)
            bare, fused = self._matmul_call(x, weight, out, tokens), norm_fields(norm, weight.inputs)
            call = bare._replace(
                residual=residual, soft_cap=cap or 0.0, first_column=first, norm=fused, expansion=expansion
            )
            self._call(run_matmul, tokens, call)
            first += weight.outputs
        return out

    def _matmul_call(self, x: Tensor, weight: PackedWeight, out: Tensor, rows: int) -> MatmulCall:
        """A bare one, with bands for so many `rows`."""
        if (size := math.prod(scratch_shape(rows, weight))) > self._bands.shape[0]:
            self._bands = reserve(2 * 4 * size).view(self.dtype)
        return MatmulCall(
            x, None, out, self._bands, self.workers.count, 0.0, 0, out.shape[1], norm_fields(None, 0), weight
        )

    def _result(self, tokens: int, width: int, residual: Tensor | None) -> Tensor:
        if residual is None:
            return self._empty(tokens, width)
        _shape(residual, width, tokens)
        return residual

    def _empty(self, rows: int, width: int) -> Tensor:
        if self._recording is None:
            return torch.empty(rows, width, dtype=self.dtype)
        return self._recording.empty(rows, width)

    def _call(self, operation: calls.Operation, tokens: int, arguments: Any) -> None:
        if self._recording is None:
            calls.run(calls.encode(operation, tokens, arguments), self.workers.team)
        else:
            self._recording.add(operation, tokens, arguments)


def _outputs(weight: CpuWeight) -> int:
    return sum(segment.weight.outputs for segment in weight)


def _shape(x: Tensor, width: int, tokens: int | None = None) -> tuple[int, int]:
    """Compiled code trusts the sizes that it is given, so they are checked here."""
    tokens = x.shape[0] if tokens is None else tokens
    if x.shape != (tokens, width):
        raise ValueError(f"Expected activations of shape {[tokens, width]}, not {list(x.shape)}.")
    return tokens, width
