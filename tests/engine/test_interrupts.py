"""Ctrl-C can arrive between any two lines of a step."""

import asyncio
import sys
from pathlib import Path

import pytest

from tests.engine.models.published import PUBLISHED, write_published
from tests.tiny import write_checkpoint
from trueodds.engine import AsyncEngine, Engine, EngineConfig, SamplingParams, runner

ENGINE = str(Path(runner.__file__).parent)
PARAMS = SamplingParams(n=2, max_tokens=3, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)


def load(folder):
    return Engine(EngineConfig(str(folder), device="cpu", threads=1, kv_cache_memory=2**22, max_num_batched_tokens=16))


def prompt(number):
    """Each differs from its first token, so that none finds another's KV, in the cache or left in a block."""
    return [3 + number % 250, 3 + number // 250, *range(10, 30)]


def odds(engine, number):
    choices = engine.generate([prompt(number)], PARAMS)
    return [[(each.token_id, each.logprob) for each in (*one.prompt_logprobs, *one.logprobs)] for one in choices]


def interrupted(engine, number, lines, where):
    """Raises KeyboardInterrupt after `lines` lines of the code at `where`. False if it has fewer to run."""

    def trace(frame, event, _):
        nonlocal lines
        lines -= event == "line"
        if lines == 0:
            raise KeyboardInterrupt
        # An exception in a weak reference's callback or in a generator's clean-up would only be printed.
        return trace if frame.f_code.co_filename.startswith(where) and frame.f_code.co_name != "<genexpr>" else None

    sys.settrace(trace)
    try:
        engine.generate([prompt(number)], PARAMS)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(
    ("family", "part", "stride"),
    [
        ("llama", "", 23),
        ("LFM2-1.2B", "", 97),
        ("gpt-oss-20b", "", 97),
        ("bloom", "", 211),
        ("bloom", "/models/transformers/network.py", 1),
    ],
)
def test_the_same_prompt_is_right_wherever_the_last_one_was_interrupted(tmp_path, family, part, stride):
    folder = (write_published if family in PUBLISHED else write_checkpoint)(tmp_path, family)
    engine, undisturbed = load(folder), load(folder)
    number = 0
    while interrupted(engine, number, 1 + number * stride, ENGINE + part):
        stats = engine.stats()
        assert (stats.running, stats.waiting, stats.blocks_held, stats.slots_held) == (0, 0, 0, 0)
        assert odds(engine, number) == odds(undisturbed, number), f"after {1 + number * stride} lines"
        number += 1
    assert number > 5


def test_an_engine_whose_thread_died_in_a_step_can_be_used_again(tiny_folder, monkeypatch):
    engine = load(tiny_folder)

    async def die():
        async with AsyncEngine(engine) as async_engine:
            return [
                event.finish_reason async for some in await async_engine.submit([prompt(0)], PARAMS) for event in some
            ]

    with monkeypatch.context() as patch:
        patch.setattr(runner.Runner, "launch", lambda *_: 1 / 0)
        assert asyncio.run(die()) == ["error", "error"]
    assert odds(engine, 0) == odds(load(tiny_folder), 0)
