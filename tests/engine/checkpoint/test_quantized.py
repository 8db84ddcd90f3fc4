"""safetensors that compressed-tensors and transformers quantize and decode. tests/formats has AWQ and GPTQ."""

import re

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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
from tests.engine.models.published import write_published
from tests.quantizing import SIZES, assert_true_odds, edit_tensors, quantize_folder
from tests.tiny import write_checkpoint
from trueodds.engine import StartupError

FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
GROUPS = {"strategy": "group", "group_size": 128}
# Each has the format, the weights' scheme, and how the plan names it.
SCHEMES = {
    "W4A16": ("pack-quantized", GROUPS | {"num_bits": 4}, "compressed int4"),
    "W4A16, asymmetric": ("pack-quantized", GROUPS | {"num_bits": 4, "group_size": 32, "symmetric": False}, "int4"),
    "W3A16, asymmetric": ("pack-quantized", GROUPS | {"num_bits": 3, "symmetric": False}, "compressed int3"),
    "W8A16": ("pack-quantized", {"strategy": "channel", "num_bits": 8}, "compressed int8"),
    "int8": ("int-quantized", {"strategy": "channel", "num_bits": 8}, "compressed int8"),
    "int8, asymmetric": ("int-quantized", {"strategy": "tensor", "num_bits": 8, "symmetric": False}, "int8"),
    "FP8 by tensor": ("float-quantized", FP8 | {"strategy": "tensor"}, "FP8"),
    "FP8 by channel": ("float-quantized", FP8 | {"strategy": "channel"}, "FP8"),
    "FP8 by block": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [128, 128]}, "FP8"),
    "MXFP8": ("mxfp8-quantized", FP8 | GROUPS | {"group_size": 32, "scale_dtype": torch.uint8}, "FP8"),
    "MXFP4": ("mxfp4-pack-quantized", FP4 | GROUPS | {"group_size": 32, "scale_dtype": torch.uint8}, "MXFP4"),
    "NVFP4": (
        "nvfp4-pack-quantized",
        FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
        "NVFP4",
    ),
}


def extremes(weight, rows, columns):
    """Of each block."""
    padded = functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compress(folder, name, **more):
    format, fields, _ = SCHEMES[name]
    arguments = QuantizationArgs(**fields)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=arguments),
        BaseCompressor.get_value_from_registry(format),
    )

    def quantize(weight, _):
        whole = arguments.strategy == "tensor"
        block = arguments.block_structure or (len(weight) if whole else 1, arguments.group_size or weight.shape[1])
        overall = generate_gparam(weight.min(), weight.max()) if name == "NVFP4" else None
        ends = [end.flatten() if whole else end for end in extremes(weight, *block)]
        scale, zero = calculate_qparams(*ends, arguments, overall)
        state = {"weight": weight, "weight_scale": scale.float(), "weight_zero_point": zero}
        stored = compressor.compress(state | ({} if overall is None else {"weight_global_scale": overall}), scheme)
        if overall is None:
            return stored, compressor.decompress(stored, scheme)["weight"].float()
        # `decompress` would round the products to bf16.
        values = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, dtype=torch.float32)
        return stored, dequantize(values, stored["weight_scale"].float(), args=arguments, global_scale=overall)

    groups = {"group_0": {"targets": ["Linear"], "weights": arguments.model_dump(mode="json"), **more}}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return quantize_folder(folder, settings, quantize)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", **SIZES)


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors_give_the_odds_of_their_own_weights(name, folder):
    assert_true_odds(folder, compress(folder, name), SCHEMES[name][2])


