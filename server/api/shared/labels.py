"""What the dialects that score labels share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trueodds.engine import InvalidRequest, TokenLogprobs
from trueodds.server.api.shared.odds import finite


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Makes a refusal from the pipeline name this dialect's field."""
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
