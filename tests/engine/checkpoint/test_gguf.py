"""GGUF files through the whole engine. tests/formats has those that llama.cpp's own tools make."""

import re
import struct

import numpy as np
import psutil
import pytest
import torch

from tests.engine.models.driving import (
    assert_same_bits_however_it_runs,
    plan_line,
    run,
    serve,
    transformers_model,
    worst_error,
)
from tests.ggml import TYPES, write_gguf
from tests.tiny import CHAT_TEMPLATE, write_tokenizer
from trueodds.engine import StartupError
from trueodds.engine.backend import Backend
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.gguf.blocks import BLOCK_TYPES
from trueodds.ops.reference import ReferenceKernels
from trueodds.sampling.reference import ReferenceSampler

MIXED = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "token_embd": "Q8_0", "output": "F16"}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("mixed"), kinds=MIXED)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *BLOCK_TYPES, "IQ2_XS", "IQ3_S"])
def test_a_type_gives_the_odds_of_its_own_weights(kind, tmp_path):
    engine = serve(write_gguf(tmp_path, kind))
    assert worst_error(run(engine), transformers_model(tmp_path)) < 1e-3
    floats = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
    named = kind if kind in BLOCK_TYPES else floats.get(kind, f"{kind} widened to float32")
    assert f"parameters, {named}, " in plan_line(engine, "Weights")


@pytest.mark.parametrize(("arithmetic", "least", "most"), [("fp32", 0, 1e-3), ("bf16", 0, 0.1), ("int8", 1e-3, 1)])
def test_a_file_of_several_types_keeps_its_bits(file, arithmetic, least, most, monkeypatch):
    runs = assert_same_bits_however_it_runs(file, monkeypatch, arithmetic=arithmetic)
    assert least < worst_error(runs, transformers_model(file.parent)) < most


def test_the_plan_says_what_becomes_of_each_type(file, tmp_path):
    assert "Q4_K 64%, Q6_K 25%, " in plan_line(serve(file), "Weights")
    assert plan_line(serve(file), "File") == "model.gguf"
    assert "int8 6%" in plan_line(serve(file, arithmetic="int8"), "Weights")
    widened = write_gguf(tmp_path, "IQ3_S")
    assert "IQ3_S rounded to float16" in plan_line(serve(widened, dtype="float16"), "Weights")
    assert "IQ3_S rounded to int8" in plan_line(serve(widened, quantization="int8"), "Weights")


def test_a_gate_unlike_its_up_projection_is_widened_and_counted(tmp_path):
    engine = serve(write_gguf(tmp_path, kinds={"ffn_gate": "Q5_K"}))
    assert "Q5_K widened to float32 20%, Q4_K widened to float32 20%, 2.48 MiB" in plan_line(engine, "Weights")
    assert worst_error(run(engine), transformers_model(tmp_path)) < 1e-3


def test_yarn_s_ambiguous_factor_is_ignored_aloud(tmp_path, caplog):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 128, "yarn_attn_factor": 0.878}
    file = write_gguf(tmp_path, keys={f"qwen2.rope.scaling.{name}": value for name, value in keys.items()})
    assert "attention_factor" not in Checkpoint.open(str(file)).config.rope_parameters
    assert "yarn_attn_factor is ignored" in caplog.text


def test_a_back_end_without_such_kernels_widens_the_weights(file):
    dtype = Checkpoint.open(str(file)).weights.dtype
    engine = serve(file, Backend(ReferenceKernels(torch.device("cpu"), dtype), ReferenceSampler))
    assert "Q4_K widened to float32 64%" in plan_line(engine, "Weights")
    assert worst_error(run(engine), transformers_model(file.parent)) < 1e-3


def test_quantizing_a_quantized_file_is_refused(tmp_path):
    with pytest.raises(StartupError, match="is quantized already, and is never rounded again"):
        serve(write_gguf(tmp_path, "Q8_0"), quantization="int4")


