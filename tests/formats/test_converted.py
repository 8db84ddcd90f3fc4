"""Every tuned family as llama.cpp's converter writes it, and every type as llama-quantize does."""

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from benchmarks import llama_tools
from tests.engine.models.driving import edit_json, plan_line, run, serve, transformers_model, worst_error
from tests.engine.models.published import PUBLISHED, write_config
from tests.ggml import WIDE
from tests.quantizing import edit_tensors
from tests.tiny import model_class, write_checkpoint
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.gguf.blocks import BLOCK_TYPES

# Q8_0 needs widths that divide by 32.
WIDTHS = {"hidden_size": 192, "n_embd": 96, "intermediate_size": 96, "moe_intermediate_size": 32}
WIDTHS |= {"shared_expert_intermediate_size": 64, "shared_intermediate_size": 64, "block_ff_dim": 144}
WIDTHS |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "block_multiple_of": 32, "mamba_n_heads": 24}
# What llama.cpp assumes, since a file does not hold it, and what its converter needs.
ASSUMED = {
    "Mistral-7B-v0.1": {"sliding_window": None},
    "gemma-3-27b": {"num_hidden_layers": 62, "query_pre_attn_scalar": 96, "head_dim": 16, "sliding_window_pattern": 6},
    "gpt-oss-20b": {"swiglu_limit": 7.0},
    "gemma-4-E2B, text": {"hidden_size_per_layer_input": 64},
    "Phi-4-mini": {"hidden_size": 256},
    "granite-4.0-350m": {"mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_d_state": 8, "mamba_expand": 2},
    "LFM2-1.2B": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
}
FAMILIES = sorted(set(PUBLISHED) - {"Qwen2 with its window on"})


def exact_in_q8_0(tensors):
    """With the largest size in every block, whichever way a matrix is turned, Q8_0 rounds nothing."""
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and min(tensor.shape[-2:]) > 1:
            step = 2.0 ** torch.round(torch.log2(tensor.float().std() / 64))
            codes = (tensor.float() / step).round().clamp(-127, 127)
            peaks = (torch.arange(codes.shape[-2])[:, None] // 2 + torch.arange(codes.shape[-1]) // 2) % 8 == 0
            tensors[name] = (torch.where(peaks, torch.where(codes < 0, -127, 127), codes) * step).to(tensor.dtype)


def write_family(folder, name):
    fields = PUBLISHED[name]
    text = fields.get("text_config", fields)
    text = text | {key: size for key, size in WIDTHS.items() if key in text} | ASSUMED.get(name, {})
    folder.mkdir()
    write_config(folder, fields | {"text_config": text} if "text_config" in fields else text)
    config = AutoConfig.from_pretrained(folder)
    edit_json(folder / "config.json", architectures=[model_class(config)._model_mapping[type(config)].__name__])
    edit_json(folder / "config.json", auto_map={})
    edit_tensors(folder, exact_in_q8_0)
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_the_odds_of_the_model_that_it_was_made_from(name, tmp_path, convert):
    folder = write_family(tmp_path / "model", name)
    model, own = transformers_model(folder), ["--no-mtp"] if "Qwen3.5" in name else []
    fused = ["--fuse-qkv", *(["--fuse-gate-up-exps"] if name.startswith(("Qwen3.5", "gemma-4")) else [])]
    for kind, flags in ("f32", []), ("q8_0", []), ("q8_0", fused):
        engine = serve(convert(folder, kind, *own, *flags))
        assert worst_error(run(engine), model) < 1e-3, (kind, flags)
        assert ("Q8_0" in plan_line(engine, "Weights")) == (kind == "q8_0")


@pytest.fixture(scope="module")
def llama(tmp_path_factory, convert):
    folder = write_checkpoint(tmp_path_factory.mktemp("llama") / "model", **WIDE)
    return folder, convert(folder, "f32")


def as_the_gguf_package_decodes(file, folder):
    """transformers' model, with the file's weights."""
    model, tensors = transformers_model(folder), {it.name: it for it in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        stored = tensors[names.get_name(name, try_suffixes=[".weight"])]
        weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            weight = weight.view(-1, model.config.head_dim // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        parameter.data = weight
    return model


@pytest.mark.parametrize("kind", ["F16", "BF16", *sorted(set(BLOCK_TYPES) - {"MXFP4"}), "IQ3_S", "TQ2_0", "Q4_K_M"])
def test_a_type_gives_the_odds_of_its_own_weights(kind, llama, tmp_path):
    folder, whole = llama
    llama_tools.quantize(whole, kind, file := tmp_path / "quantized.gguf", *([] if kind == "Q4_K_M" else ["--pure"]))
    engine = serve(file)
    assert worst_error(run(engine), as_the_gguf_package_decodes(file, folder)) < 1e-4
    assert kind.removesuffix("_M") in plan_line(engine, "Weights") or "float16" in plan_line(engine, "Weights")


def test_llama_cpp_s_mxfp4_and_its_split_files(tmp_path, convert):
    folder = write_family(tmp_path / "model", "gpt-oss-20b")
    llama_tools.quantize(convert(folder, "f32"), "MXFP4_MOE", file := tmp_path / "whole.gguf")
    llama_tools.run(
        llama_tools.TOOLS / "programs/bin/llama-gguf-split", "--split-max-tensors", "9", file, tmp_path / "m"
    )
    stored = {it.name: gguf.dequantize(it.data, it.tensor_type) for it in gguf.GGUFReader(file).tensors}

    def put_experts(tensors):
        for name in [name for name in load_file(folder / "model.safetensors") if name.endswith("_proj")]:
            roles = ["gate", "up"] if "gate_up" in name else ["down"]
            own = [torch.tensor(stored[f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight"]) for role in roles]
            tensors[name] = torch.stack(own, 2).flatten(1, 2).mT

    edit_tensors(folder, put_experts)
    engine = serve(min(tmp_path.glob("m-0*.gguf")))
    assert len(engine.checkpoint.files) > 2 and "MXFP4" in plan_line(engine, "Weights")
    assert worst_error(run(engine), transformers_model(folder)) < 1e-3


def test_an_expert_of_a_widened_type_is_decoded_alone(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "model", "mixtral", **WIDE, num_local_experts=4)
    llama_tools.quantize(convert(folder, "f32"), "IQ3_S", file := tmp_path / "quantized.gguf", "--pure")
    [stack] = [it for it in gguf.GGUFReader(file).tensors if it.name == "blk.1.ffn_up_exps.weight"]
    expert = Checkpoint.open(str(file)).weights.read("layers.1.block_sparse_moe.experts.2.w3.weight")
    assert torch.equal(expert, torch.tensor(gguf.dequantize(stack.data, stack.tensor_type))[2])
    assert expert.untyped_storage().nbytes() == expert.nbytes
