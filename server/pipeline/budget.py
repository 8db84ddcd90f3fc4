"""The memory that open requests may hold together: their bodies, what is parsed from them, and their unread output.

The amounts are upper estimates, taken before the memory is. For the event loop alone.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ByteSize

from trueodds.engine.heap import release_freed_memory
from trueodds.engine.offload import offload
from trueodds.server.config import Limits
from trueodds.server.errors import ApiError

DEFAULT_CAPACITY = 4 * 2**30
# A request may hold so many times what it leaves free. So large ones always leave room for smaller ones.
_TIMES_THE_REST = 4
# One that has begun would lose its work, so it may grow until only this share of the budget is left.
_LAST_RESERVE = 1 / 64
_BYTES_AT_ONCE = 2**18  # What `paying` lets its work keep before it takes that.

# Measured on the worst inputs, such as a text of digits, each of them a token, with one character beyond 16 bits.
BYTES_PER_BODY_BYTE = 24
BYTES_PER_JSON_ITEM = 700  # A string, an array or an object, with its wire model and its copies.


class Budget:
    def __init__(self, limits: Limits, default_capacity: int = DEFAULT_CAPACITY) -> None:
        self.limits = limits
        self.capacity = limits.max_request_memory or default_capacity
        self.held: Counter[str] = Counter()  # By tenant, as is the next.
        self.requests: Counter[str] = Counter()
        self._freed = 0

    @contextmanager
    def hold(self, tenant: str) -> Iterator["Hold"]:
        hold = Hold(self, tenant)
        try:
            yield hold
        finally:
            self._freed += hold.close()
            if self._freed > self.capacity // 16:
                self._freed = 0
                asyncio.get_running_loop().run_in_executor(None, release_freed_memory)


class Hold:
    """One request's part of the budget. It counts as a request from its first byte."""

    def __init__(self, budget: Budget | None = None, tenant: str = "") -> None:
        """Without a budget it refuses nothing."""
        self._budget, self._tenant = budget, tenant
        self._size = 0
        self.begun = False  # Whether the engine has accepted some of the request.

    def take(self, size: int) -> None:
        """Raises ApiError, and then takes nothing."""
        self.check(size)
        self._change(size)

    def check(self, size: int) -> None:
        """Raises what `take` would."""
        if (budget := self._budget) is None or size <= 0:
            return
        most, own = budget.limits.max_requests_per_key, self._size + size
        if not self._size and most is not None and budget.requests[self._tenant] >= most:
            raise _later(f"This API key has too many open requests; {budget.limits.describe('max_requests_per_key')}.")
        pools = [(budget.capacity, budget.held.total(), "--max-request-memory")]
        if budget.limits.max_memory_per_key is not None:
            pools.append((budget.limits.max_memory_per_key, budget.held[self._tenant], "--max-memory-per-key"))
        for capacity, _, flag in pools:
            if own > _TIMES_THE_REST * (capacity - own):
                largest = _shown(capacity * _TIMES_THE_REST // (_TIMES_THE_REST + 1))
                message = f"The request would need {_shown(own)} of memory, and one may have {largest} ({flag})."
                raise ApiError(413, message, code="limit_exceeded")
        for capacity, held, flag in pools:
            if capacity - held - size < min(own / _TIMES_THE_REST, capacity * _LAST_RESERVE if self.begun else own):
                raise _later(f"The request needs {_shown(own)} of memory, and open requests hold too much ({flag}).")

    def give_back(self, size: int) -> None:
        self._change(-size)

    def affordable(self, size: int) -> int:
        """How much to take ahead, for output that may come to `size`."""
        if (budget := self._budget) is None:
            return size
        return min(size, min(budget.capacity, budget.limits.max_memory_per_key or budget.capacity) // 16)

    def close(self) -> int:
        """Returns what it held."""
        self._change(-(size := self._size))
        self._budget = None
        return size

    def _change(self, size: int) -> None:
        if self._budget is not None:
            self._budget.held[self._tenant] += size
            self._budget.requests[self._tenant] += (self._size + size > 0) - (self._size > 0)
            self._size += size


async def paying(hold: Hold, size: int, work: Iterator[int]) -> None:
    """Does `work` through `offload`. It yields the bytes that it keeps, and `hold` takes them as it goes."""

    def some() -> int:
        kept = 0
        for more in work:
            if (kept := kept + more) >= _BYTES_AT_ONCE:
                break
        return kept

    kept = _BYTES_AT_ONCE
    while kept >= _BYTES_AT_ONCE:
        hold.take(kept := await offload(size, some))


def _later(message: str) -> ApiError:
    return ApiError(429, message, code="overloaded", headers={"Retry-After": "1"})


def _shown(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")
