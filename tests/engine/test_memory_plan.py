"""Sizing from the model and the flags."""

import re

import psutil
import pytest

from trueodds.engine import Engine, EngineConfig, InvalidRequest, SamplingParams, StartupError, memory_plan


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_model_len": 513}, "beyond the model's 512"),
        ({"max_model_len": 512, "kv_cache_memory": 200_000}, "Too little memory.*EngineConfig.kv_cache_memory"),
        ({"kv_cache_memory": 2**60}, "is free"),
        ({"max_num_seqs": 8, "max_num_batched_tokens": 4}, "at least EngineConfig.max_num_seqs"),
        ({"cpu_memory": 2**20}, "The weights need .*EngineConfig.cpu_memory"),
        ({"dtype": "bf16"}, "EngineConfig.dtype must be one of auto, bfloat16"),
        ({"quantization": "int3"}, "EngineConfig.quantization must be one of int8, int4"),
        ({"threads": 0}, "EngineConfig.threads must be at least 1"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(tiny_folder, settings, words):
    with pytest.raises(StartupError, match=words) as refusal:
        Engine(EngineConfig(tiny_folder, device="cpu", **settings))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("quantization", "remedy"), [(None, " or EngineConfig.quantization=int8"), ("int8", "")])
def test_weights_that_do_not_fit_are_refused_before_they_are_read(quantization, remedy, tiny_folder, monkeypatch):
    monkeypatch.setattr(memory_plan, "free_memory", lambda own_limit: 1000)
    with pytest.raises(StartupError, match=f"The weights need .*: try a smaller model{remedy}.$"):
        Engine(EngineConfig(tiny_folder, device="cpu", quantization=quantization))


def test_a_small_cache_shortens_the_context_and_says_so(tiny_folder):
    engine = Engine(EngineConfig(tiny_folder, device="cpu", threads=1, kv_cache_memory=300_000))
    limit = engine.plan.max_model_len
    assert 16 < limit < 512 and "the model has 512" in dict(engine.plan.summary)["Context"]
    for choice in engine.generate([[5] * 9], SamplingParams(n=3, max_tokens=None, ignore_eos=True)):
        assert (len(choice.token_ids), choice.finish_reason) == (limit - 9, "length")
    [scored] = engine.generate([[5] * limit], SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert len(scored.prompt_logprobs) == limit - 1
    with pytest.raises(InvalidRequest, match=f"maximum context length is {limit} tokens"):
        engine.generate([[5] * limit], SamplingParams())


def test_a_replica_s_cache_stays_within_its_share(tiny_folder):
    process = psutil.Process().memory_info()
    engine = Engine(EngineConfig(tiny_folder, device="cpu", cpu_memory=process.rss - process.shared + 2**28))
    megabytes = re.fullmatch(r".* in ([\d.]+) MiB, float32", dict(engine.plan.summary)["KV cache"])
    assert float(megabytes[1]) < 256
