"""What a model asks of a back end. `ops/reference.py` is the specification."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from trueodds.ops.batch import Batch, Spans
from trueodds.ops.quantized import Quantized, Rows, WeightFormat
from trueodds.ops.quantizers import Quantization, held_as


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's, for a gated matrix: g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within ±`limit`."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "tanh"] | ClampedSwiglu
Arithmetic = Literal["fp32", "bf16", "int8"]
Forward = Callable[[Batch], Tensor]
UNIT_EPS = 1e-6  # The delta rule divides a query or a key by sqrt(its squared length + this).


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights [N, K] on the host, as `parts` [n, K] of any strides to be stacked. They are floats, or quantized."""

    parts: Sequence[Rows]
    bias: Tensor | None = None  # [N]
    activation: Activation | None = None  # After the bias.
    gated: bool = False  # The parts are a gate and an up projection. The result is activation(gate) * up, N / 2 wide.
    quantization: Quantization | None = None  # Of floats, on the CPU only.
    rounded_to: torch.dtype | None = None  # Of floats, as they are packed, so that no rounded copy is ever held.

    def floats(self, rows: Rows) -> Tensor:
        """Of one of its parts."""
        return rows.floats() if isinstance(rows, Quantized) else rows.detach().to(dtype=self.rounded_to)

    def format_of(self, part: Rows) -> WeightFormat:
        """What its weights become, for a back end that keeps each matrix in a format of its own."""
        return held_as(part.coding if isinstance(part, Quantized) else part.dtype, self.quantization, self.rounded_to)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm over the last axis, or layer norm if `centered`. Tensors are fp32, on the kernels' device."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's causal attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # Position p sees positions above p - window.
    soft_cap: float | None = None  # score = cap * tanh(score / cap), after the scale
    q_norm: Norm | None = None  # Over each head, before the rotation.
    k_norm: Norm | None = None
    # fp32 [positions, R] on the device: R/2 cosines, then R/2 sines. Turns pairs (i, i + R/2) of a head; R <= head_dim.
    rotary: Tensor | None = None
    v_norm: Norm | None = None
    sinks: Tensor | None = None  # fp32 [heads] on the device: one more score in each softmax, with a value of zero.
    shares_kv: bool = False  # It has only queries, and reads the keys and values that an earlier layer stored.

    @property
    def qkv_width(self) -> int:
        return (self.heads + (0 if self.shares_kv else 2 * self.kv_heads)) * self.head_dim


