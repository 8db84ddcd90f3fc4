"""The tuned decoder's LoRA adapters: a bank for each matrix, and who has each slot."""

import gc
import threading
from collections.abc import Mapping, Sequence
from typing import Generic
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from trueodds.engine.checkpoint.lora import Room
from trueodds.engine.errors import Overloaded
from trueodds.engine.events import WeightVersion
from trueodds.engine.models.tuned.decoder import Decoder
from trueodds.engine.models.tuned.linear import Linear, Origin
from trueodds.engine.models.tuned.step import Banks
from trueodds.engine.request import Adapter
from trueodds.ops.protocol import Forward, LowRank, Pool, Weight


class AdapterSlots(Generic[Weight, Pool]):
    """A slot is taken for as long as anyone refers to its `Adapter`, so no request ever loses the one it has."""

    def __init__(self, decoder: Decoder[Weight, Pool], slots: int, max_rank: int, unused: frozenset[str]) -> None:
        linears = [it for it in decoder.leaves() if isinstance(it, Linear)]
        self._decoder = decoder
        self._banks = {
            it: decoder.kernels.allocate_bank(it.weight, 1 + slots, max_rank * len(_modules(it.origins)))
            for it in linears
        }
        shapes = {origin.module: origin.shape for it in linears for origin in it.origins}
        self.room = Room(shapes, unused, max_rank, decoder.kernels.dtype)
        self.nbytes = sum(bank.nbytes for bank in self._banks.values())
        self._slots = range(1, 1 + slots)
        self._holders: WeakValueDictionary[int, Adapter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def capture(self, max_tokens: int, block_table: Tensor, slots: Tensor) -> Forward:
        """The decoder's forward pass, in which each row has the adapter that its entry in `slots` names."""
        return self._decoder.capture(max_tokens, block_table, Banks(self._banks, slots))

    def load(self, changes: Mapping[str, LowRank], version: WeightVersion) -> Adapter:
        """Safe from any thread. Raises Overloaded."""
        with self._lock:
            if len(self._holders) == len(self._slots):
                gc.collect()  # A failed request's traceback may refer to one.
            if (slot := next((it for it in self._slots if it not in self._holders), None)) is None:
                raise Overloaded(f"All {len(self._slots)} places for adapters are in use, or held by open requests.")
            adapter = self._holders[slot] = Adapter(slot, version)
        for linear, bank in self._banks.items():
            bank.fill(slot, _stacked(linear.origins, changes))
        return adapter

    def holds(self, adapter: Adapter) -> bool:
        with self._lock:
            return adapter in self._holders.values()


def _modules(origins: Sequence[Origin]) -> list[str]:
    return list(dict.fromkeys(origin.module for origin in origins))


def _stacked(origins: Sequence[Origin], changes: Mapping[str, LowRank]) -> LowRank:
    """The projections' changes as one. Each has ranks of its own, which are zero in the others' rows."""
    changed = [module for module in _modules(origins) if module in changes]
    down = torch.cat([torch.empty(0, origins[0].shape[1]), *(changes[module].down for module in changed)])
    up = torch.zeros(sum(len(origin.rows) for origin in origins), len(down))
    ranks = dict(zip(changed, up.split([len(changes[module].down) for module in changed], 1), strict=True))
    first = 0
    for module, _, rows in origins:
        if module in changes:
            ranks[module][first : first + len(rows)] = changes[module].up[rows.start : rows.stop]
        first += len(rows)
    return LowRank(down, up)
