"""From a GGUF file's metadata to transformers' config. What llama.cpp only assumes is spelled out here."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig

from trueodds.engine.checkpoint.gguf.header import Header
from trueodds.engine.checkpoint.gguf.tensors import read_floats
from trueodds.engine.checkpoint.settings import check_rope
from trueodds.engine.errors import StartupError

logger = logging.getLogger("trueodds.engine")

Fields = dict[str, Any]

# Keys that repeat what the tensors' shapes say, or that only images and embeddings obey.
_INERT = {
    *("vocab_size", "feed_forward_length", "expert_shared_feed_forward_length", "tensor_data_layout", "pooling_type"),
    *("attention.value_length", "attention.value_length_swa", "rope.dimension_count_swa", "rope.dimension_sections"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned", "n_deepstack_layers", "deepstack_mapping"),
}
_SIZES = (
    "_length",
    "_length_swa",
    "_count",
    "_count_kv",
    "_size",
    "_rank",
    "_kernel",
    "_cache",
    "_per_layer_input",
    "kv_layers",
)
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    it: it for it in ("top_k", "top_p", "min_p")
}
_REQUIRED: Any = object()


class _Keys:
    """The architecture's own keys, without its name. Remembers which were asked for."""

    def __init__(self, header: Header, prefix: str) -> None:
        self.header, self.prefix = header, prefix
        self.unread = {key for key in header.metadata if key.startswith((prefix, "prism."))}
        self._longest_axis = max(max(info.shape) for info in header.tensors.values())
        self.layers: int = self("block_count") - self("nextn_predict_layers", 0)

    def __call__(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key := self.prefix + name)
        if (value := self.header.metadata.get(key, default)) is _REQUIRED:
            raise ValueError(f"it has no key {key}")
        if isinstance(value, float) and not 0 <= value < math.inf:
            raise ValueError(f"{key} is {value}, and must be a positive number")
        if name.endswith(_SIZES) and key in self.header.metadata:  # Checked before anything is built from it.
            limit = len(self.header.tensors) if name == "block_count" else self._longest_axis
            for size in value if isinstance(value, list) else [value]:
                if type(size) is not int or not 0 <= size <= (2**31 if "context" in name else limit):
                    raise ValueError(f"{key} is {size!r:.40}, which its tensors do not fit")
        return value

    def by_layer(self, name: str, default: Any = _REQUIRED) -> list[Any]:
        value = self(name, default)
        if isinstance(value, list) and len(value) < self.layers:
            raise ValueError(f"{self.prefix}{name} has fewer values than there are layers")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def uniform(self, name: str, default: Any = _REQUIRED) -> Any:
        """A layer that has no such part has 0."""
        first, *others = set(self.by_layer(name, default)) - {0} or {0}
        if others:
            raise ValueError(f"{self.prefix}{name} differs between layers")
        return first

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def floats(self, name: str) -> list[float] | None:
        info = self.header.tensors.get(name)
        return None if info is None else read_floats(info).flatten().tolist()