@dataclass(frozen=True, eq=False)
class Convolution:
    """A short causal convolution of each channel by itself. Its state is the inputs of the last tokens."""

    weight: Tensor  # fp32 [taps, channels] on the device. The last tap is the token's own.
    bias: Tensor | None = None
    silu: bool = False

    @property
    def state_floats(self) -> int:
        return self.weight[1:].numel()


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """The gated delta rule of Gated DeltaNet. Its state is a matrix [key_dim, value_dim] for each value head."""

    key_heads: int  # Consecutive value heads share one, and its query.
    value_heads: int
    key_dim: int
    value_dim: int
    # fp32 [value_heads] on the device. At each token the state decays by exp(-exp(log_rate) * softplus(a + step_bias)).
    log_rates: Tensor
    step_biases: Tensor
    norm: Norm  # Over each head's output.

    @property
    def state_floats(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim


class LowRank(NamedTuple):
    """An adapter's change to a matrix [N, K]: it adds up @ down. fp32, on the host. R may be 0."""

    down: Tensor  # [R, K]
    up: Tensor  # [N, R]


class Bank(Protocol):
    """For one matrix, each adapter's change to it, by slot. Slot 0 stands for no adapter, and is never filled."""

    @property
    def nbytes(self) -> int:
        """With every slot full."""

    def fill(self, slot: int, change: LowRank) -> None:
        """In place, so captured passes stay valid. Any thread may, while no token has that slot."""


class Adapters(NamedTuple):
    """Which of a bank's adapters each token gets. Tensors are int32, on the kernels' device."""

    bank: Bank
    rows: Tensor  # [T], of the state table.
    slots: Tensor  # [table rows, 1]


class KVPool(Protocol):
    """Keys and values of all layers, in blocks of BLOCK_SIZE positions and in the back end's own layout.

    Past a sequence's end a block holds another sequence's values, NaN included, which must not reach a result.
    """

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies each (source, target) in every layer. No source is the target of any pair."""


Weight = TypeVar("Weight")
Pool = TypeVar("Pool", bound=KVPool)


@dataclass(frozen=True, eq=False)
class Experts(Generic[Weight]):
    """A token goes to the `top_k` experts that the router scores highest. Of two that tie, the lower id comes first."""

    router: Weight
    up: Weight  # From `pack_experts`, as is `down`.
    down: Weight
    top_k: int
    renormalize: bool = True  # An expert's share is a softmax over the chosen scores, or else over all.
    scales: Tensor | None = None  # fp32 [experts] on the device, which multiply the shares.


class Kernels(Protocol[Weight, Pool]):
    """Activations are contiguous [tokens, width] tensors of `dtype`. There may be no tokens.

    A call may overwrite its `residual` and return it; it changes no other argument but the pool or the states.
    """

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of activations."""

    @property
    def kv_dtype(self) -> torch.dtype: ...

    @property
    def batch_invariant(self) -> bool:
        """Whether a token's bits are the same in every batch and chunking."""

    def pack(self, matrix: Matrix, into: Weight | None = None) -> Weight:
        """Copies `matrix` to the back end's layout. It may overwrite a weight `into`, so captured passes stay valid.

        Several threads may pack at once.
        """

    def pack_experts(self, matrices: Sequence[Matrix], into: Weight | None = None) -> Weight:
        """As `pack`, for matrices that differ only in their values."""

    def held_format(self, format: WeightFormat) -> WeightFormat:
        """What `pack` makes of it."""

    def packed_bytes(self, parameters: int, format: WeightFormat) -> int:
        """About how much memory `pack` takes for so many parameters."""

    def allocate_kv(self, layers: Sequence[Attention], blocks: int) -> Pool:
        """On the CPU, a block's pages are touched only once it is used."""

    def allocate_states(self, slots: int, floats: int) -> Tensor:
        """fp32 [slots, floats], for one layer's recurrent state. A slot's layout is the back end's own."""

    def allocate_bank(self, weight: Weight, slots: int, rank: int) -> Bank:
        """For changes to `weight` of up to that `rank`. On the CPU, a slot's pages are touched only once it is used."""

    def embed(self, ids: Tensor, table: Weight, *, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        """residual + scale * table[ids]. The same table may serve `logits`."""

    def norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        """residual + norm(x)"""

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        """residual + weight(norm(x)), with its bias and activation. An adapter changes the matrix for its tokens."""

    def multiply(self, x: Tensor, factor: Tensor | float, *, residual: Tensor | None = None) -> Tensor:
        """residual + x * factor. A tensor has x's shape, or one column."""

    def mix_experts(self, x: Tensor, routed: Tensor, experts: Experts[Weight]) -> Tensor:
        """The sum of share * down(up(x)) over each token's experts, which the router chooses from `routed`."""

    def logits(self, x: Tensor, weight: Weight, *, soft_cap: float | None = None) -> Tensor:
        """weight(x) as contiguous fp32, capped. May be overwritten by the next call of `logits`."""

    def store_kv(self, qkv: Tensor, attention: Attention, pool: Pool, layer: int, spans: Spans) -> Tensor:
        """Norms and rotates qkv [T, qkv_width], stores the keys and values if it has any, and returns the queries."""

    def attend(self, queries: Tensor, attention: Attention, pool: Pool, layer: int, spans: Spans) -> Tensor:
        """[T, heads * head_dim] to the same shape. A span may read blocks that another span of this step stored."""

    def attend_both_ways(self, qkv: Tensor, heads: int, scale: float, spans: Spans) -> Tensor:
        """[T, 3 * heads * head_dim] to [T, heads * head_dim]. Each token sees all of its span, and nothing else."""

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        """[T, channels] to the same shape. It loads and saves `states` as the batch says, as does `delta_rule`."""

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Tensor:
        """To [T, value_heads * value_dim], a token at a time. `gates` has z in that width, then each head's b and a."""

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """x[index]"""

    def capture(self, forward: Forward, max_tokens: int, block_table: Tensor) -> Forward:
        """A faster `forward`, for batches of up to `max_tokens` over `block_table`, called before any is in use.

        `forward` must make the same kernel calls for every batch and do nothing else with tensors, though it may give
        spans another `block_table`. Its result has a row for each output, and may be overwritten by the next call.
        """
