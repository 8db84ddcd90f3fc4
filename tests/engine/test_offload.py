"""Work that leaves the event loop."""

import asyncio
import threading

import pytest

from trueodds.engine.offload import give_way, offload


@pytest.mark.parametrize(("size", "foreign"), [(2**20, False), (2**25, False), (5000, True)])
def test_small_work_waits_behind_neither_large_nor_foreign_work(size, foreign):
    async def main():
        released = threading.Event()
        stuck = asyncio.gather(*(offload(size, released.wait, foreign=foreign) for _ in range(50)))
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(offload(5000, threading.current_thread), 60)
        finally:
            released.set()
            await stuck

    assert asyncio.run(main()) is not threading.current_thread()


def test_cancelled_work_has_stopped_when_its_caller_goes_on_and_the_rest_never_starts():
    events = []

    def endless():
        events.append("started")
        try:
            while True:
                give_way()
        finally:
            events.append("stopped")

    async def main():
        tasks = [asyncio.create_task(offload(2**20, endless)) for _ in range(3)]
        while not events:
            await asyncio.sleep(0.01)
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks) and events == ["started", "stopped"]

    asyncio.run(main())
