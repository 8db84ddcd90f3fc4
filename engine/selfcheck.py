"""Compares a back end with the torch reference on small input, before it is trusted with requests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueodds.ops.batch import Batch, Span, make_batch
from trueodds.ops.paging import NO_SLOT, StateSlots
from trueodds.ops.protocol import (
    Adapters,
    Attention,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    Experts,
    Kernels,
    LowRank,
    Matrix,
    Norm,
)
from trueodds.ops.reference import ReferenceKernels
from trueodds.ops.state import StateTable
from trueodds.sampling.bitmask import bitmask
from trueodds.sampling.noise import stream_key
from trueodds.sampling.params import LogprobsMode, SamplingParams
from trueodds.sampling.protocol import Draws, Sampler, Targets
from trueodds.sampling.reference import ReferenceSampler
from trueodds.sampling.results import Sample
from trueodds.sampling.table import SamplingTable

MakeSampler = Callable[[SamplingTable], Sampler]

_CPU = torch.device("cpu")
# The most that a result may be off, as a share of 1 + its size: a few roundings to the kernels' dtype.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
_WIDTH, _HEADS, _KV_HEADS, _HEAD_DIM = 192, 3, 1, 64
# A multiple of 16, like nearly every model's, so the sampler is checked in the binaries that will serve.
_VOCABULARY = 5008
_QKV_WIDTH = (_HEADS + 2 * _KV_HEADS) * _HEAD_DIM
# The last row and block 0 are the ones that padding uses.
_BLOCK_TABLE = [[7, 2, 5, 1, 8], [3, 0, 0, 0, 0], [4, 0, 0, 0, 0], [6, 0, 0, 0, 0], [0, 0, 0, 0, 0]]
_PREFILL = [Span(0, 0, 70), Span(1, 0, 1), Span(2, 0, 3)]
_DECODE = [Span(2, 3, 1), Span(0, 70, 1), Span(1, 1, 1)]
# A span saves in its middle; then one goes on from there, and the others save over what they load.
_RECURRENT_STEPS = [
    {Span(0, 0, 5): StateSlots(NO_SLOT, {2: 3, 4: 1}), Span(1, 0, 1): StateSlots(NO_SLOT, {0: 2})},
    {Span(1, 1, 1): StateSlots(2, {1: 2}), Span(2, 3, 2): StateSlots(3, {}), Span(0, 5, 1): StateSlots(1, {5: 1})},
    {Span(0, 6, 1): StateSlots(1, {}), Span(1, 2, 1): StateSlots(2, {})},
]


def check_backend(kernels: Kernels[Any, Any], make_sampler: MakeSampler) -> list[str]:
    """One line for each check that gave another answer than the reference, or raised."""
    failures = {}
    with torch.no_grad():
        for name, check in _KERNEL_CHECKS.items():
            expected = check(_Bench(ReferenceKernels(_CPU), kernels.dtype))
            run = partial(check, _Bench(kernels, kernels.dtype))
            failures[name] = _failure(run, expected, _TOLERANCES[kernels.dtype])
        run = partial(_sample, make_sampler, kernels.device)
        failures["sampler"] = _failure(run, _sample(ReferenceSampler, _CPU), _TOLERANCES[torch.float32])
    return [f"{name}: {failure}" for name, failure in failures.items() if failure]


def _failure(run: Callable[[], list[Tensor]], expected: list[Tensor], tolerance: float) -> str | None:
    try:
        for found, wanted in zip(run(), expected, strict=True):
            if wanted.is_floating_point():
                torch.testing.assert_close(found.cpu().float(), wanted, rtol=tolerance, atol=tolerance)
            else:
                torch.testing.assert_close(found, wanted)
    except Exception as error:  # Triton, its compilers and the driver each have errors of their own.
        # A compile error quotes the whole kernel first, and ends with the cause.
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    return None


class _Bench:
    """Gives every back end the same seeded inputs, rounded to `precision`."""

    def __init__(self, kernels: Kernels[Any, Any], precision: torch.dtype) -> None:
        self.kernels = kernels
        self._precision = precision
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=self._generator)).to(self._precision)

    def activations(self, *shape: int) -> Tensor:
        return self.random(*shape).to(self.kernels.device, self.kernels.dtype)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.random(*shape, scale=scale).to(self.kernels.device, torch.float32)

    def integers(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.kernels.device)

    def weight(self, outputs: int, *, scale: float = _WIDTH**-0.5, bias: bool = False, **options: Any) -> Any:
        parts = [self.random(outputs, _WIDTH, scale=scale) for _ in range(1 + options.get("gated", 0))]
        return self.kernels.pack(Matrix(parts, self.random(outputs) if bias else None, **options))

    def norm(self, width: int, *, centered: bool = False) -> Norm:
        weight, bias = self.floats(2, width, scale=0.2)
        return Norm(weight + 1, 1e-5, bias if centered else None, centered)

    def attention(self) -> Attention:
        angles = self.random(80, _HEAD_DIM // 2, scale=2.0).float()
        rotary = torch.cat([angles.cos(), angles.sin()], 1).to(self.kernels.device)
        q_norm, k_norm = self.norm(_HEAD_DIM), self.norm(_HEAD_DIM)
        return Attention(_HEADS, _KV_HEADS, _HEAD_DIM, 0.125, soft_cap=3.0, q_norm=q_norm, k_norm=k_norm, rotary=rotary)


def _embedding(bench: _Bench) -> list[Tensor]:
    table = bench.weight(40, scale=1)
    rows = bench.kernels.embed(bench.integers([39, 0, 7]), table, scale=1.5, residual=bench.activations(3, _WIDTH))
    return [bench.kernels.take(rows, bench.integers([2, 0]))]


def _norms(bench: _Bench) -> list[Tensor]:
    x, residual = bench.activations(2, 5, _WIDTH)
    plain = bench.kernels.norm(x, bench.norm(_WIDTH))
    return [plain, bench.kernels.norm(x + 1, bench.norm(_WIDTH, centered=True), residual=residual)]


def _linear(bench: _Bench) -> list[Tensor]:
    kernels, (x, residual) = bench.kernels, bench.activations(2, 5, _WIDTH)
    gated = bench.weight(80, activation="silu", gated=True)
    biased = bench.weight(80, bias=True, activation="gelu_tanh")
    return [
        kernels.linear(x, gated, norm=bench.norm(_WIDTH)),
        kernels.linear(x, biased),
        kernels.linear(x, bench.weight(1, activation="sigmoid")),
        kernels.linear(x, bench.weight(_WIDTH), residual=residual),
    ]


def _adapters(bench: _Bench) -> list[Tensor]:
    kernels, weight = bench.kernels, bench.weight(80, activation="silu", gated=True)
    bank = kernels.allocate_bank(weight, 3, 32)
    for slot, rank in ((1, 20), (2, 3)):
        bank.fill(
            slot, LowRank(bench.random(rank, _WIDTH, scale=0.05).float(), bench.random(160, rank, scale=0.3).float())
        )
    adapters = Adapters(bank, bench.integers([0, 1, 1, 2, 0]), bench.integers([[2], [0], [1]]))
    return [kernels.linear(bench.activations(5, _WIDTH), weight, adapters=adapters)]


def _multiply(bench: _Bench) -> list[Tensor]:
    multiply, (x, factor, residual) = bench.kernels.multiply, bench.activations(3, 5, _WIDTH)
    return [multiply(x, factor), multiply(x, bench.activations(5, 1), residual=residual)]


def _experts(bench: _Bench) -> list[Tensor]:
    """The router's inputs are whole numbers, so that no rounding can change a choice, and a tie is a true one."""
    kernels, count, inner = bench.kernels, 5, 32

    def stack(parts: int, outputs: int, inputs: int, **options: Any) -> Any:
        values = bench.random(count, parts, outputs, inputs, scale=inputs**-0.5)
        return kernels.pack_experts([Matrix(list(it), bench.random(parts * outputs), **options) for it in values])

    router = kernels.pack(Matrix([bench.random(count, _WIDTH).round() / 16]))
    up, down = stack(2, inner, _WIDTH, activation=ClampedSwiglu(1.702, 1.0), gated=True), stack(1, _WIDTH, inner)
    x, routed = bench.activations(2, 7, _WIDTH)
    return [kernels.mix_experts(x, routed.round(), Experts(router, up, down, 2, scales=1 + bench.floats(count) / 4))]


