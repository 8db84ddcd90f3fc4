"""What the runner asks of a model, whichever path serves it."""

from typing import Protocol

from torch import Tensor

from trueodds.ops.batch import Batch
from trueodds.ops.protocol import KVPool


class Model(Protocol):
    description: str  # For people: its path, and why no faster one serves it.
    kernels_only: bool  # torch does none of its arithmetic, so its bits, threads and weights are the kernels'.
    paged: bool  # All of a sequence's state is in the KV pool, so prefixes can be shared.
    vocab_size: int  # The logits' width.
    hidden_size: int  # The width of what `forward` returns.

    @property
    def kv_bytes_per_token(self) -> int: ...

    def allocate(self, blocks: int, max_tokens: int, block_table: Tensor) -> KVPool:
        """Makes the KV pool and readies `forward` for batches of up to `max_tokens`. Called once, before it."""

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's KV. Returns the head's input [O, hidden_size], in the kernels' dtype, for its outputs.

        Unless it is `paged`, a row's spans follow on from position 0, and `forget` comes before the row's reuse.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, hidden_size] to contiguous fp32 [N, vocab_size], with the model's final scaling or cap."""

    def forget(self, row: int) -> None:
        """Drops whatever the model holds for `row` outside the pool."""
