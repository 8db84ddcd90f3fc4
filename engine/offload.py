"""The one rule for what leaves the event loop."""

import asyncio
import math
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

# So many bytes or token ids are dealt with in less time than a thread would wait for the GIL.
INLINE_SIZE = 4096
UNBOUNDED = math.inf  # The size of work that its input does not bound, such as a user's code.


async def offload(size: float, work: Callable[..., Result], *args: object) -> Result:
    """Calls `work` on a thread, unless the `size` of its input is small."""
    return await asyncio.to_thread(work, *args) if size > INLINE_SIZE else work(*args)
