"""Equal pieces of device memory that sequences share, and that the prefix cache keeps until they are needed."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

Key = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    ref_count: int = 1
    cached_as: tuple[Hashable, Key] | None = None  # Otherwise only those who hold it know of it.
    favoured: bool = False  # Likely to be wanted again.
    filled: int = 0  # Of a window's page: how many positions from its start have KV.


class SlotPool:
    def __init__(self, size: int) -> None:
        """Slot 0 is for padding, and is never handed out."""
        self._empty = list(range(size - 1, 0, -1))
        self.capacity = len(self._empty)
        self._cached: dict[Hashable, dict[Key, Slot]] = {}
        # Cached but unreferenced, least recently used first. The second has the favoured ones.
        self._idle: tuple[OrderedDict[Slot, None], ...] = OrderedDict(), OrderedDict()
        self._in_step: list[Slot] = []

    @property
    def available(self) -> int:
        return len(self._empty) + sum(map(len, self._idle))

    def allocate(self) -> Slot:
        """Evicts from the longer queue, so that each kind can keep half of the idle slots."""
        if not self._empty:
            longer = max(self._idle, key=len)
            self.uncache(next(iter(longer)))
        return Slot(self._empty.pop())

    def ref(self, slot: Slot) -> Slot:
        self._idle[slot.favoured].pop(slot, None)
        slot.ref_count += 1
        return slot

    def unref(self, slot: Slot) -> None:
        slot.ref_count -= 1
        if not slot.ref_count:
            if slot.cached_as is None:
                self._empty.append(slot.id)
            else:
                self._idle[slot.favoured][slot] = None

    def unref_after_step(self, slot: Slot) -> None:
        """For one that the step being scheduled still reads or writes."""
        self._in_step.append(slot)

    def end_step(self) -> None:
        for slot in self._in_step:
            self.unref(slot)
        self._in_step.clear()

    def cached(self, owner: Hashable) -> Mapping[Key, Slot]:
        return self._cached.get(owner, {})

    def cache(self, slot: Slot, owner: Hashable, key: Key) -> None:
        """Makes a held slot known to others, unless another has its place."""
        if self._cached.setdefault(owner, {}).setdefault(key, slot) is slot:
            slot.cached_as = owner, key

    def uncache(self, slot: Slot) -> None:
        if slot.cached_as is not None:
            (owner, key), slot.cached_as = slot.cached_as, None
            del self._cached[owner][key]
            if not self._cached[owner]:
                del self._cached[owner]
            if not slot.ref_count:
                del self._idle[slot.favoured][slot]
                self._empty.append(slot.id)

    def forget(self, owner: Hashable) -> None:
        for slot in list(self.cached(owner).values()):
            self.uncache(slot)
