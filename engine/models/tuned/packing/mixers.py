"""Builds a layer's mixer from its tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trueodds.engine.models.tuned.mixers import (
    BidirectionalAttention,
    GatedDeltaNet,
    Mixer,
    SelfAttention,
    ShortConvolution,
)
from trueodds.engine.models.tuned.packing.parts import Parts, Projections
from trueodds.engine.models.tuned.shapes import AttentionShape, ConvolutionShape, DeltaShape, Rope
from trueodds.ops.protocol import Attention, Convolution, DeltaRule, Norm, Pool, Weight


def pack_mixer(parts: Parts[Weight, Pool], index: int, rotary: Mapping[Rope, Tensor]) -> Mixer[Weight]:
    shape = parts.architecture.layers[index].mixer
    if isinstance(shape, DeltaShape):
        return _gated_delta_net(parts, shape)
    if isinstance(shape, ConvolutionShape):
        return _short_convolution(parts, shape)
    if parts.architecture.family.encoder:
        return _bidirectional_attention(parts, shape)
    return _self_attention(parts, shape, index, rotary[shape.rope] if shape.rope else None)


def _bidirectional_attention(parts: Parts[Weight, Pool], shape: AttentionShape) -> BidirectionalAttention[Weight]:
    names, width = parts.architecture.family.names, shape.heads * shape.head_dim
    norm, residual = parts.around(names.mixer_norm, names.after_mixer_norm)
    return BidirectionalAttention(
        norm=norm,
        qkv=parts.pack(parts.matrix("qkv", names.qkv, [width] * 3, parts.architecture.hidden_size)),
        heads=shape.heads,
        scale=shape.scale,
        output=parts.output("attention_out", names.attention_out, width),
        residual=residual,
    )


def _self_attention(
    parts: Parts[Weight, Pool], shape: AttentionShape, index: int, rotary: Tensor | None
) -> SelfAttention[Weight]:
    architecture, head_dim, shares = parts.architecture, shape.head_dim, shape.kv_source is not None
    family, names = architecture.family, architecture.family.names
    q_norm, k_norm = names.qk_norms
    queries, keys = shape.heads * head_dim, shape.kv_heads * head_dim
    stored, widths = names.qkv, [queries * (1 + family.gated_attention), keys, keys]
    if shares:
        unused = [f"{parts.prefix}{name}.{part}" for name in (*stored[1:], k_norm) for part in ("weight", "bias")]
        parts.tensors.skip(*unused)
        stored, widths, k_norm = stored[:1], widths[:1], None
    elif shape.values_are_keys:
        stored = *stored[:2], stored[1]
    qkv, gate = parts.matrix("qkv", stored, widths, architecture.hidden_size), None
    if family.gated_attention:
        qkv, gates = _part_from_gates(qkv, shape)
        gate = parts.pack(gates, "sigmoid")
    unscaled = Norm(torch.ones(head_dim, device=parts.kernels.device), architecture.norm_eps)
    attention = Attention(
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=head_dim,
        scale=shape.scale,
        window=shape.window,
        soft_cap=shape.soft_cap,
        q_norm=parts.norm(q_norm, head_dim) if q_norm else None,
        k_norm=parts.norm(k_norm, head_dim) if k_norm else None,
        rotary=rotary,
        v_norm=unscaled if family.value_norm and not shares else None,
        sinks=parts.floats(names.sinks, shape.heads) if names.sinks else None,
        shares_kv=shares,
    )
    return SelfAttention(
        norm=parts.norm(names.mixer_norm),
        qkv=parts.pack(qkv),
        attention=attention,
        kv_layer=index if shape.kv_source is None else shape.kv_source,
        gate=gate,
        output=parts.output("attention_out", names.attention_out, queries),
        residual=parts.residual(names.after_mixer_norm),
    )


def _part_from_gates(qkv: Projections, shape: AttentionShape) -> tuple[Projections, Projections]:
    end = 2 * shape.heads
    by_head = qkv.split_first([shape.head_dim] * end)
    return by_head.select([*range(0, end, 2), end, end + 1]), by_head.select(range(1, end, 2))


def _gated_delta_net(parts: Parts[Weight, Pool], shape: DeltaShape) -> GatedDeltaNet[Weight]:
    architecture, heads, values = parts.architecture, shape.value_heads, shape.value_heads * shape.value_dim
    hidden, gates = architecture.hidden_size, [f"linear_attn.in_proj_{name}" for name in "zba"]
    rates, biases = (parts.floats(f"linear_attn.{name}", heads) for name in ("A_log", "dt_bias"))
    norm = Norm(parts.floats("linear_attn.norm.weight", shape.value_dim), architecture.norm_eps)  # With no offset.
    return GatedDeltaNet(
        norm=parts.norm(architecture.family.names.mixer_norm),
        qkv=parts.pack(parts.matrix(None, ["linear_attn.in_proj_qkv"], [shape.channels], hidden)),
        gates=parts.pack(parts.matrix(None, gates, [values, heads, heads], hidden)),
        convolution=Convolution(_taps(parts, "linear_attn.conv1d", shape), silu=True),
        rule=DeltaRule(shape.key_heads, heads, shape.key_dim, shape.value_dim, rates, biases, norm),
        output=parts.output(None, "linear_attn.out_proj", values),
        residual=parts.residual(None),
    )


def _short_convolution(parts: Parts[Weight, Pool], shape: ConvolutionShape) -> ShortConvolution[Weight]:
    channels = shape.channels
    projection = parts.matrix("convolution", ["conv.in_proj"], [channels] * 3, channels)
    bias = None if projection.bias is None else parts.floats("conv.conv.bias", channels)
    return ShortConvolution(
        norm=parts.norm(parts.architecture.family.names.mixer_norm),
        gated_input=parts.pack(projection.select([0, 2]), gated=True),
        convolution=Convolution(_taps(parts, "conv.conv", shape), bias),
        gate=parts.pack(projection.select([1])),
        output=parts.output("convolution", "conv.out_proj", channels),
        residual=parts.residual(None),
    )


def _taps(parts: Parts[Weight, Pool], name: str, shape: DeltaShape | ConvolutionShape) -> Tensor:
    return parts.floats(f"{name}.weight", shape.channels, 1, shape.taps)[:, 0].T.contiguous()
