import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from tests.engine.models.driving import (
    assert_same_bits_however_it_runs,
    edit_json,
    model_path,
    plan_line,
    run,
    serve,
    transformers_model,
    worst_error,
)
from tests.engine.models.published import PUBLISHED, write_published
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.models.tuned.architecture import read_architecture
from trueodds.engine.models.tuned.families import FAMILIES


def assert_served(folder, path, tolerance=1e-4, **options):
    engine = serve(folder, **options)
    assert model_path(engine) == path, plan_line(engine, "Model path")
    assert worst_error(run(engine), transformers_model(folder)) < tolerance
    return engine


def test_every_tuned_family_has_a_published_config():
    parts = [part for fields in PUBLISHED.values() for part in (fields, fields.get("text_config", fields))]
    assert {part["model_type"] for part in parts} == {name for name, it in FAMILIES.items() if not it.encoder}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_family_matches_transformers_and_keeps_its_bits(name, tmp_path, monkeypatch):
    runs = assert_same_bits_however_it_runs(write_published(tmp_path, name), monkeypatch)
    assert worst_error(runs, transformers_model(tmp_path)) < 1e-4


@pytest.mark.parametrize("options", [{"arithmetic": "bf16"}, {"arithmetic": "int8"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-35B-A3B, text",
        *(
            pytest.param(it, marks=pytest.mark.slow)
            for it in ("gemma-4-26B-A4B", "gemma-4-E2B, text", "gpt-oss-20b", "LFM2-1.2B")
        ),
    ],
)
def test_narrow_weights_keep_the_bits_and_stay_near_the_odds(name, options, tmp_path, monkeypatch):
    [own, *_] = assert_same_bits_however_it_runs(write_published(tmp_path, name), monkeypatch, **options)
    with torch.no_grad():
        exact = transformers_model(tmp_path)(input_ids=torch.tensor([own.ids[:-1]])).logits[0].log_softmax(-1)
    divergence = (exact.exp() * (exact - torch.from_numpy(own.logprobs))).sum(-1)
    assert 1e-8 < divergence.abs().median() < 0.02


@pytest.mark.parametrize("name", ["Mixtral-8x7B", "Qwen3-30B-A3B", "granite-3.1-1b-a400m"])
def test_experts_are_read_as_transformers_holds_them_too(name, tmp_path):
    folder = write_published(tmp_path, name)
    published = set(load_file(folder / "model.safetensors"))
    transformers_model(folder).save_pretrained(tmp_path / "held", save_original_format=False)
    assert set(load_file(tmp_path / "held/model.safetensors")) != published
    assert_served(tmp_path / "held", "tuned")


@pytest.mark.parametrize(
    ("name", "unused"),
    [("Qwen3.5-27B", "mtp.fc.weight"), ("gemma-4-E2B, text", "model.layers.4.self_attn.k_proj.weight")],
)
def test_tensors_that_the_published_files_carry_unused_do_no_harm(name, unused, tmp_path):
    file = write_published(tmp_path, name) / "model.safetensors"
    save_file(load_file(file) | {unused: torch.zeros(3, 3)}, tmp_path / "added")
    (tmp_path / "added").replace(file)
    assert model_path(serve(tmp_path)) == "tuned"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Llama-3.2-1B", {"attention_bias": True, "mlp_bias": True, "torch_dtype": "float32"}),
        ("Llama-2-7b", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("Llama-2-7b", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("gemma-2-2b", {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
        ("Qwen3-0.6B", {"rope_scaling": {"rope_type": "proportional", "factor": 2.0}}),
        (
            "Qwen3-30B-A3B",
            {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 20},
        ),
        (
            "Qwen3.5-27B, text",
            {"attention_bias": True, "layer_types": ["full_attention", "linear_attention"], "num_hidden_layers": 2},
        ),
        ("LFM2-1.2B", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
        ("granite-4.0-350m", {"num_local_experts": 3, "num_experts_per_tok": 2, "position_embedding_type": "nope"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "n_inner": 50}),
    ],
)
def test_a_field_that_the_decoder_implements_is_obeyed(name, changes, tmp_path):
    assert_served(write_published(tmp_path, name, **changes), "tuned")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("Llama-2-7b", {"hidden_act": "relu2"}, "relu2"),
        ("gpt2", {"activation_function": "relu"}, "'relu'"),
        ("gemma-3-1b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_a_field_that_it_lacks_sends_the_model_to_the_general_path(name, changes, reason, tmp_path):
    engine = assert_served(write_published(tmp_path, name, **changes), "general")
    assert reason in plan_line(engine, "Model path")
    assert plan_line(engine, "Same bits") == "not promised on this model path"


def test_a_field_that_a_later_transformers_adds_is_not_overlooked():
    @dataclasses.dataclass(kw_only=True, repr=False)
    class Later(LlamaConfig):
        __module__ = LlamaConfig.__module__
        residual_scale: float = 1.0

    assert read_architecture(Later()).hidden_size == 4096
    with pytest.raises(Unsupported, match="residual_scale"):
        read_architecture(Later(residual_scale=0.5))


def test_a_tied_head_that_was_saved_with_other_values_is_used(tmp_path):
    folder = write_published(tmp_path, "Llama-2-7b")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_served(folder, "tuned")


def narrow_matrices(folder, spared=""):
    file = folder / "model.safetensors"
    tensors = load_file(file)
    tensors |= {name: own.to(torch.bfloat16) for name, own in tensors.items() if own.dim() > 1 and name != spared}
    save_file(tensors, folder / "narrowed")
    (folder / "narrowed").replace(file)


@pytest.mark.parametrize(("activation", "path"), [("silu", "tuned"), ("relu", "general")])
def test_weights_are_rounded_only_if_dtype_asks(activation, path, tmp_path):
    folder = write_published(tmp_path, "Llama-2-7b", torch_dtype="float32", hidden_act=activation)
    rounded = run(serve(folder, dtype="bfloat16"))
    assert worst_error(rounded, transformers_model(folder)) > 1e-3

    narrow_matrices(folder, spared="lm_head.weight")
    assert assert_served(folder, path).checkpoint.weights.dtype == torch.bfloat16

    narrow_matrices(folder)
    if path == "tuned":  # The general path's embedding stays in fp32.
        assert worst_error(rounded, transformers_model(folder)) < 1e-4
