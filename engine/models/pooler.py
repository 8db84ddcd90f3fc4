"""From each sequence's hidden states to its one vector, whichever path serves the model."""

from collections.abc import Sequence
from itertools import chain
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported, explained
from trueodds.engine.checkpoint.pooling import Dense, Mode
from trueodds.engine.checkpoint.weights import Weights
from trueodds.engine.errors import StartupError
from trueodds.engine.models.protocol import Model
from trueodds.ops.protocol import Kernels, Matrix, Pool, Weight
from trueodds.ops.quantized import as_floats
from trueodds.ops.transfer import upload


class Pooler(Generic[Weight, Pool]):
    def __init__(self, checkpoint: Checkpoint, model: Model, kernels: Kernels[Weight, Pool]) -> None:
        """Raises StartupError."""
        pooling = checkpoint.pooling
        assert pooling is not None
        self._pooling, self._kernels, self._layers = pooling, kernels, []
        self._head = model.logits if checkpoint.task == "classify" else None
        self.width = len(pooling.labels) or model.hidden_size * len(pooling.modes)
        for dense in pooling.dense:
            with explained(f"Cannot use the layer in {dense.folder}"):
                self._layers.append(kernels.pack(_read(dense, self.width)))
            self.width = dense.outputs
        if not all(0 <= token < model.vocab_size for token in pooling.answers):
            raise StartupError(f"The LogitScore of {checkpoint.name} must name ids from 0 to {model.vocab_size - 1}.")

    def __call__(self, hidden: Tensor, slots: Sequence[Sequence[int]], firsts: Sequence[int]) -> Tensor:
        """fp32 [S, width], from each sequence's `slots` of `hidden`. `firsts` has the position of each one's first."""
        counts = np.array(list(map(len, slots)), np.int32)
        starts = counts.cumsum(dtype=np.int32) - counts
        flat = np.fromiter(chain.from_iterable(slots), np.int32)
        positions = np.arange(len(flat), dtype=np.int32) + (np.array(firsts, np.int32) - starts).repeat(counts)
        index, *spans = upload(hidden.device, flat, starts, counts, positions)
        pooled = torch.cat([_reduce(mode, hidden, index, *spans) for mode in self._pooling.modes], 1)
        if self._head is not None:
            return self._from_logits(self._head(pooled))
        for layer in self._layers:
            pooled = self._kernels.linear(pooled, layer)
        return pooled.float()

    def _from_logits(self, logits: Tensor) -> Tensor:
        """A copy, since the head's next call may overwrite them."""
        match [logits[:, token, None] for token in self._pooling.answers]:
            case [yes, no]:
                return yes - no
            case [yes]:
                return yes.clone()
        return logits.clone()


def _reduce(mode: Mode, hidden: Tensor, slots: Tensor, starts: Tensor, counts: Tensor, positions: Tensor) -> Tensor:
    """A bag goes through its rows in order, so other sequences cannot change a bit, and it copies none of them."""
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, slots.index_select(0, starts if mode == "cls" else starts + counts - 1))
    if mode == "weightedmean":
        weights = positions + 1
        totals = (weights[starts] + weights[starts + counts - 1]) * (counts / 2)
        shares = weights / totals.repeat_interleave(counts, output_size=len(slots))
        return functional.embedding_bag(slots, hidden, starts, mode="sum", per_sample_weights=shares.to(hidden.dtype))
    reduced = functional.embedding_bag(slots, hidden, starts, mode="max" if mode == "max" else "mean")
    return reduced * counts.sqrt()[:, None].to(hidden.dtype) if mode == "mean_sqrt_len_tokens" else reduced


def _read(dense: Dense, inputs: int) -> Matrix:
    if dense.inputs != inputs:
        raise Unsupported(f"it takes {dense.inputs} inputs, and is given {inputs}")
    weights = Weights.open(dense.folder)
    matrix, *bias = (as_floats(weights.read(name)).float() for name in dense.shapes)
    return Matrix([matrix], bias[0] if bias else None, dense.activation)
