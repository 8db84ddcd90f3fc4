"""Builds the tuned decoder from a checkpoint, a matrix at a time, and accounts for every tensor in it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.config import Quantization
from trueodds.engine.models.census import Census, take_census
from trueodds.engine.models.protocol import Sparsity
from trueodds.engine.models.tuned.architecture import read_architecture
from trueodds.engine.models.tuned.decoder import Decoder, Layer
from trueodds.engine.models.tuned.packing.feed_forwards import pack_feed_forward, pack_per_layer_input
from trueodds.engine.models.tuned.packing.mixers import pack_mixer
from trueodds.engine.models.tuned.packing.parts import Parts, for_tables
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
        self._architecture = architecture = read_architecture(checkpoint.config)
        self._config, self._positions = checkpoint.text_config, positions
        self._parts = Parts(architecture, Tensors(checkpoint.weights, dtype), kernels, quantization)
        self.census = self._census()
        self.rotary_bytes = 4 * positions * sum(rope.rotated for rope in architecture.ropes)
        self.hidden_size, self.vocab_size = architecture.hidden_size, architecture.vocab_size
        self.cache_shape = architecture.cache_shape(positions, kernels.kv_dtype)

    def decoder(self) -> Decoder[Weight, Pool]:
        architecture, parts, names = self._architecture, self._parts, self._architecture.family.names
        rotary = {
            rope: rotary_table(self._config, rope.layer_type, rope.rotated, self._positions).to(parts.kernels.device)
            for rope in architecture.ropes
        }
        embedding, head = self._embedding_and_head()  # The largest go first, while little else is in memory.
        # As many as torch may use. Each works alone, since half of the time goes to page faults, which it cannot share.
        threads = min(torch.get_num_threads(), _LAYERS_AT_ONCE)
        with ThreadPoolExecutor(threads, "packing", torch.set_num_threads, (1,)) as pool:
            layers = list(pool.map(partial(self._layer, rotary), range(len(architecture.layers))))
        norm = parts.norm(names.final_norm)
        decoder = Decoder(
            kernels=parts.kernels,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            cache_shape=self.cache_shape,
            sparsity=self._sparsity(),
            embedding=embedding,
            embedding_scale=architecture.embedding_scale,
            positions=self._table(names.positions, architecture.learned_positions) if names.positions else None,
            layers=layers,
            final_norm=replace(norm, weight=norm.weight * architecture.logit_scale),
            head=head,
            logit_cap=architecture.logit_cap,
        )
        parts.tensors.check_all_read()
        return decoder

    def _census(self) -> Census:
        names, parts = self._architecture.family.names, self._parts
        tables, groups = (names.embedding, names.positions or "lm_head", "lm_head"), defaultdict(list)
        for name, tensor in parts.tensors.used.items():
            quantization = for_tables(parts.quantization) if name.startswith(tables) else parts.quantization
            format = held_as(tensor.format or tensor.dtype, quantization, parts.tensors.rounded_to)
            groups[_PACKED_TOGETHER.sub("", name)].append((tensor, format))
        return take_census(groups.values())

    def _embedding_and_head(self) -> tuple[Weight, Weight]:
        shape, tensors = (self.vocab_size, self.hidden_size), self._parts.tensors
        names = [self._architecture.family.names.embedding, "lm_head"]
        if self._architecture.tied:
            # Either may be left out. Two that differ are both used, as transformers does.
            names = [name for name in names if f"{name}.weight" in tensors] or names
            if len(names) == 2 and torch.equal(*(tensors.read(f"{name}.weight", *shape) for name in names)):
                names.pop()
        tables = [self._table(name, shape[0]) for name in names]
        return tables[0], tables[-1]

    def _table(self, name: str, rows: int) -> Weight:
        return self._parts.table(self._parts.rows(f"{name}.weight", rows, self.hidden_size))

    def _layer(self, rotary: Mapping[Rope, Tensor], index: int) -> Layer[Weight]:
        architecture, parts = self._architecture, self._parts.of_layer(index)
        inputs, scale = architecture.per_layer_inputs, architecture.family.names.layer_scale
        return Layer(
            pack_mixer(parts, index, rotary),
            pack_feed_forward(parts, architecture.layers[index]),
            pack_per_layer_input(parts, index, *inputs) if inputs else None,
            float(parts.read(scale, 1)) if scale else 1.0,
        )

    def _sparsity(self) -> Sparsity:
        mixtures = [layer.experts for layer in self._architecture.layers if layer.experts]
        in_experts = sum(3 * it.count * it.width * self.hidden_size for it in mixtures)
        return Sparsity(in_experts / self.census.parameters, max((it.top_k / it.count for it in mixtures), default=1.0))
