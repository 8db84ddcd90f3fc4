"""The half of a layer that works on each token by itself. Each adds its result to the residual stream `x`."""

from dataclasses import dataclass, replace
from typing import Generic

from torch import Tensor

from trueodds.engine.models.tuned.linear import Linear
from trueodds.engine.models.tuned.step import Residual, Step
from trueodds.ops.protocol import Experts, Norm, Pool, Weight


@dataclass(frozen=True)
class Mlp(Generic[Weight]):
    norm: Norm | None
    up: Linear[Weight]  # With its gate and activation.
    down: Linear[Weight]
    residual: Residual
    gate: Linear[Weight] | None  # One number for each token.

    def __call__(self, step: Step[Weight, Pool], x: Tensor) -> Tensor:
        return self.add_to(step, x, x)

    def add_to(self, step: Step[Weight, Pool], total: Tensor, x: Tensor) -> Tensor:
        inner = step.linear(x, self.up, norm=self.norm)
        if self.gate is not None:
            inner = step.kernels.multiply(inner, step.linear(x, self.gate, norm=self.norm))
        return self.residual.add_projected(step, total, inner, self.down)


@dataclass(frozen=True)
class Mixture(Generic[Weight]):
    norm: Norm
    router_norm: Norm | None  # If it has its own.
    experts: Experts[Weight]
    experts_norm: Norm | None  # Of their sum.
    shared: Mlp[Weight] | None  # Every token goes through it.
    residual: Residual

    def __call__(self, step: Step[Weight, Pool], x: Tensor) -> Tensor:
        kernels = step.kernels
        normed = kernels.norm(x, self.norm)
        routed = normed if self.router_norm is None else kernels.norm(x, self.router_norm)
        total = kernels.mix_experts(normed, routed, self.experts)
        if self.experts_norm is not None:
            total = kernels.norm(total, self.experts_norm)
        if self.shared is not None:
            total = self.shared.add_to(step, total, x)
        return self.residual.add(kernels, x, total)


@dataclass(frozen=True)
class PerLayerInput(Generic[Weight]):
    """Gemma 4's: a layer has an embedding of its own for each token, which the stream takes in through a gate."""

    table: Weight
    table_scale: float
    projection: Linear[Weight]  # Of the token's first embedding.
    projection_norm: Norm
    gate: Linear[Weight]
    output: Linear[Weight]
    residual: Residual

    def __call__(self, step: Step[Weight, Pool], x: Tensor, embedded: Tensor) -> Tensor:
        kernels = step.kernels
        own = kernels.embed(step.batch.token_ids, self.table, scale=self.table_scale)
        projected = replace(step, narrowed=False).linear(embedded, self.projection)
        own = kernels.norm(projected, self.projection_norm, residual=own)
        gated = kernels.multiply(step.going_on(own), step.linear(x, self.gate))
        return self.residual.add_projected(step, x, gated, self.output)
