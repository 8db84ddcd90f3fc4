"""From flags to a loaded pipeline. torch is imported late, so that a mistake in the flags is reported at once."""

import atexit
import gc
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from trueodds.engine import StartupError
from trueodds.engine.host import resident_memory
from trueodds.server.config import ServerConfig, as_flags
from trueodds.server.deferred_imports import defer_transformers
from trueodds.server.flags import PipelineFlags
from trueodds.server.logs import configure_logging

if TYPE_CHECKING:
    from trueodds.engine import Engine
    from trueodds.engine.checkpoint.checkpoint import Checkpoint
    from trueodds.engine.generation import Observer
    from trueodds.engine.process.parent import EngineProcess
    from trueodds.server.pipeline.pipeline import Pipeline
    from trueodds.server.pipeline.processors import ProcessorRegistry

logger = logging.getLogger(__name__)

# A step takes the GIL dozens of times. With Python's 5 ms, one thread that parses a body would stall every stream.
_SWITCH_SECONDS = 0.0005
# With Python's 700, the collector would walk each step's tokens while they wait to be sent.
_YOUNG_OBJECTS = 20_000


def load_pipeline(flags: PipelineFlags, observer: "Observer | None" = None) -> "Pipeline":
    """Raises StartupError. Call `settle` once all else is loaded too."""
    config = flags.server_config()
    logger.info("Starting %s", flags.model)
    try:
        registry = _import_all(flags)
        from trueodds.server.pipeline.pipeline import Pipeline

        engine = _start_engine(flags, config, registry)
    except StartupError as error:
        raise StartupError(as_flags(str(error))) from error
    return Pipeline(engine, config, registry, observer)


def settle(pipeline: "Pipeline") -> None:
    """Logs the plan, and tunes the interpreter for a long run."""
    engine = pipeline.engine.engine
    plan = [(title, as_flags(line)) for title, line in engine.plan.summary]
    plan += _memory_lines(pipeline)
    if pipeline.config.generation_config == "auto":
        listed = ", ".join(f"{name}={value}" for name, value in pipeline.defaults.items())
        plan.append(("Sampling", f"defaults from generation_config.json: {listed or 'none'}"))
    if folder := pipeline.config.weights_dir:
        taken = f"{'weights and adapters' if engine.config.enable_lora else 'weights'} from {folder}"
        plan.append(("Updates", taken if engine.takes_weights else "none on this model path"))
    if pipeline.prompts.template is not None and not pipeline.framing:
        plan.append(("Chat", pipeline.conventions.summary))
    if pipeline.framing and engine.vector_size == 1:
        by_template = pipeline.framing.templates_pairs
        plan.append(
            ("Pairs", "written by the chat template" if by_template else "joined by the tokenizer, with no template")
        )
    if not (pipeline.conventions.writes_messages or pipeline.framing):
        plan.append(("Warning", "the chat template writes no message, so the model never sees a conversation"))
    if pipeline.prompts.reads_the_clock:
        warning = "the chat template reads the date, so a chat's bits change with it: set --template-date"
        plan.append(("Warning", warning))
    width = max(len(label) for label, _ in plan)
    table = "".join(f"\n  {label:<{width}}  {text}" for label, text in plan)
    logger.info("Plan%s", table, extra={"fields": {"plan": dict(plan)}})
    # All that was loaded stays. Left to the collector, each full pass over it would stall every stream.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.setswitchinterval(_SWITCH_SECONDS)


def _start_engine(
    flags: PipelineFlags, config: ServerConfig, registry: "ProcessorRegistry"
) -> "Engine | EngineProcess":
    """A card's steps are short, and would wait for the GIL most of the time. The CPU's kernels do not need it."""
    import torch

    from trueodds.engine.process.parent import EngineProcess

    if flags.engine_process == "on" or (
        flags.engine_process == "auto" and flags.device != "cpu" and torch.cuda.is_available()
    ):
        left = replace(flags, cpu_memory=flags.cpu_memory and max(1, flags.cpu_memory - resident_memory()))
        return EngineProcess(flags.engine_config(), partial(load_engine_apart, left, config))
    return _load_engine(flags, config, registry)


def load_engine_apart(flags: PipelineFlags, config: ServerConfig) -> "Engine":
    """In the engine's own process."""
    configure_logging(flags.log_format, flags.log_level)
    registry = _import_all(flags)
    registry.serve_pickles()
    from trueodds.server.structured.grammars import COMPILER_STACK_BYTES

    threading.stack_size(COMPILER_STACK_BYTES)
    sys.setswitchinterval(_SWITCH_SECONDS)
    return _load_engine(flags, config, registry)


def _load_engine(flags: PipelineFlags, config: ServerConfig, registry: "ProcessorRegistry") -> "Engine":
    from trueodds.engine import Engine

    return Engine(flags.engine_config(), progress=logger.info, vet=partial(_vet, config, registry))


def _vet(config: ServerConfig, registry: "ProcessorRegistry", checkpoint: "Checkpoint") -> None:
    """What the pipeline would refuse only after the weights had loaded."""
    from trueodds.engine.checkpoint.hub import find_adapter
    from trueodds.engine.checkpoint.lora import LORA_FILES
    from trueodds.server.pipeline.defaults import model_defaults
    from trueodds.server.text.prompts import Prompts

    registry.check_defaults(tokenizer := checkpoint.require_tokenizer())
    if config.chat_template is not None:
        Prompts(tokenizer, checkpoint.max_positions, config.chat_template)
    if config.generation_config == "auto":
        model_defaults(checkpoint.generation_config)
    for name, path in config.lora_modules:
        try:
            find_adapter(path, LORA_FILES)
        except StartupError as error:
            raise StartupError(f"--lora-modules {name}: {error}") from error


def _import_all(flags: PipelineFlags) -> "ProcessorRegistry":
    with _importing():
        from trueodds.server.pipeline.processors import ProcessorRegistry

        # Others' code may rely on all of transformers: processors come first, and remote code gets it whole.
        registry = ProcessorRegistry(flags.logits_processor or (), flags.default_logits_processor or ())
        if not flags.trust_remote_code:
            defer_transformers()
        import_module("trueodds.server.api.routes")
    return registry


def _memory_lines(pipeline: "Pipeline") -> list[tuple[str, str]]:
    from trueodds.engine.memory_plan import size_text

    requests, stored = pipeline.budget.capacity, pipeline.responses.capacity
    total = resident_memory() + pipeline.apart_bytes + pipeline.plan.host_bytes + requests + stored
    return [("Memory", f"up to {size_text(total)} on the host, with {size_text(requests)} for open requests")]


@contextmanager
def _importing() -> Iterator[None]:
    gc.disable()  # Imports make a million objects and no garbage.
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Otherwise Triton's bindings report what is still frozen as leaks.
        gc.enable()
