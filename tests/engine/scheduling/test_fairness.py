"""Who gets rows, blocks and time. The pacer's prices are fixed, so nothing here depends on the clock."""

import itertools
import random
from dataclasses import astuple

import pytest

from tests.engine.scheduling.fairness import rows_of
from tests.engine.scheduling.fakes import Rig
from trueodds.engine import SamplingParams
from trueodds.engine.scheduling.pacing import Pacer, Work
from trueodds.engine.scheduling.policy import MAX_OVERTAKEN
from trueodds.engine.scheduling.turns import PRIORITY_PERIOD

ONE = SamplingParams(max_tokens=1)
LONG = SamplingParams(max_tokens=60, ignore_eos=True)
TURN, STEP = 20, 161  # In tokens, at the rig's prices.
_salts = map(str, itertools.count())


def batch(count, length, params=ONE):
    return [([1] * length, params, next(_salts)) for _ in range(count)]


def run(rig, steps):
    """The tokens of each step."""
    totals, counts = rig.scheduler.totals, []
    for _ in range(steps):
        before = totals.computed_tokens
        rig.step()
        counts.append(totals.computed_tokens - before)
    return counts


def done(request):
    return sum(sequence.finished for sequence in request)


def crowded():
    return Rig(blocks=2000, rows=256, budget=512, paced=True)


@pytest.mark.parametrize("short_of", [{"rows": 8}, {"rows": 64, "blocks": 9}], ids=["rows", "blocks"])
@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_newcomer_is_answered_in_its_first_step_beside_a_batch(short_of, tenant):
    rig = Rig(**short_of)
    rig.add_request(batch(100, 2, LONG))
    run(rig, 5)
    newcomer = rig.add_request(batch(1, 20), tenant=tenant)
    rig.step()
    assert done(newcomer) and rig.scheduler.totals.preemptions > 0


def test_rows_come_to_be_shared_by_tenant_and_then_by_request():
    rig = Rig(rows=12, blocks=200)
    requests = []
    for tenant in "aab":
        requests.append(rig.add_request(batch(50, 2, LONG), tenant=tenant))
        run(rig, 8)
    assert list(map(rows_of, requests)) == [3, 3, 6]
    preemptions = rig.scheduler.totals.preemptions
    run(rig, 20)
    assert rig.scheduler.totals.preemptions == preemptions


def test_work_is_shared_by_tenant_and_then_by_request_whatever_their_shapes():
    rig = crowded()
    shapes = [("a", 60), ("a", 6), ("a", 20), ("b", 30)]
    requests = [rig.add_request(batch(1000, length), tenant=tenant) for tenant, length in shapes]
    total = sum(run(rig, 120))
    shares = [sum(sequence.counted for sequence in request) / total for request in requests]
    assert shares == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2], rel=0.15)


def test_a_flood_of_newcomers_does_not_starve_a_long_prompt():
    rig = Rig(rows=32, budget=32, blocks=400)
    long = rig.add_request(batch(1, 69))
    for _ in range(40):
        for _ in range(2):
            rig.add_request(batch(1, 16))
        rig.step()
    assert done(long)


def test_a_large_prompt_gets_its_blocks_however_many_small_ones_keep_coming():
    rig, brief = Rig(rows=8, blocks=8), SamplingParams(max_tokens=5, ignore_eos=True)
    large, small = None, []
    for step in range(3 * MAX_OVERTAKEN):
        small.append(rig.add_request(batch(1, 2, brief)))
        large = large or (step == 5 and rig.add_request(batch(1, 69)))
        rig.step()
        if step == 20:
            assert not done(large) and done(small[14]), "Small ones pass while it cannot fit."
    assert done(large)


def test_a_prompt_that_must_wait_for_an_older_one_shuts_nobody_out():
    rig = Rig(blocks=7)
    older = rig.add_request(batch(1, 17, SamplingParams(max_tokens=MAX_OVERTAKEN + 12, ignore_eos=True)))
    run(rig, 2)
    large = rig.add_request(batch(1, 69))
    while not done(older):
        small = rig.add_request(batch(1, 2), tenant="other")
        rig.step()
        assert done(small)
    run(rig, 2)
    assert done(large)


def test_nobody_is_preempted_for_pages_that_would_not_be_enough():
    rig = Rig(blocks=200, pages=7)
    for _ in range(3):
        rig.add_request(batch(1, 17, LONG))
    run(rig, 2)
    rig.add_request(batch(1, 69), tenant="other")
    run(rig, 10)
    assert (rig.scheduler.stats().waiting, rig.scheduler.totals.preemptions) == (1, 0)


def test_priority_orders_a_tenant_s_queue_and_takes_a_row():
    rig = Rig(rows=1)
    running = rig.add_request(batch(1, 2, LONG), priority=5)
    rig.step()
    requests = {priority: rig.add_request(batch(1, 2), priority=priority) for priority in (9, 0, -3)}
    order = []
    while rig.loop.busy:
        rig.step()
        order += [name for name, request in {**requests, 5: running}.items() if done(request) and name not in order]
    assert order == [-3, 0, 5, 9]


