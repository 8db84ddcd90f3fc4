"""Builds a step's schedule: for each sequence that is served, its chunk, its scores and its draw."""

from collections.abc import Callable

from trueodds.engine.events import EngineStats
from trueodds.engine.scheduling.carry import Carry
from trueodds.engine.scheduling.pacing import Pacer
from trueodds.engine.scheduling.pooled import PooledSequence, PoolJob
from trueodds.engine.scheduling.prefix_cache import PLACEHOLDER, BlockTable, PrefixCache
from trueodds.engine.scheduling.schedule import Chunk, Decodes, Draw, Schedule
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.ops.paging import BLOCK_SIZE

FreeBlocks = Callable[[Sequence], bool]  # Preempts someone for this sequence's sake, if it may.

# A chat template may open a reply with tokens, such as `<think>`, that it drops from the next turn's history.
_REPLY_OPENING = 16
# A step's first chunk has so many tokens whatever they cost. With fewer, a deep prompt would mostly read KV.
_LEAST_CHUNK = 16


class ScheduleBuilder:
    def __init__(self, cache: PrefixCache, carry: Carry, totals: EngineStats, pacer: Pacer, token_budget: int) -> None:
        self.cache, self.carry, self.totals = cache, carry, totals
        self._pacer, self._token_budget = pacer, token_budget
        self._least_chunk, self.budget = _LEAST_CHUNK, token_budget
        self._begin()

    @property
    def seconds(self) -> float:
        """What the schedule so far will take."""
        return self._pacer.seconds(self.schedule.work)

    def decode(self, sequence: Sequence, draft: list[int], free_blocks: FreeBlocks) -> None:
        self._match(sequence)
        self._advance(sequence, 1 + len(draft), draft, free_blocks)

    def advance(self, sequence: Sequence, seconds: float, free_blocks: FreeBlocks) -> None:
        """Schedules about `seconds` of work towards the sequence's next event, and at least a token."""
        if sequence.least_chunk > self.budget:
            self.budget = 0  # Otherwise shorter ones would be started, and could keep it waiting for ever.
        elif sequence not in self.scheduled:
            self._match(sequence)
            depth, scored = sequence.block_table.length, sequence.next_scored is not None
            tokens = max(
                self._pacer.tokens_within(seconds, depth, scored=scored), self._least_chunk, sequence.least_chunk
            )
            if self._advance(sequence, round(min(tokens, self.budget)), [], free_blocks):
                self._least_chunk = 1

    def finish(self, decodes: Decodes) -> Schedule:
        schedule, work = self.schedule, self.schedule.work
        if decodes:
            count, positions = len(decodes), int(decodes.positions.sum()) + len(decodes)
            schedule.decodes, work.tokens, work.logits = decodes, work.tokens + count, work.logits + count
            work.pairs, work.context = work.pairs + positions, work.context + positions
            self.totals.computed_tokens += count
        schedule.copies, schedule.page_copies = self.cache.end_step(), self.carry.end_step()
        self._begin()
        return schedule

    def _begin(self) -> None:
        self.schedule = Schedule()
        self.scheduled: set[Sequence] = set()  # They have work in it, so they must keep their rows and blocks.
        self.budget = self._token_budget
        self._least_chunk = _LEAST_CHUNK

    def _match(self, sequence: Sequence) -> None:
        if not sequence.fully_scheduled:
            end = min(sequence.input_length, len(sequence.tokens))
            self.cache.match_prefix(sequence.block_table, sequence.tokens, end)

    def _advance(self, sequence: Sequence, budget: int, draft: list[int], free_blocks: FreeBlocks) -> int:
        """Returns how many of `budget` tokens it took."""
        if sequence.fully_scheduled:
            return 0
        sequence.decoding, scored = False, sequence.next_scored
        spent = self._schedule_scores(sequence, budget)
        if (first_output := sequence.missing_output) is None:
            draft = []
        elif positions := self._reserve(sequence, first_output, budget - spent, free_blocks):
            draft = self._usable(sequence, positions, draft[: budget - spent - len(positions)])
            self._schedule_chunk(sequence, positions, first_output, draft)
            self._schedule_scores(sequence, len(positions))
            spent += len(positions) + len(draft)
        if sequence.next_scored is None and sequence.missing_output is None:
            self._schedule_event(sequence, draft)
            # Even from the cache, pooling costs something, or one step could pool every row's whole context.
            spent = max(spent, min(len(sequence.pooled) // BLOCK_SIZE, self.budget))
        if spent or sequence.decoding or sequence.next_scored != scored:
            self.scheduled.add(sequence)
            self.schedule.work.context += sequence.block_table.length
        self.budget -= spent
        return spent

    def _schedule_scores(self, sequence: Sequence, budget: int) -> int:
        """Scores the prompt as far as it has hidden states. Returns how many scores the cache did not have."""
        if sequence.scores is None:
            return 0
        spent = sequence.scores.schedule(sequence.block_table, sequence.tokens, budget, self.schedule.scores)
        self.schedule.work.logits += spent
        return spent

    def _reserve(self, sequence: Sequence, first_output: int, budget: int, free_blocks: FreeBlocks) -> range:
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
            if not free_blocks(sequence):
                return range(0)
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
        landmarks = [table.length, sequence.prompt_len, sequence.prompt_len - _REPLY_OPENING]
        if positions.stop < sequence.prompt_len and table.blocks and table.blocks[-1].ref_count > 1:
            landmarks.append(positions.stop)  # Another may be reading the same prompt, and have the next turn.
        self.cache.extend(table, token_ids[table.length - start :] + [PLACEHOLDER] * len(draft))
        after_outputs = sequence.after_outputs
        outputs = range(first_output, positions.stop + len(draft) - after_outputs)
        self.cache.mark_outputs(table, outputs)
        slots = table.slots(outputs)
        states = self.carry.advance(table, positions, len(draft), landmarks)
        self.schedule.publish(sequence.row, table)
        types = sequence.request.token_types[start : positions.stop]
        self.schedule.chunks.append(Chunk(sequence.row, start, token_ids + draft, slots, states, types, after_outputs))
        self._count_prompt(sequence, positions.stop, cached=False)
        count, work = len(positions) + len(draft), self.schedule.work
        work.tokens += count
        work.pairs += count * (start + (count + 1) / 2)
        self.totals.computed_tokens += count
        self.totals.drafted_tokens += len(draft)

    def _schedule_event(self, sequence: Sequence, draft: list[int]) -> None:
        end = sequence.input_length
        if sequence.counted < sequence.prompt_len:
            cached = min(end, sequence.block_table.length)
            if sequence.max_length > sequence.prompt_len + 1:  # Its second token will need the carry too.
                cached = self.carry.nearest(sequence.block_table, cached)
            self._count_prompt(sequence, cached, cached=True)
            self._count_prompt(sequence, sequence.prompt_len, cached=False)
        sequence.scheduled_length = max(end, sequence.prompt_len) + 1
        sequence.decoding = True
        if sequence.generates:
            self.schedule.work.logits += 1 + len(draft)
            slots = [sequence.block_table.slot(position) for position in range(end - 1, end + len(draft))]
            self.schedule.draws.append(Draw(sequence, end, slots, draft))
        elif isinstance(sequence, PooledSequence):
            self.schedule.pools.append(PoolJob(sequence, sequence.block_table.slots(sequence.pooled)))
        else:
            self.schedule.scored_only.append(sequence)

    def _count_prompt(self, sequence: Sequence, upto: int, *, cached: bool) -> None:
        count = min(upto, sequence.prompt_len) - sequence.counted
        if count > 0:
            sequence.counted += count
            self.totals.prompt_tokens += count
            if cached:
                sequence.cached_tokens += count
                self.totals.cached_prompt_tokens += count
