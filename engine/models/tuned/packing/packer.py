"""Builds the tuned decoder from a checkpoint, a matrix at a time, and accounts for every tensor in it."""

import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Generic

import torch
from torch import Tensor

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.settings import rope_settings
from trueodds.engine.checkpoint.weights import Weights
from trueodds.engine.config import Quantization
from trueodds.engine.models.census import Census, take_census
from trueodds.engine.models.protocol import Sparsity
from trueodds.engine.models.tuned.architecture import read_architecture
from trueodds.engine.models.tuned.decoder import Decoder, Layer
from trueodds.engine.models.tuned.encoder import Encoder
from trueodds.engine.models.tuned.packing.ends import (
    embedding_and_classifier,
    embedding_and_head,
    head_layer,
    pack_table,
)
from trueodds.engine.models.tuned.packing.feed_forwards import pack_feed_forward, pack_per_layer_input
from trueodds.engine.models.tuned.packing.mixers import pack_mixer
from trueodds.engine.models.tuned.packing.parts import Parts, for_tables
from trueodds.engine.models.tuned.packing.shelf import Shelf
from trueodds.engine.models.tuned.packing.tensors import Tensors
from trueodds.engine.models.tuned.rotary import rotary_table
from trueodds.engine.models.tuned.shapes import Rope
from trueodds.ops.protocol import Kernels, Pool, Weight
from trueodds.ops.quantizers import held_as

# All that tells a layer's experts apart, or a gate from its up projection.
_PACKED_TOGETHER = re.compile(r"(?<=experts\.)\d+|\b(gate_proj|up_proj|w1|w3)\b")
_LAYERS_AT_ONCE = 4  # Each has its stored weights in memory meanwhile.