def test_priority_gains_nothing_on_another_tenant():
    rig = crowded()
    requests = [rig.add_request(batch(1000, 20), tenant=name, priority=rank) for name, rank in (("a", -9), ("b", 9))]
    run(rig, 40)
    assert done(requests[0]) == pytest.approx(done(requests[1]), rel=0.1)


def test_a_low_priority_gets_one_turn_in_several():
    rig = crowded()
    low, high = (rig.add_request(batch(1000, 20), priority=priority) for priority in (1, 0))
    run(rig, 10 * PRIORITY_PERIOD)
    assert done(low) / (done(low) + done(high)) == pytest.approx(1 / PRIORITY_PERIOD, rel=0.2)


def test_a_low_priority_gets_a_row_in_the_end_and_keeps_it():
    rig = Rig(rows=1)
    low = rig.add_request(batch(1, 2, LONG), priority=1)
    for _ in range(MAX_OVERTAKEN + LONG.max_tokens + 5):
        rig.add_request(batch(1, 2))
        rig.step()
    assert done(low)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("neighbour", [batch(900, 60), batch(900, 2, LONG)], ids=["prompts", "replies"])
def test_beside_a_chat_a_batch_has_one_turn_a_step(streamed, neighbour):
    rig = crowded()
    rig.add_request(neighbour)
    assert run(rig, 6)[-1] in range(STEP - 1, STEP + 2)
    [chat] = rig.add_request(batch(1, 5, LONG), streamed=streamed)
    first, *later = run(rig, 30)
    assert first <= 5 + TURN + 1 and set(later) <= {TURN, TURN + 1, TURN + 2}
    assert len(rig.events[chat]) == 30


@pytest.mark.parametrize(("streamed", "most"), [(True, TURN), (False, STEP)])
def test_many_prompts_together_have_one_turn_beside_a_stream_and_one_each_beside_a_whole_reply(streamed, most):
    rig = crowded()
    rig.add_request(batch(1, 5, LONG), streamed=streamed)
    rig.step()
    for _ in range(30):
        rig.add_request(batch(1, 69), streamed=False)
    assert max(run(rig, 10)) == pytest.approx(most, abs=2)


def test_streams_all_advance_in_every_step_unless_another_tenant_has_fewer():
    rig = crowded()
    crowd = [rig.add_request(batch(1, 1, LONG), tenant="a")[0] for _ in range(80)]
    assert run(rig, 5)[-1] == 80
    [single] = rig.add_request(batch(1, 1, LONG), tenant="b")
    run(rig, 1)
    before = [sequence.generated for sequence in crowd]
    assert set(run(rig, 20)) == {TURN + 1} and single.generated == 21
    assert {sequence.generated - earlier for sequence, earlier in zip(crowd, before, strict=True)} == {5}


def test_the_pacer_learns_a_machine_s_prices_from_noisy_steps():
    true, source = Work(8e-3, 1.2e-3, 3e-4, 5e-7, 1.5e-6), random.Random(0)
    pacer = Pacer(Work(*(price * source.choice([0.1, 0.3, 4]) for price in astuple(true))))

    def step():
        rows, tokens, depth = source.choice([1, 16]), source.choice([0, 30, 200]), source.choice([0, 300, 6000])
        return Work(1, rows + tokens, rows, 100 * rows + tokens * depth, 100 * rows + depth * bool(tokens))

    for _ in range(600):
        work = step()
        pacer.learn(work, sum(work.terms(true)) * source.choice([0.95, 1, 1.05] * 20 + [50]))
    errors = sorted(abs(pacer.seconds(work) / sum(work.terms(true)) - 1) for work in (step() for _ in range(100)))
    assert errors[90] < 0.25


def test_on_busy_cores_a_turn_has_fewer_tokens_and_takes_no_longer():
    true, work = Work(8e-3, 1.2e-3, 3e-4, 5e-7, 1.5e-6), Work(1, 30, 1, 3000, 200)
    pacer, turns = Pacer(true), []
    pacer.enabled = True
    for slowdown in (1, 2):
        for _ in range(50):
            pacer.learn(work, slowdown * sum(work.terms(true)))
        turns.append((pacer.turn_seconds, pacer.tokens_within(pacer.turn_seconds, 0, scored=False)))
    assert turns[1] == pytest.approx((turns[0][0], turns[0][1] / 2), rel=0.1)


@pytest.mark.parametrize("depth", [0, 3000])
@pytest.mark.parametrize("scored", [False, True])
def test_the_tokens_within_a_time_take_that_time(depth, scored):
    pacer = Pacer(Work(8e-3, 1.2e-3, 3e-4, 5e-7, 1.5e-6))
    tokens = pacer.tokens_within(0.4, depth, scored=scored)
    assert pacer.seconds(Work(0, tokens, tokens * scored, tokens * (depth + tokens / 2), depth)) == pytest.approx(0.4)
