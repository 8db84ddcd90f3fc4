"""Gives out the processes that try grammars, so that a slow grammar holds up a quick one only briefly."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from trueodds.server.structured.recipe import Built
from trueodds.server.structured.trial import TooSlow, Trial

WORKERS = 2  # In each of the two lanes.
_QUICK_SECONDS = 0.25


class TrialPool:
    """Nothing in a grammar tells how long it will take. So each is tried briefly, and then among the slow ones."""

    def __init__(self, seconds: float) -> None:
        self._lanes = [_Lane(limit) for limit in sorted({min(seconds, _QUICK_SECONDS), seconds})]

    async def run(self, recipe: bytes) -> Built:
        """As `Trial.run`. Cancelling it ends the trial."""
        for lane in self._lanes[:-1]:
            try:
                return await lane.run(recipe)
            except TooSlow:
                continue
        return await self._lanes[-1].run(recipe)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class _Lane:
    def __init__(self, seconds: float) -> None:
        self._threads = ThreadPoolExecutor(WORKERS, "grammar-trial")
        self._trials = [Trial(seconds) for _ in range(WORKERS)]
        self._idle: asyncio.LifoQueue[Trial] = asyncio.LifoQueue()  # So a quiet server starts only one process.
        for trial in self._trials:
            self._idle.put_nowait(trial)

    async def run(self, recipe: bytes) -> Built:
        trial = await self._idle.get()
        running = asyncio.wrap_future(self._threads.submit(trial.run, recipe))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            while not running.done():  # Its process may not have started yet.
                trial.interrupt()
                await asyncio.wait([running], timeout=0.05)
            running.exception()
            trial.close()
            raise
        finally:
            self._idle.put_nowait(trial)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for trial in self._trials:
            trial.close()
