"""The engine: a loaded model, and the step that advances all its sequences."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import torch

from trueodds.engine.backend import Backend, choose_backend
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.pooling import Vector
from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import EngineStopped, StartupError
from trueodds.engine.events import Completion, EngineStats, TokenEvent, WeightVersion
from trueodds.engine.fingerprint import engine_fingerprint, followed, start_digest
from trueodds.engine.host import usable_cores
from trueodds.engine.intake import Intake
from trueodds.engine.live_weights import LiveWeights, Update
from trueodds.engine.loop import StepLoop
from trueodds.engine.memory_plan import check_fit, describe_weights, make_plan
from trueodds.engine.models.loader import Footprint, load_model
from trueodds.engine.models.pooler import Pooler
from trueodds.engine.models.protocol import Capacity, Model
from trueodds.engine.request import POOLED, Adapter, Params, Prompts, Request, requests_for
from trueodds.engine.runner import Runner
from trueodds.engine.scheduling.carry import Carry
from trueodds.engine.scheduling.emitted import Emitted
from trueodds.engine.scheduling.pacing import Pacer, Work
from trueodds.engine.scheduling.scheduler import Scheduler
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.engine.scheduling.snapshots import Snapshots
from trueodds.engine.scheduling.speculation import Drafter
from trueodds.engine.scheduling.windows import Windows
from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.params import SamplingParams

# Rows that a step computes while it waits for the weights, per byte of a weight. Low, so drafts cost little anywhere.
_ROWS_PER_WEIGHT_BYTE = 2.5
# Multiply-adds a second, as a first guess. The pacer corrects it within a few steps.
_CPU_SPEED, _GPU_SPEED = 1e11, 1e14


class Engine:
    """Use it from one thread at a time, or hand it to an AsyncEngine. Its methods say which are safe from any."""

    def __init__(
        self,
        config: EngineConfig,
        *,
        progress: Callable[[str], None] | None = None,
        backend: Backend | None = None,
        vet: Callable[[Checkpoint], object] = lambda checkpoint: None,
    ) -> None:
        """Loads the model and warms it up. Raises StartupError, as `vet` may before any weights are fetched."""

        def vet_all(checkpoint: Checkpoint) -> None:
            _check_against(config, checkpoint)
            vet(checkpoint)

        report = progress or (lambda stage: None)
        if mistake := config.mistake:
            raise StartupError(mistake)
        self.config = config
        report(f"Fetching {config.model}")
        self.checkpoint = checkpoint = Checkpoint.open(
            config.model, config.revision, config.trust_remote_code, config.tokenizer, config.task, vet_all
        )
        self.task, config = checkpoint.task, replace(config, task=checkpoint.task)
        self._file_digests = start_digest(checkpoint.files)  # While the back end is imported.
        context = config.max_model_len or checkpoint.default_positions
        dtype: torch.dtype = checkpoint.weights.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        threads = config.threads or usable_cores()

        report("Compiling kernels (cached after the first start)")
        backend = backend or choose_backend(config, checkpoint, dtype, threads)

        report("Loading weights")
        try:
            fit = partial(check_fit, config, backend.kernels, context)
            model, footprint, tuned = load_model(checkpoint, backend.kernels, dtype, config, context, fit)
            self.live = LiveWeights(config, checkpoint, tuned)
            adapters = self.live.adapters
            pooler = Pooler(checkpoint, model, backend.kernels) if checkpoint.pooling else None
            self.vector_size = pooler.width if pooler else 0
            weights = describe_weights(checkpoint, backend.kernels, footprint)
            weights += checkpoint.pooling.describe(self.vector_size) if checkpoint.pooling else []
            self.plan = plan = make_plan(config, backend, model, context, weights, adapters.nbytes if adapters else 0)
            report("Warming up")
            runner = Runner(model, backend, plan, checkpoint.token_limit, adapters, pooler)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError("Too little memory for this model: try a smaller one, or a smaller KV cache.") from error
        # Where torch only moves a few rows, its own threads would fight the kernels'.
        torch.set_num_threads(1 if model.kernels_only else threads)

        self.dtype = cast(torch.dtype, backend.kernels.held_format(dtype))  # An old card has no bfloat16.
        self.vocab_size, self.shares_prefixes = model.vocab_size, model.paged
        self._formats = backend, model, dtype, config.weight_quantization, self.task
        self._intake = Intake(checkpoint, model, plan.max_model_len, adapters, config.seed)
        balance = _ROWS_PER_WEIGHT_BYTE * footprint.weight_bytes / footprint.census.parameters
        speed = _CPU_SPEED if backend.kernels.device.type == "cpu" else _GPU_SPEED
        self.pacer = Pacer(_guess_prices(model, footprint, balance, speed))
        scheduler = partial(
            Scheduler,
            self.pacer,
            blocks=plan.capacity.blocks,
            rows=plan.max_num_seqs,
            token_budget=plan.max_num_batched_tokens,
            share_prefixes=model.paged,
            drafter=Drafter(balance, model.sparsity.share_read) if plan.speculation else None,
            make_carry=partial(_make_carry, model, plan.capacity),
        )
        self._loop = StepLoop(scheduler(), runner, overlap=backend.overlap)
        self._warm_up()
        self._loop.scheduler = scheduler()  # With an empty cache, and totals of 0.

    @property
    def fingerprint(self) -> str:
        """Changes whenever the same request could get other bits."""
        return followed(self._first_fingerprint, self.weight_version)

    @cached_property
    def _first_fingerprint(self) -> str:
        return engine_fingerprint(self._file_digests.result(), *self._formats)

    @property
    def weight_version(self) -> WeightVersion:
        return self._loop.scheduler.weight_version

    @property
    def takes_weights(self) -> bool:
        return self.live.takes_weights

    def load_adapter(self, path: str | Path, *, within: Path | None = None) -> Adapter:
        """From PEFT's folder, which must lie `within`. Safe from any thread. Raises InvalidRequest or Overloaded."""
        return self.live.load_adapter(path, within)

    def update_weights(self, source: str | Path | Update) -> WeightVersion:
        """Takes a folder's weights in place of its own. After an InvalidRequest, nothing has changed."""
        update = source if isinstance(source, Update) else self.live.check_update(source, None)
        self.clear_cache()  # First, so that no Ctrl-C can leave old KV under new weights.
        self._loop.scheduler.weight_version = self.live.apply(update)
        return self.weight_version

    def clear_cache(self) -> None:
        """Empties the prefix cache. Open sequences compute their KV again, and go on."""
        self._loop.clear_cache()

    def generate(
        self, prompts: Prompts, params: Params, cache_salt: str = "", *, adapter: Adapter | None = None
    ) -> list[Completion]:
        """Runs the prompts to their ends. The result has each prompt's `n` choices in turn."""
        return [Completion.fold(own) for own in self._run(requests_for(prompts, params, cache_salt, adapter))]

    def pool(self, prompts: Prompts, token_types: Prompts | None = None) -> list[Vector]:
        """Each prompt's embedding, or its classifier's logits. Raises InvalidRequest."""
        types = [()] * len(prompts) if token_types is None else token_types
        if len(types) != len(prompts):
            raise InvalidRequest(f"There are {len(prompts)} prompts but {len(types)} token_types.", "token_types")
        requests = [Request(it, POOLED, pooled_from=0, token_types=own) for it, own in zip(prompts, types, strict=True)]
        vectors = []
        for [event] in self._run(requests):
            if event.vector is None or self.checkpoint.pooling is None:
                raise InvalidRequest(f"prompts[{event.index}]: {event.error}", "prompt")
            vectors.append(self.checkpoint.pooling.finish(event.vector))
        return vectors

    def stats(self) -> EngineStats:
        return self._loop.scheduler.stats()

    def prepare(self, requests: Items[Request]) -> list[Sequence]:
        """Checks the requests and builds their sequences, numbered in turn, on any thread. Raises InvalidRequest."""
        return self._intake.sequences(requests)

    def add(self, sequences: Items[Sequence]) -> None:
        self._loop.scheduler.add(sequences)

    def abort(self, sequences: Items[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.finished:
                self._loop.scheduler.remove(sequence)

    @property
    def busy(self) -> bool:
        return self._loop.busy

    def step(self) -> Emitted:
        if not self.live.whole:
            raise EngineStopped("An update of the weights was cut short. Update them again.")
        return self._loop.step()

    def reset(self) -> None:
        """Drops all sequences and the prefix cache. Call it after a step was cut short, by Ctrl-C or by a fault.

        Tokens and scores enter the cache when their step is scheduled, so it may hold some that were never computed.
        """
        self._loop.reset()

    def _run(self, requests: list[Request]) -> list[list[TokenEvent]]:
        """The events of each of their sequences."""
        sequences = self.prepare(requests)
        events: list[list[TokenEvent]] = [[] for _ in sequences]
        try:
            self.add(sequences)
            while self.busy:
                for _, event in self.step():
                    events[event.index].append(event)
        except BaseException:
            self.reset()
            raise
        return events

    def _warm_up(self) -> None:
        """Runs each kernel once, so that no request waits for a compiler."""
        if self.task != "generate":
            self._run([Request(self.checkpoint.sample_ids[-self.plan.max_model_len :], POOLED, pooled_from=0)])
        elif self.plan.max_model_len > 4:
            plain = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, seed=0)
            shaped = replace(plain, n=2, temperature=1, top_k=5, top_p=0.9, logprobs=2, prompt_logprobs=1)
            # The second prompt diverges from the first inside a block, so that the block copy runs too.
            for prompt, params in (([0, 0], plain), ([0, 1], shaped)):
                self.generate([prompt], params)
            if self.live.adapters:
                self.generate([[1, 1]], plain, adapter=self.live.adapters.load({}, self.weight_version))


def _check_against(config: EngineConfig, checkpoint: Checkpoint) -> None:
    if (config.max_model_len or 0) > (positions := checkpoint.max_positions):
        raise StartupError(
            f"EngineConfig.max_model_len={config.max_model_len} is beyond the model's {positions} positions."
        )
    if checkpoint.pooling and config.enable_lora:
        raise StartupError("EngineConfig.enable_lora needs a model that generates. Merge the adapter into this one.")


def _guess_prices(model: Model, footprint: Footprint, balance: float, speed: float) -> Work:
    parameters = footprint.census.parameters
    token = parameters / speed
    return Work(
        steps=balance * token,
        tokens=token,
        logits=model.vocab_size * model.hidden_size / speed,
        pairs=token / (6 * model.hidden_size),  # A layer has about 12 d² weights, and a pair takes 2 d products in it.
        context=balance * token * max(1, model.cache_shape.token_bytes) / footprint.weight_bytes,
    )


def _make_carry(model: Model, capacity: Capacity) -> Carry:
    if capacity.pages:
        return Windows(capacity.pages, model.cache_shape.window)
    return Snapshots(capacity.states) if capacity.states and model.paged else Carry()
