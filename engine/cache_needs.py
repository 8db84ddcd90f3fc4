"""Divides the cache's memory between KV blocks and a second pool of slots: windows' pages, or recurrent states."""

from dataclasses import dataclass

from trueodds.engine.models.protocol import CacheShape, Capacity
from trueodds.engine.scheduling.prefix_cache import RESERVED_BLOCKS
from trueodds.engine.scheduling.snapshots import SNAPSHOT_INTERVAL
from trueodds.engine.scheduling.windows import pages_for
from trueodds.ops.paging import BLOCK_SIZE, blocks_for

# In each pool: one for padding, and one for a sequence to fork into.
_SPARE = RESERVED_BLOCKS + 1
# The share that slots keep beside a very long context that nobody asked for. With less, few sequences could run.
_KEPT_FOR_SLOTS = 1 / 3
_STEPS_READY = 4


@dataclass(frozen=True)
class CacheNeeds:
    shape: CacheShape
    paged: bool
    beside_kv: int  # Bytes for each cached token.
    context: int
    step_tokens: int
    sequences: int  # The most that could run at once.
    asked_sequences: int | None

    @property
    def block_bytes(self) -> int:
        return (self.shape.token_bytes + self.beside_kv) * BLOCK_SIZE

    @property
    def slot_bytes(self) -> int:
        return self.shape.window_token_bytes * BLOCK_SIZE or self.shape.state_bytes

    @property
    def least_bytes(self) -> int:
        """For one sequence of the whole context."""
        return self._context_blocks * self.block_bytes + self._least_slots * self.slot_bytes

    @property
    def comfortable_bytes(self) -> int:
        """So that the slots' share leaves the whole context."""
        return int(self.least_bytes / (1 - _KEPT_FOR_SLOTS)) if self.slot_bytes else self.least_bytes

    def divide(self, total: int, *, whole_context: bool) -> Capacity:
        """With `whole_context`, the slots give way to it as far as they can."""
        if self.shape.one_step:  # More blocks would only let more sequences wait with a row.
            return Capacity(
                min(total // self.block_bytes, blocks_for(_STEPS_READY * self.step_tokens) + self.sequences + _SPARE)
            )
        if not self.slot_bytes:
            return Capacity(total // self.block_bytes)
        kept = 0 if whole_context else int(total * _KEPT_FOR_SLOTS)
        beside_context = max(total - self._context_blocks * self.block_bytes, kept)
        slots = max(self._least_slots, min(self._useful_slots(total), beside_context // self.slot_bytes))
        if self.shape.window:  # If memory ends before the window does, each block has its page.
            slots = min(slots, total // (self.block_bytes + self.slot_bytes))
        blocks = max(0, total - slots * self.slot_bytes) // self.block_bytes
        if not self.shape.window:
            return Capacity(blocks, states=slots)
        return Capacity(blocks if slots >= self._least_slots else slots, pages=slots)

    def longest(self, capacity: Capacity) -> int:
        """In tokens."""
        return max(0, capacity.blocks - _SPARE) * BLOCK_SIZE

    def most_sequences(self, capacity: Capacity) -> int:
        """Unless more are asked for, half of the states are left to the prefix cache."""
        if self.asked_sequences or not capacity.states:
            return self.sequences
        return capacity.states // 2 if self.paged else capacity.states

    @property
    def _context_blocks(self) -> int:
        return blocks_for(self.context) + _SPARE

    @property
    def _least_slots(self) -> int:
        if self.shape.window:
            return min(self._context_blocks, pages_for(self.shape.window, self.step_tokens) + _SPARE)
        return (self.asked_sequences or 1) + _SPARE * self.paged

    def _useful_slots(self, total: int) -> int:
        if self.shape.window:  # Short sequences need a page for each block, and long ones hardly any.
            return total // (2 * self.block_bytes + self.slot_bytes)
        between_snapshots = SNAPSHOT_INTERVAL // BLOCK_SIZE * self.block_bytes
        wanted = 2 * self.sequences + total // (between_snapshots + self.slot_bytes) if self.paged else self.sequences
        return min(wanted, total // 2 // self.slot_bytes)
