"""The tuned families' config.json files, spelled as their makers published them, with only the sizes made small."""

import json

import torch
from transformers import AutoConfig

from tests.engine.models.driving import WINDOW
from tests.tiny import write_model

# No width here fills a whole panel or vector. A family that states its head_dim keeps it.
_SIZES = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.02,
    "use_cache": True,
    "torch_dtype": "bfloat16",
}
_LLAMA = _SIZES | {
    "model_type": "llama",
    "hidden_act": "silu",
    "pretraining_tp": 1,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}
_QWEN = _SIZES | {
    "model_type": "qwen2",
    "attention_dropout": 0.0,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "max_window_layers": 21,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "sliding_window": WINDOW,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
}
_PHI3 = _SIZES | {
    "model_type": "phi3",
    "auto_map": {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    },
    "attention_bias": False,
    "attention_dropout": 0.0,
    "embd_pdrop": 0.0,
    "hidden_act": "silu",
    "hidden_size": 192,
    "max_position_embeddings": 4096,
    "num_attention_heads": 2,
    "original_max_position_embeddings": 4096,
    "pad_token_id": 0,
    "resid_pdrop": 0.0,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 10000.0,
    "sliding_window": WINDOW - 1,
    "tie_word_embeddings": False,
}
_GEMMA = _SIZES | {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "cache_implementation": "hybrid",
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": WINDOW,
}
_GEMMA3 = _GEMMA | {
    "model_type": "gemma3_text",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "max_position_embeddings": 32768,
    "num_hidden_layers": 7,
    "rope_local_base_freq": 10000,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window_pattern": 6,
}

PUBLISHED = {
    "Llama-2-7b": _LLAMA | {"max_position_embeddings": 4096, "num_key_value_heads": 6, "torch_dtype": "float16"},
    "Llama-3.2-1B": _LLAMA
    | {
        "attention_bias": False,
        "attention_dropout": 0.0,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "mlp_bias": False,
        "rope_scaling": {
            "factor": 32.0,
            "high_freq_factor": 4.0,
            "low_freq_factor": 1.0,
            "original_max_position_embeddings": 8192,
            "rope_type": "llama3",
        },
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    },
    "SmolLM2-135M": _LLAMA
    | {
        "is_llama_config": True,
        "max_position_embeddings": 8192,
        "rope_interleaved": False,
        "rope_theta": 100000,
        "tie_word_embeddings": True,
    },
    "SmolLM3-3B": _LLAMA
    | {
        "model_type": "smollm3",
        "attention_bias": False,
        "layer_types": ["full_attention"] * 4,
        "max_position_embeddings": 65536,
        "max_window_layers": 28,
        "mlp_bias": False,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "num_hidden_layers": 4,
        "pad_token_id": 0,
        "pretraining_tp": 2,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5000000.0,
        "sliding_window": None,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
    "Mistral-7B-v0.1": _SIZES
    | {
        "model_type": "mistral",
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "sliding_window": WINDOW,
        "tie_word_embeddings": False,
    },
    "Qwen2.5-0.5B": _QWEN,
    "Qwen2.5-7B with YaRN": _QWEN
    | {
        "rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32768, "type": "yarn"},
        "tie_word_embeddings": False,
    },
    "Qwen2 with its window on": _QWEN | {"use_sliding_window": True, "max_window_layers": 1},
    "Qwen3-0.6B": _QWEN
    | {
        "model_type": "qwen3",
        "attention_bias": False,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "max_window_layers": 28,
        "rope_scaling": None,
        "sliding_window": None,
    },
    "Phi-3-mini-4k": _PHI3,
    "Phi-4-mini": _PHI3
    | {
        "full_attn_mod": 1,
        "hidden_size": 256,
        "interpolate_factor": 1,
        "lm_head_bias": False,
        "max_position_embeddings": 131072,
        "mlp_bias": False,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {  # The factors are made up.
            "type": "longrope",
            "long_factor": [1.0 + pair for pair in range(48)],
            "short_factor": [1.0 + pair / 50 for pair in range(48)],
        },
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
    "gemma-2-2b": _GEMMA
    | {
        "model_type": "gemma2",
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rope_theta": 10000.0,
    },
    "gemma-3-1b": _GEMMA3,
    "gemma-3-27b": {
        "model_type": "gemma3",
        "mm_tokens_per_image": 4,
        "torch_dtype": "bfloat16",
        "text_config": _GEMMA3
        | {
            "head_dim": 128,
            "max_position_embeddings": 131072,
            "query_pre_attn_scalar": 168,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        },
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 16,
            "image_size": 28,
            "intermediate_size": 16,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "patch_size": 14,
            "vision_use_head": False,
        },
    },
    "gpt2": {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "attn_pdrop": 0.1,
        "bos_token_id": 2,
        "embd_pdrop": 0.1,
        "eos_token_id": 2,
        "layer_norm_epsilon": 1e-5,
        "n_ctx": 1024,
        "n_embd": 72,
        "n_head": 6,
        "n_layer": 2,
        "n_positions": 1024,
        "resid_pdrop": 0.1,
        "summary_activation": None,
        "summary_first_dropout": 0.1,
        "summary_proj_to_labels": True,
        "summary_type": "cls_index",
        "summary_use_proj": True,
        "vocab_size": 301,
    },
}


def write_published(folder, name, **changes):
    """Random weights beside the config as it is spelled above, not as transformers would save it."""
    fields = PUBLISHED[name] | changes
    file = folder / "config.json"
    file.write_text(json.dumps(fields))
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    write_model(folder, config, dtype=getattr(torch, fields.get("torch_dtype", "float32")))
    file.write_text(json.dumps(fields))
    return folder
