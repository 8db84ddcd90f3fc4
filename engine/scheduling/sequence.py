"""One choice of one prompt, from its arrival to its last event. Only the scheduler changes it."""

from collections.abc import Sequence as Items
from typing import cast

from trueodds.engine.events import FIRST_WEIGHTS, FinishReason, TokenEvent
from trueodds.engine.request import Request
from trueodds.engine.scheduling.prefix_cache import BlockTable
from trueodds.engine.scheduling.scores import PromptScores
from trueodds.sampling.errors import SteeringFault
from trueodds.sampling.params import ALL_LOGPROBS
from trueodds.sampling.results import Sample, TokenLogprobs
from trueodds.sampling.steering import Steering

NO_ROW = -1


class Sequence:
    pooled = range(0)  # The positions whose hidden states make its vector, if it ends with one.
    after_outputs = 0  # The last tokens of its chunk, whose own hidden states are not wanted.

    def __init__(
        self,
        index: int,
        request: Request,
        steering: Steering,
        noise_key: tuple[int, int],
        stop_ids: frozenset[int],
        max_model_len: int,
        vocab_size: int,
    ) -> None:
        self.index = self.id = index  # Within its request; and among all, for whoever reads several requests' events.
        self.request = request
        self.params = params = request.params
        self.steering = steering
        self.noise_key = noise_key
        self.tokens = cast(list[int], request.tokens)  # The prompt's choices share one list until they draw.
        self.prompt_len = len(self.tokens)
        wanted = max_model_len if params.max_tokens is None else params.max_tokens
        self.max_length = min(self.prompt_len + wanted, max_model_len)
        asked = params.prompt_logprobs or 0
        self._score_alternatives = vocab_size if asked == ALL_LOGPROBS else min(asked, vocab_size)
        self.stop_ids = stop_ids

        self.row = NO_ROW
        self.block_table = BlockTable(request.cache_root)
        self.weight_version = FIRST_WEIGHTS  # As of its admission.
        self.scores: PromptScores | None = None  # Until its first event.
        self.scheduled_length = 0  # Its length once the events that are scheduled have been read.
        self.decoding = False  # It has a row, and its next event takes one token.
        self.steady = False  # `SteadyRows` decodes it, and `tokens` lags until it leaves them.
        self.admission = 0  # The number of its latest, among the engine's.
        self.counted = 0  # Prompt tokens in the statistics so far, so that preemption counts none twice.
        self.cached_tokens = 0
        self.finished = False
        self.restart_scores()

    def restart_scores(self) -> None:
        params = self.params
        if params.prompt_logprobs is not None and not self.generated:
            settings = self._score_alternatives, params.prompt_temperature, self.request.endings
            self.scores = PromptScores(self.request.first_scored, *settings)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def generates(self) -> bool:
        return self.max_length > self.prompt_len

    @property
    def next_scored(self) -> int | None:
        """The prompt position whose score is to be scheduled next."""
        return self.scores.next if self.scores is not None and self.scores.next < self.prompt_len else None

    @property
    def input_length(self) -> int:
        """How many tokens need KV before its next event. A last token that is only scored needs none."""
        return max(len(self.tokens), self.scheduled_length) if self.generates else self.prompt_len - 1

    @property
    def least_chunk(self) -> int:
        """The fewest tokens with which it can go on."""
        return 1

    @property
    def missing_output(self) -> int | None:
        """The position whose hidden state it needs next, to score or to draw from, if the cache lacks that."""
        scored = self.next_scored
        position = (scored or self.input_length) - 1
        return position if (scored or self.generates) and not self.block_table.has_output(position) else None

    @property
    def fully_scheduled(self) -> bool:
        return self.scheduled_length >= self.max_length

    def accept(self, sample: Sample | SteeringFault | None) -> TokenEvent:
        """Takes the outcome of its next draw; or None, if it only scores its prompt."""
        try:
            scores, self.scores = self.scores, None
            event = self._event(None if scores is None else scores.read(), sample)
        except SteeringFault as fault:
            event = TokenEvent(self.index, None, None, "error", str(fault), None, self.cached_tokens)
        self.finished = event.finish_reason is not None
        return event

    def _event(self, scores: Items[TokenLogprobs] | None, sample: Sample | SteeringFault | None) -> TokenEvent:
        if sample is None:
            return TokenEvent(self.index, None, None, "length", None, scores, self.cached_tokens, self.weight_version)
        if isinstance(sample, SteeringFault):
            raise sample
        if sample.fault:
            raise SteeringFault(self.steering.explain(sample.fault))
        self.steering.accept(sample.token_id)
        if not self.generated:
            self.tokens = self.tokens.copy()
        self.tokens.append(sample.token_id)
        full = len(self.tokens) >= self.max_length
        reason: FinishReason | None = "stop" if sample.token_id in self.stop_ids else "length" if full else None
        return TokenEvent(
            self.index, sample.token_id, sample.logprobs, reason, None, scores, self.cached_tokens, self.weight_version
        )
