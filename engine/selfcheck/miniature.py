"""A decoder with a model's own widths and options, random weights, and only one layer of each kind."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueodds.engine.models.protocol import Sparsity
from trueodds.engine.models.tuned.decoder import Decoder, Layer
from trueodds.engine.models.tuned.packing.feed_forwards import pack_feed_forward, pack_per_layer_input
from trueodds.engine.models.tuned.packing.mixers import pack_mixer
from trueodds.engine.models.tuned.packing.parts import Parts
from trueodds.engine.models.tuned.packing.shelf import Shelf
from trueodds.engine.models.tuned.packing.tensors import Tensors
from trueodds.engine.models.tuned.shapes import Architecture, AttentionShape, LayerShape
from trueodds.ops.protocol import ClampedSwiglu, Kernels, Weight

_TABLE_ROWS = 2**15  # Enough for a head's widest tiles.
_EXPERTS_WEIGHTS = 2**28  # In a layer.
_TILE = 64  # A size is cut by a multiple of this, which leaves its alignment and its last tile as they were.


class Noise(Tensors):
    """Stands in for a checkpoint. A tensor is a view of a short run of numbers, so none takes time or memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator, self.rounded_to = device, torch.Generator().manual_seed(0), None

    def __contains__(self, name: str) -> bool:
        return False

    def skip(self, *names: str) -> None:
        """Nothing is counted."""

    def read(self, name: str, *shape: int) -> Tensor:
        if name.endswith("bias"):
            return self.random(0.25, *shape)
        if len(shape) > 1:
            return self.matrix(name, *shape)
        # A state that decays slowly, and norms that change their input, so that the loss of either shows.
        return self.random(0.125, *shape) + (-3.0 if name.endswith("A_log") else 1.25)

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> Tensor:
        return self.random(shape[-1] ** -0.5, *shape)

    def random(self, scale: float, *shape: int) -> Tensor:
        """Of few bits, so that every dtype holds them and their sums in fp32 are exact."""
        strides = (101, 3, 1)[-len(shape) :]
        length = sum(size * stride for size, stride in zip(shape, strides, strict=True))
        steps = torch.randn(length, generator=self._generator).mul(4).round()
        return (steps * scale / 4).bfloat16().float().to(self._device).as_strided(shape, strides)


def build_miniature(whole: Architecture, kernels: Kernels[Weight, Any], positions: int) -> Decoder[Weight, Any]:
    architecture, noise = _shrunk(whole), Noise(kernels.device)
    model, hidden = Parts(architecture, noise, kernels, None, Shelf()), architecture.hidden_size
    names, inputs = architecture.family.names, architecture.per_layer_inputs
    angles = {rope: noise.random(2.0, positions, rope.rotated // 2) for rope in sorted(architecture.ropes, key=repr)}
    rotary = {rope: torch.cat([own.cos(), own.sin()], 1).contiguous() for rope, own in angles.items()}

    def layer(index: int) -> Layer[Weight]:
        parts = model.of_layer(index)
        return Layer(
            pack_mixer(parts, index, rotary),
            pack_feed_forward(parts, architecture.layers[index]),
            pack_per_layer_input(parts, index, *inputs) if inputs else None,
            0.75 if names.layer_scale else 1.0,
        )

    table = model.table("table", noise.matrix("table", architecture.vocab_size, hidden))
    return Decoder(
        kernels=kernels,
        vocab_size=architecture.vocab_size,
        hidden_size=hidden,
        cache_shape=architecture.cache_shape(positions, kernels.kv_dtype),
        sparsity=Sparsity(),
        embedding=table,
        embedding_scale=architecture.embedding_scale,
        positions=model.table("positions", noise.matrix("positions", positions, hidden)) if names.positions else None,
        layers=[layer(index) for index in range(len(architecture.layers))],
        outer_norm=model.norm(names.outer_norm),
        head=table,
        logit_cap=architecture.logit_cap,
    )


def _shrunk(whole: Architecture) -> Architecture:
    """Changes only what no kernel is compiled for. Caps and limits come down to where random numbers reach them."""
    kinds: list[LayerShape] = []
    places: list[int] = []  # Of each layer's kind.
    for layer in whole.layers:
        mixer, experts = layer.mixer, layer.experts
        if isinstance(mixer, AttentionShape):
            source = None if mixer.kv_source is None else places[mixer.kv_source]
            mixer = replace(mixer, scale=mixer.head_dim**-0.5, soft_cap=mixer.soft_cap and 2.0, kv_source=source)
        if experts is not None:
            room = _EXPERTS_WEIGHTS // (3 * experts.count * whole.hidden_size)
            experts = replace(experts, width=_cut(experts.width, room))
        if (kind := replace(layer, mixer=mixer, experts=experts)) not in kinds:
            kinds.append(kind)
        places.append(kinds.index(kind))
    rows, activation = _cut(whole.vocab_size, _TABLE_ROWS), whole.activation
    return replace(
        whole,
        family=replace(whole.family, norm_offset=0.0),
        vocab_size=rows,
        per_layer_inputs=whole.per_layer_inputs and (rows, whole.per_layer_inputs[1]),
        activation=replace(activation, limit=1.0) if isinstance(activation, ClampedSwiglu) else activation,
        logit_cap=whole.logit_cap and 2.0,
        layers=tuple(kinds),
    )


def _cut(size: int, about: int) -> int:
    return min(size, max(1, about // _TILE) * _TILE + size % _TILE)
