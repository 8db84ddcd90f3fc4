"""The thread that steps an engine. It knows sequences by their ids, so its caller may be in another process."""

import asyncio
import logging
import threading
from collections.abc import Callable
from collections.abc import Sequence as Items
from concurrent.futures import Future
from functools import partial
from operator import length_hint
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from trueodds.engine.engine import Engine
from trueodds.engine.errors import EngineStopped
from trueodds.engine.events import EngineStats, WeightVersion
from trueodds.engine.offload import INLINE_SIZE, offload, on_this_loop
from trueodds.engine.request import Request
from trueodds.engine.scheduling.emitted import Emitted
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.engine.watchdog import Watchdog
from trueodds.sampling.errors import InvalidRequest

logger = logging.getLogger("trueodds.engine")

Result = TypeVar("Result")
# Both are called from any thread: after each step, and at the end, with what killed the engine if anything did.
OnStep = Callable[[Emitted, EngineStats], object]
OnEnd = Callable[[BaseException | None], object]


class Worker:
    """Its methods are for the event loop. Once started, only its thread touches the engine's sequences."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None asks the thread to end.
        self._sequences: dict[int, Sequence] = {}
        self._frozen = False
        self._watchdog: Watchdog | None = None
        self._watching: asyncio.Task[None] | None = None
        self._ended = asyncio.Event()

    def start(self, step_timeout: float | None, on_step: OnStep, on_end: OnEnd) -> None:
        """A step that takes over `step_timeout` seconds is the engine's death."""
        self._on_end = on_end
        self._watchdog = None if step_timeout is None else Watchdog(step_timeout * self._engine.plan.longest_step)
        arguments = on_step, on_this_loop(self._end)
        thread = threading.Thread(target=self._run, args=arguments, name="trueodds-engine", daemon=True)
        thread.start()
        if self._watchdog and thread.ident:
            self._watching = asyncio.create_task(self._end_if_hung(self._watchdog, thread.ident))

    def stop(self) -> None:
        self._inbox.put(None)

    async def prepare(self, ids: range, requests: list[Request]) -> list[int]:
        """Builds their sequences, kept under the `ids` until `abort`, and returns their prompts' lengths.

        Raises InvalidRequest.
        """
        foreign = any(request.params.logits_processors for request in requests)
        sequences = await offload(size_of(requests), self._engine.prepare, requests, foreign=foreign)
        for own, sequence in zip(ids, sequences, strict=True):
            sequence.id, self._sequences[own] = own, sequence
        return [sequence.prompt_len for sequence in sequences]

    def add(self, ids: Items[int]) -> None:
        self.call(partial(self._engine.add, [self._sequences[own] for own in ids]))

    def abort(self, ids: Items[int]) -> None:
        """Ends those that have not ended, and forgets them all."""
        sequences = [self._sequences.pop(own) for own in ids]
        if running := [sequence for sequence in sequences if not sequence.finished]:
            self.call(partial(self._engine.abort, running))

    def freeze(self, frozen: bool) -> None:
        """While frozen, it takes no step."""
        self.call(partial(setattr, self, "_frozen", frozen))

    async def catch_up(self) -> None:
        """Returns once all that was asked before has been done."""
        await self._between_steps(lambda: None)

    async def clear_cache(self) -> None:
        await self._between_steps(self._engine.clear_cache)

    async def update_weights(self, path: str, within: Path | None) -> WeightVersion:
        """The engine goes on while the folder is checked, and stands still while it is packed."""
        update = await asyncio.to_thread(self._engine.live.check_update, path, within)
        return await self._between_steps(partial(self._engine.update_weights, update))

    def call(self, function: Callable[[], None]) -> None:
        """Has the thread call `function` between two steps, in order. If it raises, the engine dies."""
        self._inbox.put(function)

    async def _between_steps(self, function: Callable[[], Result]) -> Result:
        """As `call`, and waits for the result. An InvalidRequest is raised here, and the engine lives."""
        outcome: Future[Result] = Future()

        def call() -> None:
            if self._watchdog:
                self._watchdog.rest()  # New weights may take longer than a step may.
            try:
                outcome.set_result(function())
            except InvalidRequest as refusal:
                outcome.set_exception(refusal)

        self.call(call)
        called = asyncio.wrap_future(outcome)
        ended: asyncio.Future[Any] = asyncio.create_task(self._ended.wait())
        try:
            await asyncio.wait((called, ended), return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
        if not called.done():
            raise EngineStopped("The engine has stopped.")
        return called.result()

    @property
    def _has_work(self) -> bool:
        return self._engine.busy and not self._frozen

    def _run(self, on_step: OnStep, end: OnEnd) -> None:
        engine, cause, watchdog = self._engine, None, self._watchdog
        engine.pacer.enabled = True
        try:
            while self._read_inbox():
                if watchdog:
                    watchdog.step_begins()
                on_step(Emitted() if self._frozen else engine.step(), engine.stats())
                if watchdog and not self._has_work:
                    watchdog.rest()
        except BaseException as error:
            logger.exception("The engine died.")
            cause = error
            engine.reset()  # Its owner may use it again.
        engine.pacer.enabled = False
        if watchdog:
            watchdog.rest()
        end(cause)

    def _read_inbox(self) -> bool:
        """Makes the pending calls, and waits for one if the engine is idle. Returns False when the thread must end."""
        waits = not self._has_work
        while waits or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            message()
            waits = False
        return True

    async def _end_if_hung(self, watchdog: Watchdog, thread_id: int) -> None:
        self._end(await watchdog.watch(thread_id))
        self.stop()

    def _end(self, cause: BaseException | None) -> None:
        if self._watching:
            self._watching.cancel()
        self._ended.set()
        self._on_end(cause)


def size_of(requests: list[Request]) -> int:
    """The work of preparing them, in token ids. A sequence itself counts as 64."""
    size = sum(length_hint(request.tokens) + 64 * request.params.n for request in requests)
    for params in {id(request.params): request.params for request in requests}.values():
        lists = params.logit_bias, params.stop_token_ids, params.allowed_token_ids, params.logprob_token_ids
        size += sum(map(length_hint, (*lists, *params.bad_words, *params.banned_text)))
    # These read the vocabulary's index, which the first of them builds.
    return size + INLINE_SIZE * any(request.openings or request.params.banned_text for request in requests)
