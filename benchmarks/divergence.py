"""How far a contender's odds are from fp32, on real text: Python's language reference, which ships with it."""

from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from trueodds.engine import ALL_LOGPROBS, Engine, SamplingParams

TOKENS = 1024
LISTED = 1000  # The alternatives asked of a contender. Servers cannot be asked for a whole vocabulary.
_LEAST_REST = 1e-6  # Below this, 1 less a sum of fp32 probabilities is noise.

Logprobs = NDArray[np.float32]  # [positions, vocabulary], after each token but the last. NaN where not listed.


def text_ids(engine: Engine, tokens: int = TOKENS) -> list[int]:
    assert engine.checkpoint.tokenizer is not None
    return list(engine.checkpoint.tokenizer.encode(topics["execmodel"], truncation=True, max_length=tokens))


def all_logprobs(engine: Engine, ids: list[int]) -> Logprobs:
    [completion] = engine.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=ALL_LOGPROBS))
    assert completion.prompt_logprobs is not None
    logprobs = np.empty((len(completion.prompt_logprobs), engine.vocab_size), np.float32)
    for row, entry in zip(logprobs, completion.prompt_logprobs, strict=True):
        row[entry.top_ids] = entry.top_logprobs
    return logprobs


def listed_logprobs(logits: Logprobs) -> Logprobs:
    """As a server would give them."""
    gaps = logits - logits.max(1, keepdims=True)
    logprobs = gaps - np.log(np.exp(gaps).sum(1, np.float64, keepdims=True))
    least = np.partition(logprobs, -LISTED)[:, -LISTED, None]
    return np.where(logprobs >= least, logprobs, np.nan).astype(np.float32)


def mean_kl(exact: Logprobs, rounded: Logprobs) -> float:
    """KL(exact || rounded) in nats. The tokens that `rounded` does not list count as one."""

    def outcomes(logprobs: Logprobs) -> NDArray[np.float64]:
        listed = np.exp(logprobs.astype(np.float64))
        return np.append(listed, max(1 - listed.sum(), _LEAST_REST))

    total = 0.0
    for truth, other in zip(exact, rounded, strict=True):
        p, q = outcomes(truth[~np.isnan(other)]), outcomes(other[~np.isnan(other)])
        total += (p * np.log(p / q) - p + q).sum()  # The last two sum to 0, and cancel the rounding of the rest.
    return total / len(exact)