def to_fp8(folder, block=(128, 128), ending="weight_scale_inv", **options):
    def quantize(weight, _):
        own = block or weight.shape
        low, high = extremes(weight.float(), *own)
        scales = torch.maximum(-low, high) / 448
        spread = scales.repeat_interleave(own[0], 0).repeat_interleave(own[1], 1)[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        stored = {"weight": codes, ending: scales if block else scales[0, 0], "input_scale": torch.ones(())}
        return stored, _dequantize_fp8_weight(codes, scales, block and list(block), torch.float32)

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return quantize_folder(folder, settings, quantize, **options)


@pytest.mark.parametrize("options", [{}, {"block": None, "ending": "weight_scale"}], ids=["block", "tensor"])
def test_fp8_gives_the_odds_of_its_own_weights(options, folder):
    engine = assert_true_odds(folder, to_fp8(folder, **options), "FP8")
    assert "only its weights are used" in plan_line(engine, "Activations")
    assert "FP8 rounded to int8" in plan_line(serve(folder, arithmetic="int8"), "Weights")


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3.5-27B"])
def test_fp8_blocks_need_not_fit_a_family_s_widths(name, tmp_path, monkeypatch):
    exact = to_fp8(write_published(folder := tmp_path, name), (32, 32))
    assert worst_error(assert_same_bits_however_it_runs(folder, monkeypatch), transformers_model(exact)) < 1e-4


@pytest.mark.parametrize(("family", "fields"), [("olmo2", {}), ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2})])
def test_a_family_that_is_not_tuned_is_widened(family, fields, tmp_path):
    folder = write_checkpoint(tmp_path / "model", family, **SIZES | fields)
    exact = to_fp8(folder)
    stray = {"model.layers.0.self_attn.o_proj.bias": torch.zeros(256), "vision_tower.position_ids": torch.arange(9)}
    edit_tensors(folder, lambda tensors: tensors.update(stray))
    engine = serve(folder)
    assert model_path(engine) == "general"
    assert "FP8 widened to float32" in plan_line(engine, "Weights")
    assert worst_error(run(engine), transformers_model(exact)) < 3e-4


@pytest.mark.parametrize("arithmetic", ["fp32", "int8"])
def test_gpt_oss_is_served_as_it_is_published(arithmetic, tmp_path, monkeypatch):
    generator = torch.Generator().manual_seed(0)

    def quantize(stack, _):
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    folder = write_published(tmp_path, "gpt-oss-20b", hidden_size=96, intermediate_size=96)
    exact = quantize_folder(folder, {"quant_method": "mxfp4"}, quantize, re.compile(r"experts\.\w+_proj$"))
    runs = assert_same_bits_however_it_runs(folder, monkeypatch, arithmetic=arithmetic)
    if arithmetic == "fp32":
        assert worst_error(runs, transformers_model(exact)) < 1e-4
    assert "MXFP4 " in plan_line(engine := serve(folder), "Weights")
    assert engine.checkpoint.weights.dtype == torch.bfloat16


Q = "model.layers.1.self_attn.q_proj."


def put(name, make):
    return lambda tensors: tensors.update({Q + name: make(tensors.get(Q + name))})


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("W4A16", lambda tensors: tensors.pop(Q + "weight_scale"), f"{Q}weight_packed in .* has no {Q}weight_scale"),
        ("W4A16", put("weight_scale", lambda it: it[:9]), rf"{Q}weight_scale in .* is \[9, 2\], which fits no block"),
        ("W4A16", put("weight_shape", lambda it: it * 2**30), f"{Q}weight_packed in .* fits no num_bits"),
        ("W4A16", put("weight_packed", lambda it: it.flatten()), "should be a matrix"),
        ("W4A16", put("weight_g_idx", lambda _: torch.zeros(256, dtype=torch.int32)), "does not put the inputs in"),
        ("W4A16, asymmetric", lambda tensors: tensors.pop(Q + "weight_zero_point"), f"has no {Q}weight_zero_point"),
        ("FP8 by block", put("weight", lambda it: it.view(torch.float8_e5m2)), "is torch.float8_e5m2, and should be"),
        ("FP8 by block", put("weight", lambda it: torch.full_like(it, torch.nan)), f"{Q}weight in .* holds NaN"),
        ("FP8 by block", put("weight_scale", lambda it: it / 0), f"{Q}weight in .* holds NaN or infinity"),
        ("NVFP4", put("weight_scale", lambda it: it[:, :3]), rf"{Q}weight_scale in .* should be \[256, 16\]"),
    ],
)
def test_tensors_that_do_not_fit_each_other_are_named(name, change, words, folder):
    compress(folder, name)
    edit_tensors(folder, change)
    with pytest.raises(StartupError, match=words) as raised:
        serve(folder)
    assert "model.safetensors" in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "AWQ is read in 4 bits and the layout gemm, not in 4 and gemv"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ is read .* not in 4 and marlin"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "method bitsandbytes is not read"),
    ],
)
def test_another_layout_is_left_to_transformers_and_named_if_that_fails(settings, words, folder):
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(StartupError, match=words):
        serve(folder)


def test_a_truncated_file_is_named_with_its_tensor(folder):
    to_fp8(folder)
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(StartupError, match=r"model.safetensors is truncated .* the tensor model\S+ ends at byte"):
        serve(folder)
