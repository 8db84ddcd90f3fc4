"""A sequence that draws nothing: its one event has a vector, made from the hidden states of some of its tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueodds.engine.events import TokenEvent
from trueodds.engine.request import Request
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.sampling.steering import Steering

_NOT_FINITE = "The model failed on this input, or its result is not finite."


class PooledSequence(Sequence):
    def __init__(self, index: int, request: Request, steering: Steering, pooled: range, *, one_step: bool) -> None:
        super().__init__(index, request, steering, (0, 0), frozenset(), len(request.tokens), 0)
        self.pooled, self._one_step = pooled, one_step
        self.after_outputs = self.input_length - pooled.stop

    @property
    def input_length(self) -> int:
        return self.prompt_len if self._one_step else self.pooled.stop

    @property
    def least_chunk(self) -> int:
        return self.prompt_len if self._one_step and not self.fully_scheduled else 1

    @property
    def missing_output(self) -> int | None:
        return self.block_table.first_without_output(self.pooled)

    def accept_vector(self, vector: NDArray[np.float32]) -> TokenEvent:
        self.finished, about = True, (self.cached_tokens, self.weight_version)
        if not np.isfinite(vector).all():
            return TokenEvent(self.index, None, None, "error", _NOT_FINITE, None, *about)
        return TokenEvent(self.index, None, None, "stop", None, None, *about, vector)


class PoolJob(NamedTuple):
    sequence: PooledSequence
    slots: list[int]  # Of the hidden states at its `pooled` positions.
