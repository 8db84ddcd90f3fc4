"""The tuned path: one decoder for every family, made of kernel calls alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from torch import Tensor

from trueodds.engine.models.protocol import ModelPath
from trueodds.ops.batch import Batch
from trueodds.ops.protocol import Attention, Forward, Kernels, Norm, Pool, Weight


@dataclass(frozen=True)
class Layer(Generic[Weight]):
    attention_norm: Norm
    qkv: Weight
    attention: Attention
    attention_out: Weight
    after_attention_norm: Norm | None
    mlp_norm: Norm
    mlp_in: Weight
    mlp_out: Weight
    after_mlp_norm: Norm | None


@dataclass(eq=False)
class Decoder(Generic[Weight, Pool]):
    kernels: Kernels[Weight, Pool]
    vocab_size: int
    hidden_size: int
    embedding: Weight
    embedding_scale: float
    positions: Weight | None
    layers: Sequence[Layer[Weight]]
    final_norm: Norm
    head: Weight
    logit_cap: float | None
    path: ModelPath = field(default="tuned", init=False)
    path_reason: str = field(default="", init=False)
    _captured: Forward = field(init=False)

    @property
    def kv_bytes_per_token(self) -> int:
        width = sum(layer.attention.kv_heads * layer.attention.head_dim for layer in self.layers)
        return 2 * width * self.kernels.dtype.itemsize

    def allocate(self, blocks: int, max_tokens: int, block_table: Tensor) -> Pool:
        pool = self.kernels.allocate_kv([layer.attention for layer in self.layers], blocks)
        self._captured = self.kernels.capture(lambda batch: self._run(batch, pool), max_tokens, block_table)
        return pool

    def forward(self, batch: Batch) -> Tensor:
        return self._captured(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.head, soft_cap=self.logit_cap)

    def forget(self, row: int) -> None:
        """All of a sequence's state is in the pool."""

    def _run(self, batch: Batch, pool: Pool) -> Tensor:
        kernels, spans = self.kernels, batch.tokens
        x = kernels.embed(batch.token_ids, self.embedding, scale=self.embedding_scale)
        if self.positions is not None:
            x = kernels.embed(spans.positions, self.positions, residual=x)
        for index, layer in enumerate(self.layers):
            qkv = kernels.linear(x, layer.qkv, norm=layer.attention_norm)
            queries = kernels.store_kv(qkv, layer.attention, pool, index, spans)
            if layer is self.layers[-1]:
                # With the last keys and values stored, only the tokens whose logits are wanted matter.
                queries, x = kernels.take(queries, batch.output_index), kernels.take(x, batch.output_index)
                spans = batch.outputs
            attended = kernels.attend(queries, layer.attention, pool, index, spans)
            x = self._add(x, attended, layer.attention_out, layer.after_attention_norm)
            widened = kernels.linear(x, layer.mlp_in, norm=layer.mlp_norm)
            x = self._add(x, widened, layer.mlp_out, layer.after_mlp_norm)
        return kernels.norm(x, self.final_norm)

    def _add(self, residual: Tensor, x: Tensor, weight: Weight, after: Norm | None) -> Tensor:
        """residual + after(weight(x))"""
        if after is None:
            return self.kernels.linear(x, weight, residual=residual)
        return self.kernels.norm(self.kernels.linear(x, weight), after, residual=residual)
