"""What a sampler hands back, on the host."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trueodds.sampling.bitmask import ids_in

# Values of `Sample.fault`. One above zero is the code that the draw's hook returned.
NO_FAULT, NO_TOKEN_LEFT, NOT_FINITE = 0, -1, -2


@dataclass(frozen=True, slots=True, eq=False)
class TokenLogprobs:
    """One position's odds. A token that a filter removed has -inf; no value is NaN."""

    token_id: int
    logprob: float
    top_ids: NDArray[np.int32]  # Best first, ties by lower id; or `logprob_token_ids`, in their order.
    top_logprobs: NDArray[np.float32]
    rank: int | None = None  # From 1. Set for a scored token, and with `logprobs_detail` like the fields below.
    raw_logprob: float | None = None
    entropy: float | None = None
    kept: int | None = None
    sampling_mask: NDArray[np.int32] | None = None  # By rising id. For a greedy draw, the token alone.

    def narrowed(self, alternatives: int) -> "TokenLogprobs":
        if alternatives >= len(self.top_ids):
            return self
        top_ids, top_logprobs = self.top_ids[:alternatives].copy(), self.top_logprobs[:alternatives].copy()
        return replace(self, top_ids=top_ids, top_logprobs=top_logprobs)


@dataclass(frozen=True, slots=True)
class Sample:
    token_id: int  # A valid id even after a fault, since the next step may be running on it already.
    logprobs: TokenLogprobs | None = None
    fault: int = NO_FAULT

    def with_sampling_mask(self, bitmask: NDArray[np.int32]) -> "Sample":
        return replace(self, logprobs=self.logprobs and replace(self.logprobs, sampling_mask=ids_in(bitmask)))
