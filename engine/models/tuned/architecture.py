"""Reads a config into an Architecture, and refuses one that has a field which the decoder would not obey."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers.configuration_utils import PreTrainedConfig

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.models.tuned.families import FAMILIES, Family, Projection
from trueodds.engine.models.tuned.shapes import (
    Architecture,
    AttentionShape,
    ConvolutionShape,
    DeltaShape,
    ExpertsShape,
    LayerShape,
    Rope,
)
from trueodds.ops.protocol import Activation, ClampedSwiglu

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_BIAS_FIELDS: Mapping[str, tuple[Projection, ...]] = {
    "attention_bias": ("qkv", "attention_out"),
    "mlp_bias": ("mlp",),
    "conv_bias": ("convolution",),
}
# Fields that leave inference as it is, or that transformers has folded into `layer_types` and `rope_parameters`.
_INERT_SUFFIXES = ("_token_id", "dropout", "dropout_prob", "_pdrop")
_INERT_FIELDS = {
    *(field.name for field in dataclasses.fields(PreTrainedConfig)),
    *("initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("max_position_embeddings", "original_max_position_embeddings", "rope_parameters"),
    *("use_sliding_window", "max_window_layers", "no_rope_layer_interval", "full_attn_idxs"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}


class _Fields:
    """The fields that a config's class declares, which are those its model obeys. Remembers which were asked for."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config
        self._defaults = {field.name: field.default for field in dataclasses.fields(config)}
        self._asked: set[str] = set()

    def get(self, *names: str, default: Any = None, layer: int | None = None) -> Any:
        """The value under the first of these spellings that the class declares."""
        self._asked.update(names)
        return next((getattr(self.of_layer(layer), name) for name in names if name in self._defaults), default)

    def of_layer(self, layer: int | None) -> PreTrainedConfig:
        config = self._config
        return config.per_layer_config[layer] if layer is not None and config.is_heterogeneous else config

    def overlooked(self, inert: tuple[str, ...]) -> list[str]:
        """The fields with a value that was never read, such as one that a later transformers adds to a family."""
        return [
            name
            for name, default in self._defaults.items()
            if name not in self._asked | _INERT_FIELDS
            and not (name.startswith(inert) or name.endswith(_INERT_SUFFIXES))
            and getattr(self._config, name) != default
        ]


def read_architecture(config: PreTrainedConfig) -> Architecture:
    """Raises Unsupported unless the tuned decoder computes just what transformers would."""
    family = _family(config)
    fields = _Fields(config.get_text_config(decoder=True))
    hidden, count = fields.get("hidden_size", "n_embd"), fields.get("num_hidden_layers", "n_layer")
    plain = "full_attention" if fields.get("sliding_window") is None else "sliding_attention"
    kinds = list(fields.get("layer_types") or [plain] * count)
    architecture = Architecture(
        family=family,
        vocab_size=fields.get("vocab_size"),
        hidden_size=hidden,
        learned_positions=fields.get("max_position_embeddings" if family.encoder else "n_positions") or 0,
        token_types=fields.get("type_vocab_size", default=0),
        per_layer_inputs=_per_layer_inputs(fields),
        activation=_activation(family, fields),
        norm_eps=fields.get("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps"),
        biased=family.biased.union(*(roles for name, roles in _BIAS_FIELDS.items() if fields.get(name))),
        tied=bool(getattr(config, "tie_word_embeddings", fields.get("tie_word_embeddings"))),
        embedding_scale=fields.get("embedding_multiplier", default=hidden**0.5 if family.scales_embedding else 1.0),
        residual_scale=fields.get("residual_multiplier", default=1.0),
        logit_scale=1 / fields.get("logits_scaling", default=1.0),
        logit_cap=fields.get("final_logit_softcapping"),
        layers=tuple(_layer(family, fields, kinds, index) for index in range(count)),
    )
    if unknown := [name for name in family.unimplemented if fields.get(name)] + fields.overlooked(family.inert):
        raise Unsupported(f"the tuned decoder does not implement {', '.join(unknown)}")
    return architecture


def _family(config: PreTrainedConfig) -> Family:
    text = config.get_text_config(decoder=True)
    if not type(config).__module__.startswith("transformers."):
        raise Unsupported("it brings its own code")
    if config.model_type not in FAMILIES or text.model_type not in FAMILIES:
        raise Unsupported(f"{config.model_type} is not a tuned family")
    family = FAMILIES[config.model_type]
    # transformers obeys these two in every model, though no class declares them.
    if not getattr(text, "is_causal", True):
        raise Unsupported("the tuned decoder does not implement is_causal=false")
    if not family.per_layer.issuperset(text.per_layer_attributes or ()):
        raise Unsupported("the tuned decoder does not implement this per_layer_config")
    return family


def _activation(family: Family, fields: _Fields) -> Activation:
    name = fields.get("hidden_act", "hidden_activation", "activation_function", default="silu")
    if limit := fields.get("swiglu_limit"):
        return ClampedSwiglu(fields.get("swiglu_alpha"), limit)
    if name not in _ACTIVATIONS or (family.recurrent and _ACTIVATIONS[name] != "silu"):
        raise Unsupported(f"the tuned decoder has no activation {name!r}")
    return _ACTIVATIONS[name]


