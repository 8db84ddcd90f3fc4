"""A sweep of tiny architectures through the whole engine: each is served correctly, or refused with the reason."""

from dataclasses import replace

import pytest
from transformers import CONFIG_MAPPING, AutoConfig

from tests.engine.models.driving import (
    EVERYTHING,
    WINDOW,
    limit_capacity,
    model_path,
    plan_line,
    random_ids,
    run,
    serve,
    transformers_model,
    worst_error,
)
from tests.tiny import write_checkpoint
from trueodds.engine import StartupError

# Given to each config that has such a field.
SMALLER = {
    "sliding_window": WINDOW,
    "attention_chunk_size": WINDOW,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "intermediate_size_mlp": 64,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "ffn_dim": 64,
    "word_embed_proj_dim": 64,
    "rotary_dim": 8,
    "vocab_size_per_layer_input": 300,
    "hidden_size_per_layer_input": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_d_ssm": 128,
    "mamba_chunk_size": 16,
}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
    "head_dim": 8,
    "num_key_value_heads": 4,
}
ALTERNATING = ["sliding_attention", "full_attention"]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": WINDOW,
    "short_factor": [1.0 + pair / 10 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
}
LLAMA4 = {"no_rope_layers": [1, 0], "floor_scale": WINDOW, "attn_scale": 1.0}

# name: (model_type, path, config fields). A tuned family is here with a field that the tuned decoder lacks.
SWEEP = {
    "OLMoE": ("olmoe", "general", {}),
    "GLM-4.5": ("glm4_moe", "general", {}),
    "DeepSeek-V3, values narrower than keys": ("deepseek_v3", "general", LATENT),
    "PhiMoE, window only in the mask": ("phimoe", "general", {}),
    "Qwen2-MoE, window only in the mask": ("qwen2_moe", "general", {"use_sliding_window": True}),
    "Gemma": ("gemma", "general", {}),
    "Gemma 4, shared KV and capped logits": (
        "gemma4_text",
        "general",
        {
            "num_hidden_layers": 4,
            "layer_types": ALTERNATING * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 32,
            "final_logit_softcapping": 3.0,
            "hidden_activation": "relu",
        },
    ),
    "Granite, divided logits": (
        "granite",
        "general",
        {"logits_scaling": 8.0, "attention_multiplier": 0.2, "hidden_act": "relu"},
    ),
    "Cohere 2, scaled logits": ("cohere2", "general", {"layer_types": ALTERNATING}),
    "OLMo 2": ("olmo2", "general", {}),
    "Phi-2, biased head": ("phi", "general", {}),
    "StarCoder2": ("starcoder2", "general", {}),
    "StableLM": ("stablelm", "general", {}),
    "GPT-NeoX": ("gpt_neox", "general", {}),
    "OPT, learned positions": ("opt", "general", {}),
    "DiffLlama, two attentions a layer": ("diffllama", "general", {}),
    "Ministral 3, queries scaled by position": (
        "ministral3",
        "general",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 512 / WINDOW,
                "original_max_position_embeddings": WINDOW,
                "llama_4_scaling_beta": 0.5,
            }
        },
    ),
    "dynamic rope, up to its last position": (
        "olmo",
        "general",
        {"max_position_embeddings": 96, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}},
    ),
    "Llama 4, chunked attention": ("llama4_text", "unbatched", LLAMA4 | {"attn_temperature_tuning": False}),
    "Llama 4, tuned temperature": ("llama4_text", "unbatched", LLAMA4 | {"attention_chunk_size": 8192}),
    "LFM2-MoE, convolutions": ("lfm2_moe", "unbatched", {"layer_types": ["conv", "full_attention"]}),
    "Qwen3-Next, linear attention": (
        "qwen3_next",
        "unbatched",
        {"layer_types": ["linear_attention", "full_attention"]},
    ),
    "Falcon-H1, Mamba beside attention": ("falcon_h1", "unbatched", {}),
    "Bamba": ("bamba", "unbatched", {"attn_layer_indices": [1]}),
    "Mamba": ("mamba", "unbatched", {}),
    "BLOOM, ALiBi": ("bloom", "unbatched", {}),
    "gpt-oss, attention sinks": (
        "gpt_oss",
        "unbatched",
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
    ),
    "GPT-1, no cache": ("openai-gpt", "unbatched", {}),
    # Either path may be right for these two: it depends on whether transformers has moved them to its interface.
    "GPT-Neo, window in its own buffer": (
        "gpt_neo",
        "general or unbatched",
        {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    ),
    "Falcon, ALiBi": ("falcon", "general or unbatched", {"alibi": True}),
}


