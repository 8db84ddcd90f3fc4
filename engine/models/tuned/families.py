"""How each tuned family differs from Llama, and what its config makes of the decoder."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from transformers.configuration_utils import PreTrainedConfig

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.ops.protocol import Activation


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each part. Those from `attention_norm` on are inside a layer."""

    embedding: str = "embed_tokens"
    positions: str | None = None
    final_norm: str = "norm"
    layers: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str | None, str | None] = (None, None)
    attention_out: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    after_mlp_norm: str | None = None


Projection = Literal["qkv", "attention_out", "mlp"]


@dataclass(frozen=True)
class Family:
    names: Names = dataclasses.field(default_factory=Names)
    biased: frozenset[Projection] = frozenset()  # Whatever the config says.
    gated: bool = True
    transposed: bool = False  # A layer's matrices are stored [in, out].
    layer_norm: bool = False
    norm_offset: float = 0.0  # Added to every norm's weight.
    scales_embedding: bool = False
    partial_rotary: bool = False
    unimplemented: tuple[str, ...] = ("use_bidirectional_attention", "add_cross_attention")  # Must not be set.


_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_GEMMA_NAMES = Names(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
)
_GEMMA2 = Family(_GEMMA_NAMES, norm_offset=1.0, scales_embedding=True)
_GEMMA3 = dataclasses.replace(
    _GEMMA2,
    names=dataclasses.replace(_GEMMA_NAMES, qk_norms=_QK_NORMS),
    unimplemented=(*_GEMMA2.unimplemented, "attn_logit_softcapping"),
)
_GPT2_NAMES = Names(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
)
FAMILIES: Mapping[str, Family] = {
    "llama": Family(),
    "mistral": Family(),
    "smollm3": Family(),
    "qwen2": Family(biased=frozenset({"qkv"})),
    "qwen3": Family(Names(qk_norms=_QK_NORMS)),
    "phi3": Family(Names(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)), partial_rotary=True),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma3": dataclasses.replace(_GEMMA3, unimplemented=(*_GEMMA3.unimplemented, "final_logit_softcapping")),
    "gpt2": Family(
        _GPT2_NAMES, frozenset({"qkv", "attention_out", "mlp"}), gated=False, transposed=True, layer_norm=True
    ),
}

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Fields that leave inference as it is, or that transformers has folded into `layer_types` and `rope_parameters`.
_INERT_SUFFIXES = ("_token_id", "dropout", "_pdrop")
_INERT_FIELDS = {
    *(field.name for field in dataclasses.fields(PreTrainedConfig)),
    *("initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("max_position_embeddings", "original_max_position_embeddings", "rope_parameters"),
    *("use_sliding_window", "max_window_layers", "no_rope_layer_interval"),
}


@dataclass(frozen=True)
class LayerShape:
    scale: float
    window: int | None
    rotates: bool
    rope_key: str | None  # Which of the config's `rope_parameters`, if it has several.


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rotated: int  # How much of a head the rotation turns.
    learned_positions: int
    activation: Activation
    norm_eps: float
    biased: frozenset[Projection]
    tied: bool
    attention_cap: float | None
    logit_cap: float | None
    layers: tuple[LayerShape, ...]


class _Fields:
    """The fields that a config's class declares, which are those its model obeys. Remembers which were asked for."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config
        self._defaults = {field.name: field.default for field in dataclasses.fields(config)}
        self._asked: set[str] = set()

    def get(self, *names: str) -> Any:
        """The value under whichever spelling the class declares, or None."""
        self._asked.update(names)
        return next((getattr(self._config, name) for name in names if name in self._defaults), None)

    def overlooked(self) -> list[str]:
        """The fields with a value that was never read, such as one that a later transformers adds to a family."""
        return [
            name
            for name, default in self._defaults.items()
            if name not in self._asked | _INERT_FIELDS
            and not name.endswith(_INERT_SUFFIXES)
            and getattr(self._config, name) != default
        ]


def read_architecture(config: PreTrainedConfig) -> Architecture:
    """Raises Unsupported unless the tuned decoder computes just what transformers would."""
    family = _family(config)
    text = config.get_text_config(decoder=True)
    fields = _Fields(text)
    hidden, heads = fields.get("hidden_size", "n_embd"), fields.get("num_attention_heads", "n_head")
    head_dim = fields.get("head_dim") or getattr(text, "head_dim", None) or hidden // heads
    activation = fields.get("hidden_act", "hidden_activation", "activation_function")
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"the tuned decoder has no activation {activation!r}")
    rope = fields.get("rope_parameters") or {}
    share = rope.get("partial_rotary_factor", 1.0)
    if share != 1.0 and not family.partial_rotary:
        raise Unsupported("the tuned decoder does not implement partial_rotary_factor for this family")
    biased = set(family.biased)
    if fields.get("attention_bias"):
        biased |= {"qkv", "attention_out"}
    if fields.get("mlp_bias"):
        biased.add("mlp")
    architecture = Architecture(
        family=family,
        vocab_size=fields.get("vocab_size"),
        hidden_size=hidden,
        mlp_size=fields.get("intermediate_size", "n_inner") or 4 * hidden,
        heads=heads,
        kv_heads=fields.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        rotated=int(head_dim * share),
        learned_positions=fields.get("n_positions") or 0,
        activation=_ACTIVATIONS[activation],
        norm_eps=fields.get("rms_norm_eps", "layer_norm_epsilon"),
        biased=frozenset(biased),
        tied=bool(getattr(config, "tie_word_embeddings", fields.get("tie_word_embeddings"))),
        attention_cap=fields.get("attn_logit_softcapping"),
        logit_cap=fields.get("final_logit_softcapping"),
        layers=tuple(_layer(fields, index, head_dim) for index in range(fields.get("num_hidden_layers", "n_layer"))),
    )
    if unknown := [name for name in family.unimplemented if fields.get(name)] + fields.overlooked():
        raise Unsupported(f"the tuned decoder does not implement {', '.join(unknown)}")
    if heads % architecture.kv_heads:
        raise Unsupported("its query heads do not divide evenly among its key heads")
    if rope and architecture.rotated % 2:
        raise Unsupported("the tuned decoder cannot rotate an odd number of dimensions")
    return architecture


def _family(config: PreTrainedConfig) -> Family:
    text = config.get_text_config(decoder=True)
    if not type(config).__module__.startswith("transformers."):
        raise Unsupported("it brings its own code")
    if config.model_type not in FAMILIES or text.model_type not in FAMILIES:
        raise Unsupported(f"{config.model_type} is not a tuned family")
    if getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        raise Unsupported("it has a quantization_config")
    # transformers obeys these two in every model, though no class declares them.
    if not getattr(text, "is_causal", True):
        raise Unsupported("the tuned decoder does not implement is_causal=false")
    if getattr(text, "is_heterogeneous", False):
        raise Unsupported("the tuned decoder does not implement per_layer_config")
    return FAMILIES[config.model_type]


def _layer(fields: _Fields, index: int, head_dim: int) -> LayerShape:
    window, kinds = fields.get("sliding_window"), fields.get("layer_types")
    kind = kinds[index] if kinds else "full_attention" if window is None else "sliding_attention"
    if kind != "full_attention" and not (kind == "sliding_attention" and (window or 0) > 0):
        raise Unsupported(f"the tuned decoder has no layer of type {kind!r} with sliding_window={window}")
    scale = (fields.get("query_pre_attn_scalar") or head_dim) ** -0.5
    if fields.get("scale_attn_weights") is False:
        scale = 1.0
    if fields.get("scale_attn_by_inverse_layer_idx"):
        scale /= index + 1
    rope, uses_rope = fields.get("rope_parameters") or {}, fields.get("no_rope_layers")  # 1 means that it does.
    return LayerShape(
        scale=scale,
        window=window if kind == "sliding_attention" else None,
        rotates=bool(rope) and (uses_rope is None or bool(uses_rope[index])),
        rope_key=kind if kind in rope else None,
    )
