"""Decides what each step computes. There are no phases: every sequence catches up with its known tokens."""

import heapq
from collections import deque
from dataclasses import replace

from trueodds.engine.events import EngineStats
from trueodds.engine.scheduling.prefix_cache import PLACEHOLDER, PrefixCache, Score
from trueodds.engine.scheduling.schedule import Chunk, Draw, Schedule
from trueodds.engine.scheduling.sequence import NO_ROW, Sequence
from trueodds.engine.scheduling.speculation import Drafter
from trueodds.ops.paging import BLOCK_SIZE

# A wider score is made anew from the cached hidden state, so that the memory plan can count on this size.
MAX_CACHED_ALTERNATIVES = 128


class Scheduler:
    def __init__(
        self, *, blocks: int, rows: int, token_budget: int, share_prefixes: bool = True, drafter: Drafter | None = None
    ) -> None:
        """`token_budget` is at least `rows`, and the pool holds the longest sequence and one block more, to fork."""
        self.totals = EngineStats()
        self._blocks, self._rows = blocks, rows
        self._token_budget = token_budget
        self._share_prefixes = share_prefixes
        self._drafter = drafter
        self._admissions = 0
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and the whole prefix cache. It reads none of them, so they may be half changed."""
        self.pool = PrefixCache(self._blocks)
        self.free_rows = list(range(self._rows))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self._plan = Schedule(vacated_rows=list(range(self._rows)))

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
        held = self.pool.capacity - self.pool.available
        counts = {"running": len(self.running), "waiting": len(self.waiting)}
        return replace(self.totals, **counts, blocks_held=held, blocks_total=self.pool.capacity)

    def schedule(self) -> Schedule:
        budget, preemptions = self._token_budget, self.totals.preemptions
        drafts = self._drafter.propose(self.running) if self._drafter and not self.waiting else {}
        at = 0
        while at < len(self.running):
            sequence = self.running[at]
            at += 1
            # One token is kept for each younger sequence, so that a long prompt stalls no stream.
            budget -= self._advance(sequence, budget - (len(self.running) - at), drafts.get(sequence, []))
        if self.waiting and self.totals.preemptions == preemptions:
            self._admit(budget)
        plan, self._plan = self._plan, Schedule()
        plan.copies = self.pool.end_step()
        self.totals.steps += 1
        return plan

    def commit(self, plan: Schedule) -> None:
        """Brings the cache up to the tokens that the step's sequences accepted, and frees those that ended."""
        for sequence, position, _, draft in plan.draws:
            drawn = sequence.tokens[position:]
            self.totals.generation_tokens += len(drawn)
            self.totals.accepted_tokens += len(drawn[1:])
            if sequence.block_table.length > position:
                # The newest token has KV only if the next step was launched on it.
                self.pool.commit_tokens(sequence.block_table, position, drawn[:-1] if draft else drawn)
        for sequence in [*(draw.sequence for draw in plan.draws), *plan.scored_only]:
            sequence.in_flight -= 1
            if sequence.finished:
                self.remove(sequence)

    def _admit(self, budget: int) -> None:
        """First come, first served, and only while the prompts of all that run would fit."""
        promised = sum(map(_blocks_lacking, self.running))
        while self.waiting and self.free_rows and budget > 0:
            sequence = self.waiting[0]
            self._admissions += 1
            if not self._share_prefixes:
                sequence.block_table.salt = str(self._admissions)
            self.pool.match_prefix(sequence.block_table, sequence.tokens, sequence.input_length)
            if promised + _blocks_lacking(sequence) > self.pool.available:
                self.pool.release(sequence.block_table)
                return
            self.running.append(self.waiting.popleft())
            sequence.row = heapq.heappop(self.free_rows)
            self._plan.admitted.append(sequence)
            budget -= self._advance(sequence, budget, [])
            promised += _blocks_lacking(sequence)

    def _advance(self, sequence: Sequence, budget: int, draft: list[int]) -> int:
        """Plans up to `budget` tokens of work towards the sequence's next event. Returns how many it took."""
        if sequence.fully_planned:
            return 0
        table, end = sequence.block_table, sequence.input_length
        self.pool.match_prefix(table, sequence.tokens, min(end, len(sequence.tokens)))
        spent = self._plan_scores(sequence, budget)
        scored = sequence.next_scored
        first_output, wants_output = (scored or end) - 1, sequence.generates or scored is not None
        if wants_output and not table.has_output(first_output):
            # A prefix that was cached without its hidden states is computed again, in place.
            start = min(first_output, table.length)
            self._count_prompt(sequence, start, cached=True)
            stop = min(end, start + budget - spent)
            if stop == start or not self._make_room(sequence, stop):
                return spent
            draft = draft[: budget - spent - (stop - start)]
            if draft and (table.length != end - 1 or table.blocks_to_reach(end + len(draft)) > self.pool.available):
                draft = []
            self._plan_chunk(sequence, range(start, stop), first_output, draft)
            self._plan_scores(sequence, stop - start)
            spent += stop - start + len(draft)
        else:
            draft = []
        if sequence.next_scored is None and (not sequence.generates or table.has_output(end - 1)):
            self._plan_event(sequence, draft)
        return spent

    def _plan_scores(self, sequence: Sequence, budget: int) -> int:
        """Scores the prompt as far as its hidden states go. Returns how many scores the cache did not have."""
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
                self._plan.scores.append((table.slot(position - 1), score))
                if alternatives <= MAX_CACHED_ALTERNATIVES:
                    cache[offset] = score
            sequence.scores.append(score)
        return spent

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempts younger sequences, youngest first, until this one can grow to `length`. False if it must wait."""
        if length > sequence.block_table.length and not self.pool.can_extend(sequence.block_table):
            return False
        while sequence.block_table.blocks_to_reach(length) > self.pool.available:
            youngest = self.running[-1]
            if youngest is sequence:
                return False
            self._vacate(youngest)
            self.waiting.appendleft(youngest)
            self.totals.preemptions += 1
        return True

    def _plan_chunk(self, sequence: Sequence, positions: range, first_output: int, draft: list[int]) -> None:
        table, start = sequence.block_table, positions.start
        token_ids = sequence.tokens[start : positions.stop] + [PLACEHOLDER] * sequence.in_flight
        self.pool.extend(table, token_ids[table.length - start :] + [PLACEHOLDER] * len(draft))
        outputs = range(first_output, positions.stop + len(draft))
        self.pool.mark_outputs(table, outputs)
        slots = [table.slot(position) for position in outputs]
        self._plan.chunks.append(Chunk(sequence.row, start, token_ids + draft, slots, *table.publish()))
        self._count_prompt(sequence, positions.stop, cached=False)
        self.totals.computed_tokens += len(positions) + len(draft)
        self.totals.drafted_tokens += len(draft)

    def _plan_event(self, sequence: Sequence, draft: list[int]) -> None:
        end = sequence.input_length
        if sequence.reached < sequence.prompt_len:
            self._count_prompt(sequence, min(end, sequence.block_table.length), cached=True)
            self._count_prompt(sequence, sequence.prompt_len, cached=False)
        sequence.in_flight += 1
        if sequence.generates:
            slots = [sequence.block_table.slot(position) for position in range(end - 1, end + len(draft))]
            self._plan.draws.append(Draw(sequence, end, slots, draft))
        else:
            self._plan.scored_only.append(sequence)

    def _count_prompt(self, sequence: Sequence, upto: int, *, cached: bool) -> None:
        count = min(upto, sequence.prompt_len) - sequence.reached
        if count > 0:
            sequence.reached += count
            self.totals.prompt_tokens += count
            if cached:
                sequence.cached_tokens += count
                self.totals.cached_prompt_tokens += count

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.block_table)
        heapq.heappush(self.free_rows, sequence.row)
        self._plan.vacated_rows.append(sequence.row)
        sequence.row = NO_ROW


def _blocks_lacking(sequence: Sequence) -> int:
    return 0 if sequence.fully_planned else sequence.block_table.blocks_to_reach(sequence.input_length)
