"""The half of a layer that moves information between tokens. Each adds its result to the residual stream `x`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from trueodds.engine.models.tuned.linear import Linear
from trueodds.engine.models.tuned.step import Residual, Step
from trueodds.ops.protocol import Attention, Convolution, DeltaRule, Norm, Pool, Weight


@dataclass(frozen=True)
class Mixer(ABC, Generic[Weight]):
    norm: Norm | None
    output: Linear[Weight]
    residual: Residual

    @property
    def states(self) -> tuple[Convolution | DeltaRule, ...]:
        """Its parts that carry a state from each token to the next."""
        return ()

    def __call__(self, step: Step[Weight, Pool], x: Tensor, last: bool) -> Tensor:
        """The `last` that stores anything narrows the step."""
        x, mixed = self._mix(step, x, last)
        return self.residual.add_projected(step, x, mixed, self.output)

    @abstractmethod
    def _mix(self, step: Step[Weight, Pool], x: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        """The rows of x that go on, and their input to `output`."""


@dataclass(frozen=True)
class SelfAttention(Mixer[Weight]):
    qkv: Linear[Weight]
    attention: Attention
    kv_layer: int  # Its own, unless it shares an earlier layer's KV.
    gate: Linear[Weight] | None

    def _mix(self, step: Step[Weight, Pool], x: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        kernels, place = step.kernels, step.cache.kv[self.kv_layer]
        qkv = step.linear(x, self.qkv, norm=self.norm)
        queries = kernels.store_kv(qkv, self.attention, place.pool, place.index, step.spans(place))
        if last:
            x, queries = step.narrow(x, queries)
        attended = kernels.attend(queries, self.attention, place.pool, place.index, step.spans(place))
        if self.gate is not None:
            attended = kernels.multiply(attended, step.linear(x, self.gate, norm=self.norm))
        return x, attended


@dataclass(frozen=True)
class BidirectionalAttention(Mixer[Weight]):
    """An encoder's. Each span is a whole sequence, so it stores nothing."""

    qkv: Linear[Weight]
    heads: int
    scale: float

    def _mix(self, step: Step[Weight, Pool], x: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        qkv = step.linear(x, self.qkv, norm=self.norm)
        attended = step.kernels.attend_both_ways(qkv, self.heads, self.scale, step.batch.tokens)
        return step.narrow(x, attended) if last else (x, attended)


@dataclass(frozen=True)
class GatedDeltaNet(Mixer[Weight]):
    qkv: Linear[Weight]
    gates: Linear[Weight]
    convolution: Convolution
    rule: DeltaRule

    @property
    def states(self) -> tuple[Convolution, DeltaRule]:
        return self.convolution, self.rule

    def _mix(self, step: Step[Weight, Pool], x: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        kernels, states = step.kernels, step.cache.states
        qkv, gates = (step.linear(x, linear, norm=self.norm) for linear in (self.qkv, self.gates))
        qkv = kernels.convolve(qkv, self.convolution, states[self.convolution], step.batch)
        recalled = kernels.delta_rule(qkv, gates, self.rule, states[self.rule], step.batch)
        return step.narrow(x, recalled) if last else (x, recalled)


@dataclass(frozen=True)
class ShortConvolution(Mixer[Weight]):
    """LFM2's, with a gate on either side of it."""

    gated_input: Linear[Weight]
    convolution: Convolution
    gate: Linear[Weight]

    @property
    def states(self) -> tuple[Convolution]:
        return (self.convolution,)

    def _mix(self, step: Step[Weight, Pool], x: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        kernels, states = step.kernels, step.cache.states[self.convolution]
        convolved = kernels.convolve(
            step.linear(x, self.gated_input, norm=self.norm), self.convolution, states, step.batch
        )
        if last:
            x, convolved = step.narrow(x, convolved)
        return x, kernels.multiply(convolved, step.linear(x, self.gate, norm=self.norm))
