"""The kernels in plain torch: the specification of the other back ends, and the fall-back on any device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from trueodds.ops.batch import Batch, Span, Spans
from trueodds.ops.dense import DenseBank, DenseStorage, DenseWeight
from trueodds.ops.paging import BLOCK_SIZE, NO_SLOT
from trueodds.ops.protocol import (
    UNIT_EPS,
    Activation,
    Adapters,
    Attention,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    Experts,
    Forward,
    Norm,
)

_FLOATS_AT_ONCE = 2**25  # Of widened weights or of attention's scores: either, held whole, could fill a card.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def linear_in_fp32(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """x @ matrix.T + bias. Rounded to bf16, logits near 20 would lie 0.125 apart."""
    wide, rows = x.float(), max(1, _FLOATS_AT_ONCE // matrix.shape[1])
    return _add(torch.cat([wide @ part.float().T for part in matrix.split(rows)], -1), bias)


@dataclass(frozen=True)
class DensePool:
    layers: list[Tensor]  # Each [blocks, 2, BLOCK_SIZE, kv_heads, head_dim]: keys, then values.

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        for layer in self.layers:
            for source, target in pairs:
                layer[target] = layer[source]


class ReferenceKernels(DenseStorage):
    batch_invariant = False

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
        self,
        x: Tensor,
        weight: DenseWeight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        x = x if norm is None else self.norm(x, norm)
        out = functional.linear(x, weight.matrix, weight.bias)
        if adapters is not None:
            bank, slots = adapters.bank, adapters.slots[adapters.rows, 0]
            assert isinstance(bank, DenseBank)
            for slot in set(slots.tolist()):
                own, rank = slots == slot, int(bank.ranks[slot])
                out[own] += x[own] @ bank.down[slot, :rank].T @ bank.up[slot, :, :rank].T
        return _add(_finish(out, weight), residual)

    def multiply(self, x: Tensor, factor: Tensor | float, *, residual: Tensor | None = None) -> Tensor:
        return _add(x * factor, residual)

    def mix_experts(self, x: Tensor, routed: Tensor, experts: Experts[DenseWeight]) -> Tensor:
        scores = linear_in_fp32(routed, experts.router.matrix, experts.router.bias)
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : experts.top_k]
        shares = scores.gather(1, chosen).softmax(1) if experts.renormalize else scores.softmax(1).gather(1, chosen)
        if experts.scales is not None:
            shares = shares * experts.scales[chosen]
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, ranks = torch.where(chosen == expert)
            inner = self.linear(x[tokens], experts.up.of_expert(expert))
            out[tokens] += shares[tokens, ranks, None] * self.linear(inner, experts.down.of_expert(expert))
        return out.to(x.dtype)

    def logits(self, x: Tensor, weight: DenseWeight, *, soft_cap: float | None = None) -> Tensor:
        return _cap(_finish(linear_in_fp32(x, weight.matrix, weight.bias), weight), soft_cap)

    def store_kv(self, qkv: Tensor, attention: Attention, pool: DensePool, layer: int, spans: Spans) -> Tensor:
        counts = [attention.heads, *[0 if attention.shares_kv else attention.kv_heads] * 2]
        queries, keys, values = qkv.unflatten(1, (sum(counts), attention.head_dim)).split(counts, 1)
        if attention.q_norm is not None:
            queries = self.norm(queries, attention.q_norm)
        if attention.k_norm is not None:
            keys = self.norm(keys, attention.k_norm)
        if attention.v_norm is not None:
            values = self.norm(values, attention.v_norm)
        if attention.rotary is not None:
            angles = attention.rotary[spans.positions]
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        blocks, offsets = spans.block_table[spans.rows, spans.positions // BLOCK_SIZE], spans.positions % BLOCK_SIZE
        if not attention.shares_kv:
            pool.layers[layer][blocks, :, offsets] = torch.stack([keys, values], 1)
        return torch.flatten(queries, 1).contiguous()

    def attend(self, queries: Tensor, attention: Attention, pool: DensePool, layer: int, spans: Spans) -> Tensor:
        out = torch.empty_like(queries)
        first = 0
        for row, start, length in _pieces(spans, attention.heads):
            window = attention.window or start + length
            seen = torch.arange(max(0, start + 1 - window), start + length, device=self.device)
            stored = pool.layers[layer][spans.block_table[row, seen // BLOCK_SIZE], :, seen % BLOCK_SIZE]
            keys, values = stored.float().unbind(1)
            own = queries[first : first + length].float().view(length, attention.kv_heads, -1, attention.head_dim)
            scores = _cap(torch.einsum("qhgd,khd->hgqk", own, keys) * attention.scale, attention.soft_cap)
            distance = seen[-length:, None] - seen
            scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
            if attention.sinks is not None:
                sinks = attention.sinks.view(attention.kv_heads, -1, 1, 1).expand(-1, -1, length, 1)
                scores = torch.cat([scores, sinks], -1)
            weights = scores.softmax(-1)[..., : len(seen)]
            out[first : first + length] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
            first += length
        return out

    def attend_both_ways(self, qkv: Tensor, heads: int, scale: float, spans: Spans) -> Tensor:
        out, lengths = qkv.new_empty(len(qkv), qkv.shape[1] // 3), spans.host.lengths.tolist()
        for own, target in zip(qkv.split(lengths), out.split(lengths), strict=True):
            queries, keys, values = own.float().unflatten(1, (3, 1, heads, -1)).permute(1, 2, 3, 0, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values, scale=scale)
            target.copy_(attended[0].transpose(0, 1).flatten(1))
        return out

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([state, x[token].float()]).view_as(convolution.weight)
            return _add((inputs * convolution.weight).sum(0), convolution.bias), inputs[1:]

        out = _scan(step, states, batch, torch.empty_like(x, dtype=torch.float32))
        return (functional.silu(out) if convolution.silu else out).to(x.dtype)

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Tensor:
        heads, key_width = rule.value_heads, rule.key_heads * rule.key_dim
        *pair, values = qkv.float().split([key_width, key_width, heads * rule.value_dim], 1)
        queries, keys = (_unit(it.unflatten(1, (-1, rule.key_dim))) for it in pair)
        queries, keys = (it.repeat_interleave(heads // rule.key_heads, 1) for it in (queries, keys))
        z, b, a = gates.float().split([heads * rule.value_dim, heads, heads], 1)
        values, decays = (
            values.unflatten(1, (heads, -1)),
            -rule.log_rates.exp() * functional.softplus(a + rule.step_biases),
        )

        def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
            key = keys[token, :, :, None]
            memory = state.view(heads, rule.key_dim, -1) * decays[token, :, None, None].exp()
            delta = (values[token] - (key * memory).sum(1)) * b[token, :, None].sigmoid()
            memory = memory + key * delta[:, None]
            return (queries[token, :, :, None] * memory).sum(1) * rule.key_dim**-0.5, memory

        out = _scan(step, states, batch, torch.empty_like(values))
        return (self.norm(out, rule.norm).flatten(1) * functional.silu(z)).to(qkv.dtype)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return x[index]

    def capture(self, forward: Forward, max_tokens: int, block_table: Tensor) -> Forward:
        return forward


def _pieces(spans: Spans, heads: int) -> Iterator[Span]:
    for row, start, length in spans.host:
        end = start + length
        step = max(1, _FLOATS_AT_ONCE // (heads * end))
        yield from (Span(row, first, min(step, end - first)) for first in range(start, end, step))


def _scan(step: Callable[[int, Tensor], tuple[Tensor, Tensor]], states: Tensor, batch: Batch, out: Tensor) -> Tensor:
    """Fills `out` by `step`, which takes a token's index and the state before it, to its output and the next state."""
    loads, saves, first = batch.loads.tolist(), batch.saves.tolist(), 0
    for span in batch.tokens.host:
        state = torch.zeros_like(states[0]) if loads[first] == NO_SLOT else states[loads[first]]
        for token in range(first, first + span.length):
            out[token], state = step(token, state.flatten())
            if saves[token] != NO_SLOT:
                states[saves[token]] = state.flatten()
        first += span.length
    return out


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)


def _add(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


def _cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


def _finish(sums: Tensor, weight: DenseWeight) -> Tensor:
    if not weight.gated:
        return _activate(sums, weight.activation)
    gate, up = sums.chunk(2, -1)
    if isinstance(clamped := weight.activation, ClampedSwiglu):
        gate, up = gate.clamp(max=clamped.limit), up.clamp(-clamped.limit, clamped.limit) + 1
    return _activate(gate, weight.activation) * up


def _activate(x: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return x
    if isinstance(activation, ClampedSwiglu):
        return x * torch.sigmoid(activation.alpha * x)
    return _ACTIVATIONS[activation](x)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """heads [T, H, D] turned by angles [T, R]."""
    cos, sin = angles[:, None].chunk(2, -1)
    half = cos.shape[-1]
    low, high, rest = heads.float().split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(heads.dtype)
