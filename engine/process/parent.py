"""What stands in for an `Engine` and its `Worker` in the server's process."""

import asyncio
import atexit
import gc
import io
import logging
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.config import EngineConfig
from trueodds.engine.engine import Engine
from trueodds.engine.errors import EngineStopped, Overloaded, StartupError
from trueodds.engine.events import FIRST_WEIGHTS, EngineStats, WeightVersion
from trueodds.engine.host import resident_memory
from trueodds.engine.offload import INLINE_SIZE, offload
from trueodds.engine.process.channel import Channel
from trueodds.engine.process.child import Child, Facts, kept
from trueodds.engine.request import Adapter, Request
from trueodds.engine.worker import OnEnd, OnStep, Worker, size_of

logger = logging.getLogger("trueodds.engine")

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class EngineProcess:
    """Its methods are those of `Engine` and `Worker`. All that a request holds must pickle, or be shared."""

    def __init__(self, config: EngineConfig, make_engine: Callable[[], Engine]) -> None:
        """The new process calls `make_engine`, which must pickle. Raises StartupError."""
        self.config, self.weight_version = config, FIRST_WEIGHTS
        self._numbers = count()
        self._calls: dict[int, Future[Any]] = {}
        self._keys: dict[int, int] = {}  # Of the objects that the child keeps, by their `id`.
        self._death: EngineStopped | None = None
        self._on_step: OnStep | None = None
        self._on_end: OnEnd | None = None
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-Pc", f"from {Child.__module__} import main; main()", str(theirs.fileno())]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            # In a session of its own it does not get Ctrl-C.
            self._child = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, start_new_session=True)
        atexit.register(self.close)
        self._channel = Channel(ours.detach(), self._receive, self._lose_child)
        try:
            facts, path, self._first_stats = self._call(Child.load, make_engine).result()
        except EngineStopped as death:
            raise StartupError(f"{death} Is there too little memory?") from None
        self._take(facts)
        self.resident_bytes = resident_memory(self._child.pid)  # As of the start.
        self.checkpoint = Checkpoint.open(str(path), None, config.trust_remote_code, config.tokenizer, config.task)

    def close(self) -> None:
        """Returns once the card is free."""
        self._on_step = self._on_end = None
        self._child.kill()
        self._child.wait()

    def stats(self) -> EngineStats:
        """As of the start. Later ones come with each step."""
        return self._first_stats

    def share(self, *objects: object) -> None:
        """Sends them once, for all requests that will refer to them."""
        keyed = {next(self._numbers): it for it in objects}
        self._call(Child.keep, keyed).result()
        for key, it in keyed.items():
            self._remember(key, it)

    def load_adapter(self, path: str | Path, *, within: Path | None = None) -> Adapter:
        key = next(self._numbers)
        try:
            adapter = self._call(Child.load_adapter, key, path, within).result()
        except Overloaded:
            gc.collect()  # Only a cycle here may be holding a slot.
            adapter = self._call(Child.load_adapter, key, path, within).result()
        self._remember(key, adapter)
        return adapter

    def start(self, step_timeout: float | None, on_step: OnStep, on_end: OnEnd) -> None:
        self._on_step, self._on_end = on_step, on_end
        self._tell(Child.start, step_timeout)
        if self._death:
            on_end(self._death)

    def stop(self) -> None:
        self._tell(Worker.stop)

    async def prepare(self, ids: range, requests: list[Request]) -> list[int]:
        size, call = size_of(requests), next(self._numbers)
        slow = size > INLINE_SIZE or any(request.params.grammar is not None for request in requests)
        pickled = await offload(size, self._pickle, requests)
        prepared = self._call_as(call, Child.prepare, ids, pickled, slow)
        try:
            return await asyncio.wrap_future(prepared)
        except asyncio.CancelledError:
            self._tell(Child.cancel, call)
            prepared.add_done_callback(partial(self._abort_if_prepared, ids))
            with suppress(Exception, asyncio.CancelledError):
                await asyncio.wrap_future(prepared)  # Until then it holds its memory and its adapter.
            raise

    def add(self, ids: Sequence[int]) -> None:
        self._tell(Worker.add, ids)

    def abort(self, ids: Sequence[int]) -> None:
        self._tell(Worker.abort, ids)

    def freeze(self, frozen: bool) -> None:
        self._tell(Worker.freeze, frozen)

    async def catch_up(self) -> None:
        await asyncio.wrap_future(self._call(Worker.catch_up))

    async def clear_cache(self) -> None:
        await asyncio.wrap_future(self._call(Worker.clear_cache))

    async def update_weights(self, path: str, within: Path | None) -> WeightVersion:
        self.weight_version = await asyncio.wrap_future(self._call(Worker.update_weights, path, within))
        return self.weight_version

    def _abort_if_prepared(self, ids: range, prepared: Future[list[int]]) -> None:
        if prepared.exception() is None:
            self.abort(ids)

    def _take(self, facts: Facts) -> None:
        self.plan, self.dtype, self.vocab_size = facts.plan, facts.dtype, facts.vocab_size
        self.shares_prefixes, self.takes_weights = facts.shares_prefixes, facts.takes_weights
        self.vector_size = facts.vector_size
        self.fingerprint = facts.fingerprint  # Of the first weights.

    def _tell(self, method: Callable[[Any, *Arguments], None], *arguments: *Arguments) -> None:
        self._channel.send(None, method, *arguments)

    def _call(self, method: Callable[[Any, *Arguments], Awaitable[Result]], *arguments: *Arguments) -> Future[Result]:
        return self._call_as(next(self._numbers), method, *arguments)

    def _call_as(
        self, call: int, method: Callable[[Any, *Arguments], Awaitable[Result]], *arguments: *Arguments
    ) -> Future[Result]:
        """From any thread. The result cannot be cancelled."""
        future = self._calls[call] = Future[Result]()
        future.set_running_or_notify_cancel()
        self._channel.send(call, method, *arguments)
        if self._death:
            self._answer(call, None, self._death)
        return future

    def _answer(self, call: int, result: object, error: Exception | None) -> None:
        if (future := self._calls.pop(call, None)) is None:
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    def _receive(self, kind: str, *content: Any) -> None:
        if handle := {"answer": self._answer, "step": self._on_step, "end": self._on_end}[kind]:
            with suppress(RuntimeError):  # The event loop has closed.
                handle(*content)

    def _lose_child(self) -> None:
        self._child.kill()  # If it was this side that failed.
        self._death = EngineStopped(f"The engine's process ended with status {self._child.wait()}.")
        for call in list(self._calls):
            self._answer(call, None, self._death)
        if self._on_end:
            logger.error("%s", self._death)
            self._receive("end", self._death)

    def _remember(self, key: int, own: object) -> None:
        """The child keeps its own for as long as this one lives."""
        self._keys[id(own)] = key
        weakref.finalize(own, self._forget, id(own))

    def _forget(self, identity: int) -> None:
        self._tell(Child.forget, self._keys.pop(identity))

    def _pickle(self, requests: list[Request]) -> bytes:
        _Pickler(pickled := io.BytesIO(), self._keys).dump(requests)
        return pickled.getvalue()


class _Pickler(pickle.Pickler):
    """Writes a key in place of each object that the child keeps."""

    def __init__(self, file: io.BytesIO, keys: dict[int, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._keys = keys

    def reducer_override(self, value: object) -> Any:
        return (kept, (self._keys[id(value)],)) if id(value) in self._keys else NotImplemented
