"""Random blocks of ggml's types, and tiny GGUF files, by the gguf package's own writer and decoders."""

import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import CHAT_TEMPLATE, EOS_TOKEN_ID, SPECIAL_TOKENS, write_checkpoint
from trueodds.engine.checkpoint.gguf.blocks import BLOCK_TYPES
from trueodds.ops.quantized import Quantized

TYPES = gguf.GGMLQuantizationType
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}  # K types have blocks of 256.


def random_blocks(kind, rows, inputs, seed=0):
    """Bytes [rows, blocks, a block's bytes], in which every bit is random. Only blocks of a usual size are kept."""
    return _random_blocks(kind, rows, inputs, seed).copy()


@cache  # Most files have the same tensors, and finding blocks of a usual size is slow.
def _random_blocks(kind, rows, inputs, seed):
    generator, (block, size) = np.random.RandomState(seed), gguf.GGML_QUANT_SIZES[TYPES[kind]]
    candidates = generator.randint(0, 256, (2**14, size)).astype(np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(candidates, TYPES[kind])).max(1)
    kept = candidates[(largest > 0.03) & (largest < 0.3)]
    return kept[generator.randint(len(kept), size=(rows, inputs // block))]


def decoded(blocks, kind):
    return torch.from_numpy(gguf.dequantize(blocks.reshape(len(blocks), -1), TYPES[kind]).copy())


def random_matrix(kind, rows, inputs, seed=0):
    """Quantized, and as the gguf package decodes it."""
    blocks, (coding, decode) = random_blocks(kind, rows, inputs, seed), BLOCK_TYPES[kind]
    return Quantized(coding, (rows, inputs), (torch.from_numpy(blocks),), decode), decoded(blocks, kind)


def write_gguf(folder, kind="Q4_K", *, kinds=None, keys=None, change=None, architecture="qwen2", **options):
    """Writes model.gguf, and beside it the same weights for transformers. Returns the file.

    Its matrices are of `kind`, but those in `kinds`. `keys` are more metadata, or None to leave a key out.
    `change` may edit the dict of tensors, where each has its array and its type.
    """
    folder = write_checkpoint(Path(folder), "qwen2", tokenizer=True, **WIDE)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config["num_hidden_layers"]), {}
    for seed, (name, weight) in enumerate(sorted(weights.items())):
        own_name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        own = (kinds or {}).get(own_name.split(".")[-2], kind) if weight.ndim > 1 else "F32"
        if own in ("F32", "F16", "BF16"):
            stored = gguf.quantize(weight.numpy(), TYPES[own])
        else:
            stored = random_blocks(own, *weight.shape, seed).reshape(len(weight), -1)
        weights[name] = torch.from_numpy(gguf.dequantize(stored, TYPES[own]).copy())
        tensors[own_name] = stored, TYPES[own]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if change:
        change(tensors)

    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **options)
    for key, value in (_metadata(folder, config) | (keys or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for name, (stored, own) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("model*.gguf"))


def _metadata(folder, config):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens, kinds = sorted(model["vocab"], key=model["vocab"].get), gguf.TokenType
    padding = range(len(tokens), config["vocab_size"])
    return {
        "qwen2.block_count": config["num_hidden_layers"],
        "qwen2.context_length": config["max_position_embeddings"],
        "qwen2.embedding_length": config["hidden_size"],
        "qwen2.feed_forward_length": config["intermediate_size"],
        "qwen2.attention.head_count": config["num_attention_heads"],
        "qwen2.attention.head_count_kv": config["num_key_value_heads"],
        "qwen2.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "qwen2.rope.freq_base": config["rope_parameters"]["rope_theta"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*tokens, *(f"[PAD{index}]" for index in padding)],
        "tokenizer.ggml.token_type": [
            *(int(kinds.CONTROL if token in SPECIAL_TOKENS else kinds.NORMAL) for token in tokens),
            *[int(kinds.UNUSED)] * len(padding),
        ],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in model["merges"]],
        "tokenizer.ggml.eos_token_id": EOS_TOKEN_ID,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
