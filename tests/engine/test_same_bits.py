"""Same request, same bits: the real model on the CPU's kernels, one request against every way of running it."""

import random
import secrets
from dataclasses import replace

import pytest

from trueodds.engine import Engine, EngineConfig, LogprobsMode, SamplingParams
from trueodds.engine.scheduling.policy import Policy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "One fish, two fish, red fish, blue fish. " * 3 + "One fish, two"
PARAMS = SamplingParams(
    seed=7,
    max_tokens=24,
    ignore_eos=True,
    temperature=0.7,
    top_k=40,
    top_p=0.95,
    min_p=0.01,
    frequency_penalty=0.1,
    repetition_penalty=1.05,
    logit_bias={28: 1.5},
    bad_words=[[2644, 2767]],
    logprobs=4,
    logprobs_detail=True,
    prompt_logprobs=2,
)


@pytest.fixture(scope="module", params=["fp32", "bf16", "int8"])
def load(request):
    plain = {"device": "cpu", "threads": 2, "speculation": False, "kv_cache_memory": 2**26}
    return lambda **settings: Engine(EngineConfig(MODEL, arithmetic=request.param, **plain | settings))


def entry_bits(entry):
    detail = (entry.rank, entry.raw_logprob, entry.entropy, entry.kept)
    return entry.token_id, entry.logprob, entry.top_ids.tolist(), entry.top_logprobs.tobytes(), detail


def bits(completion):
    return [entry_bits(entry) for entry in [*completion.prompt_logprobs, *completion.logprobs]]


def cold(engine, prompts, params):
    return engine.generate(prompts, params, cache_salt=secrets.token_hex())


def crowd(count, length):
    source = random.Random(0)
    prompts = [[source.randrange(300, 40000) for _ in range(length + 5 * index)] for index in range(count)]
    return prompts, [
        SamplingParams(max_tokens=20 + index, logprobs=3 * index, top_p=0.8, ignore_eos=True) for index in range(count)
    ]


@pytest.fixture(scope="module")
def engine(load):
    return load()


@pytest.fixture(scope="module")
def prompt(engine):
    return engine.checkpoint.tokenizer.encode(TEXT)


@pytest.fixture(scope="module")
def alone(engine, prompt):
    [completion] = cold(engine, [prompt], PARAMS)
    assert (len(completion.token_ids), completion.cached_tokens) == (24, 0)
    return bits(completion)


def test_in_a_crowd(engine, prompt, alone):
    prompts, params = crowd(6, 3)
    assert bits(cold(engine, [*prompts[:3], prompt, *prompts[3:]], [*params[:3], PARAMS, *params[3:]])[3]) == alone


@pytest.mark.parametrize("earlier", [SamplingParams(max_tokens=1), SamplingParams(max_tokens=0, prompt_logprobs=1)])
def test_after_a_prompt_that_parts_within_a_block(engine, prompt, alone, earlier):
    salt = secrets.token_hex()
    engine.generate([[*prompt[:21], 5, 6, 7]], earlier, salt)
    assert bits(engine.generate([prompt], PARAMS, salt)[0]) == alone
    [warm] = engine.generate([prompt], PARAMS, salt)
    assert (bits(warm), warm.cached_tokens) == (alone, len(prompt))


def test_as_the_first_of_several_choices(engine, prompt, alone):
    choices = cold(engine, [prompt], replace(PARAMS, n=3))
    assert bits(choices[0]) == alone
    assert len({tuple(choice.token_ids) for choice in choices}) > 1


def test_chunked_on_one_thread(load, prompt, alone):
    engine = load(threads=1, max_num_batched_tokens=7)
    assert bits(cold(engine, [prompt], PARAMS)[0]) == alone
    assert engine.stats().steps >= len(prompt) // 7 + 23


def test_preempted(load, engine, prompt, alone, monkeypatch):
    memory = 7 * 2**20 // (2 if engine.config.float16_kv else 1)
    engine, choose, preempted = load(kv_cache_memory=memory), Policy.next_to_preempt, []

    def record(policy):
        chosen = choose(policy)
        preempted.append((chosen.tokens[: chosen.prompt_len], chosen.generated > 0))
        return chosen

    monkeypatch.setattr(Policy, "next_to_preempt", record)
    prompts, params = crowd(2, 10)
    completions = cold(engine, [*prompts, prompt], [*params, PARAMS])
    assert (prompt, True) in preempted, "The witness was not preempted in the middle of its reply."
    assert bits(completions[-1]) == alone


def test_speculated(load, prompt, alone):
    engine = load(speculation=True)
    assert bits(cold(engine, [prompt], PARAMS)[0]) == alone
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_scoring_gives_the_raw_logprobs_of_generating(engine, prompt):
    raw = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logprobs=3, logprobs_mode=LogprobsMode.RAW_LOGPROBS)
    [made] = cold(engine, [prompt], raw)
    score = SamplingParams(max_tokens=0, prompt_logprobs=3, prompt_logprobs_from=len(prompt))
    [scored] = cold(engine, [prompt + made.token_ids], score)
    assert [entry_bits(entry)[:4] for entry in scored.prompt_logprobs] == [entry_bits(e)[:4] for e in made.logprobs]
