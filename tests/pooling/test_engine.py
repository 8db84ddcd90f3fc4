"""Pooling as a task of the one engine: the same bits however it is scheduled, and the same fairness."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.pooling.asking import assert_same, load
from tests.pooling.checkpoints import CONTEXT, add_modules, pooling, write
from trueodds.engine import InvalidRequest, SamplingParams, StartupError
from trueodds.engine.request import POOLED, Request

SOURCE = random.Random(0)
SHARED = [SOURCE.randrange(4, 250) for _ in range(CONTEXT)]
PROMPTS = [SHARED[: SOURCE.randrange(40)] + SOURCE.sample(range(4, 250), SOURCE.randrange(1, 57)) for _ in range(30)]


@pytest.fixture(scope="module", params=["bert", "llama", "gemma2"])
def folder(request, tmp_path_factory):
    fields, mode = ({"sliding_window": 8}, "lasttoken") if request.param == "gemma2" else ({}, "mean")
    return add_modules(write(tmp_path_factory.mktemp(request.param), request.param, **fields), pooling(mode))


def add(engine, prompts, **origin):
    sequences = engine.prepare([Request(prompt, POOLED, pooled_from=0, **origin) for prompt in prompts])
    for sequence in sequences:
        sequence.id = id(sequence)
    engine.add(sequences)
    return sequences


@pytest.mark.parametrize("overlap", [False, True])
def test_the_same_bits_under_any_threads_steps_rivals_and_aborts(folder, overlap):
    alone = load(folder)
    expected = [alone.clear_cache() or alone.pool([prompt])[0] for prompt in PROMPTS]
    assert_same(alone.pool(PROMPTS), expected)

    tight = {"max_num_seqs": 4, "max_num_batched_tokens": CONTEXT, "kv_cache_memory": 450_000}
    engine, source, wanted, found = load(folder, threads=3, **tight), random.Random(1), {}, {}
    engine._loop._overlap = overlap
    for _ in range(120):
        chosen = source.sample(range(len(PROMPTS)), source.randrange(4))
        origin = {"tenant": source.choice("abc"), "priority": source.randrange(3), "cache_salt": source.choice("xy")}
        wanted |= zip(add(engine, [PROMPTS[at] for at in chosen], **origin), chosen, strict=True)
        if (unfinished := [it for it in wanted if not it.finished]) and source.random() < 0.2:
            del wanted[dropped := source.choice(unfinished)]
            engine.abort([dropped])
        if source.random() < 0.05:
            engine.clear_cache()
        found |= engine.step()
    while engine.busy:
        found |= engine.step()
    assert_same([found[it.id].vector for it in wanted], [expected[at] for at in wanted.values()])
    stats = engine.stats()
    assert (stats.running, stats.blocks_held, stats.slots_held) == (0, 0, 0) and stats.preemptions


def test_no_token_is_padding_and_a_decoder_computes_what_is_shared_once(folder):
    engine = load(folder)
    engine.pool(PROMPTS)
    stats = engine.stats()
    assert stats.prompt_tokens == sum(map(len, PROMPTS)) and stats.generation_tokens == 0
    assert (stats.computed_tokens == stats.prompt_tokens) != engine.shares_prefixes
    assert stats.computed_tokens + stats.cached_prompt_tokens == stats.prompt_tokens


@pytest.mark.parametrize("rival", [{"tenant": "other"}, {}, {"priority": -1}], ids=["key", "request", "priority"])
def test_an_input_that_needs_a_whole_step_is_not_starved_by_short_ones(embedder_folder, rival):
    engine = load(embedder_folder, max_num_batched_tokens=CONTEXT)
    add(engine, [[5, 6, 7]] * 2000, **rival)
    engine.step()
    [long] = add(engine, [SHARED])
    for _ in range(10):
        engine.step()
    assert long.finished and engine.stats().waiting > 1000


def test_a_short_request_does_not_wait_for_a_batch(embedder_folder):
    engine = load(embedder_folder)
    add(engine, [SHARED] * 500)
    engine.step()
    [short] = add(engine, [[5]])
    assert short.id in dict(engine.step())


def test_a_step_pools_only_so_much_even_from_the_cache(tmp_path):
    engine = load(add_modules(write(tmp_path, "llama"), pooling()), max_num_batched_tokens=64)
    engine.pool([SHARED])
    add(engine, [SHARED] * 60)
    assert 1 < len(dict(engine.step())) <= 64 * 16 // CONTEXT + 1


def test_a_long_context_that_cannot_be_cut_has_more_time_and_must_fit(tmp_path):
    folder = write(tmp_path, "olmo2", max_position_embeddings=2**24)
    assert load(folder, task="embed", max_model_len=4096).plan.longest_step == 8
    with pytest.raises(StartupError, match=r"in one step, .* Lower EngineConfig\.max_model_len"):
        load(folder, task="embed", cpu_memory=2**35)


def test_the_library_refuses_what_would_fail_a_step(embedder_folder, tiny_folder):
    engine = load(embedder_folder)
    for prompts, types, said in [
        ([[]], None, "empty"),
        ([[300]], None, "token id 300"),
        ([[5] * (CONTEXT + 1)], None, "context length"),
        ([[5, 6]], [[0, 2]], "from 0 to 1"),
        ([[5, 6]], [[0]], "one for each token"),
        ([[5, 6]], [], "1 prompts but 0"),
    ]:
        with pytest.raises(InvalidRequest, match=said):
            engine.pool(prompts, types)
    with pytest.raises(InvalidRequest, match="task is embed: call pool"):
        engine.generate([[5]], SamplingParams())
    with pytest.raises(InvalidRequest, match="task is generate: call generate"):
        load(tiny_folder).pool([[5]])
    typed, plain = engine.pool(np.array([[5, 6], [5, 6]]), np.array([[0, 1], [0, 0]]))
    assert_same(plain, engine.pool([[5, 6]])[0])
    assert np.abs(typed - plain).max() > 0.01 and engine.pool([]) == []


@pytest.mark.parametrize("options", [{"arithmetic": "int8"}, {"arithmetic": "bf16"}, {"quantization": "int8"}], ids=str)
def test_narrow_numbers_stay_near_and_keep_their_bits(embedder_folder, options):
    exact, narrow = load(embedder_folder), load(embedder_folder, **options)
    found = narrow.pool(PROMPTS)
    assert 0 < np.abs(np.subtract(found, exact.pool(PROMPTS))).max() < 0.03
    assert_same([narrow.pool([prompt])[0] for prompt in PROMPTS], found)
    assert narrow.fingerprint != exact.fingerprint


def test_the_task_is_part_of_the_fingerprint(tiny_folder):
    generating = load(tiny_folder)
    assert type(generating)(replace(generating.config, task="embed")).fingerprint != generating.fingerprint


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_num_batched_tokens": 64}, f"must be at least its context of {CONTEXT}"),
        ({"max_model_len": CONTEXT + 1}, f"beyond the model's {CONTEXT} positions"),
        ({"enable_lora": True}, "needs a model that generates"),
        ({"task": "generate"}, "does not predict the next token. Its task is embed"),
        ({"task": "classify"}, "needs a checkpoint ForSequenceClassification"),
        ({"task": "rank"}, "must be one of auto, generate, embed, classify"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, said, tmp_path):
    with pytest.raises(StartupError, match=said):
        load(write(tmp_path, "xlm-roberta"), **options)