def _logits(bench: _Bench) -> list[Tensor]:
    return [bench.kernels.logits(bench.activations(5, _WIDTH), bench.weight(80), soft_cap=2.0)]


def _attention(bench: _Bench) -> list[Tensor]:
    """Prefill into blocks full of NaN, then decode from a copied block, through a window."""
    kernels, attention, table = bench.kernels, bench.attention(), bench.integers(_BLOCK_TABLE)
    pool = kernels.allocate_kv([attention], 9)

    def store(qkv: Tensor, spans: list[Span]) -> tuple[Tensor, Batch]:
        batch = make_batch([0] * len(qkv), spans, [0] * len(spans), table)
        return kernels.store_kv(qkv, attention, pool, 0, batch.tokens), batch

    store(bench.activations(32, _QKV_WIDTH) * torch.nan, [Span(0, 64, 16), Span(2, 0, 16)])
    prompts, batch = store(bench.activations(74, _QKV_WIDTH), _PREFILL)
    prefilled = kernels.attend(prompts, attention, pool, 0, batch.tokens)
    pool.copy_blocks([(4, 6)])
    queries, batch = store(bench.activations(2, _QKV_WIDTH), [Span(3, 3, 1), Span(0, 70, 1)])
    return [prompts, prefilled, kernels.attend(queries, replace(attention, window=20), pool, 0, batch.tokens)]


