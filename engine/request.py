"""What the engine is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.params import SamplingParams

Prompts = Sequence[Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams]  # One for all prompts, or one for each.


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt. Each of its `params.n` choices runs as a sequence. Prompts submitted together share one turn."""

    tokens: Sequence[int]
    params: SamplingParams
    cache_salt: str = ""  # Only requests with the same salt share cached prefixes.
    tenant: str = ""  # The engine is shared evenly among tenants.
    priority: int = 0  # Within a tenant, the lower goes first.
    streamed: bool = True  # Someone waits for each token, so the steps are kept short while it decodes.


def requests_for(prompts: Prompts, params: Params, cache_salt: str = "") -> list[Request]:
    each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    if len(each) != len(prompts):
        raise InvalidRequest(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.", "prompt")
    if not isinstance(cache_salt, str):
        raise InvalidRequest(f"cache_salt must be a string, not {type(cache_salt).__name__}.", "cache_salt")
    return [Request(prompt, own, cache_salt) for prompt, own in zip(prompts, each, strict=True)]
