"""BERT and RoBERTa: the decoder's layers, which here attend in both directions and norm after each half."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from trueodds.engine.models.protocol import Capacity, Pools
from trueodds.engine.models.tuned.decoder import Decoder
from trueodds.engine.models.tuned.step import Step
from trueodds.ops.batch import Batch
from trueodds.ops.protocol import Pool, Weight


@dataclass(eq=False)
class Encoder(Decoder[Weight, Pool]):
    """Each span is a whole sequence."""

    paged = False

    token_types: Weight
    padding_id: int | None  # RoBERTa's. Positions begin after it, and do not count it.
    pooler: Weight | None  # A classifier's layer before its head.
    # The rows of `positions` and of `token_types` for a batch's tokens, where a captured pass finds them.
    _rows: Tensor = field(init=False)

    def allocate(self, capacity: Capacity, max_tokens: int, block_table: Tensor, page_table: Tensor) -> Pools:
        self._rows = block_table.new_zeros(2, max_tokens + 1)
        return super().allocate(capacity, max_tokens, block_table, page_table)

    def forward(self, batch: Batch) -> Tensor:
        positions, types = self._rows[:, : len(batch.token_ids)]
        positions.copy_(self._positions(batch))
        types.zero_() if batch.token_types is None else types.copy_(batch.token_types)
        return super().forward(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.pooler is not None
        return super().logits(self.kernels.linear(hidden, self.pooler))

    def _positions(self, batch: Batch) -> Tensor:
        within = batch.tokens.positions
        if self.padding_id is None:
            return within
        counted = batch.token_ids != self.padding_id
        before = counted.cumsum(0) - counted.int()
        span_starts = torch.arange(len(within), device=within.device) - within
        return (before - before.index_select(0, span_starts) + 1) * counted + self.padding_id

    def _run(self, step: Step[Weight, Pool]) -> Tensor:
        kernels, batch = self.kernels, step.batch
        assert self.positions is not None
        positions, types = self._rows[:, : len(batch.token_ids)]
        x = kernels.embed(types, self.token_types, residual=kernels.embed(batch.token_ids, self.embedding))
        x = kernels.norm(kernels.embed(positions, self.positions, residual=x), self.outer_norm)
        for layer in self.layers:
            x = layer.feed_forward(step, layer.mixer(step, x, last=layer is self.layers[-1]))
        return x
