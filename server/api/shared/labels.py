"""What the dialects that score labels share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trueodds.engine import InvalidRequest
from trueodds.engine.offload import offload
from trueodds.server.pipeline.budget import Hold

_BYTES_AT_ONCE = 2**18


@contextmanager
def blaming(param: str | None, place: str = "") -> Iterator[None]:
    """Makes a refusal from the pipeline name this dialect's field, if one is given, and begin with a `place`."""
    try:
        yield
    except InvalidRequest as refusal:
        raise InvalidRequest(
            f"{place}: {refusal}" if place else str(refusal), param or refusal.param, refusal.code
        ) from None


async def paying(hold: Hold, size: int, work: Iterator[int]) -> None:
    """Does `work` through `offload`. It yields the bytes that it keeps, and `hold` takes them as it goes."""

    def some() -> int:
        kept = 0
        for more in work:
            if (kept := kept + more) >= _BYTES_AT_ONCE:
                break
        return kept

    kept = _BYTES_AT_ONCE
    while kept >= _BYTES_AT_ONCE:
        hold.take(kept := await offload(size, some))


def log_sum(logprobs: Sequence[float]) -> float:
    best = max(logprobs)
    return best + math.log(math.fsum(math.exp(logprob - best) for logprob in logprobs))


def sigmoid(logit: float) -> float:
    return normalised([logit, 0.0])[0]


def normalised(logprobs: Sequence[float]) -> list[float]:
    """Probabilities that sum to 1."""
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
