"""The one rule for what leaves the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")

# So many bytes or token ids are dealt with in less time than a thread would wait for the GIL.
INLINE_SIZE = 4096
_FOREIGN_THREADS = 4

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


async def offload(size: int, work: Callable[..., Result], *args: object, foreign: bool = False) -> Result:
    """Calls `work` on a thread, unless the `size` of its input is small. It waits only behind work of its own size.

    `foreign` is for an operator's code, which may take any time. Cancelling other work returns once it has stopped.
    """
    if size <= INLINE_SIZE and not foreign:
        return work(*args)
    context, cancelled = copy_context(), threading.Event()
    context.run(_cancelled.set, cancelled)
    job = _lane(max(size, INLINE_SIZE).bit_length() // 2, foreign).submit(context.run, work, *args)
    try:
        return await asyncio.wrap_future(job)
    except asyncio.CancelledError:
        cancelled.set()
        if not (job.cancel() or foreign):
            with contextlib.suppress(Exception, asyncio.CancelledError):
                await asyncio.wrap_future(job)  # Until then it holds its memory.
        raise
    finally:
        del job  # With its exception it would make a cycle, and keep the request until the next full collection.


def stop_if_cancelled() -> None:
    """Long work calls this between its parts. It raises if nobody waits for the `offload` any more."""
    if (cancelled := _cancelled.get()) is not None and cancelled.is_set():
        raise CancelledError


@cache
def _lane(size_class: int, foreign: bool) -> ThreadPoolExecutor:
    """For sizes within a factor of four. More threads would only take the GIL from the engine's."""
    return ThreadPoolExecutor(_FOREIGN_THREADS if foreign else 1, f"trueodds-offload-{size_class}")
