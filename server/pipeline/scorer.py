"""Scores a request's token paths, a few at a time. Each is a prompt of its own; the prefix cache shares the rest."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueodds.engine import Overloaded, SamplingParams, TokenLogprobs
from trueodds.engine.request import Request
from trueodds.sampling.prefixes import common_length
from trueodds.server.encoding import Json
from trueodds.server.errors import ApiError
from trueodds.server.pipeline.batches import Scoring, in_batches
from trueodds.server.pipeline.caller import Caller, Usage
from trueodds.server.pipeline.choices import Choices
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.records import TextRules

_RETRY_SECONDS = 0.05
_TRIES = 3  # Labels are compared with each other, so new weights start them all again.

Odds = Sequence[TokenLogprobs]


class Path(NamedTuple):
    tokens: list[int]
    endings: NDArray[np.int32] | None = None  # Its odds end with one more: that of any of these as the last token.


class _Group(NamedTuple):
    """A context and its paths. Only what sets it apart from the first context is kept."""

    shared: int
    rest: list[int]
    paths: Sequence[Path]


class Scorer:
    """`add` each context, which makes all the checks; then `run` once."""

    def __init__(self, pipeline: Pipeline, alternatives: int = 0, temperature: float = 1.0) -> None:
        self.usage = Usage()  # What contexts share counts once.
        self.origin: Json = {}  # What the reply says of where it came from.
        self._pipeline = pipeline
        self._params = SamplingParams(max_tokens=0, prompt_logprobs=alternatives, prompt_temperature=temperature)
        self._first: list[int] = []
        self._groups: list[_Group] = []

    def add(self, context: list[int], paths: Sequence[Path], tokens: int) -> None:
        """The paths count as so many `tokens` in the usage."""
        self._pipeline.prompts.fitting(context + max((path.tokens for path in paths), key=len), "prompt")
        if not self._params.prompt_logprobs and any(path.endings is not None for path in paths):
            # A sum needs one alternative, and shares its logits only with scores that ask for as many.
            self._params = replace(self._params, prompt_logprobs=1)
        shared = common_length(self._first, context)
        self._first = self._first or context
        self._groups.append(_Group(shared, context[shared:], paths))
        self.usage.prompt_tokens += len(context) - shared + tokens

    async def run(self, caller: Caller, salt: str) -> list[list[Odds]]:
        """For each context, the odds of each path's tokens."""
        for _ in range(_TRIES):
            if (odds := await self._try(caller, caller.salt(salt))) is not None:
                caller.usage, in_order = self.usage, iter(odds)
                return [list(islice(in_order, len(group.paths))) for group in self._groups]
        message = f"The weights changed {_TRIES} times while the labels were scored. Send fewer, or send them again."
        raise ApiError(503, message, code="weights_changed", headers={"Retry-After": "1"})

    async def _try(self, caller: Caller, salt: str) -> list[Odds] | None:
        """None unless one version of the weights scored them all."""
        odds: list[Odds] = []
        origin, self.usage.cached_tokens = self._pipeline.origin(caller), 0
        plan = self._pipeline.plan
        for batch in in_batches(self._requests(caller, salt), plan.max_num_seqs // 2, plan.max_num_batched_tokens):
            choices = await self._submit([it.request for it in batch], caller)
            origin.add(pieces := await choices.whole())
            if origin.mixed:
                return None
            for (_, unshared), piece in zip(batch, pieces, strict=True):
                self.usage.cached_tokens += len(range(unshared.start, min(unshared.stop, piece.cached_tokens)))
                odds.append(piece.prompt_logprobs or ())
        self.origin = origin.of_reply()
        return odds

    def _requests(self, caller: Caller, salt: str) -> Iterator[Scoring]:
        for shared, rest, paths in self._groups:
            context = self._first[:shared] + rest
            for at, (tokens, endings) in enumerate(paths):
                request = caller.request(
                    context + tokens, self._params, salt, endings=endings, scored_from=len(context)
                )
                yield Scoring(request, range(0) if at else range(shared, len(context)))

    async def _submit(self, requests: list[Request], caller: Caller) -> Choices:
        """A full queue refuses a request at its start. One that has begun waits for room."""
        while True:
            try:
                return await self._pipeline.submit(requests, TextRules(), caller.hold)
            except Overloaded:
                if not caller.hold.begun:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
