"""A random model of Qwen3.5-0.8B's shape, where three layers in four are a gated delta rule, beside its limits."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from transformers import Qwen3_5TextConfig

from benchmarks import contenders
from benchmarks.limits import Sizes, measure_machine, median_machine
from benchmarks.race import processor
from benchmarks.random_model import Shapes, write_tokenizer, write_weights
from benchmarks.report import figure, medians, table
from benchmarks.workloads import BATCH, PREFILL, SOLO

VOCABULARY, HIDDEN, MLP = 248320, 1024, 3584
HEADS, KV_HEADS, HEAD_DIM = 8, 2, 256
DELTA_HEADS, DELTA_DIM, TAPS = 16, 128, 4  # Keys and values have the same heads.
LAYER_TYPES = ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 6
_QUERIES, _KEYS, _VALUES = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, DELTA_HEADS * DELTA_DIM
_COMMON: Shapes = {
    "input_layernorm.weight": (HIDDEN,),
    "post_attention_layernorm.weight": (HIDDEN,),
    "mlp.gate_proj.weight": (MLP, HIDDEN),
    "mlp.up_proj.weight": (MLP, HIDDEN),
    "mlp.down_proj.weight": (HIDDEN, MLP),
}
_MIXERS: dict[str, Shapes] = {
    "full_attention": {
        "self_attn.q_proj.weight": (2 * _QUERIES, HIDDEN),  # With the output's gate.
        "self_attn.k_proj.weight": (_KEYS, HIDDEN),
        "self_attn.v_proj.weight": (_KEYS, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, _QUERIES),
        "self_attn.q_norm.weight": (HEAD_DIM,),
        "self_attn.k_norm.weight": (HEAD_DIM,),
    },
    "linear_attention": {
        "linear_attn.in_proj_qkv.weight": (3 * _VALUES, HIDDEN),
        "linear_attn.in_proj_z.weight": (_VALUES, HIDDEN),
        "linear_attn.in_proj_b.weight": (DELTA_HEADS, HIDDEN),
        "linear_attn.in_proj_a.weight": (DELTA_HEADS, HIDDEN),
        "linear_attn.conv1d.weight": (3 * _VALUES, 1, TAPS),
        "linear_attn.A_log": (DELTA_HEADS,),
        "linear_attn.dt_bias": (DELTA_HEADS,),
        "linear_attn.norm.weight": (DELTA_DIM,),
        "linear_attn.out_proj.weight": (HIDDEN, _VALUES),
    },
}
_BODY = {
    f"model.layers.{index}.{name}": shape
    for index, kind in enumerate(LAYER_TYPES)
    for name, shape in {**_COMMON, **_MIXERS[kind]}.items()
}
# The other norms add 1 to their weights. With A_log at 0, this bias makes a state fade by about 5% a token.
_MEANS = {"linear_attn.norm.weight": 1.0, "conv1d.weight": 1 / TAPS, "dt_bias": -3.0}
_ATTENDING = LAYER_TYPES.count("full_attention")
_STATE = LAYER_TYPES.count("linear_attention") * DELTA_HEADS * DELTA_DIM**2
_MATRICES = sum(math.prod(shape) for shape in _BODY.values() if len(shape) > 1)
# A token without logits needs only its key and value from the last layer: no query, attention, output or MLP.
_TAIL = 3 * HIDDEN * (_QUERIES + MLP)
SIZES = Sizes(
    body=_MATRICES - _TAIL,
    head=VOCABULARY * HIDDEN + _TAIL,
    pair_flops=4 * _QUERIES * (_ATTENDING - 1),
    kv_bytes=2 * _KEYS * _ATTENDING * 4,
    # A multiply-add each to recall, to update and to read out. The decay could be kept as one factor for a head.
    recurrent_flops=3 * 2 * _STATE,
    state_bytes=4 * _STATE,
)
_WORKLOADS = {"solo": SOLO, "batch": BATCH, "prefill": PREFILL}


def measure(rounds: int) -> str:
    """Needs 1.5 GB of temporary disk."""
    machines, samples = [], []
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder))
        with contenders.trueodds("--no-speculation", model=folder) as server:
            for _ in range(rounds):
                machines.append(measure_machine())  # While the server is paused, so that it cannot lower the limit.
                with contenders.turn(server):
                    samples.append([server.rate(workload) for workload in _WORKLOADS.values()])
    machine = replace(median_machine(machines), model=SIZES)
    rates = [median(own) for own in zip(*samples, strict=True)]
    limits = [workload.limit(machine) for workload in _WORKLOADS.values()]
    rows = [
        ["trueodds", *map(figure, rates)],
        ["Its limit", *map(figure, limits)],
        ["Share of its limit", *(f"{rate / limit:.0%}" for rate, limit in zip(rates, limits, strict=True))],
    ]
    return (
        f"{processor()} In this run it read {machine.read_gbps:.1f} GB/s, and its peak in fp32 was "
        f"{machine.gops['fp32']:.0f} GOP/s. {medians(rounds)}\n\n{table(['', *_WORKLOADS], rows)}"
    )


def _write(folder: Path) -> None:
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": len(LAYER_TYPES),
        "layer_types": LAYER_TYPES,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "linear_num_key_heads": DELTA_HEADS,
        "linear_num_value_heads": DELTA_HEADS,
        "linear_key_head_dim": DELTA_DIM,
        "linear_value_head_dim": DELTA_DIM,
        "linear_conv_kernel_dim": TAPS,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    }
    Qwen3_5TextConfig.from_dict(fields).save_pretrained(folder)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,), **_BODY}
    write_weights(folder, shapes, _MEANS)
    write_tokenizer(folder, VOCABULARY)