def read_config(header: Header) -> PreTrainedConfig:
    """Raises ValueError, with a clause about the file."""
    name, kind = header.metadata.get("general.architecture", ""), header.metadata.get("general.type", "model")
    if kind != "model" or name not in _ARCHITECTURES:
        what = f"the architecture {name!r}" if kind == "model" else f"the type {kind!r}"
        raise StartupError(f"{header.files[0]} has {what}. These models are served: {', '.join(_ARCHITECTURES)}.")
    if "token_embd.weight" not in header.tensors:
        raise ValueError("it has no tensor token_embd.weight")
    keys = _Keys(header, f"{name}.")
    fields: Fields = _ARCHITECTURES[name](keys) | {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if not keys("attention.causal", True):
        raise ValueError("its attention is not causal, so it does not predict the next token")
    for key in sorted(keys.unread):
        if header.metadata[key] and key.removeprefix(keys.prefix) not in _INERT:
            raise ValueError(f"its key {key} is not known, and may change the model's odds")
    config: PreTrainedConfig = AutoConfig.for_model(**fields)
    check_rope({}, config, header.files[0])
    return config


def generation_config(header: Header) -> Fields:
    """Six digits give back the decimal that was rounded to fp32."""
    stated = {ours: header.metadata.get(f"general.sampling.{name}") for name, ours in _SAMPLING.items()}
    return {name: float(f"{it:.6g}") if isinstance(it, float) else it for name, it in stated.items() if it is not None}


def _decoder(keys: _Keys, model_type: str) -> Fields:
    hidden, heads = keys("embedding_length"), keys.uniform("attention.head_count")
    if not (heads and keys.layers > 0 and keys("context_length")):
        raise ValueError("it has no heads, no layers or no context")
    head_dim = keys("attention.key_length", hidden // heads)
    rope = _rope(keys)
    if (rotated := keys("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = (rotated + 0.25) / head_dim  # transformers multiplies, and rounds down.
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": keys.by_layer("feed_forward_length", 0)[0],
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "attention_bias": keys.has("attn_output.bias"),
        "mlp_bias": keys.has("ffn_down.bias"),
    }


def _rope(keys: _Keys) -> Fields:
    context, kind = keys("context_length"), keys("rope.scaling.type", "linear")
    factor = keys("rope.scaling.factor", 0) or keys("rope.scale_linear", 0) or 1.0
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10000.0)}
    original = {"original_max_position_embeddings": keys("rope.scaling.original_context_length", context)}
    # Llama 3's scaling is stored as a divisor for each frequency, which is a LongRoPE that never switches.
    divisors = keys.floats("rope_freqs.weight")
    if short := divisors or keys.floats("rope_factors_short.weight"):
        switch = 0 if divisors else original["original_max_position_embeddings"]
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": divisors or keys.floats("rope_factors_long.weight"),
            "original_max_position_embeddings": switch or context,
            "factor": context / (switch or context),
            "attention_factor": keys("rope.scaling.attn_factor", 1.0),
        }
    if kind == "yarn":
        stated = {name: it for name in ("beta_fast", "beta_slow") if (it := keys(f"rope.scaling.yarn_{name}", None))}
        # The converter writes two fields to this key, and transformers obeys only one of them.
        if keys("rope.scaling.yarn_attn_factor", None):
            logger.warning("%srope.scaling.yarn_attn_factor is ignored, as llama.cpp ignores it.", keys.prefix)
        truncate = keys("rope.scaling.yarn_truncate", keys.prefix != "gpt-oss.")
        return rope | original | stated | {"rope_type": kind, "factor": factor, "truncate": truncate}
    if kind not in ("none", "linear"):
        raise ValueError(f"its rope's scaling {kind!r} is not known")
    return rope | {"rope_type": kind, "factor": factor} if kind == "linear" and factor != 1 else rope


def _experts(keys: _Keys, count: str = "num_local_experts", chosen: str = "num_experts_per_tok") -> Fields:
    return {count: keys("expert_count"), chosen: keys.uniform("expert_used_count")}


def _window(keys: _Keys, period: int) -> Fields:
    """Unless the file lists them, all layers slide but the last of each `period`."""
    window, pattern = keys("attention.sliding_window", 0), keys("attention.sliding_window_pattern", period)
    if isinstance(pattern, list):
        slides = keys.by_layer("attention.sliding_window_pattern")
    else:
        slides = [not pattern or (index + 1) % pattern for index in range(keys.layers)]
    kinds = ["sliding_attention" if window and own else "full_attention" for own in slides]
    return {"sliding_window": window or None, "layer_types": kinds}


def _llama(keys: _Keys) -> Fields:
    """Mistral and Mixtral are stored under Llama's name."""
    if keys("expert_count", 0):
        return _decoder(keys, "mixtral") | _experts(keys)
    return _decoder(keys, "llama")


def _smollm3(keys: _Keys) -> Fields:
    ropes = keys.by_layer("attention.rope_pattern", [(index + 1) % 4 > 0 for index in range(keys.layers)])
    return _decoder(keys, "smollm3") | {"no_rope_layers": list(map(int, ropes))}


def _qwen3_moe(keys: _Keys) -> Fields:
    experts = {"moe_intermediate_size": keys.uniform("expert_feed_forward_length"), "norm_topk_prob": True}
    return _decoder(keys, "qwen3_moe") | _experts(keys, "num_experts") | experts


