"""sentence-transformers' files as people save them, and what cannot be served."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.models.driving import edit_json
from tests.ggml import write_gguf
from tests.pooling.asking import assert_near, assert_same, load
from tests.pooling.checkpoints import NORMALIZE, add_modules, dense, pooling, write
from trueodds.engine import StartupError

IDS = [[0, 5, 6, 7, 2]]
OWN_FILES = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"


@pytest.fixture
def folder(embedder_folder, tmp_path):
    return shutil.copytree(embedder_folder, tmp_path / "model")


@pytest.fixture(scope="module")
def expected(embedder_folder):
    return load(embedder_folder).pool(IDS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read_alike(folder, expected, encoding):
    for file in (folder / name for name in OWN_FILES):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding, newline="\r\n")
    assert_same(load(folder).pool(IDS), expected)


def test_the_first_berts_names_and_buffers(folder, expected):
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    tensors |= {"bert.embeddings.position_ids": torch.arange(96)[None], "cls.predictions.bias": torch.ones(300)}
    save_file(tensors, folder / "model.safetensors")
    assert_same(load(folder).pool(IDS), expected)


def test_pickled_weights_go_through_transformers(folder, expected):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_near(load(folder).pool(IDS), expected)


def test_every_file_that_moves_a_result_moves_the_fingerprint(folder):
    add_modules(folder, pooling(), dense(64, 8))
    prints = [load(folder).fingerprint]
    for name in (*OWN_FILES, "2_Dense/config.json"):
        (folder / name).write_text((folder / name).read_text() + "\n")
        prints.append(load(folder).fingerprint)
    weights = folder / "2_Dense/model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(weights).items()}, weights)
    assert len({*prints, load(folder).fingerprint}) == 7


def test_a_setting_that_is_not_obeyed_is_named_in_the_plan(folder):
    edit_json(folder / "sentence_bert_config.json", query_length=8, model_args={})
    assert dict(load(folder).plan.summary)["Warning"].endswith("not used: query_length")


@pytest.mark.parametrize(
    ("modules", "settings", "said"),
    [
        ([pooling(), ("LayerNorm", {})], {}, "lists Transformer, Pooling, LayerNorm. These are served"),
        ([dense(64, 8)], {}, "lists Transformer, Dense"),
        ([pooling(), NORMALIZE, dense(64, 8)], {}, "in this order"),
        ([pooling("median")], {}, "pooling_mode in .* is 'median'"),
        ([pooling(include_prompt="no")], {}, "include_prompt in .* must be a bool"),
        ([pooling(), dense(32, 8)], {}, "2_Dense: it takes 32 inputs, and is given 64"),
        ([pooling(), dense(64, 8, "Mish")], {}, "activation_function in .* is 'Mish'"),
        ([pooling()], {"default_prompt_name": "absent"}, "default_prompt_name in .* is 'absent'"),
        ([pooling()], {"prompts": {"query": 5}}, "query in .* must be a str"),
        ([pooling()], {"similarity_fn_name": "maxsim"}, "similarity_fn_name"),
        ([pooling()], {"transformer": {"max_seq_length": 0}}, "max_seq_length in .* at least 1"),
    ],
)
def test_modules_that_cannot_be_obeyed_are_refused_by_name(folder, modules, settings, said):
    with pytest.raises(StartupError, match=said):
        load(add_modules(folder, *modules, **settings))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("modules.json", "{", "modules.json is not valid JSON"),
        ("modules.json", "{}", "modules.json must list objects"),
        ("modules.json", '[{"type": "a", "path": "../other"}]', "a path inside its folder"),
        ("1_Pooling/config.json", None, "1_Pooling/config.json is missing"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content, said):
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(StartupError, match=said):
        load(folder)


def test_a_head_that_is_not_in_the_file_is_not_made_up(folder):
    (folder / "modules.json").unlink()
    edit_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(StartupError, match=r"no tensor classifier\."):
        load(folder)


def test_another_head_is_left_out_only_if_asked(tmp_path):
    write(tmp_path, "bert", "ForTokenClassification")
    with pytest.raises(StartupError, match=r"EngineConfig\.task=embed leaves out its head"):
        load(tmp_path)
    assert load(tmp_path, task="embed").pool(IDS)[0].shape == (64,)


def test_a_gguf_file_embeds_by_its_pooling_type(tmp_path):
    file = write_gguf(tmp_path, "F32", keys={"qwen2.pooling_type": 3})
    assert_near(load(file).pool(IDS), load(add_modules(tmp_path, pooling("lasttoken"), NORMALIZE)).pool(IDS))
    assert load(file, task="generate").task == "generate"
