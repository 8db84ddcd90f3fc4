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

from trueodds.engine.engine import Engine, Params, Prompts, params_by_prompt
from trueodds.engine.errors import EngineStopped, Overloaded
from trueodds.engine.events import EngineStats
from trueodds.engine.generation import Generation, Observer
from trueodds.engine.scheduling.sequence import Emitted, Sequence
from trueodds.sampling.errors import InvalidRequest

logger = logging.getLogger("trueodds.engine")

# Up to this many ids, checking a request takes less time than a hop to another thread.
_INLINE_IDS = 4096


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
        each = params_by_prompt(prompts, params)
        count = sum(own.n for own in each)
        self._check_room(count)
        ids = sum(
            own.n * (length_hint(prompt) + len(own.logit_bias) + 64) for prompt, own in zip(prompts, each, strict=True)
        )
        steered = any(own.logits_processors or own.grammar or own.bad_words or own.allowed_token_ids for own in each)
        prepare = partial(self.engine.prepare, prompts, each, cache_salt)
        self._preparing += count
        try:
            sequences = await asyncio.to_thread(prepare) if steered or ids > _INLINE_IDS else prepare()
        finally:
            self._preparing -= count
        self._check_alive()
        generation = Generation(sequences, self._withdraw, self._max_unread_tokens, self._observer)
        self._readers.update(dict.fromkeys(sequences, generation))
        self._inbox.put(partial(self.engine.add, sequences))
        return generation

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
            limit = f"{rows} may run and {self._max_waiting} may wait (--max-waiting-sequences)"
            raise InvalidRequest(f"The request has {count} sequences, but only {limit}.", "n")
        # While sequences wait for memory, a free row is no place to run.
        places = self._stats.running if self._stats.waiting else rows
        if len(self._readers) + self._preparing + count > places + self._max_waiting:
            raise Overloaded(f"The queue is full: at most {self._max_waiting} sequences may wait.")

    def _withdraw(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            del self._readers[sequence]
        self._inbox.put(partial(self.engine.abort, sequences))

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
        """Does all that is asked, and waits for a message if there is no work. False once told to end."""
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
