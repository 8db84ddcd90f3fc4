"""What the runner asks of a model, whichever path serves it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from trueodds.ops.batch import Batch
from trueodds.ops.protocol import KVPool


class CacheShape(NamedTuple):
    """What a model keeps of a sequence, in bytes. None has both a window and a recurrent state."""

    token_bytes: int  # KV that is kept for all of its tokens.
    window_token_bytes: int = 0  # KV that is needed for only the last `window` of them.
    window: int = 0
    state_bytes: int = 0  # Of its recurrent state, which does not grow.
    one_step: bool = False  # Nothing is kept for a later step, so each span must be a whole sequence.


class Capacity(NamedTuple):
    blocks: int
    pages: int = 0  # Blocks of the windows' KV.
    states: int = 0


class Pools(NamedTuple):
    blocks: KVPool
    pages: KVPool


class NoPool:
    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """No layer keeps anything here."""


class Sparsity(NamedTuple):
    in_experts: float = 0.0  # The share of the parameters.
    chosen: float = 1.0  # The share of the experts that one token goes to.

    def share_read(self, tokens: int) -> float:
        """Of the weights, by a step whose tokens choose their experts at random."""
        return 1 - self.in_experts * (1 - self.chosen) ** tokens


class Sizes(Protocol):
    """What the memory plan asks."""

    paged: bool  # All of a sequence's state is in the pools, so prefixes can be shared.
    vocab_size: int  # The range of ids, and a language model's width of logits.
    hidden_size: int  # The width of what `forward` returns.
    cache_shape: CacheShape


class Model(Sizes, Protocol):
    description: str  # For people: its path, and why no faster one serves it.
    kernels_only: bool  # torch does none of its arithmetic, so its bits, threads and weights are the kernels'.
    sparsity: Sparsity

    def allocate(self, capacity: Capacity, max_tokens: int, block_table: Tensor, page_table: Tensor) -> Pools:
        """Makes the pools and readies `forward` for batches of up to `max_tokens`. Called once, before it."""

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's KV. Returns the head's input [O, hidden_size], in the kernels' dtype, for its outputs.

        Unless it is `paged`, a row's spans follow on from position 0, and `forget` comes before the row's reuse.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, hidden_size] to contiguous fp32 [N, vocab_size], with the model's final scaling or cap.

        A classifier has one for each label instead, and an embedding model has none.
        """

    def forget(self, row: int) -> None:
        """Drops whatever the model holds for `row` outside the pools."""
