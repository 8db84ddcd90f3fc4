"""Packs adapters for `low_rank.py`. A slot's pages are touched only as far as it is filled."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trueodds.ops.cpu.low_rank import STRIP, Expansion, Inner
from trueodds.ops.cpu.memory import reserve
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.weights import PackedWeight, in_panels
from trueodds.ops.protocol import LowRank


class CpuBank:
    def __init__(self, segments: Sequence[PackedWeight], slots: int, rank: int) -> None:
        self._segments, self.width = segments, rank + -rank % STRIP
        self.ranks = torch.zeros(slots, dtype=torch.int32)
        self.down = _untouched(torch.float32, slots, self.width // STRIP, segments[0].inputs, STRIP)
        self._ups = [_untouched(torch.float32, slots, 2 * it.panels * rank, LANES) for it in segments]
        self._extents = [_untouched(torch.int32, slots, 2 * it.panels, 3) for it in segments]
        self.nbytes = sum(it.nbytes for it in (self.down, *self._ups, *self._extents))

    def fill(self, slot: int, change: LowRank) -> None:
        rank, first = len(change.down), 0
        strips = functional.pad(change.down, (0, 0, 0, -rank % STRIP)).unflatten(0, (-1, STRIP))
        self.down[slot, : len(strips)] = strips.mT
        self.ranks[slot] = rank
        for weight, up, extents in zip(self._segments, self._ups, self._extents, strict=True):
            rows = change.up[first : (first := first + weight.outputs * (1 + weight.gated))]
            if rank:
                _fill_up(up[slot], extents[slot], in_panels(rows, weight).view(-1, LANES, rank))
            else:
                extents[slot] = 0

    def expansions(self, inner: Inner) -> list[Expansion]:
        """One for each segment."""
        pairs = zip(self._ups, self._extents, strict=True)
        return [Expansion(inner, up, up[0].numel(), extents, extents.shape[1]) for up, extents in pairs]


def _fill_up(up: Tensor, extents: Tensor, vectors: Tensor) -> None:
    """Of `vectors` [V, LANES, R] it keeps, for each, the ranks from the first that is not zero to the last."""
    by_rank = vectors.numpy().swapaxes(1, 2)
    used = np.logical_or.reduce(by_rank, 2)
    kept = np.logical_or.accumulate(used, 1) & np.logical_or.accumulate(used[:, ::-1], 1)[:, ::-1]
    counts = kept.sum(1)
    up.numpy()[: counts.sum()] = by_rank[kept]
    extents.numpy()[:] = np.stack([kept.argmax(1), counts, counts.cumsum() - counts], 1)


def _untouched(dtype: torch.dtype, *shape: int) -> Tensor:
    return reserve(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
