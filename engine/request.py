"""What the engine is asked to do."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from trueodds.engine.events import WeightVersion
from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.healing import Opening
from trueodds.sampling.params import SamplingParams

Prompts = Sequence[Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams]  # One for all prompts, or one for each.
# For a model that pools: no token is drawn, and none is scored.
POOLED = SamplingParams(max_tokens=0, prompt_logprobs=0, prompt_logprobs_from=2**31 - 1)


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter, from `Engine.load_adapter`. It stays loaded for as long as anything refers to it."""

    slot: int
    version: WeightVersion


def version_under(adapter: Adapter | None, weights: WeightVersion) -> WeightVersion:
    if adapter is None:
        return weights
    return WeightVersion(max(weights.number, adapter.version.number), f"{weights.digest}+{adapter.version.digest}")


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt. Each of its `params.n` choices runs as a sequence. Prompts submitted together share one turn."""

    tokens: Sequence[int]
    params: SamplingParams
    cache_salt: str = ""  # Only requests with the same salt share cached prefixes.
    tenant: str = ""  # The engine is shared evenly among tenants.
    priority: int = 0  # Within a tenant, the lower goes first.
    streamed: bool = True  # Someone waits for each token, so the steps are kept short while it decodes.
    adapter: Adapter | None = None
    # Distinct ids. The prompt's scores end with one more: the summed odds of these in its last token's place.
    endings: NDArray[np.int32] | None = None
    openings: Sequence[Opening] = ()  # For a healed prompt, one for each choice. Its stem follows `tokens`.
    scored_from: int | None = None  # In place of `prompt_logprobs_from`, so that any prompts can share their params.
    pooled_from: int | None = None  # Asks for a vector, with the params POOLED. Earlier tokens are only read.
    token_types: Sequence[int] = ()  # For each token, which text of a pair it belongs to. Empty is all 0.

    @property
    def pools(self) -> bool:
        return self.pooled_from is not None

    @property
    def first_scored(self) -> int:
        return self.scored_from or self.params.prompt_logprobs_from

    @property
    def cache_root(self) -> str:
        """Only requests with the same one may share KV."""
        return f"{self.adapter.version.digest if self.adapter else ''}:{self.cache_salt}"


def requests_for(
    prompts: Prompts, params: Params, cache_salt: str = "", adapter: Adapter | None = None
) -> list[Request]:
    each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    if len(each) != len(prompts):
        raise InvalidRequest(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.", "prompt")
    if not isinstance(cache_salt, str):
        raise InvalidRequest(f"cache_salt must be a string, not {type(cache_salt).__name__}.", "cache_salt")
    return [Request(prompt, own, cache_salt, adapter=adapter) for prompt, own in zip(prompts, each, strict=True)]


def spare_seeds(seed: int | None, purpose: str) -> Callable[[], int]:
    """Draws a seed for a request that has none. From `EngineConfig.seed`, each purpose gets a series of its own."""
    source = random.SystemRandom() if seed is None else random.Random(f"{purpose}:{seed}")
    return partial(source.getrandbits, 63)
