"""A tuned model's sizes and constants, as its config gives them: all that is known before a tensor is read."""

from dataclasses import dataclass

import torch

from trueodds.engine.models.protocol import CacheShape
from trueodds.engine.models.tuned.families import Family, Projection
from trueodds.ops.protocol import Activation


@dataclass(frozen=True)
class Rope:
    layer_type: str | None  # Which of the config's `rope_parameters`, if it has several.
    rotated: int  # How much of a head it turns.


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float | None
    window: int | None
    rope: Rope | None
    values_are_keys: bool  # One matrix makes both.
    kv_source: int | None  # The layer whose KV it reads, if it has none of its own.

    def slides_within(self, positions: int) -> bool:
        return self.window is not None and self.window < positions


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_dim * self.value_dim


@dataclass(frozen=True)
class ConvolutionShape:
    channels: int
    taps: int

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels


@dataclass(frozen=True)
class ExpertsShape:
    count: int
    top_k: int
    width: int
    renormalize: bool


@dataclass(frozen=True)
class LayerShape:
    mixer: AttentionShape | DeltaShape | ConvolutionShape
    mlp_width: int  # Unused beside experts, unless the family has a shared one.
    experts: ExpertsShape | None


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocab_size: int
    hidden_size: int
    learned_positions: int
    token_types: int
    per_layer_inputs: tuple[int, int] | None  # Their table's rows, and their width.
    activation: Activation
    norm_eps: float
    biased: frozenset[Projection]
    tied: bool
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float | None
    layers: tuple[LayerShape, ...]

    @property
    def attentions(self) -> list[AttentionShape]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionShape)]

    @property
    def ropes(self) -> set[Rope]:
        return {attention.rope for attention in self.attentions if attention.rope}

    def cache_shape(self, positions: int, kv_dtype: torch.dtype) -> CacheShape:
        if self.family.encoder:
            return CacheShape(0, one_step=True)

        def token_bytes(sliding: bool) -> int:
            own = [it for it in self.attentions if it.kv_source is None and it.slides_within(positions) == sliding]
            return 2 * sum(it.kv_heads * it.head_dim for it in own) * kv_dtype.itemsize

        window = max((it.window or 0 for it in self.attentions if it.slides_within(positions)), default=0)
        states = sum(layer.mixer.state_floats for layer in self.layers if not isinstance(layer.mixer, AttentionShape))
        return CacheShape(token_bytes(False), token_bytes(True), window, 4 * states)
