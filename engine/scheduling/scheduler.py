"""Decides who runs in each step. There are no phases: every sequence catches up with its known tokens."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from collections.abc import Sequence as Items
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trueodds.engine.events import FIRST_WEIGHTS, EngineStats
from trueodds.engine.request import version_under
from trueodds.engine.scheduling.builder import ScheduleBuilder
from trueodds.engine.scheduling.carry import Carry
from trueodds.engine.scheduling.emitted import Events
from trueodds.engine.scheduling.pacing import Pacer
from trueodds.engine.scheduling.policy import Policy, in_blocks, in_rows
from trueodds.engine.scheduling.prefix_cache import PrefixCache
from trueodds.engine.scheduling.queue import Group, Queue, Tenant
from trueodds.engine.scheduling.schedule import Decodes, Draw, Drawn, Schedule, Scored
from trueodds.engine.scheduling.sequence import NO_ROW, Sequence
from trueodds.engine.scheduling.speculation import Drafter
from trueodds.engine.scheduling.steady import SteadyRows
from trueodds.engine.scheduling.turns import Turns, is_streaming
from trueodds.ops.paging import blocks_for
from trueodds.sampling.results import Samples


class Scheduler:
    def __init__(
        self,
        pacer: Pacer,
        *,
        blocks: int,
        rows: int,
        token_budget: int,
        share_prefixes: bool,
        drafter: Drafter | None,
        make_carry: Callable[[], Carry],
    ) -> None:
        """`token_budget` is at least `rows`, and `blocks` hold the longest sequence and a fork of its last block."""
        self.totals = EngineStats()
        self.weight_version = FIRST_WEIGHTS  # It may change only with `clear_cache`.
        self.pacer, self._blocks, self._rows = pacer, blocks, rows
        self._token_budget = token_budget
        self._share_prefixes = share_prefixes
        self._drafter, self._make_carry = drafter, make_carry
        self._tries = 0  # At admission.
        # Each about the step that is being scheduled.
        self._ran_out = False  # Of blocks.
        self._preempted: set[Sequence] = set()  # They sit it out: a last token may still be on the device.
        self._promised: dict[Sequence, int] = {}  # The blocks that each running sequence lacks, once that was asked.
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and the whole prefix cache. Safe even after a step was interrupted midway."""
        self.queue = Queue()
        self._policy, self._turns = Policy(self.queue), Turns(self.queue, self.pacer)
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forgets all KV and scores. Sequences keep only their tokens."""
        for sequence in self.queue.running[::-1]:
            self._vacate(sequence)
        for sequence in self.queue.group_of:
            sequence.restart_scores()
        self.carry = self._make_carry()
        self.cache = PrefixCache(self._blocks, self.carry.pool.forget)
        self.free_rows = list(range(self._rows))
        self._steady = SteadyRows(self._rows, self.cache, self.carry)
        self._builder = ScheduleBuilder(self.cache, self.carry, self.totals, self.pacer, self._token_budget)
        self._builder.schedule.vacated_rows += self.free_rows

    def add(self, sequences: Items[Sequence]) -> None:
        """Those of one request."""
        if sequences:
            self.queue.add(sequences)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. Idempotent, and safe while a step is in flight."""
        sequence.finished = True
        if sequence.row != NO_ROW:
            self._vacate(sequence)
        else:
            self.queue.discard(sequence)

    def stats(self) -> EngineStats:
        blocks, slots = self.cache, self.carry.pool
        return replace(
            self.totals,
            running=len(self.queue.running),
            waiting=self.queue.waiting,
            blocks_held=blocks.capacity - blocks.available,
            blocks_total=blocks.capacity,
            slots_held=slots.capacity - slots.available,
            slots_total=slots.capacity,
        )

    def schedule(self) -> Schedule:
        queue, builder, steady = self.queue, self._builder, self._steady
        self._ran_out, self._preempted, self._promised = False, set(), {}
        steady.renew(builder.schedule)
        if queue.waiting:
            self._admit_claimants()
        drafter = (
            self._drafter if self._drafter and not queue.waiting and self._drafter.suits(len(queue.running)) else None
        )
        if not (stays_steady := self._turns.are_light(steady) and drafter is None):
            steady.leave_all()
        drafts = drafter.propose(queue.running) if drafter else {}
        spare, builder.budget = self._token_budget - len(queue.running), builder.budget - steady.count
        for sequence in self._turns.decoding(steady):
            if sequence.row != NO_ROW:
                draft = drafts.get(sequence, [])[:spare]
                spare -= len(draft)
                builder.decode(sequence, draft, self._free_blocks)
        self._promised = {}
        self._turns.take(self._serve)
        self.totals.steps += 1
        schedule = builder.finish(steady.schedule())
        if stays_steady:
            computed = {chunk.row for chunk in schedule.chunks}
            for sequence, *_ in schedule.draws:
                if sequence.row in computed:
                    steady.enter(sequence, streamed=is_streaming(queue.group_of[sequence]))
        return schedule

    def accept_scores(self, schedule: Schedule, scored: Scored) -> Events:
        for run, result in scored:
            run.result = result
        return [(sequence.id, sequence.accept(None)) for sequence in schedule.scored_only if not sequence.finished]

    def accept_vectors(self, schedule: Schedule, vectors: Iterable[NDArray[np.float32]]) -> Events:
        pairs = zip(schedule.pools, vectors, strict=True)
        return [(it.id, it.accept_vector(vector)) for (it, _), vector in pairs if not it.finished]

    def accept_decodes(self, decodes: Decodes, samples: Samples) -> tuple[Events, Drawn]:
        """Also returns those that need `accept_tokens` and `commit`."""
        if not decodes:
            return (), []
        plain, drawn = self._steady.accept(decodes, samples)
        self.totals.generation_tokens += len(plain.indices)
        return plain, drawn

    def accept_tokens(self, drawn: Drawn) -> tuple[Events, list[Draw]]:
        """Also returns the next draw of each sequence that drew its drafted token: those logits are at hand."""
        emitted, further = [], []
        for (sequence, position, slots, draft), sample in drawn:
            if not sequence.finished:
                emitted.append((sequence.id, sequence.accept(sample)))
                if not sequence.finished and draft[:1] == sequence.tokens[-1:]:
                    further.append(Draw(sequence, position + 1, slots[1:], draft[1:]))
        return emitted, further

    def learn(self, schedule: Schedule, seconds: float, drawing: float) -> None:
        """Before `commit`: the step took `seconds`, of which the host spent `drawing` on its draws."""
        if self.pacer.enabled:
            if schedule.work.tokens and seconds > drawing:
                self.pacer.learn(schedule.work, seconds - drawing)
            self._turns.draw_seconds = drawing / max(1, len(schedule.decodes) + len(schedule.draws))
            for draw in schedule.draws:
                if (group := self.queue.group_of.get(draw.sequence)) is not None:
                    group.draw_seconds = self._turns.draw_seconds

    def commit(self, draws: list[Draw], ending: list[Sequence]) -> None:
        """Ends a step: enters its accepted tokens in the cache, and frees the sequences that finished."""
        for sequence, position, _, draft in draws:
            drawn = sequence.tokens[position:]
            self.totals.generation_tokens += len(drawn)
            self.totals.accepted_tokens += len(drawn[1:])
            if sequence.block_table.length > position and not sequence.steady:
                # The newest token has KV only if the next step was launched on it.
                self.cache.commit_tokens(sequence.block_table, position, drawn[:-1] if draft else drawn)
                self.carry.commit(sequence.block_table)
        for sequence in [*(draw.sequence for draw in draws), *ending]:
            if sequence.finished:
                self.remove(sequence)

    def _admit_claimants(self) -> None:
        """Gives a row to each request that has none, and to those that ran short: a free one, or one that is owed."""
        refusals: Counter[Tenant] = Counter()
        if (overdue := self._policy.overdue) is not None and self._has_row_for(overdue):
            self._admit(overdue, displacing=True)
        while group := self._policy.next_to_admit(refusals):
            if not self._has_row_for(group):
                refusals[group.tenant] += 2
            elif not self._admit(group, displacing=True):
                refusals[group.tenant] += 1
        for tenant in self.queue.tenants.values():
            for group in tenant.seated:
                group.claims = 0

    def _has_row_for(self, claimant: Group) -> bool:
        return bool(self.free_rows) or any(self._policy.displaced_by(claimant, in_rows))

    def _serve(self, group: Group, seconds: float) -> tuple[float, bool]:
        """A request's turn. Its oldest sequences go first, and it starts another only with time to spare."""
        builder, start, draws = self._builder, self._builder.seconds, len(self._builder.schedule.draws)
        ready = deque(it for it in group.running if not it.steady)

        def spent() -> float:
            return builder.seconds - start + (len(builder.schedule.draws) - draws) * group.draw_seconds

        while builder.budget and (left := seconds - spent()) > 0:
            if ready:
                if (sequence := ready.popleft()).row != NO_ROW:  # It may have been preempted meanwhile.
                    builder.advance(sequence, left, self._free_blocks)
                    if self._promised:
                        self._promised[sequence] = _blocks_lacking(sequence)
            elif not group.waiting:
                break
            elif self._ran_out or not (self.free_rows and self._admit(group)):
                group.claims = len(group.running)
                break
            else:
                ready.append(group.running[-1])
        return spent(), not group.waiting and all(it.decoding for it in group.running)

    def _admit(self, group: Group, *, displacing: bool = False) -> bool:
        """Starts its next sequence, if the blocks would then hold the prompts of all that run."""
        sequence = group.waiting[0]
        if sequence in self._preempted:
            return False
        self._tries += 1
        if not self._share_prefixes:
            sequence.block_table.salt = str(self._tries)
        self.cache.match_prefix(sequence.block_table, sequence.tokens, sequence.input_length)
        self._promised = self._promised or {it: _blocks_lacking(it) for it in self.queue.running}
        if not (self._fits(sequence, self._promised.values()) or (displacing and self._displace(group))):
            self.cache.release(sequence.block_table)
            return False
        if not self.free_rows:
            self._preempt(next(self._policy.displaced_by(group, in_rows)))
        self._promised[sequence] = _blocks_lacking(sequence)
        self.queue.start(group)
        sequence.row = heapq.heappop(self.free_rows)
        sequence.weight_version = version_under(sequence.request.adapter, self.weight_version)
        self._builder.schedule.admitted.append(sequence)
        return True

    def _fits(self, sequence: Sequence, promised: Collection[int], blocks: int = 0, slots: int = 0) -> bool:
        """Whether it would, were so many more `blocks` and `slots` free."""
        lacking, table = _blocks_lacking(sequence), sequence.block_table
        if sum(promised) + lacking > self.cache.available + blocks:
            return False
        again = blocks_for(table.length - self.carry.nearest(table, table.length))
        return self.carry.admits([*promised, lacking + again], slots)

    def _displace(self, claimant: Group) -> bool:
        """Preempts sequences that owe it their memory, but only if that frees enough."""
        promised, released, blocks, slots = dict(self._promised), Counter[object](), 0, 0
        for sequence in self._policy.displaced_by(claimant, in_blocks):
            del promised[sequence]
            table = sequence.block_table
            released.update([*table.blocks, *table.held.values()])
            blocks += sum(released[block] == block.ref_count for block in table.blocks)
            slots += sum(released[slot] == slot.ref_count for slot in table.held.values())
            if self._fits(claimant.waiting[0], promised.values(), blocks, slots):
                for owing in [it for it in self._promised if it not in promised]:
                    self._preempt(owing)
                return True
        return False

    def _free_blocks(self, sequence: Sequence) -> bool:
        """For a running sequence. It must wait if the policy chooses itself, or one that is in this step already."""
        self._ran_out = True
        chosen = self._policy.next_to_preempt()
        if chosen is sequence or chosen in self._builder.scheduled:
            return False
        self._preempt(chosen)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """It loses its row, and its KV is left to the prefix cache."""
        if sequence in (admitted := self._builder.schedule.admitted):
            admitted.remove(sequence)
        self._vacate(sequence)
        self._preempted.add(sequence)
        self._promised.pop(sequence, None)
        self.totals.preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        if sequence.steady:
            self._steady.leave(sequence)
        self.queue.stop(sequence)
        self.carry.release(sequence.block_table)
        (self.cache.release if self._share_prefixes else self.cache.discard)(sequence.block_table)
        heapq.heappush(self.free_rows, sequence.row)
        self._builder.schedule.vacated_rows.append(sequence.row)
        sequence.row, sequence.decoding = NO_ROW, False


def _blocks_lacking(sequence: Sequence) -> int:
    return (
        0
        if sequence.steady or sequence.fully_scheduled
        else sequence.block_table.blocks_to_reach(sequence.input_length)
    )