def _per_layer_inputs(fields: _Fields) -> tuple[int, int] | None:
    rows, width = fields.get("vocab_size_per_layer_input"), fields.get("hidden_size_per_layer_input")
    if width and rows < fields.get("vocab_size"):
        raise Unsupported("some of its tokens have no per-layer input")
    return (rows, width) if width else None


def _layer(family: Family, fields: _Fields, kinds: list[str], index: int) -> LayerShape:
    # Both are read for every layer, so that no field of the family counts as overlooked.
    attention, recurrent = _attention(family, fields, kinds, index), _recurrent(family, fields)
    mixer = recurrent if recurrent and kinds[index] == family.recurrent else attention
    return LayerShape(mixer, _mlp_width(fields, attention), _experts(fields, index))


def _attention(family: Family, fields: _Fields, kinds: list[str], index: int) -> AttentionShape:
    kind, window = kinds[index], fields.get("sliding_window")
    if kind not in ("full_attention", family.recurrent) and not (kind == "sliding_attention" and (window or 0) > 0):
        raise Unsupported(f"the tuned decoder has no layer of type {kind!r} in this family")
    heads = fields.get("num_attention_heads", "n_head")
    kv_heads = fields.get("num_key_value_heads", layer=index) or heads
    if heads % kv_heads:
        raise Unsupported("its query heads do not divide evenly among its key heads")
    head_dim = fields.get("head_dim", layer=index) or getattr(fields.of_layer(index), "head_dim", None)
    head_dim = head_dim or fields.get("hidden_size", "n_embd") // heads
    scale = family.attention_scale or (fields.get("query_pre_attn_scalar") or head_dim) ** -0.5
    if fields.get("scale_attn_weights") is False:
        scale = 1.0
    if fields.get("scale_attn_by_inverse_layer_idx"):
        scale /= index + 1
    owners = kinds[: len(kinds) - fields.get("num_kv_shared_layers", default=0)]
    if kind not in owners:
        raise Unsupported(f"no layer of type {kind!r} has keys and values to share")
    return AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=fields.get("attention_multiplier", default=scale),
        soft_cap=fields.get("attn_logit_softcapping"),
        window=window if kind == "sliding_attention" else None,
        rope=_rope(family, fields, kind, index, head_dim),
        values_are_keys=bool(fields.get("attention_k_eq_v")) and kind == "full_attention",
        kv_source=None if index < len(owners) else len(owners) - 1 - owners[::-1].index(kind),
    )


def _rope(family: Family, fields: _Fields, kind: str, index: int, head_dim: int) -> Rope | None:
    ropes, uses_rope = fields.get("rope_parameters") or {}, fields.get("no_rope_layers")  # 1 means that it does.
    if (
        fields.get("position_embedding_type", default="rope") != "rope"
        or not ropes
        or (uses_rope and not uses_rope[index])
    ):
        return None
    rope = ropes.get(kind, ropes)
    # A proportional rope pairs dimensions as a whole one does, and turns the later pairs by nothing.
    share = 1.0 if rope.get("rope_type") == "proportional" else rope.get("partial_rotary_factor", 1.0)
    if share != 1.0 and not family.partial_rotary:
        raise Unsupported("the tuned decoder does not implement partial_rotary_factor for this family")
    if int(head_dim * share) % 2:
        raise Unsupported("the tuned decoder cannot rotate an odd number of dimensions")
    return Rope(kind if kind in ropes else None, int(head_dim * share))


def _recurrent(family: Family, fields: _Fields) -> DeltaShape | ConvolutionShape | None:
    if family.recurrent is None:
        return None
    if family.recurrent == "conv":
        return ConvolutionShape(fields.get("hidden_size"), fields.get("conv_L_cache"))
    sizes = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    shape = DeltaShape(*(fields.get(f"linear_{name}") for name in sizes))
    if shape.value_heads % shape.key_heads:
        raise Unsupported("its linear attention's value heads do not divide evenly among its key heads")
    return shape


def _experts(fields: _Fields, index: int) -> ExpertsShape | None:
    shape = ExpertsShape(
        count=fields.get("num_experts", "num_local_experts"),
        top_k=fields.get("num_experts_per_tok", "top_k_experts"),
        width=fields.get("moe_intermediate_size", "intermediate_size"),
        renormalize=fields.get("norm_topk_prob", default=True),
    )
    enabled, skipped = fields.get("enable_moe_block", default=True), fields.get("mlp_only_layers") or ()
    if (index + 1) % fields.get("decoder_sparse_step", default=1) or index in skipped or not (enabled and shape.count):
        return None
    if not 0 < shape.top_k <= shape.count:
        raise Unsupported(f"it chooses {shape.top_k} of {shape.count} experts")
    return shape


def _mlp_width(fields: _Fields, attention: AttentionShape) -> int:
    width = fields.get("shared_expert_intermediate_size", "shared_intermediate_size", "intermediate_size", "n_inner")
    multiplier, multiple = fields.get("block_ffn_dim_multiplier"), fields.get("block_multiple_of")
    if fields.get("block_auto_adjust_ff_dim"):  # LFM2 states the width that an MLP without a gate would have.
        width = int(2 * width / 3)
        width = width if multiplier is None else -(-int(multiplier * width) // multiple) * multiple
    if fields.get("use_double_wide_mlp") and attention.kv_source is not None:
        width *= 2
    return int(width or 4 * fields.get("hidden_size", "n_embd"))
