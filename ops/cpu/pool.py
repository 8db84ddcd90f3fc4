"""The KV cache's layout, and how compiled code finds a token's place in it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueodds.ops.batch import Spans
from trueodds.ops.cpu.attention_tiles import ATTENTION_WIDTH
from trueodds.ops.cpu.calls import Bytes, Integers
from trueodds.ops.cpu.jit import inline, jit, native
from trueodds.ops.cpu.memory import reserve
from trueodds.ops.cpu.simd import Pointer, at, pointer
from trueodds.ops.cpu.workers import Workers, for_each
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.ops.protocol import Attention

UNLIMITED = 2**31  # Beyond any position.
_COPY_PARTS = BLOCK_SIZE  # It divides a block's size.


class Pages(NamedTuple):
    """One layer of the pool, and a step's tokens in it."""

    positions: Integers
    rows: Integers
    block_table: Integers
    table_rows: int
    table_width: int
    data: Bytes
    clamped: Integers  # [1], set when a value was too large for float16.
    item: int  # Bytes: 4, or 2 for float16.
    blocks: int
    block_bytes: int
    kv_heads: int
    head_dim: int


class CpuPool:
    """[blocks][layers][kv_heads]: keys [head_dim, BLOCK_SIZE], then values [BLOCK_SIZE, head_dim].

    A block is one run of memory, so the blocks in use are the only pages touched.
    """

    def __init__(
        self, layers: Sequence[Attention], blocks: int, dtype: torch.dtype, clamped: Tensor, workers: Workers
    ) -> None:
        self._workers, self._item, self._clamped = workers, dtype.itemsize, clamped
        sizes = [2 * BLOCK_SIZE * layer.kv_heads * layer.head_dim * self._item for layer in layers]
        *self._starts, width = accumulate(sizes, initial=0)
        # A tile reads whole vectors, past the end of a narrow head.
        self._bytes = reserve(blocks * width + 4 * ATTENTION_WIDTH)
        self._blocks = self._bytes[: blocks * width].view(torch.float32).view(blocks, width // 4).numpy()

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """On all threads, since the first touch of a target's pages takes longer than the copy."""
        starts = np.array([[self._blocks[block].ctypes.data for block in pair] for pair in pairs], np.int64)
        _copy(self._workers.team, starts.ravel(), self._blocks.shape[1])

    def pages(self, attention: Attention, layer: int, spans: Spans) -> Pages:
        (table_rows, table_width), (blocks, width) = spans.block_table.shape, self._blocks.shape
        where = spans.positions, spans.rows, spans.block_table, table_rows, table_width
        memory = self._bytes[self._starts[layer] :], self._clamped, self._item, blocks, 4 * width
        return Pages(*where, *memory, attention.kv_heads, attention.head_dim)


@jit
def _copy(team: int, starts: NDArray[np.int64], floats: int) -> None:
    """`starts` has the addresses of each source and its target in turn."""
    for_each(team, starts.size // 2 * _COPY_PARTS, _copy_part, (at(starts, 0), floats))


@native
def _copy_part(task: int, thread: int, starts: Pointer, floats: int) -> None:
    pair, part = task // _COPY_PARTS, floats // _COPY_PARTS
    source, target = pointer(starts[2 * pair], np.float32), pointer(starts[2 * pair + 1], np.float32)
    for index in range(task % _COPY_PARTS * part, (task % _COPY_PARTS + 1) * part):
        target[index] = source[index]


@inline
def keys_at(pages: Pages, row: int, position: int, head: int) -> Pointer:
    """A byte pointer to the keys of the block that holds `position`. Its values follow them."""
    block = pages.block_table[row * pages.table_width + position // BLOCK_SIZE]
    return at(pages.data, block * pages.block_bytes + head * 2 * BLOCK_SIZE * pages.head_dim * pages.item)


@native
def all_mapped(pages: Pages, tokens: int, positions: int) -> bool:
    """Whether every token is below `positions`, and has a block of the pool."""
    for token in range(tokens):
        row, position = pages.rows[token], pages.positions[token]
        if not (0 <= row < pages.table_rows and 0 <= position < min(positions, pages.table_width * BLOCK_SIZE)):
            return False
        if not 0 <= pages.block_table[row * pages.table_width + position // BLOCK_SIZE] < pages.blocks:
            return False
    return True
