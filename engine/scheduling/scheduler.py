"""Decides what each step computes. There are no phases: every sequence catches up with its known tokens."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from trueodds.engine.events import EngineStats
from trueodds.engine.scheduling.carry import Carry
from trueodds.engine.scheduling.policy import Policy
from trueodds.engine.scheduling.prefix_cache import PLACEHOLDER, BlockTable, PrefixCache, Score
from trueodds.engine.scheduling.schedule import Chunk, Draw, Drawn, Schedule, Scored
from trueodds.engine.scheduling.sequence import NO_ROW, Emitted, Sequence
from trueodds.engine.scheduling.speculation import Drafter
from trueodds.ops.paging import BLOCK_SIZE, blocks_for

# A wider score is made anew from the cached hidden state, so that the memory plan can count on this size.
MAX_CACHED_ALTERNATIVES = 128
# A chat template may open a reply with tokens, such as `<think>`, that it drops from the next turn's history.
_REPLY_OPENING = 16


class Scheduler:
    def __init__(
        self,
        policy: Policy,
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
        self._policy, self._blocks, self._rows = policy, blocks, rows
        self._token_budget = token_budget
        self._share_prefixes = share_prefixes
        self._drafter, self._make_carry = drafter, make_carry
        self._admissions = 0
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and the whole prefix cache. Safe even after a step was interrupted midway."""
        self.carry = self._make_carry()
        self.cache = PrefixCache(self._blocks, self.carry.pool.forget)
        self.free_rows = list(range(self._rows))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self._next = Schedule(vacated_rows=list(range(self._rows)))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. Idempotent, and safe while a step is in flight."""
        sequence.finished = True
        if sequence.row != NO_ROW:
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def stats(self) -> EngineStats:
        blocks, slots = self.cache, self.carry.pool
        return replace(
            self.totals,
            running=len(self.running),
            waiting=len(self.waiting),
            blocks_held=blocks.capacity - blocks.available,
            blocks_total=blocks.capacity,
            slots_held=slots.capacity - slots.available,
            slots_total=slots.capacity,
        )

    def schedule(self) -> Schedule:
        budget, preemptions = self._token_budget, self.totals.preemptions
        drafts = self._drafter.propose(self.running) if self._drafter and not self.waiting else {}
        at = 0
        while at < len(self.running):  # Preemption shortens the list meanwhile.
            sequence = self.running[at]
            at += 1
            share = self._policy.token_share(sequence, budget, len(self.running) - at)
            budget -= self._advance(sequence, share, drafts.get(sequence, []))
        if self.waiting and self.totals.preemptions == preemptions:
            self._admit(budget)
        schedule, self._next = self._next, Schedule()
        schedule.copies, schedule.page_copies = self.cache.end_step(), self.carry.end_step()
        self.totals.steps += 1
        return schedule

    def accept_scores(self, schedule: Schedule, scored: Scored) -> Emitted:
        for score, result in scored:
            score.result = result
        return [(sequence, sequence.accept(None)) for sequence in schedule.scored_only if not sequence.finished]

    def accept_tokens(self, drawn: Drawn) -> tuple[Emitted, list[Draw]]:
        """Also returns the next draw of each sequence that drew its drafted token: those logits are at hand."""
        emitted, further = [], []
        for (sequence, position, slots, draft), sample in drawn:
            if not sequence.finished:
                emitted.append((sequence, sequence.accept(sample)))
                if not sequence.finished and draft[:1] == sequence.tokens[-1:]:
                    further.append(Draw(sequence, position + 1, slots[1:], draft[1:]))
        return emitted, further

    def commit(self, schedule: Schedule) -> None:
        """Ends a step: enters its accepted tokens in the cache, and frees the sequences that finished."""
        for sequence, position, _, draft in schedule.draws:
            drawn = sequence.tokens[position:]
            self.totals.generation_tokens += len(drawn)
            self.totals.accepted_tokens += len(drawn[1:])
            if sequence.block_table.length > position:
                # The newest token has KV only if the next step was launched on it.
                self.cache.commit_tokens(sequence.block_table, position, drawn[:-1] if draft else drawn)
                self.carry.commit(sequence.block_table)
        for sequence in [*(draw.sequence for draw in schedule.draws), *schedule.scored_only]:
            sequence.in_flight -= 1
            if sequence.finished:
                self.remove(sequence)

    def _admit(self, budget: int) -> None:
        """Starts waiting sequences, as long as the blocks would hold the prompts of all that run."""
        promised = list(map(_blocks_lacking, self.running))
        while self.waiting and self.free_rows and budget > 0:
            sequence = self._policy.next_to_admit(self.waiting)
            self._admissions += 1
            if not self._share_prefixes:
                sequence.block_table.salt = str(self._admissions)
            self.cache.match_prefix(sequence.block_table, sequence.tokens, sequence.input_length)
            lacking, table = _blocks_lacking(sequence), sequence.block_table
            again = blocks_for(table.length - self.carry.nearest(table, table.length))
            if sum(promised) + lacking > self.cache.available or not self.carry.admits([*promised, lacking + again]):
                self.cache.release(sequence.block_table)
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.row = heapq.heappop(self.free_rows)
            self._next.admitted.append(sequence)
            budget -= self._advance(sequence, self._policy.token_share(sequence, budget, 0), [])
            promised.append(_blocks_lacking(sequence))

    def _advance(self, sequence: Sequence, budget: int, draft: list[int]) -> int:
        """Schedules up to `budget` tokens of work towards the sequence's next event. Returns how many it took."""
        if sequence.fully_scheduled:
            return 0
        self.cache.match_prefix(sequence.block_table, sequence.tokens, min(sequence.input_length, len(sequence.tokens)))
        spent = self._schedule_scores(sequence, budget)
        if (first_output := sequence.missing_output) is None:
            draft = []
        elif positions := self._reserve(sequence, first_output, budget - spent):
            draft = self._usable(sequence, positions, draft[: budget - spent - len(positions)])
            self._schedule_chunk(sequence, positions, first_output, draft)
            self._schedule_scores(sequence, len(positions))
            spent += len(positions) + len(draft)
        if sequence.next_scored is None and sequence.missing_output is None:
            self._schedule_event(sequence, draft)
        return spent

    def _schedule_scores(self, sequence: Sequence, budget: int) -> int:
        """Scores the prompt as far as it has hidden states. Returns how many scores the cache did not have."""
        if sequence.params.prompt_logprobs is None:
            return 0
        table, spent = sequence.block_table, 0
        alternatives, temperature = sequence.score_alternatives, sequence.params.prompt_temperature
        while (position := sequence.next_scored) is not None and table.has_output(position - 1):
            cache, offset = table.scores_at(position - 1), (position - 1) % BLOCK_SIZE
            score, token_id = cache.get(offset), sequence.tokens[position]
            if (
                score is None
                or (score.token_id, score.temperature) != (token_id, temperature)
                or score.alternatives < alternatives
            ):
                if spent == budget:
                    break
                spent += 1
                score = Score(token_id, alternatives, temperature)
                self._next.scores.append((table.slot(position - 1), score))
                if alternatives <= MAX_CACHED_ALTERNATIVES:
                    cache[offset] = score
            sequence.scores.append(score)
        return spent

    def _reserve(self, sequence: Sequence, first_output: int, budget: int) -> range:
        """The positions to compute next, with blocks freed for them by preemption. Empty if it must wait."""
        table = sequence.block_table
        # A prefix that was cached without hidden states, or without its carry, is computed again.
        if (start := self.carry.rewind(table, min(first_output, table.length))) is None:
            return range(0)
        stop = min(sequence.input_length, start + budget)
        self._count_prompt(sequence, start, cached=True)
        if stop > table.length and not self.cache.can_extend(table):
            return range(0)
        while not self._fits(table, range(start, stop), 0):
            if not (behind := self.running[self.running.index(sequence) + 1 :]):
                return range(0)
            self._vacate(preempted := self._policy.next_to_preempt(behind))
            self.waiting.appendleft(preempted)
            self.totals.preemptions += 1
        return range(start, stop)

    def _fits(self, table: BlockTable, positions: range, drafts: int) -> bool:
        blocks = table.blocks_to_reach(positions.stop + drafts)
        return blocks <= self.cache.available and self.carry.fits(table, positions, drafts)

    def _usable(self, sequence: Sequence, positions: range, draft: list[int]) -> list[int]:
        """A draft goes only with a plain decode step, and only into free blocks."""
        table = sequence.block_table
        fits = draft and table.length == sequence.input_length - 1 and self._fits(table, positions, len(draft))
        return draft if fits else []

    def _schedule_chunk(self, sequence: Sequence, positions: range, first_output: int, draft: list[int]) -> None:
        table, start = sequence.block_table, positions.start
        token_ids = sequence.tokens[start : positions.stop] + [PLACEHOLDER] * (positions.stop - len(sequence.tokens))
        # Where it parts from what is cached, where its choices do, and before its next turn may.
        landmarks = table.length, sequence.prompt_len, sequence.prompt_len - _REPLY_OPENING
        self.cache.extend(table, token_ids[table.length - start :] + [PLACEHOLDER] * len(draft))
        outputs = range(first_output, positions.stop + len(draft))
        self.cache.mark_outputs(table, outputs)
        slots = [table.slot(position) for position in outputs]
        placement = self.carry.advance(table, positions, len(draft), landmarks)
        self._next.chunks.append(Chunk(sequence.row, start, token_ids + draft, slots, *table.publish(), placement))
        self._count_prompt(sequence, positions.stop, cached=False)
        self.totals.computed_tokens += len(positions) + len(draft)
        self.totals.drafted_tokens += len(draft)

    def _schedule_event(self, sequence: Sequence, draft: list[int]) -> None:
        end = sequence.input_length
        if sequence.counted < sequence.prompt_len:
            cached = min(end, sequence.block_table.length)
            if sequence.max_length > sequence.prompt_len + 1:  # Its second token will need the carry too.
                cached = self.carry.nearest(sequence.block_table, cached)
            self._count_prompt(sequence, cached, cached=True)
            self._count_prompt(sequence, sequence.prompt_len, cached=False)
        sequence.in_flight += 1
        if sequence.generates:
            slots = [sequence.block_table.slot(position) for position in range(end - 1, end + len(draft))]
            self._next.draws.append(Draw(sequence, end, slots, draft))
        else:
            self._next.scored_only.append(sequence)

    def _count_prompt(self, sequence: Sequence, upto: int, *, cached: bool) -> None:
        count = min(upto, sequence.prompt_len) - sequence.counted
        if count > 0:
            sequence.counted += count
            self.totals.prompt_tokens += count
            if cached:
                sequence.cached_tokens += count
                self.totals.cached_prompt_tokens += count

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.carry.release(sequence.block_table)
        self.cache.release(sequence.block_table)
        heapq.heappush(self.free_rows, sequence.row)
        self._next.vacated_rows.append(sequence.row)
        sequence.row = NO_ROW


def _blocks_lacking(sequence: Sequence) -> int:
    return 0 if sequence.fully_scheduled else sequence.block_table.blocks_to_reach(sequence.input_length)
