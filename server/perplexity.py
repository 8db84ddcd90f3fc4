"""A model's odds of a text that may be longer than its context, a window at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from trueodds.engine import Engine, SamplingParams, StartupError, TokenLogprobs
from trueodds.server.text.prompts import Prompts
from trueodds.server.text.vocabulary import Vocabulary

# The windows that go to the engine together fill so many steps, so that few steps are part empty.
_STEPS_AT_ONCE = 8


class Window(NamedTuple):
    tokens: list[int]
    first: int  # The first of them to be scored. Those before it are context only.


@dataclass(frozen=True)
class Windows:
    """A text's tokens, cut so that each is scored once. The very first is not, unless a BOS token comes before it."""

    opening: list[int]  # What each window begins with.
    tokens: list[int]
    context: int
    stride: int | None = None  # None is the widest.

    def __iter__(self) -> Iterator[Window]:
        room, done = self.context - len(self.opening), int(not self.opening)
        for start in range(0, len(self.tokens), self.stride or self.widest_stride):
            if done >= len(self.tokens):
                return
            yield Window(self.opening + self.tokens[start : start + room], len(self.opening) + done - start)
            done = start + room

    @property
    def widest_stride(self) -> int:
        """Without BOS, a window begins with the last token of the one before."""
        return self.context - max(1, len(self.opening))

    @property
    def scored(self) -> int:
        return max(0, len(self.tokens) - (not self.opening))


class Cutter:
    """Cuts texts into windows, with a model's tokenizer."""

    def __init__(self, engine: Engine, context: int, stride: int | None, bos: Literal["auto", "on", "off"]) -> None:
        """Raises StartupError."""
        self._prompts = prompts = Prompts(engine.checkpoint.require_tokenizer(), context)
        self._vocabulary = Vocabulary(prompts.backend, engine.vocab_size)
        self._opening = [] if bos == "off" else prompts.text("", must_fit=False)
        if bos == "on" and not self._opening:
            # A model without BOS saw each document begin after the end of another.
            named = prompts.tokenizer.bos_token_id, prompts.tokenizer.eos_token_id
            self._opening = [token for token in named if token is not None][:1]
            if not self._opening:
                raise StartupError("--bos on needs a tokenizer with a BOS or an EOS token, and this one names neither.")
        self.bos = self._vocabulary.decode(self._opening) or None
        self.context, self.stride = context, stride or context // 2
        if self.stride > (widest := Windows(self._opening, [], context).widest_stride):
            raise StartupError(
                f"--stride can be at most {widest} in a window of {context}, since a scored token needs one before it."
            )

    def cut(self, text: str) -> tuple[Windows, int]:
        """With the number of bytes that its scored tokens stand for."""
        tokens = self._prompts.text(text, add_special_tokens=False, must_fit=False)
        windows, size = Windows(self._opening, tokens, self.context, self.stride), len(text.encode())
        if not windows.scored:
            return windows, 0
        unscored = tokens[: len(tokens) - windows.scored]
        count = partial(self._vocabulary.text_bytes, param="text")
        # Some tokenizers add no space to a text that begins with one.
        added = self._vocabulary.added_space(unscored) and (not text.startswith(" ") or count(tokens) > size)
        return windows, size - count(unscored) + added


@dataclass
class Likelihood:
    """Of the scored part of a text, or of several."""

    tokens: int = 0
    bytes: int = 0  # In UTF-8.
    logprob: float = 0

    def __add__(self, other: "Likelihood") -> "Likelihood":
        return Likelihood(self.tokens + other.tokens, self.bytes + other.bytes, self.logprob + other.logprob)

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(-self.logprob / self.tokens)) if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return -self.logprob / math.log(2) / self.bytes if self.bytes else math.nan


def score(engine: Engine, windows: Sequence[Window], alternatives: int = 0) -> list[Sequence[TokenLogprobs]]:
    """For each window, the odds of its scored tokens. Raises StartupError."""
    params = [
        SamplingParams(max_tokens=0, prompt_logprobs=alternatives, prompt_logprobs_from=it.first) for it in windows
    ]
    scores = []
    for (tokens, first), done in zip(windows, engine.generate([it.tokens for it in windows], params), strict=True):
        if done.prompt_logprobs is None or done.error or len(done.prompt_logprobs) != len(tokens) - first:
            raise StartupError(f"{engine.config.model} could not score the text: {done.error}")
        scores.append(done.prompt_logprobs)
    return scores


def likelihoods(
    engine: Engine, texts: Iterable[tuple[Windows, int]], advance: Callable[[int], object]
) -> Iterator[Likelihood]:
    """One for each text, which comes with its scored bytes. `advance` is told of the tokens that have been scored."""
    waiting: list[tuple[Window, Likelihood]] = []
    whole: list[Likelihood] = []  # Of the texts whose last window is waiting, or has been scored.
    load = 0

    def run() -> Iterator[Likelihood]:
        for (_, own), odds in zip(waiting, score(engine, [window for window, _ in waiting]), strict=True):
            own.logprob += math.fsum(each.logprob for each in odds)
            advance(len(odds))
        yield from whole

    for windows, size in texts:
        own = Likelihood(windows.scored, size)
        for window in windows:
            waiting.append((window, own))
            if (load := load + len(window.tokens)) >= _STEPS_AT_ONCE * engine.plan.max_num_batched_tokens:
                yield from run()
                waiting, whole, load = [], [], 0
        whole.append(own)
    yield from run()
