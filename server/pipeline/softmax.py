"""Sums and shares of a few logits. Each sum is exact before it is rounded, so their order changes no bit."""

import math
from collections.abc import Sequence


def log_sum(logprobs: Sequence[float]) -> float:
    best = max(logprobs)
    return best + math.log(math.fsum(math.exp(logprob - best) for logprob in logprobs))


def log_softmax(logits: Sequence[float]) -> list[float]:
    best = max(logits)
    total = log_sum(shifted := [logit - best for logit in logits])
    return [logit - total for logit in shifted]


def normalised(logprobs: Sequence[float]) -> list[float]:
    """Probabilities that sum to 1."""
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def sigmoid(logit: float) -> float:
    return normalised([logit, 0.0])[0]
