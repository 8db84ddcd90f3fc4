"""Token healing: draws, for each choice, where in the prompt's text its first token begins.

A mask alone would not do. It lets the model begin with a short token by that token's odds, however unlikely the rest
of the prompt is after it. So each opening is weighed first, by the odds of its stem and of all that may follow it.
"""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from trueodds.engine import LogprobsMode, SamplingParams, TokenEvent
from trueodds.engine.offload import give_way, offload
from trueodds.engine.request import Request
from trueodds.engine.worker import size_of
from trueodds.sampling.healing import Opening
from trueodds.sampling.noise import gumbel, stream_key
from trueodds.server.pipeline.batches import Scoring, in_batches
from trueodds.server.pipeline.choices import Choices
from trueodds.server.pipeline.records import Healing
from trueodds.server.pipeline.softmax import log_softmax
from trueodds.server.text.covers import Covers

_OPENING_WORK = 64  # As so many ids, for `offload`.
_NOISE_POSITION = 0  # No token is ever drawn there, so its noise is free.


class OpenEnd(NamedTuple):
    kept: list[int]  # No continuation can move these tokens of the prompt.
    openings: list[Opening]  # The first is the prompt's own tokens.
    whole: bool = True  # False if some would have changed the prompt's first token.


def open_end(token_ids: list[int], covers: Covers, salt: str, context: int) -> OpenEnd:
    """Its openings hold the paths that a text join sums. Call it through `offload`."""
    give_way()
    if not token_ids:  # The engine will refuse it.
        return OpenEnd([], [Opening((), b"")])
    start = covers.open_from(token_ids)
    end = token_ids[start:]
    text, openings = covers.spell(end), [Opening(tuple(end), b"")]
    for stem, endings in covers.covers(end, salt) if end else ():
        rest = text[len(covers.spell(stem)) :]
        exact = covers.spelled_as(rest)
        openings += [Opening((*stem, token), b"") for token in exact]
        openings += [Opening(stem, rest)] * (len(endings) > len(exact))
    found = len(openings)
    if start == 0:  # The model gives no odds for a first token, so that one stays.
        start, openings = 1, [Opening(stem[1:], rest) for stem, rest in openings if stem[:1] == (token_ids[0],)]
    own, *others = dict.fromkeys(openings)
    fitting = [opening for opening in others if start + len(opening.stem) < context]
    return OpenEnd(token_ids[:start], [own, *fitting], len(openings) == found)


@dataclass(frozen=True)
class Healer:
    """For one job."""

    submit: Callable[[list[Request]], Awaitable[Choices]]
    at_once: int  # Sequences.
    spare_seed: Callable[[], int]

    async def heal(self, requests: list[Request], ends: list[OpenEnd]) -> tuple[list[Request], list[Healing]]:
        """The requests with an opening for each choice, and how each choice began. They all have the same params."""
        params, size = requests[0].params, _OPENING_WORK * sum(len(end.openings) for end in ends)
        events: list[TokenEvent | None] = []
        weighing = await offload(size_of(requests[:1]), _weighing, params)
        for batch in in_batches(_rivals(requests, ends, weighing), self.at_once):
            events += await (await self.submit([it.request for it in batch])).first_events()
        return await offload(size * params.n, _draw_all, requests, ends, iter(events), self.spare_seed)


def _rivals(requests: list[Request], ends: list[OpenEnd], params: SamplingParams) -> Iterator[Scoring]:
    """A request for each opening that has a rival. The prefix cache shares what they keep."""
    for request, (kept, openings, _) in zip(requests, ends, strict=True):
        for opening in openings if len(openings) > 1 else ():
            yield Scoring(replace(request, tokens=kept, params=params, openings=[opening], scored_from=len(kept)))


def _weighing(params: SamplingParams) -> SamplingParams:
    """One greedy draw under the request's bias and masks, which tells how much of the model's odds they leave."""
    return replace(
        params,
        n=1,
        max_tokens=1,
        min_tokens=min(params.min_tokens, 1),
        repetition_penalty=1,
        logits_processors=(),
        temperature=0,
        logprobs=0,
        logprobs_mode=LogprobsMode.PROCESSED_LOGPROBS,
        logprob_token_ids=None,
        logprobs_detail=True,
        prompt_logprobs=0,
    )


def _weight(event: TokenEvent | None, params: SamplingParams) -> float:
    """The log of the stem's odds, times those of all the tokens that may follow it, each with its bias."""
    if event is None or (odds := event.logprobs) is None or odds.raw_logprob is None:
        return -math.inf
    stem = sum(score.logprob for score in event.prompt_logprobs or ())
    return stem + odds.raw_logprob + params.logit_bias.get(odds.token_id, 0) - odds.logprob


def _draw_all(
    requests: list[Request], ends: list[OpenEnd], events: Iterator[TokenEvent | None], spare_seed: Callable[[], int]
) -> tuple[list[Request], list[Healing]]:
    params, healed, healings = requests[0].params, [], []
    for request, (kept, openings, _) in zip(requests, ends, strict=True):
        give_way()
        own = list(islice(events, len(openings) if len(openings) > 1 else 0))
        weights = [_weight(event, params) for event in own]
        if max(weights, default=-math.inf) == -math.inf:  # If the masks leave nothing, the reply will say so.
            weights = [0.0]
        cached = min((event.cached_tokens for event in own if event), default=len(request.tokens))
        versions = tuple(sorted({event.weight_version for event in own if event}))
        draws = draw(weights, params, spare_seed() if params.seed is None else params.seed)
        drawn = [Healing(len(kept), openings[at], logprob, cached, versions) for at, logprob in draws]
        healed.append(replace(request, tokens=kept, openings=[healing.opening for healing in drawn]))
        healings += drawn
    return healed, healings


def draw(weights: Sequence[float], params: SamplingParams, seed: int) -> Iterator[tuple[int, float]]:
    """For each choice, one of the `weights` as if they were tokens' logits, with what it adds to a logprob."""
    scaled = log_softmax([weight / (1 if params.greedy else params.temperature) for weight in weights])
    processed = scaled if params.greedy else log_softmax(_filtered(scaled, params))
    reported = {LogprobsMode.PROCESSED_LOGPROBS: processed, LogprobsMode.SCALED_LOGPROBS: scaled}
    for choice in range(params.n):
        noise = 0 if params.greedy else gumbel(stream_key(seed, choice), _NOISE_POSITION, len(weights))
        at = int(np.argmax(np.add(processed, noise)))
        yield at, reported[params.logprobs_mode][at] if params.logprobs_mode in reported else 0.0


def _filtered(logprobs: list[float], params: SamplingParams) -> list[float]:
    order = sorted(range(len(logprobs)), key=lambda at: -logprobs[at])
    odds = [math.exp(logprobs[at]) for at in order]
    left = [each for each in odds if each >= params.min_p * odds[0]][: params.top_k if params.top_k > 0 else None]
    masses = list(accumulate(left))
    count = len(left) if params.top_p == 1 else 1 + sum(mass < params.top_p * masses[-1] for mass in masses)
    return [logprob if at in order[:count] else -math.inf for at, logprob in enumerate(logprobs)]
