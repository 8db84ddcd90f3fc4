"""The engine on a thread of its own, for asyncio callers."""

import asyncio
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import length_hint
from queue import SimpleQueue
from typing import Self

from trueodds.engine.engine import Engine
from trueodds.engine.errors import EngineStopped, Overloaded
from trueodds.engine.events import EngineStats
from trueodds.engine.generation import Generation, Observer
from trueodds.engine.offload import UNBOUNDED, offload
from trueodds.engine.request import Params, Prompts, Request, requests_for
from trueodds.engine.scheduling.sequence import Emitted, Sequence
from trueodds.sampling.errors import InvalidRequest

logger = logging.getLogger("trueodds.engine")


class AsyncEngine:
    """An async context manager. While it is open, only its thread touches `engine`'s sequences."""

    def __init__(
        self,
        engine: Engine,
        *,
        max_waiting: int = 4096,
        max_unread_tokens: int = 65536,
        observer: Observer | None = None,
    ) -> None:
        self.engine = engine
        self.alive = False
        self._max_waiting = max_waiting
        self._max_unread_tokens = max_unread_tokens
        self._observer = observer
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None asks the thread to end.
        self._readers: dict[Sequence, Generation] = {}
        self._preparing = 0
        self._stats = engine.stats()
        self._stopped = asyncio.Event()
        self._cause: BaseException | None = None

    async def __aenter__(self) -> Self:
        self.alive = True
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._run, args=(loop,), name="trueodds-engine", daemon=True).start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._fail_all("The engine is shutting down.")
        self._inbox.put(None)
        await self.wait_stopped()

    async def submit(self, prompts: Prompts, params: Params, cache_salt: str = "") -> Generation:
        """Queues each prompt's `n` choices; or none, and raises InvalidRequest, Overloaded or EngineStopped."""
        return await self.submit_requests(requests_for(prompts, params, cache_salt))

    async def submit_requests(self, requests: list[Request]) -> Generation:
        """Queues all the requests' choices or none, and raises as `submit` does."""
        count = sum(request.params.n for request in requests)
        self._check_room(count)
        self._preparing += count
        try:
            sequences = await offload(sum(map(_size, requests)), self.engine.prepare, requests)
        finally:
            self._preparing -= count
        self._check_alive()
        generation = Generation(sequences, self._withdraw, self._max_unread_tokens, self._observer)
        self._readers.update(dict.fromkeys(sequences, generation))
        self.call(partial(self.engine.add, sequences))
        return generation

    def call(self, function: Callable[[], None]) -> None:
        """Has the engine's thread call `function` between two steps, in order. If it raises, the engine dies."""
        self._inbox.put(function)

    def stats(self) -> EngineStats:
        """As of the last step; what was submitted since counts as waiting."""
        return replace(self._stats, waiting=max(0, len(self._readers) - self._stats.running))

    async def wait_stopped(self) -> BaseException | None:
        """Returns once the engine's thread has ended, with what killed it, if anything did."""
        await self._stopped.wait()
        return self._cause

    def _check_alive(self) -> None:
        if not self.alive:
            raise EngineStopped("The engine is not running.")

    def _check_room(self, count: int) -> None:
        self._check_alive()
        rows = self.engine.plan.max_num_seqs
        if count > rows + self._max_waiting:
            limit = f"{rows} may run and {self._max_waiting} may wait (AsyncEngine.max_waiting)"
            raise InvalidRequest(f"The request has {count} sequences, but only {limit}.", "n")
        # Sequences that wait while rows are free lack memory, so the free rows do not count.
        places = self._stats.running if self._stats.waiting else rows
        if len(self._readers) + self._preparing + count > places + self._max_waiting:
            raise Overloaded(f"The queue is full: at most {self._max_waiting} sequences may wait.")

    def _withdraw(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            del self._readers[sequence]
        self.call(partial(self.engine.abort, sequences))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        cause = None
        try:
            while self._read_inbox():
                loop.call_soon_threadsafe(self._deliver, self.engine.step(), self.engine.stats())
        except BaseException as error:
            logger.exception("The engine died.")
            cause = error
            self.engine.reset()  # Its owner may use it again.
        loop.call_soon_threadsafe(self._end, cause)

    def _read_inbox(self) -> bool:
        """Makes the pending calls, and waits for one if the engine is idle. Returns False when the thread must end."""
        waits = not self.engine.busy
        while waits or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            message()
            waits = False
        return True

    def _deliver(self, emitted: Emitted, stats: EngineStats) -> None:
        self._stats = stats
        for sequence, event in emitted:
            if (generation := self._readers.get(sequence)) is not None:
                generation.deliver(event)

    def _end(self, cause: BaseException | None) -> None:
        self._cause = cause
        self._fail_all("The engine has died; the server's log has the cause.")
        self._stopped.set()

    def _fail_all(self, message: str) -> None:
        self.alive = False
        for generation in set(self._readers.values()):
            generation.fail(message)


def _size(request: Request) -> float:
    """The work of preparing it, in token ids."""
    params = request.params
    if params.logits_processors or params.grammar or params.bad_words or params.allowed_token_ids:
        return UNBOUNDED
    return params.n * (length_hint(request.tokens) + len(params.logit_bias) + 64)  # 64 for the sequence itself.
