"""KV blocks and the prefix cache: a tree of token runs, matched token by token.

Blocks are shared. A sequence may append to any block that it references, but must fork (copy) one to diverge inside
it. A token enters the tree when it is scheduled, so the sequences of one step share it too.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from trueodds.engine.scheduling.slots import Slot
from trueodds.ops.paging import BLOCK_SIZE, blocks_for
from trueodds.sampling.prefixes import common_length
from trueodds.sampling.results import Scores

# Stands for a token that is still on the device, or only a draft. It matches nothing.
PLACEHOLDER = -1
# Padded batches write to block 0, so the pool never hands it out.
RESERVED_BLOCKS = 1
_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class ScoreRun:
    """The odds of `token_ids`, after consecutive positions of one block. `result` is None until its step is read."""

    offset: int  # Of the first of those positions.
    token_ids: list[int]
    alternatives: int
    temperature: float
    summed: NDArray[np.int32] | None = None  # For a run of one: the ids whose odds together take its token's place.
    result: Scores | None = None


@dataclass(eq=False, slots=True)
class Block:
    id: int
    parent: "Block | str"  # The full block before it, or the cache salt.
    tokens: list[int] = field(default_factory=list)
    outputs: int = 0  # Bit i is set if the final hidden state of offset i is stored.
    scores: dict[int, ScoreRun] = field(default_factory=dict)  # The latest that covers each offset.
    ref_count: int = 1


@dataclass(eq=False, slots=True)
class BlockTable:
    """A sequence's blocks, in order. Its first `length` tokens have KV once the scheduled steps have run."""

    salt: str
    blocks: list[Block] = field(default_factory=list)
    length: int = 0
    published: int = 0  # How many of `blocks` the device's block table has.
    held: dict[int, Slot] = field(default_factory=dict)  # By its Carry.
    new_pages: dict[int, int] = field(default_factory=dict)  # Those of them that the device has not been told of.

    def parent(self, index: int) -> Block | str:
        return self.blocks[index - 1] if index else self.salt

    def ending_at(self, length: int) -> tuple[Block | str, tuple[int, ...]]:
        """Its first `length` tokens, as a place in the tree and the tokens after that."""
        index, offset = divmod(length - 1, BLOCK_SIZE)
        return self.parent(index), tuple(self.blocks[index].tokens[: offset + 1])

    def slot(self, position: int) -> int:
        return self.blocks[position // BLOCK_SIZE].id * BLOCK_SIZE + position % BLOCK_SIZE

    def has_output(self, position: int) -> bool:
        index, offset = divmod(position, BLOCK_SIZE)
        return position < self.length and bool(self.blocks[index].outputs >> offset & 1)

    def first_without_output(self, positions: range) -> int | None:
        position = positions.start
        for block, offsets in self.by_block(range(position, min(positions.stop, self.length))):
            if lacking := ~block.outputs >> offsets.start & (1 << len(offsets)) - 1:
                return position + (lacking & -lacking).bit_length() - 1
            position += len(offsets)
        return position if position < positions.stop else None

    def slots(self, positions: range) -> list[int]:
        found: list[int] = []
        for block, offsets in self.by_block(positions):
            found += range(block.id * BLOCK_SIZE + offsets.start, block.id * BLOCK_SIZE + offsets.stop)
        return found

    def by_block(self, positions: range) -> list[tuple[Block, range]]:
        """The blocks that hold them, each with its offsets."""
        start, stop = positions.start, positions.stop
        return [
            (self.blocks[first // BLOCK_SIZE], range(max(start - first, 0), min(stop - first, BLOCK_SIZE)))
            for first in range(start - start % BLOCK_SIZE, stop, BLOCK_SIZE)
            if positions
        ]

    @property
    def must_fork(self) -> bool:
        """Whether its last block holds another sequence's tokens past its end, so that appending needs a copy."""
        return 0 < self.length % BLOCK_SIZE < len(self.blocks[-1].tokens)

    def blocks_to_reach(self, length: int) -> int:
        return blocks_for(length) - len(self.blocks) + self.must_fork if length > self.length else 0


class PrefixCache:
    def __init__(self, blocks: int, on_evict: Callable[[Block], None]) -> None:
        self._on_evict = on_evict
        self.capacity = blocks - RESERVED_BLOCKS
        self._empty = list(range(blocks - 1, RESERVED_BLOCKS - 1, -1))
        # Cached but unreferenced, least recently used first. A block always comes before its parent.
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._children: dict[Block | str, list[Block]] = {}  # Sorted by tokens.
        self._written_from: dict[Block, int] = {}  # The lowest offset that this step writes.
        self._forks: list[tuple[Block, Block]] = []

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def match_prefix(self, table: BlockTable, tokens: list[int], end: int) -> None:
        """Extends `table` with cached blocks, as far as they match tokens[:end]."""
        while table.length < end:
            index, offset = divmod(table.length, BLOCK_SIZE)
            start = index * BLOCK_SIZE
            block, matched = self._longest_match(table.parent(index), tokens[start : min(end, start + BLOCK_SIZE)])
            if block is None or matched <= offset:
                return
            block.ref_count += 1
            self._idle.pop(block, None)
            if offset:
                self._unref(self._pop(table))
            table.blocks.append(block)
            table.length = start + matched

    def can_extend(self, table: BlockTable) -> bool:
        """False if it must fork tokens that this step has yet to write: copies run before the forward pass."""
        return not table.must_fork or self._written_from.get(table.blocks[-1], BLOCK_SIZE) >= table.length % BLOCK_SIZE

    def extend(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Gives slots to further tokens. The caller has checked `can_extend` and `available`."""
        if tokens and table.must_fork:
            self._fork(table)
        done = 0
        while done < len(tokens):
            offset = table.length % BLOCK_SIZE
            if not offset:
                table.blocks.append(self._allocate(table.parent(len(table.blocks))))
            block, run = table.blocks[-1], tokens[done : done + BLOCK_SIZE - offset]
            self._set_tokens(block, [*block.tokens, *run])
            self._written_from.setdefault(block, offset)
            done += len(run)
            table.length += len(run)

    def mark_outputs(self, table: BlockTable, positions: range) -> None:
        for block, offsets in table.by_block(positions):
            block.outputs |= (1 << offsets.stop) - (1 << offsets.start)
            self._written_from[block] = min(offsets.start, self._written_from.get(block, BLOCK_SIZE))

    def reserve(self, table: BlockTable, length: int) -> None:
        """Adds placeholders with outputs up to `length`, all in one block. It is a new one if the last is full."""
        if not table.length % BLOCK_SIZE:
            table.blocks.append(self._allocate(table.blocks[-1]))
        block, count = table.blocks[-1], length - table.length
        block.outputs |= (1 << count) - 1 << len(block.tokens)
        self._set_tokens(block, block.tokens + [PLACEHOLDER] * count)
        table.length = length

    def end_step(self) -> list[tuple[int, int]]:
        """Returns the step's block copies as (source, target), and releases the sources that were kept for them."""
        forks, self._forks = self._forks, []
        self._written_from.clear()
        for source, _ in forks:
            self._unref(source)
        return [(source.id, target.id) for source, target in forks]

    def fill_last_block(self, table: BlockTable, tokens: list[int]) -> None:
        """As `commit_tokens`, where the sequence's `tokens` reach that block's end."""
        self._set_tokens(table.blocks[-1], tokens[table.length - BLOCK_SIZE : table.length])

    def commit_tokens(self, table: BlockTable, start: int, tokens: Sequence[int]) -> None:
        """Fills the placeholders from `start` with the sampled `tokens`, and frees those of rejected drafts."""
        end = min(table.length, start + len(tokens))
        for index in range(len(table.blocks) - 1, start // BLOCK_SIZE - 1, -1):
            block, first = table.blocks[index], index * BLOCK_SIZE
            own = [*block.tokens[: max(start - first, 0)], *tokens[max(first - start, 0) :]]
            del own[max(0, min(end - first, BLOCK_SIZE)) :]
            self._set_tokens(block, own)
            block.outputs &= (1 << len(own)) - 1
            if not own:
                self._empty.append(self._pop(table).id)
                self._on_evict(block)
        table.length = end

    def release(self, table: BlockTable) -> None:
        while table.blocks:
            self._unref(self._pop(table))
        table.length = 0

    def discard(self, table: BlockTable) -> None:
        """As `release`, for blocks that nobody will match. They are the next to be used, while still in the caches."""
        self.commit_tokens(table, 0, [])

    def _longest_match(self, parent: Block | str, tokens: list[int]) -> tuple[Block | None, int]:
        siblings = self._children.get(parent, [])
        at = bisect_left(siblings, tokens, key=_TOKENS)
        best, longest = None, 0
        # In sorted order, the longest common prefix is with a neighbour.
        for block in siblings[max(at - 1, 0) : at + 1]:
            matched = common_length(block.tokens, tokens)
            if matched > longest:
                best, longest = block, matched
        return best, longest

    def _fork(self, table: BlockTable) -> None:
        source, kept = self._pop(table), table.length % BLOCK_SIZE
        target = self._allocate(source.parent)
        self._set_tokens(target, source.tokens[:kept])
        target.outputs = source.outputs & ((1 << kept) - 1)
        target.scores = {offset: score for offset, score in source.scores.items() if offset < kept}
        table.blocks.append(target)
        self._written_from[target] = 0
        self._forks.append((source, target))

    def _allocate(self, parent: Block | str) -> Block:
        if self._empty:
            return Block(self._empty.pop(), parent)
        evicted, _ = self._idle.popitem(last=False)
        self._set_tokens(evicted, [])
        self._on_evict(evicted)
        return Block(evicted.id, parent)

    def _set_tokens(self, block: Block, tokens: list[int]) -> None:
        """Keeps the block's siblings sorted. An empty list takes the block out of the tree."""
        siblings = self._children.setdefault(block.parent, [])
        if tokens and block.tokens and len(siblings) == 1:
            block.tokens = tokens
            return
        if block.tokens:
            del siblings[siblings.index(block, bisect_left(siblings, block.tokens, key=_TOKENS))]
        block.tokens = tokens
        if tokens:
            insort(siblings, block, key=_TOKENS)
        elif not siblings:
            del self._children[block.parent]

    def _pop(self, table: BlockTable) -> Block:
        table.published = min(table.published, len(table.blocks) - 1)
        return table.blocks.pop()

    def _unref(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count:
            self._idle[block] = None
