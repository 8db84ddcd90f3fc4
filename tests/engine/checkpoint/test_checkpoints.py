import codecs
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.models.driving import PROMPTS, edit_json, model_path, run, serve, transformers_model, worst_error
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, write_checkpoint
from trueodds.engine import SamplingParams, StartupError
from trueodds.engine.checkpoint.checkpoint import Checkpoint

OWN_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].self_attn.scaling *= 2
"""


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", tokenizer=True)


def refusal(folder, **options):
    with pytest.raises(StartupError) as raised:
        serve(folder, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def take_tensors(folder):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()
    return tensors


def shard(folder):
    """Deals the tensors out in turn, so that the parts of one fused matrix lie in different files."""
    tensors = take_tensors(folder)
    files = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def test_shards_give_what_one_file_gives(folder):
    whole = run(serve(folder))
    shard(folder)
    for one, other in zip(whole, run(serve(folder)), strict=True):
        np.testing.assert_array_equal(one.logprobs, other.logprobs)


def test_pickled_weights_are_served_through_transformers(folder):
    torch.save(take_tensors(folder), folder / "pytorch_model.bin")
    engine = serve(folder)
    assert model_path(engine) == "general"
    assert worst_error(run(engine), transformers_model(folder)) < 1e-4


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
@pytest.mark.parametrize(
    "name", ["model-00002-of-00003.safetensors", "model.safetensors.index.json", "config.json", "tokenizer.json"]
)
def test_a_truncated_file_is_named(folder, name, kept):
    shard(folder)
    file = folder / name
    file.write_bytes(file.read_bytes().rstrip(b"\n")[:kept])
    assert str(file) in refusal(folder)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("config.json", "has no config.json"),
        ("model.safetensors.index.json", "has no weights"),
        ("model-00003-of-00003.safetensors", "model-00003-of-00003.safetensors is missing"),
    ],
)
def test_a_missing_file_is_named(folder, name, said):
    shard(folder)
    (folder / name).unlink()
    assert said in refusal(folder)


def test_a_path_that_is_no_folder_says_so(folder):
    assert "There is no folder" in refusal(folder / "absent")
    assert "is no GGUF file. Give one, or the folder" in refusal(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"intermediate_size": 96}, "is [64, 112] where the config says [64, 96]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"num_attention_heads": 0}, "config.json"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"architectures": ["LlamaForTokenClassification"]}, "does not predict the next token"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "both rope_scaling and rope_parameters"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": -1.0}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": "4"}}, "factor"),
        ({"eos_token_id": "2"}, "eos_token_id"),
    ],
)
def test_a_config_that_does_not_fit_says_why(folder, fields, said):
    edit_json(folder / "config.json", **fields)
    assert said in refusal(folder)


def test_a_tensor_that_the_config_has_no_place_for_is_not_dropped(folder):
    tensors = take_tensors(folder) | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}
    save_file(tensors, folder / "model.safetensors")
    assert "no place for the tensor model.layers.0.self_attn.q_proj.bias" in refusal(folder)


def test_a_field_given_twice_is_refused(folder):
    file = folder / "config.json"
    file.write_text(file.read_text().replace("{", '{"rms_norm_eps": 0.5,', 1))
    assert "gives 'rms_norm_eps' twice" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_byte_order_mark_is_named(folder, name):
    file = folder / name
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert f"{file} is not valid JSON in UTF-8 without a byte-order mark" in refusal(folder)


@pytest.mark.parametrize(("family", "encoding"), [("llama", "utf-8-sig"), ("bloom", "utf-8-sig"), ("bloom", "utf-16")])
def test_generation_settings_are_read_as_editors_save_them(tmp_path, family, encoding):
    folder = write_checkpoint(tmp_path, family)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}', encoding)
    assert serve(folder).checkpoint.eos_token_ids == {5, 6}


def test_a_models_own_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)

    assert "EngineConfig.trust_remote_code" in refusal(folder)
    assert not marker.exists()

    engine = serve(folder, trust_remote_code=True)
    assert marker.exists()
    assert worst_error(run(engine), transformers_model(folder, trust_remote_code=True)) < 1e-4


@pytest.mark.parametrize(
    ("in_generation_config", "in_config", "others"),
    [
        ([7, 9], 5, {7, 9}),
        (7, 5, {7}),
        (None, [5, 6], {5, 6}),
        ([7, VOCAB_SIZE, -1], 5, {7}),
    ],
)
def test_end_of_sequence_ids_are_the_stated_ones_and_the_tokenizers(folder, in_generation_config, in_config, others):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config}))
    edit_json(folder / "config.json", eos_token_id=in_config)
    engine = serve(folder)
    assert engine.checkpoint.eos_token_ids == {EOS_TOKEN_ID, *others}
    for token in (EOS_TOKEN_ID, *others):
        [completion] = engine.generate([[3]], SamplingParams(logit_bias={token: 100}, min_tokens=1))
        assert (completion.token_ids[1:], completion.finish_reason) == ([token], "stop")


def test_a_config_classs_default_end_of_sequence_does_not_count(tmp_path):
    file = write_checkpoint(tmp_path) / "config.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "eos_token_id"}))
    assert Checkpoint.open(str(tmp_path)).eos_token_ids == frozenset()


@pytest.mark.parametrize(("width", "drawable"), [(VOCAB_SIZE, 268), (260, 260)])
def test_the_logits_may_be_wider_or_narrower_than_the_tokenizer(tmp_path, width, drawable):
    engine = serve(write_checkpoint(tmp_path, tokenizer=True, vocab_size=width))
    assert worst_error(run(engine), transformers_model(tmp_path)) < 1e-4
    [completion] = engine.generate(PROMPTS[:1], SamplingParams(max_tokens=1, logprobs=-1))
    assert sorted(completion.logprobs[0].top_ids) == list(range(drawable))


@pytest.mark.slow
def test_the_tuned_path_starts_without_transformers_modeling_code(folder):
    script = (
        "import sys; from trueodds.engine import Engine, EngineConfig; "
        "Engine(EngineConfig(sys.argv[1], device='cpu', threads=1, kv_cache_memory=2**23)); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script, folder], check=True, capture_output=True).stdout.split()
    assert b"trueodds.engine.models.tuned.decoder" in modules
    assert b"transformers.modeling_utils" not in modules
