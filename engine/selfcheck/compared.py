"""Kernels that make each call twice, on the back end and on the reference, and note where the two differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trueodds.engine.selfcheck.findings import Findings
from trueodds.ops.batch import Spans
from trueodds.ops.dense import DenseWeight
from trueodds.ops.protocol import Attention, Experts, Forward, Kernels
from trueodds.ops.reference import ReferenceKernels

# The most that a number may be off, as a share of its size plus the usual size: a few roundings to its dtype.
TOLERANCES = {torch.float32: 4e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
# Shorter than the check's prompts, and than a tile of keys, so that a context which is not split is tried too.
_SHORT_WINDOW = 15
_COMPARED = (
    *("embed", "norm", "linear", "multiply", "logits", "take"),
    *("store_kv", "attend_both_ways", "convolve", "delta_rule"),
)


def _assert_near(found: Tensor, expected: Tensor) -> None:
    tolerance, usual = TOLERANCES[expected.dtype], float(expected.float().square().mean().sqrt())
    torch.testing.assert_close(found.float(), expected.float(), rtol=tolerance, atol=tolerance * usual)


@dataclass(frozen=True)
class _Pair:
    """A pool or some states, once in each side's own layout."""

    tested: Any
    reference: Any

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.tested.copy_blocks(pairs)
        self.reference.copy_blocks(pairs)


class ComparedKernels:
    """Both sides share their weights. Each call returns the reference's result, so no error reaches the next."""

    def __init__(self, tested: Kernels[DenseWeight, Any], findings: Findings) -> None:
        self._tested, self._findings = tested, findings
        self._reference = ReferenceKernels(tested.device, tested.dtype)

    def __getattr__(self, name: str) -> Any:
        return partial(self._compare, name) if name in _COMPARED else getattr(self._tested, name)

    def allocate_kv(self, layers: Sequence[Attention], blocks: int) -> _Pair:
        pair = _Pair(self._tested.allocate_kv(layers, blocks), self._reference.allocate_kv(layers, blocks))
        for layer in pair.tested.layers:
            layer.fill_(torch.nan)  # What was never stored must not reach a result.
        return pair

    def allocate_states(self, slots: int, floats: int) -> _Pair:
        return _Pair(*(it.allocate_states(slots, floats).fill_(torch.nan) for it in (self._tested, self._reference)))

    def attend(self, queries: Tensor, attention: Attention, pool: _Pair, layer: int, spans: Spans) -> Tensor:
        self._compare("attend", queries, replace(attention, window=_SHORT_WINDOW), pool, layer, spans)
        return self._compare("attend", queries, attention, pool, layer, spans)

    def mix_experts(self, x: Tensor, routed: Tensor, experts: Experts[DenseWeight]) -> Tensor:
        """With whole numbers the router's sums are exact in any order, so both sides choose the same experts."""
        return self._compare("mix_experts", x, routed.sign(), experts)

    def capture(self, forward: Forward, max_tokens: int, block_table: Tensor) -> Forward:
        return forward

    def _compare(self, name: str, *arguments: Any, **options: Any) -> Tensor:
        def call(side: str, kernels: object) -> Tensor:
            own = (getattr(it, side) if isinstance(it, _Pair) else it for it in arguments)
            result: Tensor = getattr(kernels, name)(*own, **options)
            return result

        expected = call("reference", self._reference)  # First, since the other may overwrite the residual.
        with self._findings.checking(name):
            _assert_near(call("tested", self._tested), expected)
        return expected
