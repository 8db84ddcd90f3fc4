"""The way from a job to its running choices: limits, tokens, grammar, engine."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import NamedTuple

from trueodds import server
from trueodds.engine import ALL_LOGPROBS, AsyncEngine, Engine, InvalidRequest
from trueodds.engine.fingerprint import fingerprint, source_digest
from trueodds.engine.generation import Observer
from trueodds.engine.offload import UNBOUNDED, offload
from trueodds.engine.request import Request
from trueodds.server.config import ServerConfig, as_flags
from trueodds.server.errors import ApiError
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.choices import Choices
from trueodds.server.pipeline.defaults import model_defaults
from trueodds.server.pipeline.job import Job
from trueodds.server.pipeline.params import ParamsBuilder, check_counts, text_rules
from trueodds.server.pipeline.processors import ProcessorRegistry
from trueodds.server.pipeline.records import TextRules
from trueodds.server.pipeline.store import ResponseStore
from trueodds.server.structured.shape import ReplyShape
from trueodds.server.structured.shaper import Shaper
from trueodds.server.structured.templates.renderer import Renderer
from trueodds.server.text.prompts import Conversation, Prompt, Prompts, Text
from trueodds.server.text.vocabulary import Vocabulary


class Tokenized(NamedTuple):
    token_ids: list[int]
    echoed: str  # What the text of its choices begins with.
    offsets: list[int]  # Where each token begins in that, if logprobs show the prompt.


class Run(NamedTuple):
    """A job that the engine has accepted. Whoever has it must close its choices."""

    job: Job
    prompts: list[Tokenized]
    shape: ReplyShape
    choices: Choices


class Pipeline:
    def __init__(
        self, engine: Engine, config: ServerConfig, registry: ProcessorRegistry, observer: Observer | None = None
    ) -> None:
        checkpoint, limits = engine.checkpoint, config.limits
        self.config, self.registry, self.plan = config, registry, engine.plan
        queues = {"max_waiting": limits.max_waiting_sequences, "max_unread_tokens": limits.max_unread_tokens}
        self.engine = AsyncEngine(engine, **queues, observer=observer)
        template = config.chat_template, config.trust_special_tokens, config.template_date
        self.prompts = Prompts(checkpoint.tokenizer, engine.plan.max_model_len, *template)
        self.vocabulary = Vocabulary(self.prompts.backend, engine.vocab_size)
        self.defaults = model_defaults(checkpoint.generation_config) if config.generation_config == "auto" else {}
        self.responses = ResponseStore(limits.max_stored_response_bytes)
        # What every reply says of where it came from.
        self.origin = {"model": config.served_model_name, "system_fingerprint": _fingerprint(engine, config, registry)}
        self._renderer = Renderer(self.prompts)
        self.conventions = self._renderer.conventions
        self._shaper = Shaper(self.conventions, self.prompts, self.vocabulary, checkpoint.eos_token_ids, limits)
        self._params = ParamsBuilder(config, self.defaults, self.prompts, registry)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with closing(self._shaper.grammars):
            async with self.engine:
                yield

    async def start(self, job: Job, caller: Caller) -> Run:
        """Makes every check, so a stream's headers may follow."""
        check_counts(self.config.limits, job)
        prompts = await offload(caller.size, lambda: [self._tokenized(job, prompt) for prompt in job.prompts])
        ids = [prompt.token_ids for prompt in prompts]
        shaped = await self._shaper.shape(job.demand, job.prompts[0], ids[0], caller.size)
        # Even a small body has room for hundreds of bad words, each to be tokenized.
        params = await offload(UNBOUNDED if job.bad_words else caller.size, self._params.build, job, ids, shaped)
        salt, rules = caller.salt(job.cache_salt), text_rules(job, params, self.vocabulary, shaped.shape)
        choices = await self.submit([Request(tokens, params, salt) for tokens in ids], rules)
        caller.usage, caller.relaxed = choices.usage, shaped.relaxed
        return Run(job, prompts, shaped.shape, choices)

    async def submit(self, requests: list[Request], rules: TextRules) -> Choices:
        """The one way into the engine."""
        try:
            generation = await self.engine.submit_requests(requests)
        except InvalidRequest as refusal:
            raise InvalidRequest(as_flags(str(refusal)), refusal.param, refusal.code) from None
        return Choices(self.engine, generation, requests, self.vocabulary, rules)

    def token_ids(self, prompt: Prompt, *, must_fit: bool = True, closed: bool = False) -> list[int]:
        """`closed` is for a prompt that nothing follows. Call it through `offload`."""
        match prompt:
            case Text():
                return self.prompts.text(prompt.text, prompt.add_special_tokens, must_fit=must_fit, closed=closed)
            case Conversation():
                return self._renderer.token_ids(prompt, must_fit=must_fit, closed=closed)
        return self.prompts.fitting(prompt, "prompt") if must_fit else prompt

    def check_model(self, name: str | None) -> None:
        served = self.config.served_model_name
        names = dict.fromkeys([served, served.rstrip("/").rpartition("/")[2]])
        if name is not None and name not in names:
            message = f"The model {name[:200]!r} does not exist. This server has {' or '.join(map(repr, names))}."
            raise ApiError(404, message, "model", "model_not_found")

    def within_vocabulary(self, alternatives: int) -> int:
        width = self.engine.engine.vocab_size
        return width if alternatives == ALL_LOGPROBS else min(alternatives, width)

    def _tokenized(self, job: Job, prompt: Prompt) -> Tokenized:
        ids = self.token_ids(prompt, closed=isinstance(prompt, Text) and job.max_tokens == 0)
        if not job.echo:
            return Tokenized(ids, "", [])
        if isinstance(prompt, Text):
            return Tokenized(ids, prompt.text, [] if job.logprobs is None else self.prompts.offsets(prompt.text, ids))
        self.vocabulary.check_ids(ids, "prompt")
        return Tokenized(ids, self.vocabulary.decode(ids), self.vocabulary.offsets(ids))


def _fingerprint(engine: Engine, config: ServerConfig, registry: ProcessorRegistry) -> str:
    """The engine's, with what makes a prompt and its settings out of a request."""
    template = config.chat_template, config.template_date, config.trust_special_tokens
    defaults = config.logprobs_mode, config.generation_config, registry.identity
    return fingerprint(engine.fingerprint, source_digest(server.__file__), template, defaults)
