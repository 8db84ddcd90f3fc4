"""Runs a few steps through a miniature of the model: call by call beside the reference, and then as captured."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from trueodds.engine.events import WeightVersion
from trueodds.engine.models.protocol import Capacity
from trueodds.engine.models.tuned.adapters import AdapterSlots
from trueodds.engine.models.tuned.decoder import Decoder
from trueodds.engine.models.tuned.feed_forwards import Mixture
from trueodds.engine.models.tuned.shapes import Architecture
from trueodds.engine.selfcheck.compared import TOLERANCES, ComparedKernels
from trueodds.engine.selfcheck.findings import Findings
from trueodds.engine.selfcheck.miniature import Noise, build_miniature
from trueodds.ops.batch import Batch, Span, make_batch
from trueodds.ops.dense import DenseWeight
from trueodds.ops.paging import BLOCK_SIZE, NO_SLOT, StateSlots
from trueodds.ops.protocol import Attention, Forward, Kernels, LowRank
from trueodds.ops.reference import ReferenceKernels

# The last row and block 0 are the ones that padding uses.
_BLOCK_TABLE = [[7, 2, 5, 1, 8], [3, 0, 0, 0, 0], [4, 0, 0, 0, 0], [6, 9, 0, 0, 0], [0, 0, 0, 0, 0]]
_CAPACITY = Capacity(blocks=10, pages=10, states=5)
_ADAPTER_OF_ROW = [[1], [0], [2], [2], [0]]
_FORK = (4, 6)  # After the first step, row 3 goes on from the middle of row 2's block.
# Prompts; two sequences that decode beside a prompt; three that are padded to four; and two in a smaller graph.
_STEPS = [
    {
        Span(0, 0, 66): StateSlots(NO_SLOT, {65: 1}),
        Span(1, 0, 1): StateSlots(NO_SLOT, {0: 2}),
        Span(2, 0, 5): StateSlots(NO_SLOT, {2: 4, 4: 3}),
    },
    {
        Span(1, 1, 1): StateSlots(2, {1: 2}),
        Span(0, 66, 1): StateSlots(1, {66: 1}),
        Span(3, 3, 15): StateSlots(4, {17: 4}),
    },
    {Span(2, 5, 1): StateSlots(3, {5: 3}), Span(0, 67, 1): StateSlots(1, {67: 1}), Span(3, 18, 1): StateSlots(4, {})},
    {Span(1, 2, 1): StateSlots(2, {}), Span(2, 6, 1): StateSlots(3, {})},
]
_MOST_TOKENS = 72
_WHOLE_PASS_SLACK = 3  # Roundings add up over the layers.


@torch.no_grad()
def check_kernels(kernels: Kernels[DenseWeight, Any], architecture: Architecture | None, lora_rank: int) -> list[str]:
    """One line for each kernel that gave another answer than the reference, or raised.

    `architecture` is None off the tuned path, and `lora_rank` is 0 without adapters.
    """
    findings = Findings()
    compared = cast(Kernels[DenseWeight, Any], ComparedKernels(kernels, findings))
    table = torch.tensor(_BLOCK_TABLE, dtype=torch.int32, device=kernels.device)
    with findings.checking("a pass"):
        if architecture is None:
            _attend(compared, table)
            return findings.lines
        decoder = build_miniature(architecture, compared, BLOCK_SIZE * table.shape[1])
        ranks = [0, lora_rank] if lora_rank else [0]
        for rank in ranks:
            decoder.logits(_run(decoder, table, rank))
    if not findings.lines:
        with findings.checking("capture"):
            _make_experts_alike(decoder)
            for rank in ranks:
                expected = _run(replace(decoder, kernels=ReferenceKernels(kernels.device, kernels.dtype)), table, rank)
                found = _run(replace(decoder, kernels=kernels), table, rank)
                error = float(((found.float() - expected).norm(dim=1) / expected.float().norm(dim=1)).max())
                if not error <= _WHOLE_PASS_SLACK * TOLERANCES[kernels.dtype]:  # NaN fails too.
                    raise AssertionError(f"A token's hidden state is off by {error:.1e} of its length.")
    return findings.lines


def _batch(step: dict[Span, StateSlots], table: Tensor, vocab_size: int) -> Batch:
    ids = [(31 * at + 7 * row) % vocab_size for row, start, length in step for at in range(start, start + length)]
    return make_batch(ids, list(step), [min(span.length, 2) for span in step], table, list(step.values()))


def _run(decoder: Decoder[DenseWeight, Any], table: Tensor, lora_rank: int) -> Tensor:
    """The final hidden states of all the steps."""
    pools, results = decoder.allocate(_CAPACITY, _MOST_TOKENS, table, table), []
    forward: Forward = decoder.forward
    if lora_rank:
        slots, noise = AdapterSlots(decoder, 2, lora_rank, frozenset()), Noise(torch.device("cpu"))
        adapters = []  # A slot is taken for as long as its adapter is held.
        for rank in (lora_rank, 1):
            changes = {
                module: LowRank(noise.matrix(module, rank, inputs), noise.matrix(module, outputs, rank) / 2)
                for module, (outputs, inputs) in slots.room.shapes.items()
            }
            adapters.append(slots.load(changes, WeightVersion(rank, "")))
        forward = slots.capture(_MOST_TOKENS, table, table.new_tensor(_ADAPTER_OF_ROW))
    for step in _STEPS:
        results.append(forward(_batch(step, table, decoder.vocab_size)).clone())
        if step is _STEPS[0]:
            for pool in pools:
                pool.copy_blocks([_FORK])
    return torch.cat(results)


def _make_experts_alike(decoder: Decoder[DenseWeight, Any]) -> None:
    """Over a whole pass, rounding may change which of them a token gets."""
    for layer in decoder.layers:
        if isinstance(layer.feed_forward, Mixture):
            experts = layer.feed_forward.experts
            for stack in (experts.up.matrix, experts.up.bias, experts.down.matrix, experts.down.bias, experts.scales):
                if stack is not None:
                    stack[1:] = stack[0]


def _attend(kernels: Kernels[DenseWeight, Any], table: Tensor) -> None:
    """All that other paths ask of the kernels. Their own probe tries it at their shapes, once those are known."""
    attention, noise = Attention(heads=4, kv_heads=2, head_dim=64, scale=0.125), Noise(kernels.device)
    pool = kernels.allocate_kv([attention], _CAPACITY.blocks)
    for step in _STEPS:
        spans = _batch(step, table, 1).tokens
        qkv = noise.random(1.0, len(spans.rows), attention.qkv_width).to(kernels.dtype).contiguous()
        kernels.attend(kernels.store_kv(qkv, attention, pool, 0, spans), attention, pool, 0, spans)
        if step is _STEPS[0]:
            pool.copy_blocks([_FORK])
