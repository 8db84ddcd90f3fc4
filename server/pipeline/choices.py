"""A request's choices while they run."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import repeat
from statistics import fmean

from trueodds.engine import AsyncEngine, LogprobsMode, TokenEvent
from trueodds.engine.checkpoint.pooling import Vector
from trueodds.engine.generation import Generation
from trueodds.engine.request import Request
from trueodds.sampling.steering import DEAD_END
from trueodds.server.config import Limits, as_flags
from trueodds.server.errors import ApiError
from trueodds.server.pipeline.caller import Usage
from trueodds.server.pipeline.footprint import Footprint, mask_ids
from trueodds.server.pipeline.records import Healing, Piece, TextRules, Transcript
from trueodds.server.text.vocabulary import Vocabulary

LOGITS_MODES = (LogprobsMode.RAW_LOGITS, LogprobsMode.PROCESSED_LOGITS)
# A client that has fallen behind catches up by this many tokens at a time, so that other streams get their turns.
_EVENTS_AT_ONCE = 256


class Choices:
    """Read it once: as an async iterator of lists of pieces, or through `whole`. A failed choice raises ApiError."""

    def __init__(
        self,
        engine: AsyncEngine,
        generation: Generation,
        requests: list[Request],
        vocabulary: Vocabulary,
        rules: TextRules,
        footprint: Footprint,
        limits: Limits,
        healings: Sequence[Healing] = (),
    ) -> None:
        """The `requests` all have the same `n`. If their prompts are healed, each choice has one of `healings`."""
        # Kept up to date. A prompt counts once, however many choices it has. Choices that `whole` drops count too.
        self.usage = Usage(sum(len(request.tokens) for request in requests))
        self._engine, self._generation, self._params = engine, generation, requests[0].params
        each = healings or repeat(None, len(requests) * self._params.n)
        self._transcripts = [Transcript(vocabulary, rules, healing) for healing in each]
        self.output_is_kept = False  # Whether its reader holds what it has read until the end.
        self._footprint, generation.on_event = footprint, self._count
        self._limits, self._mask_ids = limits, 0
        self._refusal: Callable[[], ApiError] | None = None

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        async for events in self._generation:
            for start in range(0, len(events), _EVENTS_AT_ONCE):
                if start:
                    await asyncio.sleep(0)
                pieces, failed = self._read(events[start : start + _EVENTS_AT_ONCE])
                if pieces:
                    yield pieces
                if failed is not None:
                    self.close()
                    raise self._error(failed)
            if not self.output_is_kept:
                self._footprint.sent(events)

    async def whole(self, n: int = 1) -> list[Piece]:
        """Each prompt's `n` likeliest choices in turn, each folded into one piece. It closes them."""
        streams: list[list[Piece]] = [[] for _ in self._transcripts]
        self.output_is_kept = True
        try:
            async for pieces in self:
                for piece in pieces:
                    streams[piece.index].append(piece)
        finally:
            self.close()
        folded, drawn = [Piece.fold(stream) for stream in streams], self._params.n
        if n == drawn:
            return folded
        groups = (folded[start : start + drawn] for start in range(0, len(folded), drawn))
        best = (choice for group in groups for choice in sorted(group, key=self._mean_logprob, reverse=True)[:n])
        return [replace(choice, index=index) for index, choice in enumerate(best)]

    async def first_events(self) -> list[TokenEvent | None]:
        """For choices of one token. It is None where the masks leave no token, which here is no failure."""
        found: list[TokenEvent | None] = [None] * len(self._transcripts)
        with closing(self):
            async for events in self._generation:
                for event in events:
                    if event.error is None:
                        found[event.index] = event
                    elif not event.error.startswith(DEAD_END):
                        raise self._error(event)
        return found

    async def vectors(self, names: Sequence[str]) -> list[Vector]:
        """For pooled inputs. A failure has the name of its input."""
        found: dict[int, Vector] = {}
        with closing(self):
            async for events in self._generation:
                for event in events:
                    if event.vector is None:
                        raise self._error(replace(event, error=f"{names[event.index]}: {event.error}"))
                    found[event.index] = event.vector
                    self.usage.cached_tokens += event.cached_tokens
        return [found[index] for index in range(len(names))]

    def close(self) -> None:
        """Frees whatever still runs. Idempotent."""
        self._generation.abort()
        self._generation.on_event = lambda event: None  # As a cycle, the two would wait for the garbage collector.
        self._footprint.end()

    def _error(self, failed: TokenEvent) -> ApiError:
        if self._refusal is not None:
            return self._refusal()
        # The request's own fault is no 5xx, which routers would retry.
        status, code = (400, "generation_failed") if self._engine.alive else (503, "engine_stopped")
        if self._generation.interrupted:
            status, code = 503, "aborted"
        return ApiError(status, as_flags(failed.error or "Generation failed."), code=code)

    def _count(self, event: TokenEvent) -> None:
        try:
            self._footprint.add(event)
        except ApiError as refusal:
            # Kept to be made anew: the error's traceback holds this object, and the two would be a cycle.
            self._refusal = partial(ApiError, refusal.status, str(refusal), None, refusal.code, refusal.headers)
            self._generation.fail(str(refusal))

    def _read(self, events: list[TokenEvent]) -> tuple[list[Piece], TokenEvent | None]:
        """The pieces up to the first failure, and that failure."""
        pieces: list[Piece] = []
        for event in events:
            transcript = self._transcripts[event.index]
            if transcript.finished:  # The engine ran on past a stop string.
                continue
            if event.finish_reason == "error":
                return pieces, event
            self.usage.completion_tokens += event.token_id is not None
            if ids := mask_ids(event):
                self._mask_ids += ids
                self._limits.check("max_sampling_mask_ids", self._mask_ids, "The sampling masks' size so far", None)
            thought, piece = transcript.reasoning_tokens, transcript.add(event)
            self.usage.reasoning_tokens += transcript.reasoning_tokens - thought
            if piece is not None:
                pieces.append(piece)
                if piece.first and event.index % self._params.n == 0:
                    self.usage.cached_tokens += piece.cached_tokens
            if transcript.finished and event.finish_reason is None:
                self._generation.abort(event.index, reason="stop")
        return pieces, None

    def _mean_logprob(self, choice: Piece) -> float:
        odds = [token.logprobs for token in choice.tokens if token.logprobs is not None]
        raw = self._params.logprobs_mode in LOGITS_MODES
        return fmean([(each.raw_logprob or 0.0) if raw else each.logprob for each in odds] or [0.0])
