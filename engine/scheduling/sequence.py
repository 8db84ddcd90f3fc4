"""One choice of one prompt, from its arrival to its last event."""

from collections.abc import Sequence as Items

from trueodds.engine.events import FinishReason, TokenEvent
from trueodds.engine.scheduling.prefix_cache import BlockTable, Score
from trueodds.sampling.errors import SteeringFault
from trueodds.sampling.params import ALL_LOGPROBS, SamplingParams
from trueodds.sampling.results import Sample, TokenLogprobs
from trueodds.sampling.steering import Steering

NO_ROW = -1


class Sequence:
    def __init__(
        self,
        index: int,
        prompt: Items[int],
        params: SamplingParams,
        *,
        steering: Steering,
        noise_key: tuple[int, int],
        stop_ids: frozenset[int],
        max_model_len: int,
        vocab_size: int,
        cache_salt: str,
    ) -> None:
        self.index = index
        self.params = params
        self.steering = steering
        self.noise_key = noise_key
        self.tokens = list(prompt)
        self.prompt_len = len(prompt)
        wanted = max_model_len if params.max_tokens is None else params.max_tokens
        self.max_length = min(self.prompt_len + wanted, max_model_len)
        asked = params.prompt_logprobs or 0
        self.score_alternatives = vocab_size if asked == ALL_LOGPROBS else min(asked, vocab_size)
        self._stop_ids = stop_ids

        self.row = NO_ROW
        self.block_table = BlockTable(cache_salt)
        self.scores: list[Score] = []
        self.in_flight = 0  # Steps that were planned to end in an event of this sequence, and are not read yet.
        self.reached = 0  # Prompt tokens computed or found so far; preemption does not set it back.
        self.cached_tokens = 0
        self.fault: str | None = None  # Reported in place of the next token.
        self.finished = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def generates(self) -> bool:
        return self.max_length > self.prompt_len

    @property
    def next_scored(self) -> int | None:
        """The prompt position whose score is to be planned next."""
        if self.params.prompt_logprobs is None or self.generated:
            return None
        position = self.params.prompt_logprobs_from + len(self.scores)
        return position if position < self.prompt_len else None

    @property
    def input_length(self) -> int:
        """How many tokens need KV before its next event. A last token that is only scored needs none."""
        return len(self.tokens) + self.in_flight if self.generates else self.prompt_len - 1

    @property
    def fully_planned(self) -> bool:
        return self.in_flight > 0 and len(self.tokens) + self.in_flight >= self.max_length

    def accept(self, sample: Sample | None) -> TokenEvent:
        """Takes the next token; or none, if the sequence only scores its prompt."""
        prompt_logprobs = self._take_prompt_logprobs()
        if sample is not None and self.fault is None:
            self._append(sample)
        reason: FinishReason | None = None
        if self.fault is not None:
            sample, prompt_logprobs, reason = None, None, "error"
        elif sample is not None and sample.token_id in self._stop_ids:
            reason = "stop"
        elif len(self.tokens) >= self.max_length:
            reason = "length"
        self.finished = reason is not None
        token_id, logprobs = (None, None) if sample is None else (sample.token_id, sample.logprobs)
        return TokenEvent(self.index, token_id, logprobs, reason, self.fault, prompt_logprobs, self.cached_tokens)

    def _append(self, sample: Sample) -> None:
        if sample.fault:
            self.fault = self.steering.explain(sample.fault)
            return
        try:
            self.steering.accept(sample.token_id)
        except SteeringFault as fault:
            self.fault = str(fault)
        else:
            self.tokens.append(sample.token_id)

    def _take_prompt_logprobs(self) -> list[TokenLogprobs] | None:
        if self.params.prompt_logprobs is None or self.generated:
            return None
        scores, self.scores = self.scores, []
        found = []
        for score in scores:
            if score.result is None or score.result.fault or score.result.logprobs is None:
                self.fault = "The model's logits for the prompt are not finite."
                return None
            found.append(score.result.logprobs.narrowed(self.score_alternatives))
        return found


Emitted = list[tuple[Sequence, TokenEvent]]
