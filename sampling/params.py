"""What a request asks of the sampler."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from enum import StrEnum
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from trueodds.sampling import conversions
from trueodds.sampling.errors import InvalidRequest, check_ids
from trueodds.sampling.token_texts import fold

ALL_LOGPROBS = -1
GREEDY_BELOW = 1e-5
_NO_CHARACTER = re.compile("[\ud800-\udfff\ufffd]")


class LogprobsMode(StrEnum):
    PROCESSED_LOGPROBS = "processed_logprobs"
    PROCESSED_LOGITS = "processed_logits"
    SCALED_LOGPROBS = "scaled_logprobs"
    RAW_LOGPROBS = "raw_logprobs"
    RAW_LOGITS = "raw_logits"


# Called once a sequence, with `tokenizer` and `seed` if it names them.
ProcessorFactory = Callable[..., Any]


class GrammarMatcher(Protocol):
    """One sequence's place in a grammar. Each method may raise SteeringFault."""

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        """Overwrites `mask`: bit t % 32 of word t // 32 is set if token t may come next."""

    def accept(self, token_id: int) -> None: ...

    def fitting(self, text: bytes) -> int:
        """How many bytes of `text` may come next. This and the next are only for a healed prompt's first token."""

    def accept_text(self, text: bytes) -> None:
        """As `accept`, for a part of a token."""


@runtime_checkable
class Grammar(Protocol):
    def start(self) -> GrammarMatcher: ...


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Raises InvalidRequest for a value of the wrong type or range. `docs/sampling.md` gives the stages' order."""

    n: int = 1
    max_tokens: int | None = 16  # None is the rest of the context.
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[Sequence[int]] = ()  # Runs of token ids; the last id of each is masked after the others.
    banned_text: Sequence[str] = ()  # The output's text never holds one, in any letter case.
    textless_token_ids: Sequence[int] | None = None  # They add nothing to that text. None is the special tokens.
    grammar: Grammar | None = None
    logits_processors: Sequence[ProcessorFactory] = ()
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    logprobs: int | None = None  # Alternatives beside the chosen token. None is off; ALL_LOGPROBS is the vocabulary.
    logprobs_mode: LogprobsMode = LogprobsMode.PROCESSED_LOGPROBS
    logprob_token_ids: Sequence[int] | None = None  # Reported in place of the top alternatives.
    logprobs_detail: bool = False
    sampling_mask: bool = False  # Report the ids that could have been drawn.

    prompt_logprobs: int | None = None  # As `logprobs`, for the prompt's tokens; raw but for `prompt_temperature`.
    prompt_logprobs_from: int = 1  # The first scored position.
    prompt_temperature: float = 1.0

    def __post_init__(self) -> None:
        # A wrong type would otherwise fail inside a step, and take the other requests with it.
        for name, (convert, for_none) in _CONVERSIONS.items():
            value = for_none if (given := getattr(self, name)) is None else given
            object.__setattr__(self, name, None if value is None else convert(name, value))
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise InvalidRequest(f"{name} must be {bounds}, got {value}.", name)
        for token, bias in self.logit_bias.items():
            if not -100 <= bias <= 100:
                raise InvalidRequest(f"logit_bias for token {token} must be between -100 and 100.", "logit_bias")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InvalidRequest("max_tokens must be at least 1 unless the prompt is scored.", "max_tokens")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest(f"min_tokens must not exceed max_tokens ({self.max_tokens}).", "min_tokens")
        if self.allowed_token_ids is not None and len(self.allowed_token_ids) == 0:
            raise InvalidRequest("allowed_token_ids must not be empty.", "allowed_token_ids")
        if any(len(word) == 0 for word in self.bad_words):
            raise InvalidRequest("Each of bad_words must have at least one token.", "bad_words")
        if not all(map(fold, self.banned_text)):
            raise InvalidRequest("banned_text has an empty string, which every reply holds.", "banned_text")
        if _NO_CHARACTER.search("".join(self.banned_text)):
            message = (
                "banned_text cannot have U+FFFD or a lone surrogate: no mask keeps a character from being cut off."
            )
            raise InvalidRequest(message, "banned_text")
        if self.grammar is not None and self.ignore_eos:
            raise InvalidRequest("ignore_eos cannot be honoured under a grammar, which ends the reply.", "ignore_eos")
        for name in ("logprob_token_ids", "logprobs_detail", "sampling_mask"):
            if getattr(self, name) and self.logprobs is None:
                raise InvalidRequest(f"{name} needs logprobs to be on.", name)

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def check_token_ids(self, vocab_size: int) -> None:
        """Refuses an id that the model has no logit for."""
        named = {
            "logit_bias": self.logit_bias,
            "stop_token_ids": self.stop_token_ids,
            "allowed_token_ids": self.allowed_token_ids or (),
            "logprob_token_ids": self.logprob_token_ids or (),
            "bad_words": [token for word in self.bad_words for token in word],
        }
        for name, ids in named.items():
            check_ids(ids, vocab_size, name)


def _mode(name: str, value: Any) -> LogprobsMode:
    try:
        return LogprobsMode(value)
    except ValueError:
        raise conversions.refusal(name, f"one of {', '.join(LogprobsMode)}", value) from None


def _grammar(name: str, value: Any) -> Grammar:
    if not isinstance(value, Grammar):
        raise conversions.refusal(name, "a compiled grammar", value)
    return value


_CONVERSION_BY_TYPE: dict[str, Callable[[str, Any], object]] = {
    "int": conversions.integer,
    "float": conversions.number,
    "bool": conversions.boolean,
    "Sequence[int]": conversions.token_ids,
    "Sequence[str]": conversions.texts,
    "Sequence[Sequence[int]]": conversions.token_runs,
    "Mapping[int, float]": conversions.numbers_by_id,
    "Sequence[ProcessorFactory]": conversions.callables,
    "LogprobsMode": _mode,
    "Grammar": _grammar,
}
# Each field's conversion, and what None stands for: the default, unless None is a value of its own.
_CONVERSIONS = {
    each.name: (
        _CONVERSION_BY_TYPE[str(each.type).removesuffix(" | None")],
        None if str(each.type).endswith(" | None") else {} if each.default is MISSING else each.default,
    )
    for each in fields(SamplingParams)
}
_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, math.inf),
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    # Wide enough for any use, and narrow enough that no logit overflows fp32.
    "repetition_penalty": (1e-6, 1e6),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "temperature": (0, 2),
    "min_p": (0, 1),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "seed": (-(2**63), 2**63 - 1),
    "logprobs": (ALL_LOGPROBS, math.inf),
    "prompt_logprobs": (ALL_LOGPROBS, math.inf),
    "prompt_logprobs_from": (1, math.inf),
    "prompt_temperature": (GREEDY_BELOW, 2),
}
