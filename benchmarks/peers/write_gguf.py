"""usage: write_gguf.py FOLDER BF16|F16|Q8_0 OUT.

Converts a bf16 Llama or GraniteMoe with a tied head, without its vocabulary.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def main(folder: Path, kind: gguf.GGMLQuantizationType, out: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(out, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]])
    _add_settings(writer, config)
    for name, values in _tensors(folder, config):
        # llama.cpp's own converter keeps norms and routers in F32.
        wide = values.ndim == 1 or name.endswith(".ffn_gate_inp.weight")
        own_kind = gguf.GGMLQuantizationType.F32 if wide else kind
        writer.add_tensor(name, gguf.quants.quantize(values, own_kind), raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Under llama.cpp's names, and in its layouts."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, stored in deserialize((folder / "model.safetensors").read_bytes()):
        values = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        values, parts = values.reshape(stored["shape"]), name.split(".")
        if count := rotated_heads.get(parts[-2]):
            # llama.cpp rotates neighbours, where transformers rotates a head's two halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if parts[-2] == "input_linear":
            # Each expert's gate lies above its up projection, and llama.cpp takes them as two stacks.
            for role, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield f"blk.{parts[2]}.ffn_{role}_exps.weight", np.ascontiguousarray(half)
        else:
            yield names.get_name(name, try_suffixes=[".weight"]), values


if __name__ == "__main__":
    main(Path(sys.argv[1]), gguf.GGMLQuantizationType[sys.argv[2]], sys.argv[3])