def _sinks_and_shared_kv(bench: _Bench) -> list[Tensor]:
    """One layer stores normed values, and another reads them."""
    kernels, storing = bench.kernels, replace(bench.attention(), v_norm=bench.norm(_HEAD_DIM))
    sharing = replace(storing, k_norm=None, v_norm=None, sinks=2 + bench.floats(_HEADS), shares_kv=True)
    pool = kernels.allocate_kv([storing], 9)
    spans = make_batch([0] * 3, [Span(2, 0, 3)], [0], bench.integers(_BLOCK_TABLE)).tokens
    kernels.store_kv(3 * bench.activations(3, storing.qkv_width), storing, pool, 0, spans)
    queries = kernels.store_kv(bench.activations(3, sharing.qkv_width), sharing, pool, 0, spans)
    return [kernels.attend(queries, sharing, pool, 0, spans)]


def _recurrent_batches(bench: _Bench) -> list[Batch]:
    table = bench.integers(_BLOCK_TABLE)
    return [
        make_batch([0] * sum(span.length for span in step), list(step), [0] * len(step), table, list(step.values()))
        for step in _RECURRENT_STEPS
    ]


def _convolution(bench: _Bench) -> list[Tensor]:
    kernels, convolution = bench.kernels, Convolution(bench.floats(4, 80, scale=0.5), silu=True)
    states = kernels.allocate_states(4, convolution.state_floats).fill_(torch.nan)
    return [
        kernels.convolve(bench.activations(len(batch.saves), 80), convolution, states, batch)
        for batch in _recurrent_batches(bench)
    ]


def _delta_rule(bench: _Bench) -> list[Tensor]:
    heads, key_dim, value_dim = 2, 128, 8  # One tile of a real model's state.
    rule = DeltaRule(1, heads, key_dim, value_dim, bench.floats(heads) - 2, bench.floats(heads), bench.norm(value_dim))
    states, results = bench.kernels.allocate_states(4, rule.state_floats).fill_(torch.nan), []
    for batch in _recurrent_batches(bench):
        qkv = bench.activations(len(batch.saves), 2 * key_dim + heads * value_dim)
        gates = bench.activations(len(qkv), heads * (value_dim + 2))
        results.append(bench.kernels.delta_rule(qkv, gates, rule, states, batch))
    return results