def test_the_tokenizer_the_template_and_the_end_tokens_come_from_the_file(tmp_path):
    keys = {"general.sampling.temp": 0.7, "tokenizer.chat_templates": ["tool_use"]}
    file = write_gguf(tmp_path, keys=keys | {"tokenizer.chat_template.tool_use": "{{ tools }}"})
    own, original = Checkpoint.open(str(file)), Checkpoint.open(str(tmp_path))
    text = "<|im_start|>in the  naïve 12 🦊<|im_end|>[PAD299]"
    assert own.tokenizer.encode(text) == original.tokenizer.encode(text)
    assert own.tokenizer.chat_template == {"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    assert (own.eos_token_ids, own.token_limit) == ({0, 2}, original.token_limit)
    assert own.generation_config == {"temperature": 0.7}


def test_another_tokenizer_stands_in_for_one_that_is_not_known(tmp_path, caplog):
    file = write_gguf(tmp_path, keys={"tokenizer.ggml.pre": "unheard-of"})
    with pytest.raises(StartupError, match=r"pre-tokenizer 'unheard-of', which is not known.*EngineConfig\.tokenizer"):
        serve(file)
    write_tokenizer(tmp_path / "other", chat_template=None)
    engine = serve(file, tokenizer=str(tmp_path / "other"))
    assert engine.checkpoint.tokenizer.chat_template == CHAT_TEMPLATE
    assert "otherwise than" not in caplog.text
    assert engine.fingerprint != serve(file, tokenizer=str(tmp_path / "tokenizer.json")).fingerprint
    with pytest.raises(StartupError, match=r"model\.gguf has no tokenizer\. With EngineConfig\.tokenizer"):
        serve(file, tokenizer=str(file))


def test_a_tokenizer_of_another_model_is_warned_of(tmp_path, caplog):
    file = write_gguf(tmp_path, keys={"tokenizer.ggml.tokens": [f"t{index}" for index in range(300)]})
    Checkpoint.open(str(file), tokenizer=str(tmp_path))
    assert "spells 100% of the ids otherwise" in caplog.text


def test_a_split_model_is_the_same_model_from_any_part(file, tmp_path):
    write_gguf(tmp_path, kinds=MIXED, split_max_tensors=10)
    parts, [wanted] = sorted(tmp_path.glob("*.gguf")), run(serve(file), [[5, 6, 7]])
    assert len(parts) == 3
    np.testing.assert_array_equal(run(serve(parts[1]), [[5, 6, 7]])[0].logprobs, wanted.logprobs)
    parts[1].replace(parts[2])
    with pytest.raises(StartupError, match=r"model-00002-of-00003\.gguf is missing"):
        serve(parts[0])
    with pytest.raises(StartupError, match="is one of 3 parts"):
        serve(parts[0].rename(tmp_path / "renamed.gguf"))


def test_tensors_in_use_keep_no_file_open(file):
    weights, before = Checkpoint.open(str(file)).weights, psutil.Process().num_fds()
    held = [weights.read("layers.0.mlp.up_proj.weight") for _ in range(200)]
    assert psutil.Process().num_fds() < before + len(held) / 2


def without(name):
    return lambda tensors: tensors.pop(name)


def with_tensor(name, *shape):
    return lambda tensors: tensors.update({name: (np.ones(shape, np.float32), TYPES.F32)})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "mamba"}, "has the architecture 'mamba'"),
        ({"keys": {"general.type": "adapter"}}, "has the type 'adapter'"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "has the tokenizer 'rwkv'"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "does not name its pre-tokenizer"),
        ({"keys": {"tokenizer.ggml.merges": ["no such"]}}, "Cannot use the tokenizer"),
        ({"keys": {"qwen2.attention.max_alibi_bias": 8.0}}, "key qwen2.attention.max_alibi_bias is not known"),
        ({"keys": {"qwen2.rope.scaling.type": "novel"}}, "scaling 'novel' is not known"),
        ({"keys": {"qwen2.attention.causal": False}}, "is not causal"),
        ({"keys": {"qwen2.embedding_length": None}}, "has no key qwen2.embedding_length"),
        ({"keys": {"qwen2.block_count": 2**31}}, "qwen2.block_count is 2147483648, which its tensors do not fit"),
        ({"keys": {"qwen2.attention.key_length": 2**30}}, "qwen2.attention.key_length is 1073741824"),
        ({"keys": {"qwen2.rope.freq_base": -1.0}}, "qwen2.rope.freq_base is -1.0, and must be a positive number"),
        ({"keys": {"qwen2.attention.layer_norm_rms_epsilon": np.nan}}, "layer_norm_rms_epsilon is nan"),
        ({"keys": {"split.tensors.count": 99}}, "hold 27 tensors, and should hold 99"),
        ({"change": lambda tensors: tensors["output.weight"][0][5].fill(255)}, r"output\.weight in .* holds NaN"),
        ({"keys": {"qwen2.block_count": 1}}, r"no place for the tensor blk\.1\."),
        ({"keys": {"qwen2.feed_forward_length": 256}}, r"blk\.0\.ffn_gate\.weight is \[512, 256\] where"),
        ({"change": without("blk.1.ffn_up.weight")}, r"has no tensor blk\.1\.ffn_up\.weight"),
        ({"change": without("token_embd.weight")}, r"has no tensor token_embd\.weight"),
        ({"change": with_tensor("blk.0.attn_k.weight", 7, 256)}, r"blk\.0\.attn_k\.weight is \[7, 256\]"),
        ({"change": with_tensor("blk.0.attn_q.scale", 1)}, r"no place for the tensor blk\.0\.attn_q\.scale"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_by_name(options, words, tmp_path):
    with pytest.raises(StartupError, match=words) as raised:
        serve(write_gguf(tmp_path, **options))
    assert "model.gguf" in str(raised.value)


def test_a_truncated_file_is_named_with_its_tensor(file, tmp_path):
    whole, cut = file.read_bytes(), tmp_path / "cut.gguf"
    for size, words in [
        (0, "no GGUF file"),
        (9, "header"),
        (3000, "header"),
        (len(whole) - 40, r"the tensor \S+ ends"),
    ]:
        cut.write_bytes(whole[:size])
        with pytest.raises(StartupError, match=f"cut.gguf .*{words}"):
            serve(cut)


def test_any_damage_to_the_header_is_refused_in_a_line_or_is_harmless(file, tmp_path):
    """A name is followed by a type and then by counts and sizes, which get huge values."""
    whole, damaged, refused = file.read_bytes(), tmp_path / "damaged.gguf", 0
    names = re.finditer(rb"(qwen2|tokenizer|blk\.0\.attn_[qv]|token_embd)\.[a-z_.]+", whole[:20_000])
    for place in [4, 8, 16, 24, *(name.end() + skip for name in names for skip in (0, 4, 8, 20))]:
        damaged.write_bytes(whole[:place] + struct.pack("<I", 2**31 - 7) + whole[place + 4 :])
        try:
            serve(damaged)
        except StartupError as error:
            refused += 1
            assert "damaged.gguf" in str(error) and "\n" not in str(error)
    assert refused > 60
