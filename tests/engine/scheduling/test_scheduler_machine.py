"""Any order of arrivals, steps and aborts gives each sequence its own results, leaks nothing, and is fair."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine.scheduling.fairness import Referee
from tests.engine.scheduling.fakes import MAX_LEN, WINDOW, Rig, digest, expected_output, odds
from trueodds.engine import SamplingParams
from trueodds.engine.scheduling import snapshots
from trueodds.engine.scheduling.windows import pages_for

ROWS = 4
# Runs, not single tokens, so that prompts are long and part in the middle of blocks.
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 7, 15, 16, 30])), min_size=1, max_size=4)


class Scheduling(RuleBasedStateMachine):
    rig = carried = None
    roomy = False

    @initialize(
        blocks=st.sampled_from([7, 8, 11, 40]),
        budget=st.sampled_from([ROWS, 9, 33, 200]),
        mode=st.sampled_from([{}, {"overlap": True}, {"speculate": True}, {"share": False}]),
        paced=st.booleans(),
        spare=st.sampled_from([2, 2, 4, 30]),
    )
    def start(self, blocks, budget, mode, paced, spare):
        least = {"pages": min(blocks - 2, pages_for(WINDOW, budget)), "states": ROWS}
        self.slots = {self.carried: least[self.carried] + spare} if self.carried else {}
        blocks = 40 if self.roomy else blocks
        self.rig, self.aborted = Rig(blocks=blocks, rows=ROWS, budget=budget, paced=paced, **mode, **self.slots), set()
        self.referee = Referee(self.rig, ROWS, short_of_memory=blocks < 40 or bool(self.carried))

    @rule(
        runs=RUNS,
        after=st.none() | st.integers(0, 99),
        copies=st.sampled_from([1, 1, 2, 3, 6, 18]),
        tenant=st.sampled_from("aab"),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
        streamed=st.booleans(),
        max_tokens=st.sampled_from([0, 1, 5, 40]),
        alternatives=st.sampled_from([None, None, 0, 2]),
        first=st.sampled_from([1, 1, 16, 20]),
        salt=st.sampled_from(["", "", "", "other"]),
        on_host=st.sampled_from([False, False, False, True]),
    )
    def arrive(self, runs, after, copies, tenant, priority, streamed, max_tokens, alternatives, first, salt, on_host):
        earlier = list(self.rig.events)
        prefix = earlier[after % len(earlier)].tokens if earlier and after is not None else []
        prompt = (prefix + [token for token, length in runs for _ in range(length)])[: MAX_LEN - 1]
        choices = []
        for copy in range(copies):
            params = SamplingParams(
                seed=copy % 2,
                max_tokens=max_tokens,
                prompt_logprobs=alternatives if max_tokens else alternatives or 0,
                prompt_logprobs_from=first,
                bad_words=[[1, 2]] if on_host else [],
            )
            choices.append((prompt, params, salt))
        self.referee.requests.append(self.rig.add_request(choices, tenant=tenant, priority=priority, streamed=streamed))

    @rule(count=st.sampled_from([1, 1, 3, 12]))
    def step(self, count):
        for _ in range(count):
            self.rig.step()
            self.rows_and_blocks_add_up()

    @precondition(lambda self: self.rig.scheduler.queue.running)
    @rule(pick=st.integers(0, 99))
    def abort(self, pick):
        alive = list(self.rig.scheduler.queue.group_of)
        self.aborted.add(sequence := alive[pick % len(alive)])
        self.rig.scheduler.remove(sequence)
        self.rig.scheduler.remove(sequence)

    @precondition(lambda self: self.rig.scheduler.queue.running and not self.roomy)
    @rule()
    def clear_the_cache(self):
        self.rig.loop.clear_cache()

    @invariant()
    def rows_and_blocks_add_up(self):
        scheduler = self.rig.scheduler
        assert sorted([sequence.row for sequence in scheduler.queue.running] + scheduler.free_rows) == list(range(ROWS))
        waiting = [sequence for sequence in scheduler.queue.group_of if sequence not in scheduler.queue.running]
        assert len(waiting) == scheduler.stats().waiting and not any(it.block_table.blocks for it in waiting)
        held = Counter(block for sequence in scheduler.queue.running for block in sequence.block_table.blocks)
        assert all(block.ref_count == count for block, count in held.items())
        assert len({block.id for block in held}) == len(held) == scheduler.stats().blocks_held
        slots = Counter(slot for sequence in scheduler.queue.running for slot in sequence.block_table.held.values())
        assert all(slot.ref_count == count for slot, count in slots.items())
        assert len({slot.id for slot in slots}) + scheduler.carry.pool.available == self.slots.get(self.carried, 1) - 1

    def teardown(self):
        if self.rig is None:
            return
        self.rig.drain()
        assert not self.rig.scheduler.queue.group_of
        self.rows_and_blocks_add_up()
        for sequence, events in self.rig.events.items():
            prompt, params = sequence.tokens[: sequence.prompt_len], sequence.params
            tokens = [event.token_id for event in events if event.token_id is not None]
            expected = expected_output(prompt, params)
            ended = sequence not in self.aborted
            assert tokens == (expected if ended else expected[: len(tokens)])
            assert [event for event in events if event.finish_reason] == (events[-1:] if ended else [])
            if events and params.prompt_logprobs is not None:
                places = range(params.prompt_logprobs_from, len(prompt))
                wanted = [(odds(digest(prompt[:at]), prompt[at], 0).logprob, params.prompt_logprobs) for at in places]
                assert [(entry.logprob, len(entry.top_ids)) for entry in events[0].prompt_logprobs] == wanted


class WithRoom(Scheduling):
    """Nobody waits for memory here, so the referee judges every step."""

    roomy = True

    @rule(copies=st.sampled_from([3, 6, 18]), tenant=st.sampled_from("ab"), length=st.sampled_from([2, 60]))
    def a_batch_gets_going(self, copies, tenant, length):
        params = SamplingParams(max_tokens=9, ignore_eos=True)
        prompts = [([1] * length, params, f"{len(self.rig.events)} {copy}") for copy in range(copies)]
        self.referee.requests.append(self.rig.add_request(prompts, tenant=tenant))
        self.step(2)


class WithWindows(Scheduling):
    carried = "pages"


class WithStates(Scheduling):
    carried = "states"


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "SNAPSHOT_INTERVAL", 16)


TestScheduling, TestWithWindows, TestWithStates = Scheduling.TestCase, WithWindows.TestCase, WithStates.TestCase
TestWithRoom = WithRoom.TestCase
TestScheduling.settings = TestWithRoom.settings = TestWithWindows.settings = TestWithStates.settings = settings(
    max_examples=int(os.environ.get("SCHEDULER_EXAMPLES", 80)),
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
