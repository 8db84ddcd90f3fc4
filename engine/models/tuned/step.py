"""What the layers of one forward pass share. They make kernel calls and nothing else, so a pass can be recorded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from torch import Tensor

from trueodds.engine.models.tuned.linear import Linear
from trueodds.ops.batch import Batch, Spans
from trueodds.ops.protocol import Adapters, Bank, Convolution, DeltaRule, Kernels, Norm, Pool, Weight


@dataclass(frozen=True)
class KVPlace(Generic[Pool]):
    pool: Pool
    index: int  # Among the pool's layers.
    block_table: Tensor


@dataclass(frozen=True)
class Cache(Generic[Pool]):
    kv: Mapping[int, KVPlace[Pool]]  # By the layer that stores it.
    states: Mapping[Convolution | DeltaRule, Tensor]


class Banks(NamedTuple, Generic[Weight]):
    by_linear: Mapping[Linear[Weight], Bank]
    slots: Tensor  # The state table's column.


@dataclass
class Step(Generic[Weight, Pool]):
    kernels: Kernels[Weight, Pool]
    batch: Batch
    cache: Cache[Pool]
    banks: Banks[Weight] | None = None  # For a pass with adapters.
    narrowed: bool = False  # Once all is stored that later tokens need, only those whose logits are wanted go on.

    def linear(
        self, x: Tensor, linear: Linear[Weight], *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Of the tokens that go on, each with its own adapter."""
        rows = (self.batch.outputs if self.narrowed else self.batch.tokens).rows
        adapters = self.banks and Adapters(self.banks.by_linear[linear], rows, self.banks.slots)
        return self.kernels.linear(x, linear.weight, norm=norm, residual=residual, adapters=adapters)

    def spans(self, place: KVPlace[Pool]) -> Spans:
        return replace(self.batch.outputs if self.narrowed else self.batch.tokens, block_table=place.block_table)

    def narrow(self, x: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
        self.narrowed = True
        return self.going_on(x), self.going_on(inner)

    def going_on(self, rows: Tensor) -> Tensor:
        """Of rows for all of the batch's tokens."""
        return self.kernels.take(rows, self.batch.output_index) if self.narrowed else rows


@dataclass(frozen=True)
class Residual:
    """How a block's result joins the residual stream. Some families norm it first, and some scale it."""

    norm: Norm | None = None
    scale: float = 1.0
    sum_norm: Norm | None = None  # An encoder's, of the stream afterwards.

    def add(self, kernels: Kernels[Weight, Pool], x: Tensor, result: Tensor) -> Tensor:
        if self.norm is None:
            return kernels.multiply(result, self.scale, residual=x)
        return kernels.norm(result, self.norm, residual=x)

    def add_projected(self, step: Step[Weight, Pool], x: Tensor, inner: Tensor, linear: Linear[Weight]) -> Tensor:
        if self.sum_norm is not None:
            return step.kernels.norm(step.linear(inner, linear, residual=x), self.sum_norm)
        if self.norm is None and self.scale == 1:
            return step.linear(inner, linear, residual=x)
        return self.add(step.kernels, x, step.linear(inner, linear))
