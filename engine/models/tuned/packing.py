"""Builds the tuned decoder from a checkpoint, a matrix at a time, and accounts for every tensor in it."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic

import torch
from torch import Tensor

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.config import Quantization
from trueodds.engine.models.tuned.decoder import Decoder
from trueodds.engine.models.tuned.families import LayerShape, Projection, read_architecture
from trueodds.engine.models.tuned.layers import Mlp, Output, SelfAttention
from trueodds.engine.models.tuned.rotary import rotary_table
from trueodds.ops.protocol import Activation, Attention, Kernels, Matrix, Norm, Pool, Weight

_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)*")
_VISION = ("vision_tower.", "multi_modal_projector.")  # Gemma 3 is served as text.
_LAYERS_AT_ONCE = 4  # Each has its stored weights in memory meanwhile.


class Packer(Generic[Weight, Pool]):
    """Raises Unsupported unless the config and the tensors are exactly those of a tuned family."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels[Weight, Pool],
        dtype: torch.dtype,
        quantization: Quantization | None,
        positions: int,
    ) -> None:
        self._architecture = architecture = read_architecture(checkpoint.config)
        if checkpoint.weights.pickled:
            raise Unsupported("its weights are not in safetensors files")
        self._family = architecture.family
        self._weights, self._kernels, self._quantization = checkpoint.weights, kernels, quantization
        self._dtype = None if dtype == checkpoint.weights.dtype else dtype
        self._stored_names = {_WRAPPERS.sub("", name): name for name in checkpoint.weights.tensors}
        self._unread = {name for name in checkpoint.weights.tensors if not _WRAPPERS.sub("", name).startswith(_VISION)}
        self._rotary = {
            key: rotary_table(checkpoint.text_config, key, architecture.rotated, positions).to(kernels.device)
            for key in {layer.rope_key for layer in architecture.layers if layer.rotates}
        }

    def decoder(self) -> Decoder[Weight, Pool]:
        architecture, names = self._architecture, self._family.names
        hidden = architecture.hidden_size
        embedding, head = self._embedding_and_head()  # The largest go first, while little else is in memory.
        # As many as torch may use. Each works alone, since half of the time goes to page faults, which it cannot share.
        threads = min(torch.get_num_threads(), _LAYERS_AT_ONCE)
        with ThreadPoolExecutor(threads, "packing", torch.set_num_threads, (1,)) as pool:
            layers = list(pool.map(self._layer, range(len(architecture.layers))))
        decoder = Decoder(
            kernels=self._kernels,
            vocab_size=architecture.vocab_size,
            hidden_size=hidden,
            embedding=embedding,
            embedding_scale=hidden**0.5 if self._family.scales_embedding else 1.0,
            positions=self._table(names.positions, architecture.learned_positions) if names.positions else None,
            layers=layers,
            final_norm=self._norm(names.final_norm, hidden),
            head=head,
            logit_cap=architecture.logit_cap,
        )
        if self._unread:
            raise Unsupported(f"the tuned decoder has no place for the tensor {min(self._unread)}")
        return decoder

    def _embedding_and_head(self) -> tuple[Weight, Weight]:
        shape = self._architecture.vocab_size, self._architecture.hidden_size
        names = [self._family.names.embedding, "lm_head"]
        if self._architecture.tied:
            # Either may be left out. Two that differ are both used, as transformers does.
            names = [name for name in names if f"{name}.weight" in self._stored_names] or names
            if len(names) == 2 and torch.equal(*(self._read(f"{name}.weight", *shape) for name in names)):
                names.pop()
        tables = [self._table(name, shape[0]) for name in names]
        return tables[0], tables[-1]

    def _layer(self, index: int) -> tuple[SelfAttention[Weight], Mlp[Weight]]:
        return self._attention(index, self._architecture.layers[index]), self._mlp(index)

    def _attention(self, index: int, shape: LayerShape) -> SelfAttention[Weight]:
        architecture, names = self._architecture, self._family.names
        prefix, hidden, head_dim = f"{names.layers}.{index}.", architecture.hidden_size, architecture.head_dim
        queries, keys = architecture.heads * head_dim, architecture.kv_heads * head_dim
        norm = self._norm(prefix + names.attention_norm, hidden)
        qkv = self._linear("qkv", prefix, names.qkv, [queries, keys, keys], hidden)
        q_norm, k_norm = (self._norm(prefix + name, head_dim) if name else None for name in names.qk_norms)
        attention = Attention(
            heads=architecture.heads,
            kv_heads=architecture.kv_heads,
            head_dim=head_dim,
            scale=shape.scale,
            window=shape.window,
            soft_cap=architecture.attention_cap,
            q_norm=q_norm,
            k_norm=k_norm,
            rotary=self._rotary[shape.rope_key] if shape.rotates else None,
        )
        output = self._output("attention_out", prefix, names.attention_out, queries, names.after_attention_norm)
        return SelfAttention(index, norm, qkv, attention, output)

    def _mlp(self, index: int) -> Mlp[Weight]:
        architecture, names = self._architecture, self._family.names
        prefix, hidden, width = f"{names.layers}.{index}.", architecture.hidden_size, architecture.mlp_size
        return Mlp(
            self._norm(prefix + names.mlp_norm, hidden),
            self._linear(
                "mlp", prefix, names.mlp_in, [width] * (1 + self._family.gated), hidden, architecture.activation
            ),
            self._output("mlp", prefix, names.mlp_out, width, names.after_mlp_norm),
        )

    def _output(self, role: Projection, prefix: str, name: str, inputs: int, norm: str | None) -> Output[Weight]:
        hidden = self._architecture.hidden_size
        weight = self._linear(role, prefix, [name], [hidden], inputs)
        return Output(weight, self._norm(prefix + norm, hidden) if norm else None)

    def _linear(
        self,
        role: Projection,
        prefix: str,
        names: Sequence[str],
        widths: Sequence[int],
        inputs: int,
        activation: Activation | None = None,
    ) -> Weight:
        """Stacks projections of `widths`, which are stored one to a name or all under one."""
        fused = len(names) == 1
        stored = list(zip(names, [sum(widths)] if fused else widths, strict=True))
        parts = [self._matrix(f"{prefix}{name}.weight", width, inputs) for name, width in stored]
        bias = None
        if role in self._architecture.biased:
            bias = torch.cat([self._read(f"{prefix}{name}.bias", width).float() for name, width in stored])
        stacked, gated = parts[0].split(widths) if fused else parts, activation is not None and self._family.gated
        return self._kernels.pack(Matrix(stacked, bias, activation, gated, self._quantization))

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        if self._family.transposed:
            return self._read(name, inputs, outputs).to(dtype=self._dtype).T
        return self._read(name, outputs, inputs).to(dtype=self._dtype)

    def _table(self, name: str, rows: int) -> Weight:
        table = self._read(f"{name}.weight", rows, self._architecture.hidden_size).to(dtype=self._dtype)
        return self._kernels.pack(Matrix([table], quantization=self._quantization))

    def _norm(self, name: str, width: int) -> Norm:
        def vector(part: str) -> Tensor:
            return self._read(f"{name}.{part}", width).to(self._kernels.device, torch.float32, copy=True)

        centered = self._family.layer_norm
        weight = vector("weight") + self._family.norm_offset
        return Norm(weight, self._architecture.norm_eps, vector("bias") if centered else None, centered)

    def _read(self, name: str, *shape: int) -> Tensor:
        if name not in self._stored_names:
            raise Unsupported(f"the checkpoint has no tensor {name}")
        name = self._stored_names[name]
        stored = self._weights.tensors[name]
        if stored.shape != shape:
            raise Unsupported(f"{name} is {list(stored.shape)} where the config says {list(shape)}")
        if stored.dtype is None:
            raise Unsupported(f"{name} is not bf16, fp16 or fp32")
        self._unread.discard(name)
        return self._weights.read(name)
