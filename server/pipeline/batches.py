"""Requests that each score a few tokens, in batches that take little of the queue."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trueodds.engine.request import Request

# Each request repeats its context, so a long context goes out in smaller batches.
_IDS_AT_ONCE = 2**20


class Scoring(NamedTuple):
    request: Request
    unshared: range = range(0)  # The part of its context that no earlier request had.


def in_batches(scorings: Iterable[Scoring], rows: int, tokens: float = math.inf) -> Iterator[list[Scoring]]:
    """A batch ends once it has so many `rows`, or so many `tokens` to compute. None is empty."""
    batch: list[Scoring] = []
    work = ids = 0
    for scoring in scorings:
        batch.append(scoring)
        request, unshared = scoring
        work += len(unshared) + len(request.tokens) - request.first_scored
        ids += len(request.tokens)
        if len(batch) >= rows or work >= tokens or ids >= _IDS_AT_ONCE:
            yield batch
            batch, work, ids = [], 0, 0
    if batch:
        yield batch
