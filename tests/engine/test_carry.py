"""What the prefix cache spares a model with a recurrent state or a window, and what such a model holds."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.models.driving import EVERYTHING, WINDOW, limit_capacity, plan_line, random_ids, run, serve
from tests.engine.models.published import write_published
from trueodds.engine import SamplingParams, StartupError, memory_plan
from trueodds.engine.cache_needs import CacheNeeds
from trueodds.engine.checkpoint.weights import Weights
from trueodds.engine.models.protocol import CacheShape
from trueodds.engine.request import requests_for

REPLY = SamplingParams(max_tokens=30, ignore_eos=True, seed=0, logprobs=2)
ROOMY = {"max_model_len": 512, "max_num_batched_tokens": 100, "kv_cache_memory": 2**25, "speculation": False}
HYBRID, WINDOWED = "Qwen3.5-27B, text", "gemma-4-E2B, text"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_published(tmp_path_factory.mktemp("model"), name) for name in (HYBRID, "LFM2-1.2B", WINDOWED)}


@pytest.fixture(scope="module", params=[HYBRID, "LFM2-1.2B", WINDOWED])
def engine(request, folders):
    return serve(folders[request.param], **ROOMY)


def computed_again(engine, prompt, cached, salt, params=REPLY):
    """Of the first `cached` tokens. The reply must also have the bits of one from an empty cache."""
    before = engine.stats().computed_tokens
    [warm] = engine.generate([prompt], params, salt)
    computed = engine.stats().computed_tokens - before
    [cold] = engine.generate([prompt], params, f"{salt} {before}")
    assert [it.top_logprobs.tobytes() for it in warm.logprobs] == [it.top_logprobs.tobytes() for it in cold.logprobs]
    return computed - (len(prompt) - cached) - (len(warm.token_ids) - 1)


def test_a_repeated_prompt_is_not_computed_again(engine):
    prompt = random_ids(300)
    [first] = engine.generate([prompt], replace(REPLY, logit_bias={5: 100}), "repeat")
    assert first.token_ids[0] == 5
    assert computed_again(engine, prompt, 300, "repeat") == 0


@pytest.mark.parametrize(("kept", "most"), [(30, 0), (0, 0), (17, 63)], ids=["whole", "dropped", "edited"])
def test_the_next_turn_goes_on_from_the_reply(engine, kept, most):
    prompt, salt = random_ids(300), f"chat {kept}"
    [first] = engine.generate([prompt], REPLY, salt)
    history = prompt + first.token_ids[:kept]
    assert 0 <= computed_again(engine, [*history, 299, *random_ids(20, 1)], 300 + min(kept, 29), salt) <= most


@pytest.mark.parametrize(("name", "sizes"), [(HYBRID, {"states": 8}), (WINDOWED, {"pages": 20})])
def test_a_long_reply_does_not_cost_a_next_turn_that_drops_how_it_opened(name, sizes, folders, monkeypatch):
    limit_capacity(monkeypatch, **sizes)
    engine, prompt = serve(folders[name], **ROOMY | {"max_model_len": 1024}), random_ids(300)
    engine.generate([prompt], replace(REPLY, max_tokens=600), "think")
    assert 0 <= computed_again(engine, [*prompt[:-4], 299, *random_ids(20, 1)], 296, "think") <= 12


@pytest.mark.parametrize(("name", "sizes"), [(HYBRID, {"states": 5}), (WINDOWED, {"pages": 13})])
def test_tokens_that_are_computed_again_do_not_count_as_cached(name, sizes, folders, monkeypatch):
    limit_capacity(monkeypatch, **sizes)
    engine, prompt = serve(folders[name], **ROOMY), random_ids(200)
    engine.generate([prompt, *(random_ids(200, seed) for seed in range(1, 9))], REPLY)
    [one_token] = engine.generate([prompt], replace(REPLY, max_tokens=1))
    before = engine.stats().computed_tokens
    [reply] = engine.generate([prompt], replace(REPLY, seed=1))
    computed = engine.stats().computed_tokens - before - (REPLY.max_tokens - 1)
    assert (one_token.cached_tokens, reply.cached_tokens, computed) == (200, 0, 200)


def test_of_a_long_prompt_s_snapshots_the_last_are_kept(folders, monkeypatch):
    limit_capacity(monkeypatch, states=12)
    engine, prompt = serve(folders[HYBRID], **ROOMY | {"max_num_batched_tokens": 512}), random_ids(500)
    engine.generate([prompt], replace(REPLY, max_tokens=1), "long")
    engine.generate([random_ids(200, 1)], replace(REPLY, max_tokens=1), "long")
    assert computed_again(engine, [*prompt[:450], 299], 450, "long") == 450 % 64


@pytest.mark.parametrize("shared", [63, 255, 256, 290])
def test_a_second_question_computes_little_of_the_prefix_and_a_third_none(engine, shared):
    first, second, third = ([*random_ids(shared), 260 + seed, *random_ids(40, seed)] for seed in range(3))
    engine.generate([first], REPLY, f"{shared}")
    assert 0 <= computed_again(engine, second, shared, f"{shared}") <= shared % 64
    assert computed_again(engine, third, shared, f"{shared}") == 0


def test_options_that_arrive_together_are_scored_on_one_prefix(engine):
    options = [[*random_ids(280), 260 + seed, *random_ids(4, seed)] for seed in range(6)]
    scoring, before = replace(EVERYTHING, max_tokens=0, prompt_logprobs=1), engine.stats().computed_tokens
    engine.generate(options, scoring, "options")
    spent = engine.stats().computed_tokens - before
    assert 280 + 6 * 4 <= spent <= 280 + 6 * 4 + 64
    engine.generate(options, scoring, "options")
    assert engine.stats().computed_tokens - before == spent


@pytest.mark.parametrize(("name", "sizes"), [(HYBRID, {"states": 5}), (WINDOWED, {"pages": 13})])
def test_the_fewest_slots_give_the_same_bits(name, sizes, folders, monkeypatch):
    prompts = [[*random_ids(150), *random_ids(90 - 20 * seed, seed)] for seed in range(1, 5)]
    expected = run(serve(folders[name], **ROOMY), prompts)
    limit_capacity(monkeypatch, **sizes)
    engine = serve(folders[name], **ROOMY)
    for _ in range(2):
        for found, wanted in zip(run(engine, prompts), expected, strict=True):
            np.testing.assert_array_equal(found.logprobs, wanted.logprobs)


def test_a_sequence_holds_only_the_pages_of_its_window(folders):
    engine = serve(folders[WINDOWED], **ROOMY)
    [sequence] = sequences = engine.prepare(requests_for([random_ids(400)], REPLY))
    engine.add(sequences)
    held = []
    while engine.busy:
        engine.step()
        held.append(len(sequence.block_table.held))
        assert engine.stats().slots_held == held[-1] < engine.stats().slots_total
    assert max(held) == 3
    assert f"holds its last {WINDOW}" in plan_line(engine, "Windows' KV")


def test_a_window_makes_room_for_a_longer_context(tmp_path):
    folder, options = write_published(tmp_path, "gpt-oss-20b", head_dim=256), {"max_model_len": None}
    windowed = serve(folder, **options).plan.max_model_len
    write_published(tmp_path, "gpt-oss-20b", head_dim=256, layer_types=["full_attention"] * 2)
    assert windowed > 1.2 * serve(folder, **options).plan.max_model_len


def test_states_are_in_the_plan_and_bound_the_sequences(folders):
    plan = serve(folders[HYBRID], max_num_seqs=None, max_num_batched_tokens=None).plan
    state_bytes = 3 * 4 * (6 * 72 * 72 + 3 * (2 * 2 + 6) * 72)
    assert plan.capacity.states == 2**22 // state_bytes == 2 * plan.max_num_seqs
    assert dict(plan.summary)["Recurrent state"].startswith(f"{plan.capacity.states} of 0.381 MiB")


@pytest.mark.parametrize("shape", [CacheShape(2**16, state_bytes=2**27), CacheShape(2**15, 2**19, 1024)], ids=str)
def test_beside_a_very_long_context_more_memory_gives_more_slots(shape):
    needs = CacheNeeds(shape, True, 0, 262144, 512, 256, None)
    slots = [sum(needs.divide(size * 2**30, whole_context=False)[1:]) for size in (4, 6, 8, 12, 16, 32)]
    assert slots == sorted(set(slots))
    assert needs.longest(needs.divide(needs.comfortable_bytes, whole_context=False)) >= 262144


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_num_seqs": 19}, "needs 8.* MiB, with 21 recurrent states of 0.381 MiB"),
        ({"kv_cache_memory": None, "max_model_len": 200_000}, "holds .* tokens in .* a context of 200000 needs .* MiB"),
    ],
)
def test_a_cache_that_will_not_fit_is_refused_before_a_weight_is_read(options, words, folders, monkeypatch):
    monkeypatch.setattr(memory_plan, "free_memory", lambda own_limit: 2**27)
    monkeypatch.setattr(Weights, "read", lambda weights, name: pytest.fail(f"{name} was read."))
    with pytest.raises(StartupError, match=f"{words}.*The weights need .* MiB and 128 MiB of memory is free"):
        serve(folders[HYBRID], **options)
