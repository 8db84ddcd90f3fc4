"""Built-in processors that look only at the logits. None reads a value back from the device."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

MIN_TEMPERATURE = 1e-20  # Far below any use, and high enough that no logit overflows fp32.


class Temperature:
    """Divides the logits by `temperature`, at its place among the processors."""

    def __init__(self, temperature: float = 1.0) -> None:
        if not temperature >= MIN_TEMPERATURE:
            raise ValueError(f"temperature must be above 0 (at least {MIN_TEMPERATURE}), got {temperature}")
        self._temperature = temperature

    def __call__(self, input_ids: Sequence[int], logits: Tensor) -> None:
        logits /= self._temperature


class TopNSigma:
    """Keeps the tokens whose logit is within `n` standard deviations of the highest. Masked tokens do not count."""

    def __init__(self, n: float = 1.0) -> None:
        if not n > 0:
            raise ValueError(f"n must be above 0, got {n}")
        self._n = n

    def __call__(self, input_ids: Sequence[int], logits: Tensor) -> None:
        masked = logits.isneginf()
        count = len(logits) - masked.count_nonzero()
        # In fp64, where the order of a sum, which differs between processors, is lost in the rounding back.
        mean = (logits.masked_fill(masked, 0).sum(dtype=torch.float64) / count).float()
        sigma = ((logits - mean).masked_fill_(masked, 0).square_().sum(dtype=torch.float64) / count).sqrt().float()
        logits.masked_fill_(logits < logits.amax() - self._n * sigma, -math.inf)


class Xtc:
    """Exclude top choices: with `probability`, removes the tokens that reach `threshold`, all but the least likely."""

    def __init__(self, probability: float = 0.5, threshold: float = 0.1, *, seed: int) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(f"probability must be between 0 and 1, got {probability}")
        if not 0 < threshold <= 1:
            raise ValueError(f"threshold must be above 0 and at most 1, got {threshold}")
        self._probability = probability
        self._threshold = threshold
        self._random = random.Random(seed)

    def __call__(self, input_ids: Sequence[int], logits: Tensor) -> None:
        if self._random.random() < self._probability:
            least = logits.masked_fill(logits.softmax(0, torch.float64).float() < self._threshold, math.inf).amin()
            logits.masked_fill_(logits > least, -math.inf)
