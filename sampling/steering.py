"""What one sequence brings to stages 4 and 5: its masks, its place in a grammar, and its processors."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trueodds.sampling.bitmask import bitmask, mask_words
from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.params import GrammarMatcher, SamplingParams
from trueodds.sampling.results import NO_TOKEN_LEFT


class Processors(Protocol):
    """Stage 5, as `ProcessorChain` runs it. Its tensors are untyped here, since scheduling needs no torch."""

    def run(self, tokens: Sequence[int], logits: Any) -> Any: ...

    def explain(self, fault: int) -> str: ...


class Steering:
    """It outlives a preemption. For each generated token: call `mask`, run the `processors`, then call `accept`."""

    def __init__(
        self,
        params: SamplingParams,
        vocab_size: int,
        eos_token_ids: Collection[int],
        token_limit: int | None = None,
        processors: Processors | None = None,
    ) -> None:
        """Raises InvalidRequest if the masks can leave no token."""
        self._params = params
        self._vocab_size = vocab_size
        # A checkpoint may name an end-of-sequence id that it has no logit for.
        self._endings = [token for token in (*eos_token_ids, *params.stop_token_ids) if 0 <= token < vocab_size]
        self._refuse_dead_end(min(token_limit or vocab_size, vocab_size))
        self.processors = processors
        # Whether the next draw must wait for the last token to reach the host.
        self.needs_tokens = (
            bool(params.logits_processors)
            or params.grammar is not None
            or any(len(word) > 1 for word in params.bad_words)
        )
        self._masked = bool(params.allowed_token_ids or params.bad_words or params.grammar is not None)

    def mask(self, tokens: Sequence[int], prompt_len: int, generated: int) -> NDArray[np.int32] | None:
        """The ids that may follow `generated` output tokens, or None for all. Callers must not change it.

        `tokens` is the prompt and the output; it may lag unless `needs_tokens`. May raise SteeringFault.
        """
        too_short = generated < self._params.min_tokens
        if not (self._masked or too_short):
            return None
        mask = self._standing_mask
        if completing := self._completing_bad_words(tokens, prompt_len):
            mask = mask & ~bitmask(completing, self._vocab_size)
        if self._matcher is not None:
            grammatical = np.empty_like(mask)
            self._matcher.fill_mask(grammatical)
            mask = mask & grammatical
        if too_short:
            unfinished = mask & self._no_ending_mask
            if self._matcher is None or unfinished.any():  # A grammar that can only end outranks min_tokens.
                return unfinished
        return mask

    def accept(self, token_id: int) -> None:
        """May raise SteeringFault."""
        if self._matcher is not None:
            self._matcher.accept(token_id)

    def explain(self, fault: int) -> str:
        """The message for a `Sample.fault` of this sequence."""
        if fault > 0 and self.processors is not None:
            return self.processors.explain(fault)
        if fault == NO_TOKEN_LEFT:
            return "No token is left to draw: allowed_token_ids, bad_words, min_tokens and the grammar mask them all."
        return "The logits hold NaN or infinity, so no token can be drawn."

    def _refuse_dead_end(self, token_limit: int) -> None:
        params = self._params
        allowed = params.allowed_token_ids or range(token_limit)
        field = "allowed_token_ids" if params.allowed_token_ids else "bad_words"
        banned = {word[0] for word in params.bad_words if len(word) == 1}

        def leaves_none(masked: Collection[int]) -> bool:
            return all(token in masked or token >= token_limit for token in allowed)

        if leaves_none(()):
            raise InvalidRequest(f"allowed_token_ids has only padding: the tokenizer ends at {token_limit - 1}.", field)
        if leaves_none(banned):
            raise InvalidRequest("bad_words bans every allowed token.", field)
        if params.min_tokens and params.grammar is None and leaves_none({*banned, *self._endings}):
            raise InvalidRequest("min_tokens cannot be met: every allowed token ends the reply.", "min_tokens")

    def _completing_bad_words(self, tokens: Sequence[int], prompt_len: int) -> list[int]:
        """The ids that would complete a bad word which began in the output."""
        return [
            token
            for length, last_ids in self._bad_word_ends.items()
            if length <= len(tokens) - prompt_len
            for token in last_ids.get(tuple(tokens[-length:]), ())
        ]

    # What follows is made at the first draw, so that a waiting sequence holds none of it.

    @cached_property
    def _matcher(self) -> GrammarMatcher | None:
        return None if self._params.grammar is None else self._params.grammar.start()

    @cached_property
    def _standing_mask(self) -> NDArray[np.int32]:
        allowed, size = self._params.allowed_token_ids, self._vocab_size
        mask = np.full(mask_words(size), -1, np.int32) if allowed is None else bitmask(allowed, size)
        return mask & ~bitmask([word[0] for word in self._params.bad_words if len(word) == 1], size)

    @cached_property
    def _no_ending_mask(self) -> NDArray[np.int32]:
        return bitmask(np.delete(np.arange(self._vocab_size), self._endings), self._vocab_size)

    @cached_property
    def _bad_word_ends(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The last ids of the longer bad words, by the length and then the ids of what comes before."""
        ends: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for *start, last in self._params.bad_words:
            if start:
                ends[len(start)][tuple(start)].append(last)
        return ends
