"""Finished responses, in this process's memory."""

from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from cachetools import LRUCache

from trueodds.server.errors import ApiError


@dataclass(frozen=True)
class Stored:
    """JSON rather than objects, so that its size is known."""

    response: bytes
    items: bytes  # The whole conversation up to the response's end, so no entry depends on another.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    """When it is full, the tenant who holds most loses the response that was used longest ago. For one thread."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # Bytes.
        self._entries = defaultdict[str, LRUCache[str, Stored]](lambda: LRUCache(capacity, attrgetter("size")))

    def put(self, tenant: str, response_id: str, stored: Stored) -> bool:
        """Returns whether it is kept."""
        if stored.size > self.capacity:
            return False
        self._entries[tenant][response_id] = stored
        while sum(entries.currsize for entries in self._entries.values()) > self.capacity:
            max(self._entries.values(), key=attrgetter("currsize")).popitem()
        return response_id in self._entries[tenant]

    def get(self, tenant: str, response_id: str, param: str = "response_id") -> Stored:
        """Another tenant's response gets the same 404 as one that does not exist."""
        entries = self._entries[tenant]
        if response_id not in entries:
            message = (
                f"No response with the id {response_id[:100]!r} is stored for this API key. Responses are kept in one "
                "process's memory, until it restarts or needs the room (--max-stored-response-bytes)."
            )
            raise ApiError(404, message, param, "response_not_found")
        return entries[response_id]

    def delete(self, tenant: str, response_id: str) -> None:
        self.get(tenant, response_id)
        del self._entries[tenant][response_id]
