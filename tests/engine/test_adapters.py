"""LoRA through the whole engine: against PEFT, alone and in a crowd, and what is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.adapters import peft_adapter, write_adapter
from tests.engine.models.driving import (
    EVERYTHING,
    PROMPTS,
    assert_same_runs,
    edit_json,
    limit_capacity,
    run,
    run_requests,
    serve,
    transformers_model,
    worst_error,
)
from tests.engine.models.published import PUBLISHED, write_published
from tests.ggml import write_gguf
from tests.ops.conftest import reference, triton
from tests.quantizing import edit_tensors
from tests.tiny import write_checkpoint
from trueodds.engine import InvalidRequest, Overloaded, StartupError
from trueodds.engine.backend import Backend
from trueodds.engine.request import Request
from trueodds.engine.scheduling.speculation import Drafter
from trueodds.ops.reference import ReferenceKernels
from trueodds.sampling.reference import ReferenceSampler

# Between them: fused, split, shared and transposed projections, and every mixer.
QUICK = ["Qwen3.5-35B-A3B, text", "gemma-4-E2B, text", "gemma-4-26B-A4B", "LFM2-1.2B", "gpt2", "Phi-4-mini"]
TENSORS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.1.self_attn.q_proj"


def projections(model):
    """As PEFT's all-linear, without routers and experts."""
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    return [name for name in linears if "lm_head" not in name and "router" not in name]


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return serve(tiny_folder, enable_lora=True, max_loras=2, max_lora_rank=8)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in PUBLISHED])
def test_a_family_matches_peft(name, tmp_path):
    model = transformers_model(folder := write_published(tmp_path, name))
    adapted = peft_adapter(model, tmp_path / "adapter", target_modules=projections(model))
    engine = serve(folder, enable_lora=True)
    runs = run(engine, adapter=engine.load_adapter(tmp_path / "adapter"))
    assert worst_error(runs, adapted) < 1e-4
    with adapted.disable_adapter():
        assert worst_error(runs, adapted) > 0.01


def test_an_adapter_matches_peft_over_a_gguf_file_of_several_types(tmp_path):
    """Its values are of another type than its queries and keys, so that matrix is in two segments."""
    engine = serve(write_gguf(tmp_path, kinds={"attn_v": "Q6_K"}), enable_lora=True)
    adapted = peft_adapter(transformers_model(tmp_path), tmp_path / "adapter")
    assert worst_error(run(engine, adapter=engine.load_adapter(tmp_path / "adapter")), adapted) < 1e-3


def test_changes_to_projections_that_the_model_never_uses_are_left_out(tmp_path):
    model = transformers_model(folder := write_published(tmp_path, "gemma-4-E2B, text"))
    shared = f"model.layers.{len(model.model.layers) - 1}.self_attn.k_proj"
    peft_adapter(model, tmp_path / "adapter", target_modules=["q_proj"])
    engine = serve(folder, enable_lora=True)
    without = engine.load_adapter(tmp_path / "adapter").version.digest
    edit_tensors(tmp_path / "adapter", lambda it: it.update(pair(shared)), TENSORS)
    assert engine.load_adapter(tmp_path / "adapter").version.digest == without


def test_room_that_cannot_be_had_and_numbers_that_cannot_be_held_are_refused(tiny_folder, tmp_path):
    for rank in (10**7, 10**15):
        with pytest.raises(StartupError, match="max_lora_rank"):
            serve(tiny_folder, enable_lora=True, max_lora_rank=rank)
    halved = Backend(ReferenceKernels(torch.device("cpu"), torch.float16), ReferenceSampler)
    with pytest.raises(InvalidRequest, match=r"infinity, once it is scaled and held as torch\.float16"):
        serve(tiny_folder, halved, enable_lora=True).load_adapter(write_adapter(tmp_path, tiny_folder, lora_alpha=1e7))


