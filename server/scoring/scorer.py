"""Scores a request's labels, a few at a time. Each is a prompt of its own, and the prefix cache shares the rest."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from trueodds.engine import InvalidRequest, Overloaded, SamplingParams, TokenEvent, TokenLogprobs
from trueodds.engine.scheduling.prefix_cache import common_length
from trueodds.server.generation.choices import failure
from trueodds.server.output.logprobs import finite
from trueodds.server.service import Service

if TYPE_CHECKING:
    from trueodds.engine.generation import Generation

Kept = TypeVar("Kept")

# Every label's prompt repeats its context, so a long context goes out with fewer labels at a time.
_IDS_AT_ONCE = 2**20
_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class _Group:
    """A context and its labels. Only what sets it apart from the first context is kept."""

    shared: int
    rest: list[int]
    labels: Sequence[list[int]]


class _Job(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    unshared: range  # The part of its context that no earlier job had.


class Scorer:
    """`add` each context, which makes all the checks; then `run` once."""

    def __init__(self, service: Service, salt: str, alternatives: int = 0, temperature: float = 1.0) -> None:
        self.tokens = 0  # What contexts share counts once.
        self.cached_tokens = 0
        self._service = service
        self._salt = salt
        self._params = SamplingParams(max_tokens=0, prompt_logprobs=alternatives, prompt_temperature=temperature)
        self._first: list[int] = []
        self._groups: list[_Group] = []

    def add(self, context: list[int], labels: Sequence[list[int]]) -> None:
        self._service.prompts.fitting(context + max(labels, key=len), "prompt")
        shared = common_length(self._first, context)
        self._first = self._first or context
        self._groups.append(_Group(shared, context[shared:], labels))
        self.tokens += len(context) - shared + sum(map(len, labels))

    async def run(self, keep: Callable[[Sequence[TokenLogprobs]], Kept]) -> list[list[Kept]]:
        """For each context, what `keep` makes of the odds of each label's tokens."""
        kept: list[Kept] = []
        for jobs in self._batches():
            for job, event in zip(jobs, await self._score(jobs, accepted=bool(kept)), strict=True):
                self.cached_tokens += len(range(job.unshared.start, min(job.unshared.stop, event.cached_tokens)))
                kept.append(keep(event.prompt_logprobs or ()))
        in_order = iter(kept)
        return [list(islice(in_order, len(group.labels))) for group in self._groups]

    def _jobs(self) -> Iterator[_Job]:
        for group in self._groups:
            context = self._first[: group.shared] + group.rest
            params = replace(self._params, prompt_logprobs_from=len(context))
            unshared = range(group.shared, len(context))
            for label in group.labels:
                yield _Job(context + label, params, unshared)
                unshared = range(0)

    def _batches(self) -> Iterator[list[_Job]]:
        """Each has about a step's tokens and half its rows at most, so that other requests get in between."""
        plan = self._service.front.engine.plan
        batch: list[_Job] = []
        work = ids = 0
        for job in self._jobs():
            if batch and (
                len(batch) >= plan.max_num_seqs // 2 or work >= plan.max_num_batched_tokens or ids >= _IDS_AT_ONCE
            ):
                yield batch
                batch, work, ids = [], 0, 0
            batch.append(job)
            work += len(job.unshared) + len(job.prompt) - job.params.prompt_logprobs_from
            ids += len(job.prompt)
        yield batch

    async def _score(self, jobs: list[_Job], *, accepted: bool) -> list[TokenEvent]:
        generation = await self._submit(jobs, accepted)
        try:
            events = [event async for some in generation for event in some]
        finally:
            generation.abort()
        for event in events:
            if event.finish_reason == "error":
                raise failure(self._service.front, event.error)
        return sorted(events, key=lambda event: event.index)

    async def _submit(self, jobs: list[_Job], accepted: bool) -> Generation:
        """A full queue refuses a request at its start. One that has begun waits for room."""
        prompts, params = [job.prompt for job in jobs], [job.params for job in jobs]
        while True:
            try:
                return await self._service.front.submit(prompts, params, self._salt)
            except Overloaded:
                if not accepted:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Makes a refusal from the code that all routes share name this route's field."""
    try:
        yield
    except InvalidRequest as refusal:
        refusal.param = param
        raise


def total_logprob(odds: Sequence[TokenLogprobs]) -> float:
    return math.fsum(finite(each.logprob) for each in odds)


def normalised(logprobs: Sequence[float]) -> list[float]:
    """Probabilities that sum to 1."""
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
