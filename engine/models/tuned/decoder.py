"""The tuned path: one decoder for every family, made of kernel calls alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from torch import Tensor

from trueodds.engine.models.tuned.layers import FeedForward, Mixer
from trueodds.ops.batch import Batch
from trueodds.ops.protocol import Forward, Kernels, Norm, Pool, Weight


@dataclass(eq=False)
class Decoder(Generic[Weight, Pool]):
    description, kernels_only, paged = "tuned", True, True

    kernels: Kernels[Weight, Pool]
    vocab_size: int
    hidden_size: int
    embedding: Weight
    embedding_scale: float
    positions: Weight | None
    layers: Sequence[tuple[Mixer[Weight], FeedForward[Weight]]]
    final_norm: Norm
    head: Weight
    logit_cap: float | None
    _captured: Forward = field(init=False)

    @property
    def kv_bytes_per_token(self) -> int:
        width = sum(mixer.attention.kv_heads * mixer.attention.head_dim for mixer, _ in self.layers)
        return 2 * width * self.kernels.kv_dtype.itemsize

    def allocate(self, blocks: int, max_tokens: int, block_table: Tensor) -> Pool:
        pool = self.kernels.allocate_kv([mixer.attention for mixer, _ in self.layers], blocks)
        self._captured = self.kernels.capture(lambda batch: self._run(batch, pool), max_tokens, block_table)
        return pool

    def forward(self, batch: Batch) -> Tensor:
        return self._captured(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.head, soft_cap=self.logit_cap)

    def forget(self, row: int) -> None:
        """All of a sequence's state is in the pool."""

    def _run(self, batch: Batch, pool: Pool) -> Tensor:
        kernels = self.kernels
        x = kernels.embed(batch.token_ids, self.embedding, scale=self.embedding_scale)
        if self.positions is not None:
            x = kernels.embed(batch.tokens.positions, self.positions, residual=x)
        for number, (mixer, feed_forward) in enumerate(self.layers, start=1):
            x = feed_forward(kernels, mixer(kernels, x, batch, pool, last=number == len(self.layers)))
        return kernels.norm(x, self.final_norm)
