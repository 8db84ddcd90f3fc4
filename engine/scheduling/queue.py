"""Every open sequence, by request and by tenant. The policy and the turns keep their accounts here."""

from bisect import insort
from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from trueodds.engine.scheduling.sequence import Sequence

_PLACE = attrgetter("priority", "arrival")
# A high guess, so that a batch whose draws may be slow begins with a few.
_STEERED_DRAW_SECONDS = 0.005


@dataclass(eq=False, slots=True)
class Account:
    due: float | None = None  # When its next turn comes, on the clock that it shares with its rivals. None is now.


@dataclass(slots=True)
class Clock:
    """Virtual time: the seconds of work that each of some rivals would have had, were it shared evenly."""

    now: float = 0
    before: float = 0  # Where a newcomer starts, so that it goes ahead of whoever was served last.


@dataclass(eq=False, slots=True, kw_only=True)
class Tenant(Account):
    name: str
    rows: int = 0
    seated: list["Group"] = field(default_factory=list)  # Its groups that have a row.
    unseated: list["Group"] = field(default_factory=list)  # The others, by priority and then by arrival.
    clock: Clock = field(default_factory=Clock)
    turns: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class Group(Account):
    """The sequences of one request. They count as one, however many they are."""

    tenant: Tenant
    priority: int
    streamed: bool
    arrival: int
    waiting: deque[Sequence]  # The preempted ones first.
    running: list[Sequence] = field(default_factory=list)  # Oldest first.
    draw_seconds: float  # What one of its draws last took on the host: masks, processors and the sampler.
    decoded_in: int = 0  # The last step in which its sequences decoded ahead of the turns.
    claims: int = 0  # Rows that it could have used in the last step, and found no room for.
    waiting_since: int = 0  # How many admissions there had been when it was last left without a row.
    overtaken: int = 0  # Admissions of others, while it had waited longest for a first row.


class Queue:
    def __init__(self) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.running: list[Sequence] = []  # In the order of their admission.
        self.waiting = 0
        self.group_of: dict[Sequence, Group] = {}
        self._unseated: dict[Group, None] = {}  # Of all tenants, in the order in which they began to wait.
        self._arrivals = count()
        self._admissions = 0

    @property
    def longest_waiting(self) -> Group | None:
        return next(iter(self._unseated), None)

    def add(self, sequences: Items[Sequence]) -> None:
        request, arrival = sequences[0].request, next(self._arrivals)
        tenant = self.tenants.setdefault(request.tenant, Tenant(name=request.tenant))
        steered = sequences[0].steering.needs_tokens or request.params.logit_bias
        group = Group(
            tenant=tenant,
            priority=request.priority,
            streamed=request.streamed,
            arrival=arrival,
            waiting=deque(sequences),
            draw_seconds=_STEERED_DRAW_SECONDS if steered else 0,
        )
        self.group_of.update(dict.fromkeys(sequences, group))
        self.waiting += len(sequences)
        self._unseat(group)

    def start(self, group: Group) -> None:
        """Its first waiting sequence has got a row."""
        if (passed := self.longest_waiting) is not None and passed is not group:
            passed.overtaken += 1
        if not group.running:
            self._leave_unseated(group)
            group.tenant.seated.append(group)
        group.running.append(sequence := group.waiting.popleft())
        self.running.append(sequence)
        sequence.admission = self._admissions = self._admissions + 1
        group.tenant.rows += 1
        group.claims = max(0, group.claims - 1)
        self.waiting -= 1

    def stop(self, sequence: Sequence) -> None:
        """It has lost its row. It waits for another, unless it has finished."""
        group = self.group_of[sequence]
        self.running.remove(sequence)
        group.running.remove(sequence)
        group.tenant.rows -= 1
        if sequence.finished:
            del self.group_of[sequence]
        else:
            group.waiting.appendleft(sequence)
            self.waiting += 1
        if not group.running:
            group.tenant.seated.remove(group)
            group.claims = 0
            group.overtaken = 0 if sequence.finished else group.overtaken
            if group.waiting:
                self._unseat(group)
            self._drop_if_idle(group.tenant)

    def discard(self, sequence: Sequence) -> None:
        """For one that has no row. Idempotent."""
        if (group := self.group_of.pop(sequence, None)) is not None:
            group.waiting.remove(sequence)
            self.waiting -= 1
            if not (group.waiting or group.running):
                self._leave_unseated(group)
                self._drop_if_idle(group.tenant)

    def _unseat(self, group: Group) -> None:
        insort(group.tenant.unseated, group, key=_PLACE)
        self._unseated[group] = None
        group.waiting_since = self._admissions

    def _leave_unseated(self, group: Group) -> None:
        group.tenant.unseated.remove(group)
        del self._unseated[group]

    def _drop_if_idle(self, tenant: Tenant) -> None:
        if not (tenant.seated or tenant.unseated):
            del self.tenants[tenant.name]
