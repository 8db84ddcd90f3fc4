"""Layers that AutoAWQ and AutoGPTQ pack and decode themselves."""

import sys
from importlib import import_module
from types import ModuleType

import pytest
import torch

from benchmarks.llama_tools import TOOLS
from tests.engine.models.driving import assert_same_bits_however_it_runs, serve, transformers_model, worst_error
from tests.engine.models.published import write_published
from tests.quantizing import SIZES, assert_true_odds, edit_tensors, quantize_folder
from tests.tiny import write_checkpoint
from trueodds.engine import StartupError


def own_module(name):
    """Without running the packages above it, which import far more than is installed."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(".".join(parts[:depth])))
        package.__path__ = [str(TOOLS.joinpath("packages", *parts[:depth]))]
    return import_module(name)


def ranges(weight, groups, bits):
    """A linear layer, and for each group a scale in fp16 and a zero point above 0."""
    own = torch.stack([weight[:, groups == group].abs().amax(1) for group in groups.unique()], 1)
    zeros = 2 ** (bits - 1) + torch.randint(-(bits > 2), 1 + (bits > 2), own.shape, generator=torch.manual_seed(0))
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear, (own / max(1, 2 ** (bits - 1) - 2)).half().float(), zeros.float()


def to_awq(folder, group):
    sys.modules.setdefault("awq.utils.utils", ModuleType("utils")).get_best_device = lambda: "cpu"
    layer, packing = own_module("awq.modules.linear.gemm").WQLinear_GEMM, own_module("awq.utils.packing_utils")

    def quantize(weight, _):
        linear, scales, zeros = ranges(weight.float(), torch.arange(weight.shape[1]) // group, 4)
        packed = layer.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        decoded = packing.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
        assert (decoded - weight).std() < 0.2 * weight.std()
        return packed.state_dict(), decoded

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return quantize_folder(folder, settings, quantize)


def to_gptq(folder, bits, group, desc_act):
    layer = own_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def quantize(weight, name):
        outputs, inputs = weight.shape
        groups = torch.arange(inputs, dtype=torch.int32) // (inputs if group == -1 else group)
        if desc_act:  # Layers with one input get one order. Here values do not, as after a separate calibration.
            seed = sum(name.replace("k_proj", "q_proj").replace("up_proj", "gate_proj").encode())
            groups = groups[torch.randperm(inputs, generator=torch.manual_seed(seed))]
        linear, scales, zeros = ranges(weight.float(), groups, bits)
        packed = layer(bits, group, inputs, outputs, bias=False)
        packed.pack(linear, scales, zeros, groups)
        decoded = packed(torch.eye(inputs)).T
        assert (decoded - weight).std() < weight.std()
        # AutoGPTQ saves a bias of zeros where there is none.
        return packed.state_dict() | {"scales": packed.scales.half(), "bias": torch.zeros(outputs).half()}, decoded

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": False}
    return quantize_folder(folder, settings, quantize)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", **SIZES)


@pytest.mark.parametrize("group", [32, 128])
def test_awq_gives_the_odds_of_its_own_weights(group, folder):
    assert_true_odds(folder, to_awq(folder, group), "AWQ int4")


@pytest.mark.parametrize(
    ("bits", "group", "desc_act"),
    [(4, 128, False), (4, 32, True), (4, -1, False), (8, 128, True), (3, 128, True), (2, 64, False)],
)
def test_gptq_gives_the_odds_of_its_own_weights(bits, group, desc_act, folder, caplog):
    assert_true_odds(folder, to_gptq(folder, bits, group, desc_act), f"GPTQ int{bits}")
    assert "widened" not in caplog.text


def test_gptq_s_second_version_stores_zero_points_as_they_are(folder):
    exact = to_gptq(folder, 4, 128, False)
    edit_tensors(folder, lambda tensors: [it.add_(0x11111111) for name, it in tensors.items() if "qzeros" in name])
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"sym"', '"checkpoint_format": "gptq_v2", "sym"'))
    assert_true_odds(folder, exact, "GPTQ int4")


@pytest.mark.parametrize("arithmetic", ["fp32", "int8"])
def test_experts_with_desc_act_keep_their_bits(arithmetic, tmp_path, monkeypatch):
    sizes = {"hidden_size": 96, "moe_intermediate_size": 64, "head_dim": 16, "num_experts": 10}
    exact = to_gptq(write_published(tmp_path, "Qwen3-30B-A3B", **sizes), 4, 32, True)
    runs = assert_same_bits_however_it_runs(tmp_path, monkeypatch, arithmetic=arithmetic)
    assert (worst_error(runs, transformers_model(exact)) < 1e-4) == (arithmetic == "fp32")


@pytest.mark.parametrize(
    ("ending", "change", "words"),
    [
        ("scales", lambda it: it[:1], "has 1 groups, which does not fit 256 inputs in groups of 128"),
        ("qzeros", lambda it: it[:, 1:], r"is \[2, 31\], and should be \[2, 32\]"),
        ("g_idx", lambda it: it * 2**20, "does not put the inputs in groups of 128"),
    ],
)
def test_a_gptq_tensor_that_does_not_fit_is_named(ending, change, words, folder):
    to_gptq(folder, 4, 128, True)
    name = f"model.layers.0.self_attn.o_proj.{ending}"
    edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(StartupError, match=f"{name} in .*model.safetensors {words}"):
        serve(folder)
