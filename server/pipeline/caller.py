"""Who a request is from, and what it has used."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from trueodds.engine import Adapter, SamplingParams
from trueodds.engine.request import Request
from trueodds.server.pipeline.budget import Hold


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of the prompt's.
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # Of the completion's: a thought with its markers.


@dataclass
class Caller:
    tenant: str = ""  # Who the API key belongs to. Tenants share no cache and no stored response.
    size: int = 0  # Of the request in bytes, for `offload`.
    hold: Hold = field(default_factory=Hold)
    model: str = ""  # The served name, or an adapter's.
    adapter: Adapter | None = None
    priority: int = 0
    streamed: bool = False
    spare_seed: int | None = None  # For a body that has none, in place of a random one.
    seed_used: bool = False
    usage: Usage | None = None  # So far, for the log.
    relaxed: list[str] = field(default_factory=list)  # What its tools' schemas ask for in vain, for a header.
    warning: str = ""  # For a header too: why the reply may not be what was meant.

    def salt(self, cache_salt: str) -> str:
        """A digest, since the engine hashes it again for each sequence."""
        return hashlib.sha256(f"{self.tenant}:{cache_salt}".encode()).hexdigest()

    def seeded(self, params: SamplingParams) -> SamplingParams:
        """A greedy request repeats as it is, and a seed would change what its processors draw."""
        self.seed_used = self.spare_seed is not None and params.seed is None and not params.greedy
        return replace(params, seed=self.spare_seed) if self.seed_used else params

    def request(self, tokens: list[int], params: SamplingParams, salt: str, **more: Any) -> Request:
        """`more` are further fields of the `Request`."""
        return Request(tokens, params, salt, self.tenant, self.priority, self.streamed, self.adapter, **more)