class Packer(Generic[Weight, Pool]):
    """Raises Unsupported unless the config and the tensors are exactly those of a tuned family."""

    paged = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels[Weight, Pool],
        dtype: torch.dtype,
        quantization: Quantization | None,
        positions: int,
    ) -> None:
        """Reads no tensor yet, so that its sizes can be checked first."""
        architecture = read_architecture(checkpoint.config)
        if architecture.family.encoder and checkpoint.predicts_tokens:
            raise Unsupported(f"{checkpoint.config.model_type} is tuned only as an encoder")
        if not checkpoint.predicts_tokens:
            architecture = replace(architecture, logit_scale=1.0, logit_cap=None)
        self._architecture, self._predicts_tokens = architecture, checkpoint.predicts_tokens
        self._labels = len(checkpoint.pooling.labels) if checkpoint.pooling else 0
        self._padding_position = checkpoint.padding_position
        self._config, self._positions, self._dtype = checkpoint.text_config, positions, dtype
        self._parts = Parts(architecture, Tensors(checkpoint.weights, dtype), kernels, quantization, Shelf())
        self.census = self._census()
        self.rotary_bytes = 4 * positions * sum(rope.rotated for rope in architecture.ropes)
        self.hidden_size, self.vocab_size = architecture.hidden_size, architecture.vocab_size
        self.cache_shape = architecture.cache_shape(positions, kernels.kv_dtype)

    def decoder(self) -> Decoder[Weight, Pool]:
        return self._build(self._parts, torch.get_num_threads())

    @property
    def unused_modules(self) -> frozenset[str]:
        """After `decoder`: those that a checkpoint may have, and that have no effect."""
        return frozenset(name.rpartition(".")[0] for name in self._parts.tensors.skipped)

    def check_config(self, other: Checkpoint) -> None:
        """Raises Unsupported unless it is of the same model."""
        ours, theirs = (
            vars(architecture) | {"rope": rope_settings(config)}
            for architecture, config in (
                (self._architecture, self._config),
                (read_architecture(other.config), other.text_config),
            )
        )
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            raise Unsupported(f"its config.json is of another model, which differs in {', '.join(differing)}")

    def again(self, weights: Weights, shelf: type[Shelf[Weight]], threads: int) -> Decoder[Weight, Pool]:
        """After `decoder`: one of other `weights`, whose matrices that kind of `shelf` puts in the same places."""
        parts = replace(self._parts, tensors=Tensors(weights, self._dtype), shelf=shelf(self._parts.shelf.held))
        return self._build(parts, threads)

    @cached_property
    def _rotary(self) -> dict[Rope, Tensor]:
        device = self._parts.kernels.device
        return {
            rope: rotary_table(self._config, rope.layer_type, rope.rotated, self._positions).to(device)
            for rope in self._architecture.ropes
        }

    def _build(self, parts: Parts[Weight, Pool], threads: int) -> Decoder[Weight, Pool]:
        architecture, names = self._architecture, self._architecture.family.names
        layer = partial(_layer, parts, self._rotary)
        # The largest go first, while little else is in memory.
        embedding, head = (
            embedding_and_head(parts) if self._predicts_tokens else embedding_and_classifier(parts, self._labels)
        )
        # Each works alone, since half of the time goes to page faults, which it cannot share.
        with ThreadPoolExecutor(min(threads, _LAYERS_AT_ONCE), "packing", torch.set_num_threads, (1,)) as pool:
            layers = list(pool.map(layer, range(len(architecture.layers))))
        norm = parts.norm(names.outer_norm)
        decoder = self._kind(parts)(
            kernels=parts.kernels,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            cache_shape=self.cache_shape,
            sparsity=self._sparsity(),
            embedding=embedding,
            embedding_scale=architecture.embedding_scale,
            positions=pack_table(parts, names.positions, architecture.learned_positions) if names.positions else None,
            layers=layers,
            outer_norm=replace(norm, weight=norm.weight * architecture.logit_scale),
            head=head,
            logit_cap=architecture.logit_cap,
        )
        parts.tensors.check_all_read()
        return decoder

    def _kind(self, parts: Parts[Weight, Pool]) -> Callable[..., Decoder[Weight, Pool]]:
        """The model's class, with what only an encoder has."""
        architecture, family = self._architecture, self._architecture.family
        if not family.encoder:
            return Decoder
        assert family.names.token_types and family.names.pooler
        hidden = architecture.hidden_size
        return partial(
            Encoder,
            token_types=pack_table(parts, family.names.token_types, architecture.token_types),
            padding_id=self._padding_position,
            pooler=head_layer(parts, family.names.pooler, hidden, "tanh") if self._labels else None,
        )

    def _census(self) -> Census:
        names, parts = self._architecture.family.names, self._parts
        tables, groups = (names.embedding, names.positions or "lm_head", "lm_head"), defaultdict(list)
        for name, tensor in parts.tensors.used.items():
            quantization = for_tables(parts.quantization) if name.startswith(tables) else parts.quantization
            format = held_as(tensor.format or tensor.dtype, quantization, parts.tensors.rounded_to)
            groups[_PACKED_TOGETHER.sub("", name)].append((tensor, format))
        return take_census(groups.values())

    def _sparsity(self) -> Sparsity:
        mixtures = [layer.experts for layer in self._architecture.layers if layer.experts]
        in_experts = sum(3 * it.count * it.width * self.hidden_size for it in mixtures)
        return Sparsity(in_experts / self.census.parameters, max((it.top_k / it.count for it in mixtures), default=1.0))


def _layer(model: Parts[Weight, Pool], rotary: dict[Rope, Tensor], index: int) -> Layer[Weight]:
    architecture, parts = model.architecture, model.of_layer(index)
    inputs, scale = architecture.per_layer_inputs, architecture.family.names.layer_scale
    return Layer(
        pack_mixer(parts, index, rotary),
        pack_feed_forward(parts, architecture.layers[index]),
        pack_per_layer_input(parts, index, *inputs) if inputs else None,
        float(parts.read(scale, 1)) if scale else 1.0,
    )