@pytest.mark.filterwarnings("ignore:The following alpha_pattern")  # A pattern matches only whole parts of a name.
@pytest.mark.parametrize("kernels", [None, reference, triton], ids=["cpu", "reference", "triton"])
def test_two_adapters_and_the_base_share_steps(kernels, tiny_folder, tmp_path):
    patterned = {
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
        "use_rslora": True,
        "rank_pattern": {"v_proj": 18, r"layers\.1\.mlp\..*": 1},
        "alpha_pattern": {"proj": 99, "0.self_attn.q_proj": 3, "q_proj": 20},
    }
    models = [transformers_model(tiny_folder)]
    models += [
        peft_adapter(transformers_model(tiny_folder), tmp_path / str(seed), seed, **fields)
        for seed, fields in enumerate(({}, patterned))
    ]
    backend = kernels and Backend(kernels(), ReferenceSampler, overlap=True)
    engine = serve(tiny_folder, backend, enable_lora=True, max_loras=1, max_lora_rank=18)
    adapters = [None, *(engine.load_adapter(tmp_path / name) for name in "01")]
    params = replace(EVERYTHING, max_tokens=3)
    runs = run_requests(engine, [Request(PROMPTS[1][:9], params, adapter=it) for it in adapters])
    assert engine.stats().steps <= 5
    assert max(worst_error([own], model) for own, model in zip(runs, models, strict=True)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"arithmetic": "int8"}, {"quantization": "int4"}], ids=str)
def test_each_has_the_bits_that_it_has_alone(options, tiny_folder, tmp_path, monkeypatch):
    params = replace(EVERYTHING, max_tokens=20, allowed_token_ids=[7, 8], frequency_penalty=1.0)
    folders = [write_adapter(tmp_path / str(rank), tiny_folder, rank, rank) for rank in (3, 16)]
    roomy = serve(tiny_folder, enable_lora=True, threads=2, max_num_batched_tokens=128, speculation=False, **options)
    alone = run(serve(tiny_folder, **options), PROMPTS[:2], params)
    for folder in folders:
        alone += [run(roomy, [prompt], params, adapter=roomy.load_adapter(folder))[0] for prompt in PROMPTS[:2]]
    assert len({own.logprobs.tobytes() for own in alone}) == 6

    limit_capacity(monkeypatch, blocks=9)
    monkeypatch.setattr(Drafter, "_cost", lambda drafter, rows: 1)
    tight = serve(tiny_folder, enable_lora=True, **options)
    adapters = [None, *map(tight.load_adapter, folders)]
    requests = [Request(prompt, params, adapter=it) for it in adapters for prompt in PROMPTS[:2]]
    assert_same_runs(run_requests(tight, requests[::2] + requests[1::2]), alone[::2] + alone[1::2])
    assert tight.stats().preemptions > 0 and tight.stats().accepted_tokens > 0


def test_only_the_same_adapter_shares_cached_tokens(engine, tiny_folder, tmp_path):
    def cached(seed):
        adapter = None if seed is None else engine.load_adapter(write_adapter(tmp_path, tiny_folder, seed))
        return engine.generate(PROMPTS[:1], EVERYTHING, "shared", adapter=adapter)[0].cached_tokens > 0

    assert [cached(seed) for seed in (None, 1, 2, 1, None)] == [False, False, False, True, True]


def test_a_slot_is_free_once_nothing_refers_to_its_adapter(engine, tiny_folder, tmp_path):
    held = [engine.load_adapter(write_adapter(tmp_path, tiny_folder)) for _ in range(4)]
    sequences = engine.prepare([Request([5], EVERYTHING, adapter=held.pop())])
    with pytest.raises(Overloaded):
        engine.load_adapter(tmp_path)
    slot = sequences.pop().request.adapter.slot
    assert engine.load_adapter(tmp_path).slot == slot


