"""What the engine reports: plain data, safe to pass between threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueodds.sampling.results import TokenLogprobs

FinishReason = Literal["stop", "length", "error"]


class WeightVersion(NamedTuple):
    """Which weights computed something. The default is those that the engine started with."""

    number: int = 0  # Each update and each adapter gets the next.
    digest: str = ""  # Of their content.


FIRST_WEIGHTS = WeightVersion()


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """One generated token, a final end-of-sequence included. A sequence's last event has a `finish_reason`."""

    index: int  # Within the request: prompt index * n + choice index.
    token_id: int | None  # None only on a last event: after an error, or when no token was to be generated.
    logprobs: TokenLogprobs | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    # On a sequence's first event, if asked for: one for each prompt position from `prompt_logprobs_from`.
    prompt_logprobs: Sequence[TokenLogprobs] | None = None
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache. The same on all of a sequence's events.
    weight_version: WeightVersion = FIRST_WEIGHTS  # Of its token and its prompt's scores, and of all that they read.
    vector: NDArray[np.float32] | None = None  # From a model that pools, before it is cut or normalised.


@dataclass(frozen=True)
class Completion:
    """A finished sequence: all its events in one."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    prompt_logprobs: Sequence[TokenLogprobs] | None
    finish_reason: FinishReason
    error: str | None
    cached_tokens: int

    @classmethod
    def fold(cls, events: Sequence[TokenEvent]) -> "Completion":
        first, last = events[0], events[-1]
        if last.finish_reason is None:
            raise ValueError("The sequence has not finished.")
        token_ids = [event.token_id for event in events if event.token_id is not None]
        logprobs = [event.logprobs for event in events if event.logprobs is not None] or None
        scores = None if first.prompt_logprobs is None else list(first.prompt_logprobs)
        return cls(token_ids, logprobs, scores, last.finish_reason, last.error, last.cached_tokens)


class Timings(NamedTuple):
    """How a sequence that got a row spent its time, in seconds."""

    prompt_tokens: int
    generated: int
    queued: float  # Until its first row.
    prefill: float  # From then to its first token.
    decode: float


@dataclass(slots=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    blocks_held: int = 0  # By running sequences. A block that is only cached counts as free.
    blocks_total: int = 0
    # Totals since the start.
    steps: int = 0
    computed_tokens: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # As for blocks: recurrent states, or the pages of sliding windows.
    slots_held: int = 0
    slots_total: int = 0
