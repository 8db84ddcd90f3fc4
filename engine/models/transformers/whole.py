"""The path for other encoders and classifiers: transformers' model as it is, on one whole sequence at a time."""

import inspect
import logging

import torch
from torch import Tensor

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import one_line
from trueodds.engine.models.protocol import CacheShape, Capacity, NoPool, Pools, Sparsity
from trueodds.engine.models.transformers.loading import load, move_to_kernels
from trueodds.ops.batch import Batch
from trueodds.ops.protocol import Kernels, Pool, Weight

logger = logging.getLogger("trueodds.engine")


class WholeModel:
    """A classifier pools by itself. Its logits are copied to every position, in place of hidden states."""

    kernels_only, paged, sparsity, cache_shape = False, False, Sparsity(), CacheShape(0, one_step=True)

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels[Weight, Pool], weight_dtype: torch.dtype, reason: str
    ) -> None:
        """Raises Unsupported, or the model's own error."""
        self.description, self._dtype = f"one sequence at a time: {reason}", kernels.dtype
        self._model, self._classifies = load(checkpoint, kernels), checkpoint.task == "classify"
        move_to_kernels(self._model, checkpoint, kernels, weight_dtype)
        self._model.config.get_text_config().use_cache = False
        self._takes_types = "token_type_ids" in inspect.signature(self._model.forward).parameters
        self.vocab_size: int = self._model.get_input_embeddings().weight.shape[0]
        self.hidden_size = self._run(torch.tensor(checkpoint.sample_ids, device=kernels.device), None).shape[1]

    def allocate(self, capacity: Capacity, max_tokens: int, block_table: Tensor, page_table: Tensor) -> Pools:
        return Pools(NoPool(), NoPool())

    def forward(self, batch: Batch) -> Tensor:
        hidden = batch.token_ids.new_full((len(batch.token_ids), self.hidden_size), torch.nan, dtype=self._dtype)
        first = 0
        for span in batch.tokens.host:
            own = slice(first, first := first + span.length)
            try:
                types = None if batch.token_types is None else batch.token_types[own]
                hidden[own] = self._run(batch.token_ids[own], types)
            except Exception as error:  # As BART does without its end token. The NaN fails that sequence alone.
                logger.warning("The model failed on an input of %d tokens: %s", span.length, one_line(error))
        return hidden[batch.output_index]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def forget(self, row: int) -> None:
        """Nothing outlasts a step."""

    def _run(self, ids: Tensor, types: Tensor | None) -> Tensor:
        inputs = {"input_ids": ids.long()[None], "attention_mask": torch.ones_like(ids, dtype=torch.long)[None]}
        if self._takes_types and types is not None:
            inputs["token_type_ids"] = types.long()[None]
        output = self._model(**inputs, return_dict=True)
        rows: Tensor = output.logits if self._classifies else output.last_hidden_state[0]
        return rows
