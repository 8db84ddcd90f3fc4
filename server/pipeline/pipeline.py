"""The way from a job to its running choices: limits, tokens, grammar, engine."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import cached_property, partial
from typing import NamedTuple

from pydantic_core import to_json

from trueodds import server
from trueodds.engine import ALL_LOGPROBS, AsyncEngine, Engine, InvalidRequest, Overloaded
from trueodds.engine.fingerprint import fingerprint, source_digest
from trueodds.engine.generation import Observer
from trueodds.engine.host import free_memory
from trueodds.engine.offload import give_way, offload
from trueodds.engine.process.parent import EngineProcess
from trueodds.engine.request import Request, spare_seeds, version_under
from trueodds.sampling.banned import BYTES_PER_CHARACTER
from trueodds.server.config import ServerConfig, as_flags
from trueodds.server.pipeline.budget import DEFAULT_CAPACITY, Budget, Hold
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.catalog import Catalog
from trueodds.server.pipeline.choices import Choices
from trueodds.server.pipeline.defaults import model_defaults
from trueodds.server.pipeline.footprint import Footprint
from trueodds.server.pipeline.healer import Healer, OpenEnd, open_end
from trueodds.server.pipeline.inputs import Framing
from trueodds.server.pipeline.job import Job
from trueodds.server.pipeline.origin import Origin
from trueodds.server.pipeline.params import ParamsBuilder, check_counts, text_rules
from trueodds.server.pipeline.processors import ProcessorRegistry
from trueodds.server.pipeline.records import Healing, TextRules
from trueodds.server.pipeline.store import ResponseStore
from trueodds.server.structured.shape import ReplyShape
from trueodds.server.structured.shaper import Shaper
from trueodds.server.structured.templates.renderer import Renderer
from trueodds.server.text.covers import Covers
from trueodds.server.text.prompts import Conversation, Prompt, Prompts, Text
from trueodds.server.text.vocabulary import Vocabulary

# A bad word is tokenized four times, so it is as much work as so many bytes of text.
_BAD_WORD_SIZE = 64
_OPEN_END_SIZE = 8192  # Likewise for a healed prompt, whose end is tokenized with hundreds of sequels.
_OPENING_BYTES = 4096  # With its stem's scores, and without its mask.
_ARGUMENT_BYTES = 128  # Each choice's processors have their own copy of every list and object in their arguments.
_MATCHER_BYTES = 10  # For each byte of a grammar, in each choice that runs.
_OFFSET_BYTES, _ECHOED_BYTES = 40, 4  # For a token, and for a byte of text.
_LEAST_BUDGET = 64 * 2**20
_FIRST_TOKEN_STAYS = "token_healing cannot change a prompt's first token. Put a special token such as BOS before it."


class Tokenized(NamedTuple):
    token_ids: list[int]
    echoed: str  # What the text of its choices begins with.
    offsets: list[int]  # Where each token begins in that, if logprobs show the prompt.

    def ids_under(self, healing: Healing | None) -> list[int]:
        """Those that a choice's tokens follow."""
        return self.token_ids if healing is None else [*self.token_ids[: healing.kept], *healing.opening.stem]


class Run(NamedTuple):
    """A job that the engine has accepted. Whoever has it must close its choices."""

    job: Job
    prompts: list[Tokenized]
    shape: ReplyShape
    choices: Choices
    origin: Origin


