"""The engine: a loaded model, and the step that moves all its sequences on."""

import secrets
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import replace

import torch

from trueodds.engine.backend import Backend, choose_backend
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import StartupError
from trueodds.engine.events import Completion, EngineStats, TokenEvent
from trueodds.engine.host import usable_cores
from trueodds.engine.loop import StepLoop
from trueodds.engine.memory_plan import check_config, check_weights_fit, context_length, describe_weights, make_plan
from trueodds.engine.models.loader import load_model
from trueodds.engine.runner import Runner
from trueodds.engine.scheduling.scheduler import Scheduler
from trueodds.engine.scheduling.sequence import Emitted, Sequence
from trueodds.engine.scheduling.speculation import Drafter
from trueodds.sampling.conversions import token_ids
from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.noise import stream_key
from trueodds.sampling.params import SamplingParams
from trueodds.sampling.steering import Steering

Prompts = Items[Items[int]]
# One for all prompts, or one for each.
Params = SamplingParams | Items[SamplingParams]

# Rows of arithmetic that hide behind reading one byte a parameter. It errs low, so that drafts cost little anywhere.
_ROWS_PER_WEIGHT_BYTE = 2.5


class Engine:
    """Use it from one thread at a time, or hand it to an AsyncEngine. Only `prepare` is safe from any thread."""

    def __init__(
        self, config: EngineConfig, *, progress: Callable[[str], None] | None = None, backend: Backend | None = None
    ) -> None:
        """Loads the model and warms it up. Raises StartupError."""
        report = progress or (lambda stage: None)
        check_config(config)
        self.config = config
        report(f"Fetching {config.model}")
        self.checkpoint = checkpoint = Checkpoint.open(
            config.model, revision=config.revision, trust_remote_code=config.trust_remote_code
        )
        context = context_length(config, checkpoint)
        dtype: torch.dtype = checkpoint.weight_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        threads = config.threads or usable_cores()

        report("Compiling kernels (cached after the first start)")
        backend = backend or choose_backend(config, dtype, threads)
        weight_bytes = backend.kernels.packed_bytes(checkpoint.parameter_count, dtype)
        check_weights_fit(config, backend.kernels.device, weight_bytes)

        report("Loading weights")
        try:
            model = load_model(checkpoint, backend.kernels, weight_dtype=dtype, max_model_len=context)
            if config.quantization is not None and model.path != "tuned":
                raise StartupError(f"--quantization needs the tuned model path: {model.path_reason}")
            weights = describe_weights(checkpoint.parameter_count, str(config.quantization or dtype), weight_bytes)
            self.plan = plan = make_plan(config, backend, model, context, weights)
            report("Warming up")
            runner = Runner(model, backend, plan, checkpoint.token_limit)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError("Too little memory for this model: try a smaller one, or a smaller KV cache.") from error
        # On the tuned path torch only moves a few rows, and its own threads would fight the kernels'.
        torch.set_num_threads(1 if model.path == "tuned" else threads)

        self.vocab_size = model.vocab_size
        balance = _ROWS_PER_WEIGHT_BYTE * weight_bytes / checkpoint.parameter_count
        self._scheduler = Scheduler(
            blocks=plan.blocks,
            rows=plan.max_num_seqs,
            token_budget=plan.max_num_batched_tokens,
            share_prefixes=model.path != "unbatched",
            drafter=Drafter(balance) if plan.speculation else None,
        )
        self._loop = StepLoop(self._scheduler, runner, overlap=backend.overlap)
        self._warm_up()

    def generate(self, prompts: Prompts, params: Params, cache_salt: str = "") -> list[Completion]:
        """Runs the prompts to their ends. The result has each prompt's `n` choices in turn."""
        sequences = self.prepare(prompts, params, cache_salt)
        events: list[list[TokenEvent]] = [[] for _ in sequences]
        try:
            self.add(sequences)
            while self.busy:
                for _, event in self.step():
                    events[event.index].append(event)
        except BaseException:
            self.reset()
            raise
        return [Completion.fold(own) for own in events]

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def prepare(self, prompts: Prompts, params: Params, cache_salt: str = "") -> list[Sequence]:
        """Checks a request and builds its sequences. Raises InvalidRequest."""
        sequences: list[Sequence] = []
        eos_ids = self.checkpoint.eos_token_ids
        each = params_by_prompt(prompts, params)
        for own in {id(own): own for own in each}.values():  # Once, though thousands of prompts may share them.
            own.check_token_ids(self.vocab_size)
        if not isinstance(cache_salt, str):
            raise InvalidRequest(f"cache_salt must be a string, not {type(cache_salt).__name__}.", "cache_salt")
        for given, own in zip(prompts, each, strict=True):
            prompt = token_ids("prompt", given)
            self._check(prompt, own)
            seed = secrets.randbits(63) if own.seed is None else own.seed
            stop_ids = frozenset(own.stop_token_ids) | (frozenset() if own.ignore_eos else eos_ids)
            for choice in range(own.n):
                steering = Steering(
                    own,
                    vocab_size=self.vocab_size,
                    eos_token_ids=eos_ids,
                    tokenizer=self.checkpoint.tokenizer,
                    seed=seed,
                    choice=choice,
                    token_limit=self.checkpoint.token_limit,
                )
                sequence = Sequence(
                    len(sequences),
                    prompt,
                    own,
                    steering=steering,
                    noise_key=stream_key(seed, choice),
                    stop_ids=stop_ids,
                    max_model_len=self.plan.max_model_len,
                    vocab_size=self.vocab_size,
                    cache_salt=cache_salt,
                )
                sequences.append(sequence)
        return sequences

    def add(self, sequences: Items[Sequence]) -> None:
        for sequence in sequences:
            self._scheduler.add(sequence)

    def abort(self, sequences: Items[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.finished:
                self._scheduler.remove(sequence)

    @property
    def busy(self) -> bool:
        return self._loop.busy

    def step(self) -> Emitted:
        return self._loop.step()

    def reset(self) -> None:
        """Drops all sequences and the prefix cache. Call it after a step was cut short, by Ctrl-C or by a fault.

        Tokens and scores enter the cache when their step is scheduled, so it may hold some that were never computed.
        """
        self._loop.reset()

    def _check(self, prompt: Items[int], params: SamplingParams) -> None:
        limit = self.plan.max_model_len
        if len(prompt) == 0:
            raise InvalidRequest("The prompt is empty: it has no tokens.", "prompt")
        if len(prompt) + (params.max_tokens != 0) > limit:
            raise InvalidRequest(
                f"This model's maximum context length is {limit} tokens. However, the prompt has {len(prompt)} tokens"
                + (", which leaves none for the reply." if len(prompt) == limit else "."),
                "prompt",
                "context_length_exceeded",
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(f"prompt has token id {token}; ids run from 0 to {self.vocab_size - 1}.", "prompt")

    def _warm_up(self) -> None:
        """Takes each way through the kernels once, so that no request waits for a compiler."""
        if self.plan.max_model_len > 4:
            plain = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, seed=0)
            shaped = replace(plain, n=2, temperature=1, top_k=5, top_p=0.9, logprobs=2, prompt_logprobs=1)
            # The second prompt parts from the first inside a block, which is copied whatever is drawn.
            for prompt, params in (([0, 0], plain), ([0, 1], shaped)):
                self.generate([prompt], params)
        self.reset()
        self._scheduler.totals = EngineStats()


def params_by_prompt(prompts: Prompts, params: Params) -> Items[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params] * len(prompts)
    if len(params) != len(prompts):
        raise InvalidRequest(f"There are {len(prompts)} prompts but {len(params)} SamplingParams.", "prompt")
    return params
