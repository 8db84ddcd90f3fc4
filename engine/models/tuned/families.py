"""How each tuned family differs from Llama: where its tensors are, and what its config does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class MlpNames:
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # Or one name for both.
    down: str = "mlp.down_proj"
    gate: str | None = None  # One number for each token, whose sigmoid multiplies the result.


@dataclass(frozen=True)
class ExpertNames:
    """A name with {} is of one expert's layer. Any other holds them all, along its first axis."""

    router: str = "mlp.gate"
    up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)
    down: str = "mlp.experts.down_proj"


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each part. Those from `mixer_norm` on are inside a layer."""

    embedding: str = "embed_tokens"
    positions: str | None = None
    token_types: str | None = None
    outer_norm: str = "norm"  # After the layers; in an encoder, before them.
    classifier: str = "score"
    pooler: str | None = None  # A layer with tanh before the classifier.
    layers: str = "layers"
    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str | None, str | None] = (None, None)
    sinks: str | None = None
    attention_out: str = "self_attn.o_proj"
    after_mixer_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp: MlpNames = MlpNames()
    experts: tuple[ExpertNames, ...] = ()  # Each way in which they are saved.
    # Where experts have norms of their own: before them, after them, and after the MLP beside them.
    expert_norms: tuple[str, str, str] | None = None
    router_scales: tuple[str, str] | None = None  # Of a norm for the router alone, and of each expert's share.
    after_mlp_norm: str | None = None
    layer_scale: str | None = None


Projection = Literal["qkv", "attention_out", "mlp", "convolution", "head"]


@dataclass(frozen=True)
class Family:
    names: Names = Names()
    biased: frozenset[Projection] = frozenset()  # Whatever the config says.
    encoder: bool = False  # It attends in both directions, and each half of a layer has its norm after the sum.
    gated: bool = True
    transposed: bool = False  # A layer's matrices are stored [in, out].
    interleaved_experts: bool = False  # Their stacks are stored [in, out], with a gate's and an up's outputs in turn.
    layer_norm: bool = False
    norm_offset: float = 0.0  # Added to every norm's weight.
    scales_embedding: bool = False
    partial_rotary: bool = False
    attention_scale: float | None = None
    gated_attention: bool = False  # Each head's query is followed by a gate for its output.
    value_norm: bool = False
    recurrent: Literal["linear_attention", "conv"] | None = None  # The one of `layer_types` that is no attention.
    shared_expert: bool = False  # A layer with experts has its MLP too.
    per_layer: frozenset[str] = frozenset()  # The config's fields that may differ between layers.
    inert: tuple[str, ...] = ()  # The beginnings of fields that only layers of another type obey.
    unimplemented: tuple[str, ...] = ("use_bidirectional_attention", "add_cross_attention")  # Must not be set.


_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def _one_by_one(
    router: str, prefix: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> ExpertNames:
    gate, up, down = (f"{prefix}.{{}}.{name}" for name in names)
    return ExpertNames(router, (gate, up), down)


_EXPERTS = ExpertNames(), _one_by_one("mlp.gate", "mlp.experts")
_MIXTRAL_EXPERTS = _one_by_one("block_sparse_moe.gate", "block_sparse_moe.experts", ("w1", "w3", "w2"))
_GRANITE_EXPERTS = (
    ExpertNames(
        "block_sparse_moe.router.layer",
        ("block_sparse_moe.input_linear.weight",),
        "block_sparse_moe.output_linear.weight",
    ),
    ExpertNames(
        "block_sparse_moe.router", ("block_sparse_moe.experts.gate_up_proj",), "block_sparse_moe.experts.down_proj"
    ),
    _one_by_one("block_sparse_moe.router.layer", "block_sparse_moe.experts"),
)

_QWEN3 = Family(Names(qk_norms=_QK_NORMS))
_QWEN3_5 = replace(_QWEN3, norm_offset=1.0, partial_rotary=True, gated_attention=True, recurrent="linear_attention")
_SHARED_EXPERT = MlpNames(
    ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    "mlp.shared_expert.down_proj",
    "mlp.shared_expert_gate",
)
_QWEN3_5_MOE = replace(
    _QWEN3_5, names=Names(qk_norms=_QK_NORMS, mlp=_SHARED_EXPERT, experts=_EXPERTS), shared_expert=True
)

_GEMMA_NAMES = Names(
    after_mixer_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
)
_GEMMA2 = Family(_GEMMA_NAMES, norm_offset=1.0, scales_embedding=True)
_GEMMA3 = replace(
    _GEMMA2,
    names=replace(_GEMMA_NAMES, qk_norms=_QK_NORMS),
    unimplemented=(*_GEMMA2.unimplemented, "attn_logit_softcapping"),
)
_GEMMA4 = Family(
    replace(
        _GEMMA3.names,
        experts=(
            ExpertNames("router.proj", ("experts.gate_up_proj",), "experts.down_proj"),
            _one_by_one("router.proj", "experts"),
        ),
        expert_norms=("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1"),
        router_scales=("router.scale", "router.per_expert_scale"),
        layer_scale="layer_scalar",
    ),
    scales_embedding=True,
    attention_scale=1.0,
    value_norm=True,
    shared_expert=True,
    per_layer=frozenset({"head_dim", "num_key_value_heads"}),
    inert=("use_bidirectional_attention",),  # Among images; or everywhere, which also sets is_causal.
    unimplemented=(),
)

_GPT2_NAMES = Names(
    embedding="wte",
    positions="wpe",
    outer_norm="ln_f",
    layers="h",
    mixer_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp=MlpNames(("mlp.c_fc",), "mlp.c_proj"),
)
_LFM2_NAMES = Names(
    outer_norm="embedding_norm",
    mixer_norm="operator_norm",
    qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_out="self_attn.out_proj",
    mlp_norm="ffn_norm",
    mlp=MlpNames(("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2"),
)

_BERT = Family(
    Names(
        embedding="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        token_types="embeddings.token_type_embeddings",
        outer_norm="embeddings.LayerNorm",
        classifier="classifier",
        pooler="pooler.dense",
        layers="encoder.layer",
        mixer_norm="attention.output.LayerNorm",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        mlp_norm="output.LayerNorm",
        mlp=MlpNames(("intermediate.dense",), "output.dense"),
    ),
    frozenset({"qkv", "attention_out", "mlp", "head"}),
    encoder=True,
    gated=False,
    layer_norm=True,
    unimplemented=("is_decoder", "add_cross_attention"),
)
_ROBERTA = replace(_BERT, names=replace(_BERT.names, classifier="classifier.out_proj", pooler="classifier.dense"))

FAMILIES: Mapping[str, Family] = {
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family(Names(experts=(ExpertNames(), _MIXTRAL_EXPERTS))),
    "smollm3": Family(),
    "qwen2": Family(biased=frozenset({"qkv"})),
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_text": _QWEN3,
    "qwen3_moe": Family(Names(qk_norms=_QK_NORMS, experts=_EXPERTS)),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "phi3": Family(Names(qkv=("self_attn.qkv_proj",), mlp=MlpNames(("mlp.gate_up_proj",))), partial_rotary=True),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, unimplemented=(*_GEMMA3.unimplemented, "final_logit_softcapping")),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gpt2": Family(
        _GPT2_NAMES, frozenset({"qkv", "attention_out", "mlp"}), gated=False, transposed=True, layer_norm=True
    ),
    "gpt_oss": Family(
        Names(sinks="self_attn.sinks", experts=(ExpertNames("mlp.router"), _one_by_one("mlp.router", "mlp.experts"))),
        frozenset({"mlp"}),
        interleaved_experts=True,
    ),
    "granite": Family(),
    "granitemoe": Family(Names(experts=_GRANITE_EXPERTS)),
    "granitemoehybrid": Family(
        Names(mlp=MlpNames(("shared_mlp.input_linear",), "shared_mlp.output_linear"), experts=_GRANITE_EXPERTS),
        shared_expert=True,
        inert=("mamba_", "time_step_limit"),
    ),
    "lfm2": Family(_LFM2_NAMES, recurrent="conv"),
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