class Pipeline:
    def __init__(
        self,
        engine: Engine | EngineProcess,
        config: ServerConfig,
        registry: ProcessorRegistry,
        observer: Observer | None = None,
    ) -> None:
        checkpoint, limits, eos_ids = engine.checkpoint, config.limits, engine.checkpoint.eos_token_ids
        self.config, self.registry, self.plan = config, registry, engine.plan
        queues = {"max_waiting": limits.max_waiting_sequences, "max_unread_tokens": limits.max_unread_tokens}
        self.engine = AsyncEngine(engine, **queues, observer=observer, step_timeout=config.step_timeout)
        template = config.chat_template, config.trust_special_tokens, config.template_date
        self.prompts = Prompts(checkpoint.require_tokenizer(), engine.plan.max_model_len, *template)
        self.task, pooling = checkpoint.task, checkpoint.pooling
        self.framing = Framing(self.prompts, pooling, config.chat_template is not None) if pooling else None
        self.vocabulary = Vocabulary(self.prompts.backend, engine.vocab_size)
        self.defaults = model_defaults(checkpoint.generation_config) if config.generation_config == "auto" else {}
        self.responses = ResponseStore(limits.max_stored_response_bytes)
        self.catalog = Catalog(self.engine, config)
        self._fingerprint = _fingerprint(engine, config, registry)
        self._spare_seed = spare_seeds(engine.config.seed, "openings")
        self._renderer = Renderer(self.prompts)
        self.conventions = self._renderer.conventions
        self._shaper = Shaper(self.conventions, self.prompts, self.vocabulary, eos_ids, limits)
        self.apart_bytes = 0  # What the engine holds in a process of its own.
        if isinstance(engine, EngineProcess):
            engine.share(*self._shaper.vocabulary_parts)
            self.apart_bytes = engine.resident_bytes
        self._params = ParamsBuilder(config, self.defaults, self.prompts, registry, self.vocabulary, eos_ids)
        own_limit = (limit := engine.config.cpu_memory) and limit - self.apart_bytes
        spare = free_memory(own_limit) - engine.plan.host_bytes - limits.max_stored_response_bytes
        self.budget = Budget(limits, max(_LEAST_BUDGET, min(DEFAULT_CAPACITY, spare * 3 // 4)))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with closing(self._shaper.grammars):
            async with self.engine:
                yield

    async def start(self, job: Job, caller: Caller) -> Run:
        """Makes every check, so a stream's headers may follow."""
        check_counts(self.config.limits, job)
        caller.hold.take(sum(map(len, job.banned_text)) * BYTES_PER_CHARACTER)
        ids = await offload(caller.size, lambda: [self._ids_of(job, prompt) for prompt in job.prompts])
        shaped = await self._shaper.shape(job.demand, job.prompts[0], ids[0], caller.size)
        size = caller.size + _BAD_WORD_SIZE * len(job.bad_words)
        params = await offload(size, lambda: caller.seeded(self._params.build(job, ids, shaped)))
        prompts = await self._echoed(job, ids, caller) if job.echo else [Tokenized(own, "", []) for own in ids]
        if job.processors:
            arguments = await offload(caller.size, lambda: to_json(job.processors).count(b","))
            caller.hold.take(len(ids) * params.n * arguments * _ARGUMENT_BYTES)
        caller.hold.take(min(len(ids) * params.n, self.plan.max_num_seqs) * shaped.grammar_bytes * _MATCHER_BYTES)
        salt, rules = caller.salt(job.cache_salt), text_rules(job, params, self.vocabulary, shaped.shape)
        requests = [caller.request(tokens, params, salt) for tokens in ids]
        requests, healings = await self._healed(requests, caller) if job.token_healing else (requests, [])
        choices = await self.submit(requests, rules, caller.hold, healings)
        choices.usage.prompt_tokens = sum(map(len, ids))  # As they were sent, however they are healed.
        caller.usage, caller.relaxed = choices.usage, shaped.relaxed
        return Run(job, prompts, shaped.shape, choices, self.origin(caller))

    async def submit(
        self, requests: list[Request], rules: TextRules, hold: Hold, healings: Sequence[Healing] = ()
    ) -> Choices:
        """The one way into the engine."""
        footprint = Footprint(hold, requests, self.plan.max_num_seqs, self.plan.max_model_len)
        try:
            generation = await self.engine.submit_requests(requests)
        except Overloaded:
            footprint.cancel()  # The caller may try again.
            raise
        except InvalidRequest as refusal:
            raise InvalidRequest(as_flags(str(refusal)), refusal.param, refusal.code) from None
        hold.begun = True
        return Choices(
            self.engine, generation, requests, self.vocabulary, rules, footprint, self.config.limits, healings
        )

    def token_ids(self, prompt: Prompt, *, must_fit: bool = True, closed: bool = False) -> list[int]:
        """`closed` is for a prompt that nothing follows. Call it through `offload`."""
        match prompt:
            case Text():
                return self.prompts.text(prompt.text, prompt.add_special_tokens, must_fit=must_fit, closed=closed)
            case Conversation():
                return self._renderer.token_ids(prompt, must_fit=must_fit, closed=closed)
        return self.prompts.fitting(prompt, "prompt") if must_fit else prompt

    @cached_property
    def covers(self) -> Covers:
        """Made at first need, which sorts the vocabulary. Call it through `offload`."""
        return Covers(self.prompts, self.vocabulary, self.engine.engine.vocab_size)

    def trimmed_from(self, prompt: Prompt, token_ids: list[int]) -> str:
        """The white space that a template took from the end of a continued message. Call it through `offload`."""
        if not isinstance(prompt, Conversation) or not prompt.continued[-1:].isspace():
            return ""
        sent, shown = (text[len(text.rstrip()) :] for text in (prompt.continued, self.vocabulary.decode(token_ids)))
        return sent.removeprefix(shown) if sent.startswith(shown) else ""

    def origin(self, caller: Caller) -> Origin:
        version = version_under(caller.adapter, self.engine.engine.weight_version)
        return Origin(
            caller.model or self.catalog.base.name, self._fingerprint, version, live=self.config.weights_dir is not None
        )

    def within_vocabulary(self, alternatives: int, param: str = "top_logprobs") -> int:
        """Raises InvalidRequest beyond the operator's limit."""
        width = self.engine.engine.vocab_size
        count = width if alternatives == ALL_LOGPROBS else min(alternatives, width)
        self.config.limits.check("max_logprobs", count, "The number of alternatives", param)
        return count

    def _ids_of(self, job: Job, prompt: Prompt) -> list[int]:
        ids = self.token_ids(prompt, closed=isinstance(prompt, Text) and job.max_tokens == 0)
        if not job.token_healing:
            return ids
        self.vocabulary.check_ids(ids, "prompt")
        trimmed = self.trimmed_from(prompt, ids)  # Otherwise the reply would write that space a second time.
        return self.prompts.fitting(ids + self.prompts.within_text(trimmed), "messages") if trimmed else ids

    async def _healed(self, requests: list[Request], caller: Caller) -> tuple[list[Request], list[Healing]]:
        def find() -> list[OpenEnd]:
            return [open_end(list(it.tokens), self.covers, it.cache_salt, self.plan.max_model_len) for it in requests]

        ends = await offload(_OPEN_END_SIZE * len(requests), find)
        if not all(end.whole for end in ends):
            caller.warning = _FIRST_TOKEN_STAYS
        each, n = _OPENING_BYTES + len(self.vocabulary.bytes_of) // 8, requests[0].params.n
        # The engine has a copy of the prompt for each opening that is drawn.
        caller.hold.take(sum(len(own) * each + min(len(own), n) * len(kept) * 8 for kept, own, _ in ends))
        submit = partial(self.submit, rules=TextRules(), hold=caller.hold)
        return await Healer(submit, max(1, self.plan.max_num_seqs // 2), self._spare_seed).heal(requests, ends)

    async def _echoed(self, job: Job, ids: list[list[int]], caller: Caller) -> list[Tokenized]:
        def echo(prompt: Prompt, own: list[int]) -> Tokenized:
            give_way()
            if isinstance(prompt, Text):
                return Tokenized(own, prompt.text, self.prompts.offsets(prompt.text, own) if placed else [])
            return Tokenized(own, self.vocabulary.decode(own), self.vocabulary.offsets(own) if placed else [])

        placed, given = job.logprobs is not None, [prompt for prompt in job.prompts if isinstance(prompt, list)]
        text_bytes = await offload(caller.size, lambda: sum(self.vocabulary.text_bytes(it, "prompt") for it in given))
        caller.hold.take(text_bytes * _ECHOED_BYTES + placed * sum(map(len, ids)) * _OFFSET_BYTES)
        return await offload(caller.size, lambda: list(map(echo, job.prompts, ids)))


def _fingerprint(engine: Engine | EngineProcess, config: ServerConfig, registry: ProcessorRegistry) -> str:
    """The engine's, with what makes a prompt and its settings out of a request."""
    template = config.chat_template, config.template_date, config.trust_special_tokens
    defaults = config.logprobs_mode, config.generation_config, registry.identity
    return fingerprint(engine.fingerprint, source_digest(server.__file__), template, defaults)
