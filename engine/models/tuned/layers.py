"""A layer is a mixer, which moves information between tokens, and a feed-forward, which works on each by itself.

Each adds its result to the residual stream `x`. They make kernel calls and nothing else, so a step can be recorded.
"""

from dataclasses import dataclass
from typing import Generic, Protocol

from torch import Tensor

from trueodds.ops.batch import Batch
from trueodds.ops.protocol import Attention, Kernels, Norm, Pool, Weight


class Mixer(Protocol[Weight]):
    @property
    def attention(self) -> Attention:
        """What it keeps in the KV pool."""

    def __call__(self, kernels: Kernels[Weight, Pool], x: Tensor, batch: Batch, pool: Pool, last: bool) -> Tensor:
        """The `last` layer's returns only the rows of `batch.output_index`."""


class FeedForward(Protocol[Weight]):
    def __call__(self, kernels: Kernels[Weight, Pool], x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Output(Generic[Weight]):
    """The projection back to the residual stream. Some families put a norm after it."""

    weight: Weight
    norm: Norm | None

    def add(self, kernels: Kernels[Weight, Pool], x: Tensor, inner: Tensor) -> Tensor:
        if self.norm is None:
            return kernels.linear(inner, self.weight, residual=x)
        return kernels.norm(kernels.linear(inner, self.weight), self.norm, residual=x)


@dataclass(frozen=True)
class SelfAttention(Generic[Weight]):
    index: int  # Of its layer in the pool.
    norm: Norm
    qkv: Weight
    attention: Attention
    output: Output[Weight]

    def __call__(self, kernels: Kernels[Weight, Pool], x: Tensor, batch: Batch, pool: Pool, last: bool) -> Tensor:
        qkv, spans = kernels.linear(x, self.qkv, norm=self.norm), batch.tokens
        queries = kernels.store_kv(qkv, self.attention, pool, self.index, spans)
        if last:  # With the last keys and values stored, only the tokens whose logits are wanted matter.
            queries, x = kernels.take(queries, batch.output_index), kernels.take(x, batch.output_index)
            spans = batch.outputs
        return self.output.add(kernels, x, kernels.attend(queries, self.attention, pool, self.index, spans))


@dataclass(frozen=True)
class Mlp(Generic[Weight]):
    norm: Norm
    up: Weight  # With its gate and activation.
    output: Output[Weight]

    def __call__(self, kernels: Kernels[Weight, Pool], x: Tensor) -> Tensor:
        return self.output.add(kernels, x, kernels.linear(x, self.up, norm=self.norm))
