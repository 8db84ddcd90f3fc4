"""One sequence's processors, run in order. A fault names the processor that caused it."""

import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueodds.ops.transfer import upload
from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.params import ProcessorFactory
from trueodds.sampling.processors.guard import DeviceGuard, HostGuard
from trueodds.sampling.results import NO_TOKEN_LEFT, NOT_FINITE

logger = logging.getLogger(__name__)

LogitsProcessor = Callable[[Sequence[int], Tensor], object]  # Edits one sequence's fp32 logits [vocabulary] in place.
# Constructor arguments that the engine fills in.
SUPPLIED = ("tokenizer", "seed")
# A fault's code is KINDS * (the processor's place, from 1) + its kind.
RAISED, WROTE_NOT_FINITE, LEFT_NO_TOKEN = range(KINDS := 3)


class ProcessorChain:
    def __init__(self, factories: Sequence[ProcessorFactory], tokenizer: object, seed: int, choice: int) -> None:
        self._names = [_name_of(factory) for factory in factories]
        self._processors: list[LogitsProcessor] = []
        self._raised = ""
        # 32 bits, which every library's generator takes.
        seeds = np.random.SeedSequence([seed % 2**64, choice]).generate_state(len(factories)).tolist()
        for name, factory, own_seed in zip(self._names, factories, seeds, strict=True):
            try:
                self._processors.append(_build(factory, {"tokenizer": tokenizer, "seed": own_seed}))
            except (Exception, SystemExit) as error:
                message = f"Logits processor {name!r} could not be built: {_describe(error)}"
                raise InvalidRequest(message, "logits_processors") from error

    def run(self, tokens: Sequence[int], logits: Tensor) -> Tensor:
        """Edits `logits` [V] and returns the first fault's code, without waiting for the device."""
        threads = torch.get_num_threads()
        if threads == 1 or not logits.is_cpu:
            return self._run(tokens, logits)
        # A sum's bits would depend on torch's threads, which would also spin on the model's cores.
        torch.set_num_threads(1)
        try:
            return self._run(tokens, logits)
        finally:
            torch.set_num_threads(threads)

    def _run(self, tokens: Sequence[int], logits: Tensor) -> Tensor:
        guard = HostGuard(logits) if logits.is_cpu else DeviceGuard(logits)
        guard.check(NOT_FINITE, NO_TOKEN_LEFT)  # A row that came in broken is no processor's fault.
        for place, (name, processor) in enumerate(zip(self._names, self._processors, strict=True), start=1):
            try:
                _apply(processor, tokens, logits)
            except (Exception, SystemExit) as error:
                logger.warning("Logits processor %r raised.", name, exc_info=True)
                self._raised = _describe(error)
                return guard.fault(otherwise=KINDS * place + RAISED)
            guard.restore_masks()
            guard.check(KINDS * place + WROTE_NOT_FINITE, KINDS * place + LEFT_NO_TOKEN)
        return guard.fault()

    def explain(self, fault: int) -> str:
        place, kind = divmod(fault, KINDS)
        deeds = {
            RAISED: f"raised {self._raised}",
            WROTE_NOT_FINITE: "wrote NaN or +inf to the logits.",
            LEFT_NO_TOKEN: "left no token to draw (it cannot bring back a masked one).",
        }
        return f"Logits processor {self._names[place - 1]!r} {deeds[kind]}"


def processor_running_in(frame: FrameType) -> str | None:
    """The name of the processor that a thread is in, from its innermost frame."""
    runs = (each for each, _ in traceback.walk_stack(frame) if each.f_code is ProcessorChain._run.__code__)
    return next((run.f_locals.get("name") for run in runs), None)


def supplied_to(factory: ProcessorFactory, available: dict[str, Any]) -> dict[str, Any]:
    """Those of `available` that the factory names and has not had bound already."""
    bound = factory.keywords if isinstance(factory, partial) else {}
    named = inspect.signature(factory).parameters
    return {name: value for name, value in available.items() if name in named and name not in bound}


def _build(factory: ProcessorFactory, available: dict[str, Any]) -> LogitsProcessor:
    processor: LogitsProcessor = factory(**supplied_to(factory, available))
    if not callable(processor):
        raise TypeError(f"{type(processor).__name__} objects cannot be called")
    # An instance of one of its classes proves that the module, which is slow to import, is loaded.
    module = sys.modules.get("transformers.generation.logits_process")
    if module is not None and isinstance(processor, module.LogitsProcessor | module.LogitsProcessorList):
        return partial(_as_batch_of_one, processor)
    return processor


def _as_batch_of_one(processor: Any, input_ids: Sequence[int], logits: Tensor) -> object:
    (ids,) = upload(logits.device, np.array([input_ids], np.int32))
    return processor(ids.long(), logits[None])[0]


def _apply(processor: LogitsProcessor, tokens: Sequence[int], logits: Tensor) -> None:
    # A list and a view of its own, so that appending to the one or reshaping the other harms nothing.
    row = logits.view(-1)
    returned = processor(list(tokens), row)
    if returned is None or returned is row:
        return
    if not isinstance(returned, Tensor) or returned.shape != logits.shape:
        raise TypeError(f"a processor must return None or logits of shape {list(logits.shape)}")
    logits.copy_(returned.detach())


def _name_of(factory: ProcessorFactory) -> str:
    name = getattr(factory, "__name__", None)
    return name or (_name_of(factory.func) if isinstance(factory, partial) else type(factory).__name__)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
