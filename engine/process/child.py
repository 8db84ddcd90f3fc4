"""The engine's process: a `Worker`, and a loop that makes the parent's calls on it. It ends with its parent."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trueodds.engine.errors import EngineStopped, Overloaded, StartupError
from trueodds.engine.events import EngineStats
from trueodds.engine.offload import on_this_loop
from trueodds.engine.process.channel import Channel
from trueodds.engine.request import Adapter
from trueodds.sampling.errors import InvalidRequest

if TYPE_CHECKING:
    import torch

    from trueodds.engine.engine import Engine
    from trueodds.engine.memory_plan import MemoryPlan

logger = logging.getLogger("trueodds.engine")

_REFUSALS = InvalidRequest, Overloaded, EngineStopped, StartupError
# Objects that requests refer to by a key: adapters, and what is too large to send each time.
_kept: dict[int, object] = {}


def kept(key: int) -> object:
    return _kept[key]


@dataclass(frozen=True)
class Facts:
    """The attributes of an `Engine` that a server reads, as they are at its start."""

    plan: MemoryPlan
    dtype: torch.dtype
    vocab_size: int
    vector_size: int
    shares_prefixes: bool
    takes_weights: bool
    fingerprint: str


class Child:
    """A message has one of its methods or of its worker's, with the arguments."""

    def __init__(self, descriptor: int) -> None:
        self._calls: dict[int, asyncio.Task[object]] = {}
        self._channel = Channel(descriptor, on_this_loop(self._receive), lambda: os._exit(0))

    async def load(self, make_engine: Callable[[], Engine]) -> tuple[Facts, Path, EngineStats]:
        self._engine = engine = make_engine()
        from trueodds.engine.worker import Worker  # Only now, so that `make_engine` decides how torch is imported.

        self._worker = Worker(engine)
        facts = Facts(*(getattr(engine, it.name) for it in fields(Facts)))
        gc.freeze()  # All that was loaded stays, and each full pass over it would stall the steps.
        return facts, engine.checkpoint.path, engine.stats()

    def start(self, step_timeout: float | None) -> None:
        send = self._channel.send
        self._worker.start(step_timeout, partial(send, "step"), lambda cause: send("end", cause and _sendable(cause)))

    async def prepare(self, ids: range, pickled: bytes, slow: bool) -> list[int]:
        """Unpickling compiles a grammar anew."""
        requests = await asyncio.to_thread(pickle.loads, pickled) if slow else pickle.loads(pickled)
        return await self._worker.prepare(ids, requests)

    async def load_adapter(self, key: int, path: str | Path, within: Path | None) -> Adapter:
        _kept[key] = adapter = await asyncio.to_thread(self._engine.load_adapter, path, within=within)
        return adapter

    async def keep(self, objects: dict[int, object]) -> None:
        _kept.update(objects)

    def forget(self, key: int) -> None:
        del _kept[key]

    def cancel(self, call: int) -> None:
        if call in self._calls:
            self._calls[call].cancel()

    def _receive(self, call: int | None, method: Callable[..., Any], *arguments: object) -> None:
        """A message with the number of a `call` is for a coroutine, and is answered."""
        result = method(self if method in vars(Child).values() else self._worker, *arguments)
        if call is not None:
            self._calls[call] = asyncio.create_task(result)
            self._calls[call].add_done_callback(partial(self._answer, call))

    def _answer(self, call: int, task: asyncio.Task[object]) -> None:
        del self._calls[call]
        error = RuntimeError("The call was cancelled.") if task.cancelled() else task.exception()
        if error and not (task.cancelled() or isinstance(error, _REFUSALS)):
            logger.error("A call to the engine's process failed.", exc_info=error)
            error = _sendable(error)
        self._channel.send("answer", call, None if error else task.result(), error)


def _sendable(error: BaseException) -> Exception:
    """Not every exception can be pickled."""
    return RuntimeError(f"{type(error).__name__}: {error}")


def main() -> None:
    async def serve() -> None:
        Child(int(sys.argv[1]))
        await asyncio.Event().wait()

    # A supervisor may signal every process, and the parent needs this one while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    asyncio.run(serve())
