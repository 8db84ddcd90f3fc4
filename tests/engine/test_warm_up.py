"""Compiling takes seconds, and would stall every stream."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from numba.core import event

from trueodds.engine import Engine, EngineConfig, SamplingParams
from trueodds.engine import engine as engine_module


def compilations_after_the_start(folder):
    engine_module.stream_key = lambda seed, choice: (0, 0)  # All choices draw alike, as they now and then do by chance.
    engine = Engine(EngineConfig(folder, device="cpu", kv_cache_memory=2**22))
    requests = [
        SamplingParams(max_tokens=8, temperature=0),
        SamplingParams(max_tokens=8, n=3, top_k=5, min_p=0.1, logit_bias={3: 1.0}, frequency_penalty=1, logprobs=3),
        SamplingParams(max_tokens=8, allowed_token_ids=[3, 4], logprobs=0),
        SamplingParams(max_tokens=0, prompt_logprobs=2),
    ]
    # Numba takes this lock to load cached code too.
    with event.install_recorder("numba:compiler_lock") as recorder:
        for params in requests:
            engine.generate([[5, 6, 7] * 9 + [last] for last in (8, 9)], params)
    return len(recorder.buffer)


@pytest.mark.slow
def test_no_request_waits_for_a_compiler(tiny_folder):
    # In this process, other tests have compiled everything.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        assert fresh.submit(compilations_after_the_start, tiny_folder).result() == 0
