"""How far one model's odds are from another's, on a text. Both are given the same tokens, a window at a time."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trueodds.engine import ALL_LOGPROBS, Engine, StartupError, TokenLogprobs
from trueodds.server.perplexity import Likelihood, Window, Windows, score
from trueodds.server.text.prompts import Prompts

logger = logging.getLogger(__name__)

_MOST_PADDING = 0.05  # Of a vocabulary.
_LOGPROBS_AT_ONCE = 2**24  # For each model. A longer window goes on from the prefix cache.


@dataclass(frozen=True)
class Comparison:
    tokens: int  # That were scored.
    perplexity_a: float
    perplexity_b: float
    mean_kl: float  # KL(A || B) in nats, over the whole vocabulary.
    p99_kl: float
    top_token_agreement: float


def cut_into_windows(a: Engine, b: Engine, text: str, context: int, max_tokens: int | None) -> Windows:
    """With A's tokenizer. Raises StartupError unless those tokens are the same text to B."""
    reader, other = (Prompts(engine.checkpoint.require_tokenizer(), context) for engine in (a, b))
    opening, tokens = reader.text("", must_fit=False), reader.text(text, add_special_tokens=False, must_fit=False)
    alike = tokens == other.text(text, add_special_tokens=False, must_fit=False)
    spelled = {
        prompts.backend.decode(opening + tokens, skip_special_tokens=False) for prompts in (reader, other) if not alike
    }
    if len(spelled) > 1 or not math.isclose(a.vocab_size, b.vocab_size, rel_tol=_MOST_PADDING):
        raise StartupError("The two models have different vocabularies, so their odds cannot be compared.")
    if not alike:
        logger.warning("The two tokenizers cut this text differently. Both models are given the first one's tokens.")
    return Windows(opening, tokens[: max_tokens and max_tokens + (not opening)], context)


def compare_on(a: Engine, b: Engine, windows: Windows, advance: Callable[[int], object]) -> Comparison:
    """`advance` is told of each run of tokens that has been scored."""
    rows, step = [], max(1, _LOGPROBS_AT_ONCE // max(a.vocab_size, b.vocab_size))
    for tokens, start in windows:
        for first in range(start, len(tokens), step):
            scores = [score(engine, [Window(tokens[: first + step], first)], ALL_LOGPROBS)[0] for engine in (a, b)]
            rows += [_difference(*pair) for pair in zip(*scores, strict=True)]
            advance(len(scores[0]))
    logprobs_a, logprobs_b, kl, agree = np.array(rows).T
    perplexities = [Likelihood(len(own), logprob=own.sum()).perplexity for own in (logprobs_a, logprobs_b)]
    return Comparison(len(rows), perplexities[0], perplexities[1], kl.mean(), np.percentile(kl, 99), agree.mean())


def _difference(a: TokenLogprobs, b: TokenLogprobs) -> tuple[float, float, float, bool]:
    """A converter may drop the logits of padding, so the two are compared on the ids that both have."""
    width = min(len(a.top_ids), len(b.top_ids))
    p, q = _distribution(a, width), _distribution(b, width)
    possible = p > -math.inf
    kl = (np.exp(p[possible]) * (p[possible] - q[possible])).sum()
    return a.logprob, b.logprob, max(0.0, float(kl)), a.top_ids[0] == b.top_ids[0]


def _distribution(entry: TokenLogprobs, width: int) -> NDArray[np.float64]:
    """Logprobs by id, normalized again: fp32's rounding of their sum would drown a small divergence."""
    logprobs = np.empty(len(entry.top_ids))
    logprobs[entry.top_ids] = entry.top_logprobs
    shared: NDArray[np.float64] = logprobs[:width] - np.log(np.exp(logprobs[:width]).sum())
    return shared