def _qwen3_5(keys: _Keys) -> Fields:
    period, value_heads = keys("full_attention_interval", 4), keys("ssm.time_step_rank")
    recurrent = keys.by_layer("attention.recurrent_layers", [(index + 1) % period for index in range(keys.layers)])
    fields: Fields = _decoder(keys, "qwen3_5_text") | {
        "layer_types": ["linear_attention" if own else "full_attention" for own in recurrent],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_value_head_dim": keys("ssm.inner_size") // value_heads,
    }
    fields["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return fields


def _qwen3_5_moe(keys: _Keys) -> Fields:
    return {
        **_qwen3_5(keys),
        **_experts(keys, "num_experts"),
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": keys.uniform("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.uniform("expert_shared_feed_forward_length"),
    }


def _phi3(keys: _Keys) -> Fields:
    fields: Fields = _decoder(keys, "phi3") | {"sliding_window": keys("attention.sliding_window", 0) or None}
    switch = fields["rope_parameters"].get("original_max_position_embeddings", fields["max_position_embeddings"])
    return fields | {"original_max_position_embeddings": switch}


def _gemma(keys: _Keys, model_type: str, period: int, layers_of_27b: int) -> Fields:
    fields = _decoder(keys, model_type) | _window(keys, period)
    # No file says so, but the 27B models scale their attention by another width.
    width = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {
        "query_pre_attn_scalar": width if keys.layers == layers_of_27b else fields["head_dim"],
        "final_logit_softcapping": keys("final_logit_softcapping", None),
    }


def _gemma2(keys: _Keys) -> Fields:
    return _gemma(keys, "gemma2", 2, 46) | {"attn_logit_softcapping": keys("attn_logit_softcapping")}


def _two_ropes(keys: _Keys, full: Fields) -> Fields:
    sliding = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma3(keys: _Keys) -> Fields:
    fields = _gemma(keys, "gemma3_text", 6, 62)
    return fields | _two_ropes(keys, fields["rope_parameters"])


def _gemma4(keys: _Keys) -> Fields:
    fields = _decoder(keys, "gemma4_text") | _window(keys, 6)
    # The pairs that do not turn have a huge divisor.
    divisors = keys.floats("rope_freqs.weight") or [1.0]
    turning = divisors.count(1)
    if not all(divisor > 1e20 for divisor in divisors[turning:]):
        raise ValueError("its tensor rope_freqs.weight is not that of a proportional rope")
    share = min(1.0, (turning + 0.25) / len(divisors))
    rope = {"rope_type": "proportional", "rope_theta": keys("rope.freq_base"), "partial_rotary_factor": share}
    kv_heads = dict(zip(fields["layer_types"], keys.by_layer("attention.head_count_kv"), strict=True))
    full = [index for index, kind in enumerate(fields["layer_types"]) if kind == "full_attention"]
    own = {"head_dim": fields["head_dim"], "num_key_value_heads": kv_heads["full_attention"]}
    if keys("expert_count", 0):
        fields |= _experts(keys, "num_experts", "top_k_experts") | {"enable_moe_block": keys.has("ffn_gate_inp.weight")}
    return {
        **fields,
        **_two_ropes(keys, rope),
        "head_dim": keys("attention.key_length_swa"),
        "num_key_value_heads": kv_heads.get("sliding_attention", own["num_key_value_heads"]),
        "per_layer_config": dict.fromkeys(full, own),
        "attention_k_eq_v": not (
            keys.has(f"blk.{full[0]}.attn_v.weight") or keys.has(f"blk.{full[0]}.attn_qkv.weight")
        ),
        "num_kv_shared_layers": keys("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(keys.by_layer("feed_forward_length"))) > 1,
        "moe_intermediate_size": keys.uniform("expert_feed_forward_length", 0) or None,
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": keys.header.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": keys("final_logit_softcapping", None),
    }


def _gpt2(keys: _Keys) -> Fields:
    keys("attention.head_count_kv", None)
    return {
        "model_type": "gpt2",
        "n_embd": keys("embedding_length"),
        "n_inner": keys("feed_forward_length"),
        "n_layer": keys.layers,
        "n_head": keys("attention.head_count"),
        "n_positions": keys("context_length"),
        "layer_norm_epsilon": keys("attention.layer_norm_epsilon"),
    }


def _gpt_oss(keys: _Keys) -> Fields:
    width = {"intermediate_size": keys.uniform("expert_feed_forward_length")}
    return _decoder(keys, "gpt_oss") | _window(keys, 2) | _experts(keys) | width


def _granite(keys: _Keys) -> Fields:
    """Granite 4 without Mamba layers is stored so too, with their unused sizes."""
    keys.unread -= {key for key in keys.unread if key.startswith(f"{keys.prefix}ssm.")}
    if not keys("rope.scaling.finetuned", True):
        raise ValueError("its rope is switched off, as only that of Granite's Mamba models is")
    fields = _decoder(keys, "granitemoe") | _experts(keys) if keys("expert_count", 0) else _decoder(keys, "granite")
    if fields["model_type"] == "granite" and (width := keys("expert_shared_feed_forward_length", 0)):
        fields["intermediate_size"] = width
    return fields | {
        "attention_multiplier": keys("attention.scale", fields["head_dim"] ** -0.5),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale"),
    }


def _lfm2(keys: _Keys) -> Fields:
    return _decoder(keys, "lfm2") | {
        "layer_types": ["full_attention" if heads else "conv" for heads in keys.by_layer("attention.head_count_kv")],
        "block_auto_adjust_ff_dim": False,
        "norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": keys("shortconv.l_cache"),
        "conv_bias": keys.has("shortconv.in_proj.bias"),
    }


_ARCHITECTURES: Mapping[str, Callable[[_Keys], Fields]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen3vl": lambda keys: _decoder(keys, "qwen3"),  # On text, its three ropes are one.
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
}