def write_small(folder, family, **fields):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {family}.")
    declared = AutoConfig.for_model(family)
    smaller = {name: size for name, size in SMALLER.items() if name in vars(declared) or name in declared.attribute_map}
    return write_checkpoint(folder, family, **smaller | fields)


@pytest.mark.parametrize("name", SWEEP)
def test_an_architecture_is_served_correctly(name, tmp_path):
    family, path, fields = SWEEP[name]
    engine = serve(write_small(tmp_path, family, **fields))
    assert worst_error(run(engine), transformers_model(tmp_path)) < 3e-4
    assert model_path(engine) in path.split(" or "), plan_line(engine, "Model path")


@pytest.mark.parametrize(
    ("family", "fields", "short_path"),
    [
        ("phi3", {"original_max_position_embeddings": WINDOW, "rope_parameters": LONGROPE}, "tuned"),
        ("phimoe", {"rope_parameters": LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3}}, "general"),
    ],
)
def test_longrope_follows_each_sequences_own_length(family, fields, short_path, tmp_path):
    folder = write_small(tmp_path, family, sliding_window=None, **fields)
    model = transformers_model(folder)

    long = serve(folder)
    assert model_path(long) == "unbatched"
    assert worst_error(run(long), model, rope_switch=WINDOW) < 1e-4

    default = serve(folder, max_model_len=None)
    assert (model_path(default), default.plan.max_model_len) == (short_path, WINDOW)
    assert worst_error(run(default, [random_ids(WINDOW - EVERYTHING.max_tokens), random_ids(3, 1)]), model) < 1e-4


def test_dynamic_rope_is_not_served_where_it_would_follow_the_batch(tmp_path):
    family, _, fields = SWEEP["dynamic rope, up to its last position"]
    with pytest.raises(StartupError, match="beyond the model's 96 positions"):
        serve(write_small(tmp_path, family, **fields), max_model_len=97)


@pytest.mark.parametrize("name", ["OLMoE", "LFM2-MoE, convolutions"])
def test_a_preempted_sequence_goes_on_correctly(name, tmp_path, monkeypatch):
    family, _, fields = SWEEP[name]
    folder = write_small(tmp_path, family, **fields)
    limit_capacity(monkeypatch, blocks=7)
    engine = serve(folder, max_model_len=64)
    runs = run(engine, [random_ids(14, seed) for seed in range(3)], replace(EVERYTHING, max_tokens=24))
    assert engine.stats().preemptions > 0
    assert worst_error(runs, transformers_model(folder)) < 1e-4


def test_a_cache_s_counters_are_no_recurrent_state(tmp_path):
    engine = serve(write_small(tmp_path, "llama4_text", **LLAMA4))
    assert plan_line(engine, "Model path").startswith("unbatched")
    assert engine.plan.capacity.states == 0


def test_an_unbatched_model_runs_only_as_many_sequences_as_it_has_states_for(tmp_path):
    folder = write_small(tmp_path, "mamba", state_size=512)
    engine = serve(folder, max_num_seqs=None, max_num_batched_tokens=None)
    state_bytes = 2 * 112 * 512 * 4  # Layers, channels, state_size and fp32.
    assert 1 < engine.plan.max_num_seqs == engine.plan.capacity.states <= 2**23 // state_bytes
    assert "for running sequences" in plan_line(engine, "Recurrent state")
    with pytest.raises(StartupError, match=r"19 recurrent states.*max_num_seqs"):
        serve(folder, max_num_seqs=19)


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("bert", {}, "not causal"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"quantization_config": {"quant_method": "unheard-of"}}, "quantization_config"),
        ("olmo2", {"rms_norm_eps": -100.0}, "not finite"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(family, fields, reason, tmp_path):
    with pytest.raises(StartupError, match=reason):
        serve(write_small(tmp_path, family, **fields))
