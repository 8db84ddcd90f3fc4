"""Real trainers against a server with the real model."""

import json
import math
import subprocess
import sys
from statistics import fmean

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker

from examples import grpo
from tests.adapters import peft_adapter
from tests.clients.distil_with_trl import STEPS
from tests.server.asking import EOS, MODEL, post
from tests.server.process import PATIENCE, serve, wait_until_idle

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def student(tmp_path):
    flags = ["--enable-lora", "--weights-dir", tmp_path, "--return-sampling-mask", "--kv-cache-memory", "512MiB"]
    with serve(tmp_path, MODEL, *flags, "--threads", 2) as running:
        yield running
    assert "Traceback" not in running.log


def base_model(dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def worst_error(client, name, model):
    asked = {"prompt": "The sea is", "max_tokens": 24, "seed": 0, "logprobs": 0, "return_token_ids": True}
    [choice] = post(client, model=name, **asked)["choices"]
    ids, count = torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]]), len(choice["token_ids"])
    with torch.no_grad():
        expected = model(input_ids=ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])[0, -count:, 0]
    return np.abs(expected.numpy() - choice["logprobs"]["token_logprobs"]).max()


def test_trl_s_asynchronous_distillation_trains_an_adapter(student, tmp_path, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("teacher"), TEACHER, "--kv-cache-memory", "256MiB") as teacher:
        command = [sys.executable, "-m", "tests.clients.distil_with_trl", tmp_path, student.url, teacher.url]
        subprocess.run(command, check=True, timeout=900)
    steps = [entry for entry in json.loads((tmp_path / "history.json").read_text()) if "loss" in entry]
    assert len(steps) == STEPS and all(0 < entry["grad_norm"] < math.inf for entry in steps)
    assert "Unloaded the adapter 'trl-policy-v1'" in student.log
    with student.client() as client:
        wait_until_idle(client)
        last = client.get("/v1/models").json()["data"][-1]["id"]
        trained = PeftModel.from_pretrained(base_model(), tmp_path / ".vllm_lora" / last)
        assert worst_error(client, last, trained) < 1e-4 < worst_error(client, MODEL, trained)


def test_trl_s_asynchronous_grpo_gets_sampling_masks_that_make_its_ratios_1(student):
    """Its rollout worker alone: the trainer's attention needs a GPU."""
    fields = {
        "top_p": 0.9,
        "top_k": 512,
        "temperature": 0.8,
        "num_generations": 2,
        "max_completion_length": 8,
        "bf16": False,
    }
    config, tokenizer = (
        AsyncGRPOConfig(vllm_server_base_url=student.url, **fields),
        AutoTokenizer.from_pretrained(MODEL),
    )
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": "Describe the sea."}]}])
    work = {"dataset": prompts, "reward_funcs": [length], "processing_class": tokenizer}
    worker = AsyncRolloutWorker(config, model_name=MODEL, eos_token_ids=[EOS], **work)
    worker.start()
    try:
        while isinstance(sample := worker.rollout_buffer.get(timeout=PATIENCE), int):
            continue
    finally:
        worker.stop()
    with torch.no_grad():
        logits = base_model()(input_ids=torch.tensor(sample.input_ids)[None].long()).logits[0] / 0.8
    masks, drawn = (
        np.split(sample.sampling_mask, sample.sampling_mask_counts.cumsum()),
        sample.completion_mask.nonzero()[0],
    )
    own = [logits[at - 1, sample.input_ids[at]] - logits[at - 1, masks[at]].logsumexp(0) for at in drawn]
    assert len(own) == 8 and np.exp(np.array(own) - sample.old_log_probs[drawn]) == pytest.approx(1, abs=1e-3)


def length(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


def test_the_example_s_reward_rises_and_its_rollouts_are_on_policy(student, tmp_path):
    curve = grpo.main([str(tmp_path), "--url", student.url])
    assert fmean(it.reward for it in curve[-4:]) > fmean(it.reward for it in curve[:4]) + 0.1
    assert max(it.ratio_error for it in curve) < 1e-3


def test_merged_weights_that_transformers_saves_match_it(student, tmp_path):
    merged = peft_adapter(base_model(torch.bfloat16), tmp_path / "adapter", lora_alpha=1).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.float32)
    with student.client() as client:
        assert worst_error(client, MODEL, expected) > 1e-2
        client.post("/update_weights", json={"weight_dir": "merged"}).raise_for_status()
        assert worst_error(client, MODEL, expected) < 1e-4
