"""What the library's callers put in SamplingParams either works or is refused there, never inside a step."""

import asyncio
import math
from dataclasses import fields

import numpy as np
import pytest
import torch

from trueodds.engine import AsyncEngine, Engine, EngineConfig, InvalidRequest, LogprobsMode, SamplingParams

NAMES = [field.name for field in fields(SamplingParams)]
ODD = [None, "raw", "1", "", b"\1", 1.5, 2.0, math.nan, math.inf, True, -1, 2**70, object(), np.int64(2), print]
ODD += [[], ["1"], [1.5], [None], [[1], [2.0]], [["1"]], {1}, {"1": 1}, {1: "1"}, {1.5: 1}, {1: None}]
ODD += [np.array([1, 2]), np.array([[1, 2]]), torch.tensor([1, 2]), torch.tensor(0.5)]


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return Engine(EngineConfig(tiny_folder, device="cpu", threads=1, max_model_len=16, kv_cache_memory=2**20))


@pytest.mark.parametrize("name", NAMES)
def test_no_value_of_a_field_kills_the_engine(engine, name):
    async def try_all():
        refused = set()
        async with AsyncEngine(engine) as async_engine:
            for value in ODD:
                try:
                    params = SamplingParams(
                        **{"max_tokens": 4, "seed": 1, "logprobs": 1, "prompt_logprobs": 0, name: value}
                    )
                    events = [event async for some in await async_engine.submit([[5, 6, 7]], params) for event in some]
                except InvalidRequest as refusal:
                    refused.add(refusal.param)
                else:
                    assert events[-1].finish_reason in ("stop", "length"), (value, events[-1].error)
        return refused

    assert asyncio.run(try_all()) == {name}


@pytest.mark.parametrize("name", NAMES)
def test_a_string_is_refused_on_construction(name):
    with pytest.raises(InvalidRequest, match=f"^{name} takes .*, not 'raw'"):
        SamplingParams(**{name: "raw"})


def test_a_string_that_names_a_mode_is_that_mode():
    assert all(SamplingParams(logprobs_mode=mode.value).logprobs_mode is mode for mode in LogprobsMode)


def test_numpy_s_and_torch_s_values_are_plain_ones(engine):
    plain = SamplingParams(seed=1, top_k=5, top_p=0.5, allowed_token_ids=[3, 4], logit_bias={3: 1.0})
    arrays = {"allowed_token_ids": np.array([3, 4]), "logit_bias": {np.int64(3): torch.tensor(1.0)}}
    assert SamplingParams(seed=np.int64(1), top_k=5.0, top_p=np.float32(0.5), **arrays) == plain
    assert engine.generate(torch.tensor([[5, 6]]), plain) == engine.generate([[5, 6]], plain)


def test_none_is_the_default_and_infinity_no_limit(engine):
    assert SamplingParams(**dict.fromkeys(NAMES)) == SamplingParams(max_tokens=None)
    [reply] = engine.generate([[5]], SamplingParams(max_tokens=math.inf, ignore_eos=True))
    assert len(reply.token_ids) == 15


def test_a_list_that_changes_later_changes_nothing():
    ids = [3]
    params = SamplingParams(allowed_token_ids=ids)
    ids.append("4")
    assert params.allowed_token_ids == [3]


@pytest.mark.parametrize(
    ("prompts", "salt", "param"),
    [([[5, 6.5]], "", "prompt"), (["text"], "", "prompt"), ([5, 6], "", "prompt"), ([[5]], ["a"], "cache_salt")],
)
def test_the_rest_of_a_request_is_checked_too(engine, prompts, salt, param):
    async def submit():
        async with AsyncEngine(engine) as async_engine:
            await async_engine.submit(prompts, SamplingParams(), salt)

    with pytest.raises(InvalidRequest) as refusal:
        asyncio.run(submit())
    assert refusal.value.param == param