def test_an_adapter_needs_its_own_engine_and_the_tuned_path(engine, tiny_folder, tmp_path):
    plain, adapter = serve(tiny_folder), engine.load_adapter(write_adapter(tmp_path / "adapter", tiny_folder))
    with pytest.raises(InvalidRequest, match="enable_lora"):
        plain.load_adapter(tmp_path / "adapter")
    with pytest.raises(InvalidRequest, match="this engine's"):
        plain.generate([[5]], EVERYTHING, adapter=adapter)
    with pytest.raises(StartupError, match="enable_lora needs the tuned model path"):
        serve(write_checkpoint(tmp_path / "model", hidden_act="relu"), enable_lora=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"use_dora": True}, "use_dora=True is not honoured"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"use_next_year_s_variant": True}, "use_next_year_s_variant"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"use_rslora": "false"}, "use_rslora must be"),
        ({"r": 9}, r"rank 9, and the limit is 8 \(EngineConfig.max_lora_rank"),
        ({"r": 2}, r"is \[4, 112\], where the model and the rank need \[2, 112\]"),
        ({"lora_alpha": "16"}, "a number as lora_alpha"),
        ({"lora_alpha": 1e300}, "NaN or infinity"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern in adapter_config.json must map"),
    ],
)
def test_a_config_that_is_not_honoured_is_refused_by_name(fields, cause, engine, tiny_folder, tmp_path):
    edit_json(write_adapter(tmp_path, tiny_folder) / CONFIG, **fields)
    with pytest.raises(InvalidRequest, match=cause):
        engine.load_adapter(tmp_path)


def pair(module):
    return {f"base_model.model.{module}.lora_{it}.weight": torch.ones(4, 4) for it in "AB"}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda it: it.pop(f"{Q}.lora_B.weight"), "q_proj must have one lora_A and one lora_B"),
        (lambda it: it[f"{Q}.lora_A.weight"][1].fill_(torch.nan), "q_proj.lora_A.weight holds NaN"),
        (lambda it: it.update({f"{Q}.lora_A.weight": torch.ones(4, 64).long()}), "is not bf16"),
        (lambda it: it.update(pair("lm_head")), "it changes lm_head"),
        (lambda it: it.update(pair("model.layers.2.self_attn.q_proj")), r"it changes model\.layers\.2"),
        (lambda it: it.update({"model.embed_tokens.lora_embedding_A": torch.ones(1)}), "lora_embedding_A is not"),
        (lambda it: it.clear(), "changes nothing"),
    ],
)
def test_tensors_that_are_not_honoured_are_refused_by_name(edit, cause, engine, tiny_folder, tmp_path):
    edit_tensors(write_adapter(tmp_path, tiny_folder), edit, TENSORS)
    with pytest.raises(InvalidRequest, match=cause):
        engine.load_adapter(tmp_path)


def test_a_cut_file_and_a_pickle_are_refused(engine, tiny_folder, tmp_path):
    file = write_adapter(tmp_path, tiny_folder) / TENSORS
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InvalidRequest, match="truncated or damaged"):
        engine.load_adapter(tmp_path)
    file.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InvalidRequest, match="as safetensors"):
        engine.load_adapter(tmp_path)


def test_files_as_people_save_them_give_the_same_adapter(engine, tiny_folder, tmp_path):
    clean = engine.load_adapter(write_adapter(tmp_path, tiny_folder))
    text = json.dumps(json.loads((tmp_path / CONFIG).read_text()), indent=2).replace("\n", "\r\n")
    edit_tensors(tmp_path, lambda it: it.update(pair("model.vision_tower.fc1")), TENSORS)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / CONFIG).write_bytes(text.encode(encoding))
        assert engine.load_adapter(tmp_path).version.digest == clean.version.digest
    edit_tensors(tmp_path, lambda it: it.update({name: own.bfloat16() for name, own in it.items()}), TENSORS)
    exact, rounded = (run(engine, [[5, 6]], adapter=it)[0] for it in (clean, engine.load_adapter(tmp_path)))
    np.testing.assert_allclose(rounded.logprobs[0], exact.logprobs[0], atol=0.05)
