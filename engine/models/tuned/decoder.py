"""The tuned path: one decoder for every family, made of kernel calls alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Generic

from torch import Tensor

from trueodds.engine.models.protocol import CacheShape, Capacity, NoPool, Pools, Sparsity
from trueodds.engine.models.tuned.feed_forwards import Mixture, Mlp, PerLayerInput
from trueodds.engine.models.tuned.linear import Linear
from trueodds.engine.models.tuned.mixers import Mixer, SelfAttention
from trueodds.engine.models.tuned.step import Banks, Cache, KVPlace, Step
from trueodds.ops.batch import Batch
from trueodds.ops.protocol import Attention, Forward, Kernels, KVPool, Norm, Pool, Weight


@dataclass(frozen=True)
class Layer(Generic[Weight]):
    mixer: Mixer[Weight]
    feed_forward: Mlp[Weight] | Mixture[Weight]
    per_layer_input: PerLayerInput[Weight] | None
    scale: float  # Of the whole stream, after it.


@dataclass(eq=False)
class Decoder(Generic[Weight, Pool]):
    description, kernels_only, paged = "tuned", True, True

    kernels: Kernels[Weight, Pool]
    vocab_size: int
    hidden_size: int
    cache_shape: CacheShape
    sparsity: Sparsity
    embedding: Weight
    embedding_scale: float
    positions: Weight | None
    layers: Sequence[Layer[Weight]]
    outer_norm: Norm
    head: Weight
    logit_cap: float | None
    _cache: Cache[Pool] = field(init=False)
    _captured: Forward = field(init=False)

    def allocate(self, capacity: Capacity, max_tokens: int, block_table: Tensor, page_table: Tensor) -> Pools:
        kv: dict[int, KVPlace[Pool]] = {}

        def pool_of(layers: dict[int, Attention], size: int, table: Tensor) -> KVPool:
            if not layers:
                return NoPool()
            pool = self.kernels.allocate_kv(list(layers.values()), size)
            kv.update({layer: KVPlace(pool, index, table) for index, layer in enumerate(layers)})
            return pool

        mixers = [layer.mixer for layer in self.layers]
        attentions = {it.kv_layer: it.attention for it in mixers if isinstance(it, SelfAttention) and _stores(it)}
        sliding = {layer: it for layer, it in attentions.items() if it.window and it.window <= self.cache_shape.window}
        whole = {layer: it for layer, it in attentions.items() if layer not in sliding}
        pools = Pools(pool_of(whole, capacity.blocks, block_table), pool_of(sliding, capacity.pages, page_table))
        parts = [part for mixer in mixers for part in mixer.states]
        states = {part: self.kernels.allocate_states(capacity.states, part.state_floats) for part in parts}
        self._cache = Cache(kv, states)
        self._captured = self.capture(max_tokens, block_table, None)
        return pools

    def capture(self, max_tokens: int, block_table: Tensor, banks: Banks[Weight] | None) -> Forward:
        """After `allocate`. With `banks` it is a second pass, so that a step without adapters pays nothing for them."""
        return self.kernels.capture(
            lambda batch: self._run(Step(self.kernels, batch, self._cache, banks)), max_tokens, block_table
        )

    def leaves(self) -> Iterator[object]:
        """Every `Linear`, tensor and constant of its layers and its outer norm, in a fixed order."""
        return _leaves([*self.layers, self.outer_norm])

    def forward(self, batch: Batch) -> Tensor:
        return self._captured(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.head, soft_cap=self.logit_cap)

    def forget(self, row: int) -> None:
        """All of a sequence's state is in the pools."""

    def _run(self, step: Step[Weight, Pool]) -> Tensor:
        kernels, batch = self.kernels, step.batch
        last = [layer for layer in self.layers if _stores(layer.mixer)][-1]
        x = embedded = kernels.embed(batch.token_ids, self.embedding, scale=self.embedding_scale)
        if self.positions is not None:
            x = kernels.embed(batch.tokens.positions, self.positions, residual=x)
        if last.per_layer_input is not None:
            embedded = kernels.multiply(x, 1.0)  # A copy, since the stream is overwritten.
        for layer in self.layers:
            x = layer.feed_forward(step, layer.mixer(step, x, last=layer is last))
            if layer.per_layer_input is not None:
                x = layer.per_layer_input(step, x, embedded)
            if layer.scale != 1:
                x = kernels.multiply(x, layer.scale)
        return kernels.norm(x, self.outer_norm)


def _stores(mixer: Mixer[Weight]) -> bool:
    return not (isinstance(mixer, SelfAttention) and mixer.attention.shares_kv)


def _leaves(part: object) -> Iterator[object]:
    if is_dataclass(part) and not isinstance(part, Linear):
        part = [getattr(part, it.name) for it in fields(part)]
    if isinstance(part, list | tuple):
        for inner in part:
            yield from _leaves(inner)
    else:
        yield part
