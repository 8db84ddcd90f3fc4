"""From requests to sequences. Every check is made here, since a fault inside a step would take the others with it."""

from collections.abc import Sequence as Items
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.pooling import Pooling
from trueodds.engine.checkpoint.token_bytes import read_token_bytes
from trueodds.engine.heap import uncollected
from trueodds.engine.models.protocol import Sizes
from trueodds.engine.models.tuned.adapters import AdapterSlots
from trueodds.engine.offload import give_way
from trueodds.engine.request import Request, spare_seeds
from trueodds.engine.scheduling.pooled import PooledSequence
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.sampling.banned import Bans
from trueodds.sampling.conversions import token_ids
from trueodds.sampling.errors import InvalidRequest, SteeringFault, check_ids
from trueodds.sampling.healing import Opening, Overlap
from trueodds.sampling.noise import stream_key
from trueodds.sampling.params import SamplingParams
from trueodds.sampling.processors.chain import ProcessorChain
from trueodds.sampling.steering import Masks, Steering
from trueodds.sampling.token_texts import TokenTexts

_UNHEALED = Opening((), b"")


class Intake:
    """Safe from any thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Sizes,
        context: int,
        adapters: AdapterSlots[Any, Any] | None,
        seed: int | None,
    ) -> None:
        self._spare_seed = spare_seeds(seed, "tokens")
        self._checkpoint, self._context, self._adapters = checkpoint, context, adapters
        self._vocab_size, self._one_step = model.vocab_size, model.cache_shape.one_step

    def sequences(self, requests: Items[Request]) -> list[Sequence]:
        """Numbered in turn. Raises InvalidRequest."""
        pooling = self._checkpoint.pooling
        if any(request.pools != (pooling is not None) for request in requests):
            raise InvalidRequest(
                f"This model's task is {self._checkpoint.task}: call {'pool' if pooling else 'generate'}."
            )
        if pooling is None:
            return self._choices(requests)
        return [self._pooled(index, self._checked(request, ()), pooling) for index, request in enumerate(requests)]

    def _choices(self, requests: Items[Request]) -> list[Sequence]:
        sequences: list[Sequence] = []
        shared: dict[int, tuple[Masks, frozenset[int]]] = {}  # Thousands of prompts may have the same params.
        overlap_of = cache(self._overlap)
        for request in requests:
            params = request.params
            openings = request.openings or [_UNHEALED] * params.n
            checked = {stem: self._checked(request, stem) for stem in dict.fromkeys(it.stem for it in openings)}
            if id(params) not in shared:
                shared[id(params)] = self._masks_and_stops(params)
            masks, stop_ids = shared[id(params)]
            seed = self._spare_seed() if params.seed is None else params.seed
            for choice, (stem, overlap) in enumerate(openings):
                give_way()
                steering = Steering(masks, self._processors(params, seed, choice), overlap_of(masks, overlap))
                limits, key = (self._context, self._vocab_size), stream_key(seed, choice)
                sequences.append(Sequence(len(sequences), checked[stem], steering, key, stop_ids, *limits))
        return sequences

    def _pooled(self, index: int, request: Request, pooling: Pooling) -> PooledSequence:
        give_way()
        tokens, first = request.tokens, request.pooled_from or 0
        kinds = getattr(self._checkpoint.config, "type_vocab_size", 0)
        types = token_ids("token_types", request.token_types) if kinds else ()
        if types and not (len(types) == len(tokens) and 0 <= min(types) <= max(types) < kinds):
            raise InvalidRequest(f"token_types must have one for each token, from 0 to {kinds - 1}.", "token_types")
        if first >= len(tokens):
            raise InvalidRequest("The input has no tokens after its prompt.", "prompt")
        request = replace(request, token_types=types)
        return PooledSequence(
            index, request, self._unsteered, pooling.positions(tokens, first), one_step=self._one_step
        )

    @cached_property
    def _unsteered(self) -> Steering:
        return Steering(Masks(SamplingParams(), self._vocab_size, ()))

    def _checked(self, request: Request, stem: tuple[int, ...]) -> Request:
        """With its tokens and the `stem` copied as a list of plain ints."""
        prompt, limit = uncollected([*token_ids("prompt", request.tokens), *stem]), self._context
        if len(prompt) == 0:
            raise InvalidRequest("The prompt is empty: it has no tokens.", "prompt")
        if len(prompt) + (request.params.max_tokens != 0) > limit:
            raise InvalidRequest(
                f"This model's maximum context length is {limit} tokens. However, the prompt has {len(prompt)} tokens"
                + (", which leaves none for the reply." if len(prompt) == limit else "."),
                "prompt",
                "context_length_exceeded",
            )
        check_ids((min(prompt), max(prompt)), self._vocab_size, "prompt")
        if (ids := request.endings) is not None and not (len(ids) and 0 <= ids.min() <= ids.max() < self._vocab_size):
            raise InvalidRequest(f"endings must hold at least one id, from 0 to {self._vocab_size - 1}.", "prompt")
        if request.adapter is not None and not (self._adapters and self._adapters.holds(request.adapter)):
            raise InvalidRequest("adapter must come from this engine's load_adapter.", "adapter")
        return replace(request, tokens=prompt)

    def _masks_and_stops(self, params: SamplingParams) -> tuple[Masks, frozenset[int]]:
        params.check_token_ids(self._vocab_size)
        endings = self._checkpoint.eos_token_ids
        stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else endings)
        ban = self._bans.of(params.banned_text, params.textless_token_ids) if params.banned_text else None
        return Masks(params, self._vocab_size, endings, self._checkpoint.token_limit, ban), stop_ids

    def _overlap(self, masks: Masks, overlap: bytes) -> Overlap | None:
        try:
            return Overlap(overlap, self._token_texts, masks.ban, masks.params.grammar, give_way) if overlap else None
        except SteeringFault as fault:
            raise InvalidRequest(str(fault), "token_healing") from None

    @cached_property
    def _bans(self) -> Bans:
        """Made at first need, as is the next."""
        return Bans(self._token_texts)

    @cached_property
    def _token_texts(self) -> TokenTexts:
        if (backend := getattr(self._checkpoint.tokenizer, "backend_tokenizer", None)) is None:
            raise InvalidRequest("banned_text needs a model with a tokenizer.json.", "banned_text")
        bytes_of, special_id_of, _ = read_token_bytes(backend, self._vocab_size)
        return TokenTexts(bytes_of[: self._vocab_size], special_id_of.values())

    def _processors(self, params: SamplingParams, seed: int, choice: int) -> ProcessorChain | None:
        if not params.logits_processors:
            return None
        # A greedy request repeats without a seed, so its processors must too.
        seed = 0 if params.greedy and params.seed is None else seed
        return ProcessorChain(params.logits_processors, self._checkpoint.tokenizer, seed, choice)
