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

_GRANITE = _SIZES | {
    "model_type": "granite",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 12.0,
    "hidden_act": "silu",
    "logits_scaling": 6.0,
    "max_position_embeddings": 131072,
    "residual_multiplier": 0.22,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1500000.0,
    "tie_word_embeddings": True,
}
_ROUTER = {"output_router_logits": False, "router_aux_loss_coef": 0.02}
_QWEN3_5 = _SIZES | {
    "model_type": "qwen3_5_text",
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "head_dim": 32,
    "hidden_act": "silu",
    "layer_types": [*["linear_attention"] * 3, "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 72,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 72,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
}
_QWEN3_5_MOE = {name: value for name, value in _QWEN3_5.items() if name != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "linear_num_value_heads": 4,
    "moe_intermediate_size": 18,
    "num_experts": 20,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
    "shared_expert_intermediate_size": 26,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 72,
    "deepstack_visual_indexes": [],
    "patch_size": 2,
    "num_position_embeddings": 4,
}
_GEMMA4 = _SIZES | {
    "model_type": "gemma4_text",
    "attention_bias": False,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 16,
    "head_dim": 8,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "max_position_embeddings": 262144,
    "moe_intermediate_size": 22,
    "num_attention_heads": 8,
    "num_experts": 12,
    "num_global_key_value_heads": 1,
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
    },
    "sliding_window": WINDOW,
    "tie_word_embeddings": True,
    "top_k_experts": 8,
    "use_bidirectional_attention": "vision",
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": 301,
}


def _multimodal(model_type, text, vision, tied):
    return {
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": tied,
        "torch_dtype": "bfloat16",
    }


PUBLISHED |= {
    "Mixtral-8x7B": _LLAMA
    | _ROUTER
    | {
        "model_type": "mixtral",
        "max_position_embeddings": 32768,
        "num_experts_per_tok": 2,
        "num_local_experts": 8,
        "rope_theta": 1000000.0,
        "sliding_window": None,
    },
    "Qwen3-30B-A3B": _QWEN
    | _ROUTER
    | {
        "model_type": "qwen3_moe",
        "attention_bias": False,
        "decoder_sparse_step": 1,
        "head_dim": 24,
        "mlp_only_layers": [],
        "moe_intermediate_size": 27,
        "norm_topk_prob": True,
        "num_experts": 18,
        "num_experts_per_tok": 8,
        "sliding_window": None,
        "tie_word_embeddings": False,
    },
    "Qwen3-VL-2B": _multimodal(
        "qwen3_vl",
        _SIZES
        | {
            "model_type": "qwen3_vl_text",
            "head_dim": 16,
            "max_position_embeddings": 262144,
            "rope_scaling": {"mrope_interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
            "rope_theta": 5000000,
            "tie_word_embeddings": True,
        },
        _QWEN_VISION,
        True,
    ),
    "Qwen3.5-27B, text": _QWEN3_5,
    "Qwen3.5-27B": _multimodal("qwen3_5", _QWEN3_5, _QWEN_VISION, False),
    "Qwen3.5-35B-A3B, text": _QWEN3_5_MOE,
    "Qwen3.5-35B-A3B": _multimodal("qwen3_5_moe", _QWEN3_5_MOE, _QWEN_VISION, False),
    "gemma-4-26B-A4B": _multimodal(
        "gemma4",
        _GEMMA4,
        {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "patch_size": 2,
            "position_embedding_size": 4,
        },
        True,
    ),
    "gemma-4-E2B, text": _GEMMA4
    | {
        "attention_k_eq_v": False,
        "enable_moe_block": False,
        "hidden_size_per_layer_input": 10,
        "layer_types": [
            "sliding_attention",
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "full_attention",
        ],
        "num_hidden_layers": 5,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_bidirectional_attention": None,
        "use_double_wide_mlp": True,
    },
    # The limit is lowered with the sizes, so that it still clamps.
    "gpt-oss-20b": _SIZES
    | _ROUTER
    | {
        "model_type": "gpt_oss",
        "attention_bias": True,
        "experts_per_token": 4,
        "head_dim": 16,
        "hidden_act": "silu",
        "initial_context_length": 4096,
        "intermediate_size": 72,
        "layer_types": ["sliding_attention", "full_attention"],
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 1,
        "num_local_experts": 9,
        "rms_norm_eps": 1e-5,
        "rope_scaling": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "rope_type": "yarn",
            "truncate": False,
        },
        "rope_theta": 150000,
        "sliding_window": WINDOW,
        "swiglu_limit": 1.5,
        "tie_word_embeddings": False,
    },
    "granite-3.1-2b": _GRANITE | {"mlp_bias": False},
    "granite-3.1-1b-a400m": _GRANITE
    | _ROUTER
    | {"model_type": "granitemoe", "intermediate_size": 36, "num_experts_per_tok": 8, "num_local_experts": 32},
    "granite-4.0-350m": _GRANITE
    | _ROUTER
    | {
        "model_type": "granitemoehybrid",
        "init_method": "mup",
        "layer_types": ["attention"] * 2,
        "mamba_d_head": 16,
        "mamba_n_heads": 9,
        "normalization_function": "rmsnorm",
        "num_experts_per_tok": 0,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 90,
    },
    "LFM2-1.2B": _SIZES
    | {
        "model_type": "lfm2",
        "block_auto_adjust_ff_dim": True,
        "block_ff_dim": 140,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 10,
        "conv_L_cache": 3,
        "conv_bias": False,
        "full_attn_idxs": [2],
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "num_hidden_layers": 4,
        "pad_token_id": 0,
        "rope_theta": 1000000.0,
    },
}


def write_published(folder, name, **changes):
    """Random weights beside the config as it is spelled above, not as transformers would save it."""
    return write_config(folder, PUBLISHED[name] | changes)


def write_config(folder, fields):
    file = folder / "config.json"
    file.write_text(json.dumps(fields))
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    write_model(folder, config, dtype=getattr(torch, fields.get("torch_dtype", "float32")))
    file.write_text(json.dumps(fields))
    return folder
