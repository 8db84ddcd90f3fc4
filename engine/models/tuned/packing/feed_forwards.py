"""Builds a layer's feed-forward from its tensors."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from trueodds.engine.models.tuned.feed_forwards import Mixture, Mlp, PerLayerInput
from trueodds.engine.models.tuned.packing.parts import Parts
from trueodds.engine.models.tuned.shapes import ExpertsShape, LayerShape
from trueodds.engine.models.tuned.step import Residual
from trueodds.ops.protocol import Experts, Matrix, Norm, Pool, Weight
from trueodds.ops.quantized import columns, split_rows


def pack_feed_forward(parts: Parts[Weight, Pool], shape: LayerShape) -> Mlp[Weight] | Mixture[Weight]:
    architecture, names = parts.architecture, parts.architecture.family.names
    if shape.experts is None:
        return _mlp(parts, shape.mlp_width, *parts.around(names.mlp_norm, names.after_mlp_norm))
    residual = parts.residual(names.after_mlp_norm)
    before, after, after_shared = names.expert_norms or (names.mlp_norm, None, None)
    router_norm, experts = None, _experts(parts, shape.experts)
    if names.router_scales:
        weight = parts.floats(names.router_scales[0], architecture.hidden_size) * architecture.hidden_size**-0.5
        router_norm = Norm(weight, architecture.norm_eps)
        experts = replace(experts, scales=parts.floats(names.router_scales[1], shape.experts.count))
    shared = None
    if architecture.family.shared_expert:
        own = Residual(parts.norm(after_shared) if after_shared else None)
        shared = _mlp(parts, shape.mlp_width, parts.norm(names.mlp_norm), own)
    return Mixture(parts.norm(before), router_norm, experts, parts.norm(after) if after else None, shared, residual)


def _mlp(parts: Parts[Weight, Pool], width: int, norm: Norm | None, residual: Residual) -> Mlp[Weight]:
    architecture, family = parts.architecture, parts.architecture.family
    names, hidden = family.names.mlp, architecture.hidden_size
    up = parts.matrix("mlp", names.up, [width] * (1 + family.gated), hidden)
    return Mlp(
        norm=norm,
        up=parts.pack(up, architecture.activation, gated=family.gated),
        down=parts.output("mlp", names.down, width),
        residual=residual,
        gate=parts.pack(parts.matrix(None, [names.gate], [1], hidden), "sigmoid") if names.gate else None,
    )


def _experts(parts: Parts[Weight, Pool], shape: ExpertsShape) -> Experts[Weight]:
    architecture, hidden, ways = (
        parts.architecture,
        parts.architecture.hidden_size,
        parts.architecture.family.names.experts,
    )
    # A missing tensor is named in the way that its neighbours have.
    names = max(ways, key=lambda way: sum(_is_stored(parts, name) for name in (way.router, *way.up, way.down)))
    # Never quantized: it is small, and an error in it would choose other experts.
    router = replace(parts.matrix("mlp", [names.router], [shape.count], hidden), quantization=None)
    up = _expert_matrices(parts, names.up, shape.count, [shape.width] * 2, hidden)
    up = [replace(matrix, activation=architecture.activation, gated=True) for matrix in up]
    down = _expert_matrices(parts, [names.down], shape.count, [hidden], shape.width)
    stacks = parts.experts("experts.gate_up_proj", up), parts.experts("experts.down_proj", down)
    return Experts(parts.weight("router", router), *stacks, shape.top_k, shape.renormalize)


def _is_stored(parts: Parts[Weight, Pool], name: str) -> bool:
    return any(parts.prefix + name.format(0) + ending in parts.tensors for ending in ("", ".weight"))


def _expert_matrices(
    parts: Parts[Weight, Pool], names: Sequence[str], count: int, widths: list[int], inputs: int
) -> list[Matrix]:
    if "{}" in names[0]:
        return [parts.matrix("mlp", [name.format(it) for name in names], widths, inputs) for it in range(count)]
    interleaved = parts.architecture.family.interleaved_experts
    stack = parts.rows(names[0], count, sum(widths), inputs, transposed=interleaved)
    if not interleaved:
        return [parts.stack(split_rows(stack[it], widths)) for it in range(count)]
    biases = parts.read(f"{names[0]}_bias", count, sum(widths)).float()
    turns = [slice(first, None, len(widths)) for first in range(len(widths))]
    return [
        parts.stack([stack[it][turn] for turn in turns], torch.cat([biases[it, turn] for turn in turns]))
        for it in range(count)
    ]


def pack_per_layer_input(parts: Parts[Weight, Pool], index: int, rows: int, width: int) -> PerLayerInput[Weight]:
    """All layers' tables are stored side by side, and so are their projections."""
    architecture, model = parts.architecture, replace(parts, prefix="")
    hidden, total, own = (
        architecture.hidden_size,
        len(architecture.layers) * width,
        slice(index * width, (index + 1) * width),
    )
    # The model divides the projection by sqrt(hidden) before its norm, and the sum of the two inputs by sqrt(2).
    norm = model.norm("per_layer_projection_norm", width)
    table = columns(model.rows("embed_tokens_per_layer.weight", rows, total), own.start, own.stop)
    projection = model.matrix(None, ["per_layer_model_projection"], [width] * len(architecture.layers), hidden)
    return PerLayerInput(
        table=parts.table("embed_tokens_per_layer", table),
        table_scale=(width / 2) ** 0.5,
        projection=model.pack(projection.select([index])),
        projection_norm=Norm(norm.weight * 0.5**0.5, norm.eps * hidden),
        gate=parts.pack(parts.matrix(None, ["per_layer_input_gate"], [width], hidden), architecture.activation),
        output=parts.output(None, "per_layer_projection", width),
        residual=parts.residual("post_per_layer_input_norm"),
    )
