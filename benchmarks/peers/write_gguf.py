"""usage: write_gguf.py FOLDER BF16|F16|Q8_0 OUT. Converts a bf16 Llama with a tied head, without its vocabulary."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors import deserialize


def main(folder: Path, kind: gguf.GGMLQuantizationType, out: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in deserialize((folder / "model.safetensors").read_bytes()):
        values = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        values = values.reshape(stored["shape"])
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbours, where transformers rotates a head's two halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        own_kind = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, gguf.quants.quantize(values, own_kind), raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), gguf.GGMLQuantizationType[sys.argv[2]], sys.argv[3])
