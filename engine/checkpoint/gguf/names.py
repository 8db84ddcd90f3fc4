"""transformers' names for a GGUF file's tensors. The `gguf` package's own table only leads the other way."""

import re
from collections.abc import Mapping

_LLAMA = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}


def _experts(prefix: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
    """A file stacks them, and {} is for one's number."""
    return {
        f"ffn_{role}_exps": f"{prefix}.{{}}.{name}" for role, name in zip(("gate", "up", "down"), names, strict=True)
    }


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_QWEN3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **_experts("mlp.experts"),
    **{f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}

# How each `model_type` differs from Llama. A key is a name with its ending, or without it for both weight and bias.
_DIFFERENCES: Mapping[str, Mapping[str, str]] = {
    "mixtral": {"ffn_gate_inp": "block_sparse_moe.gate", **_experts("block_sparse_moe.experts", ("w1", "w3", "w2"))},
    "qwen3_moe": _experts("mlp.experts"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        **_GEMMA,
        **_experts("experts"),
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "layer_output_scale.weight": "layer_scalar",
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "gpt2": {
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "blk": "h",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    "gpt_oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router", **_experts("mlp.experts")},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router.layer", **_experts("block_sparse_moe.experts")},
    "lfm2": {
        "token_embd_norm": "embedding_norm",
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    },
}


class Names:
    def __init__(self, model_type: str) -> None:
        self._theirs = _LLAMA | dict(_DIFFERENCES.get(model_type, {}))
        # Of two with one translation, the first is the usual one.
        self._ours = {theirs: ours for ours, theirs in reversed(self._theirs.items())}

    def in_transformers(self, name: str) -> str:
        """A name that is not known stays as it is."""
        return _translate(name, self._theirs)

    def in_file(self, name: str) -> str:
        return _translate(re.sub(r"(?<=experts\.)\d+", "{}", name), self._ours)


def _translate(name: str, table: Mapping[str, str]) -> str:
    layer = re.match(r"(\w+)(\.\d+\.)", name)
    inner = name[layer.end() :] if layer else name
    stem, _, ending = inner.rpartition(".")
    if translated := table.get(inner) or (stem in table and f"{table[stem]}.{ending}"):
        return table.get(layer[1], layer[1]) + layer[2] + translated if layer else translated
    return name