def _captured_graph(bench: _Bench) -> list[Tensor]:
    """Three sequences decode in a graph that is padded to four, and then two of them in a smaller one."""
    kernels, attention, table = bench.kernels, bench.attention(), bench.integers(_BLOCK_TABLE)
    pool = kernels.allocate_kv([attention], 9)
    embedding, projection = bench.weight(80, scale=1), bench.weight(_QKV_WIDTH)

    def forward(batch: Batch) -> Tensor:
        qkv = kernels.linear(kernels.embed(batch.token_ids, embedding), projection)
        queries = kernels.take(kernels.store_kv(qkv, attention, pool, 0, batch.tokens), batch.output_index)
        return kernels.attend(queries, attention, pool, 0, batch.outputs)

    captured = kernels.capture(forward, 74, table)
    steps = [(range(74), _PREFILL), ([74, 75, 76], _DECODE), ([77, 78], [Span(1, 2, 1), Span(2, 4, 1)])]
    return [captured(make_batch(ids, spans, [1] * len(spans), table)).clone() for ids, spans in steps]


_KERNEL_CHECKS = {
    "embedding": _embedding,
    "norm": _norms,
    "linear": _linear,
    "adapters": _adapters,
    "multiply": _multiply,
    "experts": _experts,
    "logits": _logits,
    "attention": _attention,
    "sinks and shared KV": _sinks_and_shared_kv,
    "convolution": _convolution,
    "delta rule": _delta_rule,
    "captured graph": _captured_graph,
}
_REQUESTS = [
    SamplingParams(temperature=0),
    SamplingParams(
        temperature=0.8, min_p=0.02, top_k=40, top_p=0.9, logprobs=5, logprobs_detail=True, sampling_mask=True
    ),
    SamplingParams(
        logit_bias={7: 12.0},
        repetition_penalty=1.3,
        frequency_penalty=0.5,
        logprobs=3,
        logprobs_mode=LogprobsMode.SCALED_LOGPROBS,
    ),
]


def _sample(make_sampler: MakeSampler, device: torch.device) -> list[Tensor]:
    """A loaded step under a mask, one with a hook that depends on its counts, a greedy one, and scores."""
    table = SamplingTable(StateTable(len(_REQUESTS), device), _VOCABULARY)
    sampler = make_sampler(table)
    for row, params in enumerate(_REQUESTS):
        table.admit(row, params, stream_key(row, 0), [7, 8], [9])
    table.state.flush()
    logits = (3 * torch.randn(3, _VOCABULARY, generator=torch.Generator().manual_seed(0))).to(device)
    rows, sources = np.array([[2, 0, 1], [0, 1, 2]], np.int32)
    even_ids = bitmask(range(0, _VOCABULARY, 2), _VOCABULARY)
    samples = [
        *sampler.sample(logits, Draws(rows, sources, rows + 3, {2: even_ids}))(),
        *sampler.sample(logits, Draws(rows[:1], sources[:1], rows[:1] + 4, hooks={0: _halve}))(),
        *sampler.sample(logits, Draws(rows[1:2], sources[:1], rows[1:2] + 4))(),
        *sampler.score(logits, Targets(sources[1:], rows[1:], 2))(),
    ]
    return [table.last_token.device.cpu(), *(numbers for sample in samples for numbers in _numbers(sample))]


def _halve(logits: Tensor) -> Tensor:
    return logits.mul_(0.5).new_zeros((), dtype=torch.int32)


def _numbers(sample: Sample) -> list[Tensor]:
    whole, real = [sample.token_id, sample.fault], []
    if (odds := sample.logprobs) is not None:
        whole += [odds.rank or 0, odds.kept or 0, *odds.top_ids.tolist()]
        whole += [] if odds.sampling_mask is None else odds.sampling_mask.tolist()
        real += [odds.logprob, odds.raw_logprob or 0.0, odds.entropy or 0.0, *odds.top_logprobs.tolist()]
    return [torch.tensor(whole), torch.tensor(real, dtype=torch.float32)]
