"""How many of a model's parameters have each format, in its files and once they are loaded."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trueodds.engine.checkpoint.weights import StoredTensor, dtype_name
from trueodds.ops.protocol import Kernels
from trueodds.ops.quantized import Coding, WeightFormat
from trueodds.ops.quantizers import INT4_BLOCKS, can_be_quantized

_LEAST_SHARE = 0.005  # Norms and biases are not worth a mention.


class _Entry(NamedTuple):
    kind: str  # How the file quantized them, if it did.
    stored: WeightFormat
    loaded: WeightFormat


@dataclass(frozen=True)
class Census:
    counts: Counter[_Entry]

    @property
    def parameters(self) -> int:
        return self.counts.total()

    @property
    def has_floats(self) -> bool:
        """Enough for quantizing them to matter."""
        floats = (count for entry, count in self.counts.items() if can_be_quantized(entry.stored))
        return sum(floats) >= _LEAST_SHARE * self.parameters

    def packed_bytes(self, kernels: Kernels[Any, Any]) -> int:
        return sum(kernels.packed_bytes(count, entry.loaded) for entry, count in self.counts.items())

    def describe(self, kernels: Kernels[Any, Any]) -> str:
        """As "Q4_K 79%, Q6_K 21%", or "bfloat16" where all are alike."""
        counts: Counter[str] = Counter()
        for entry, count in self.counts.items():
            if entry.kind or count >= _LEAST_SHARE * self.parameters:
                counts[_label(entry, kernels.held_format(entry.loaded))] += count
        if len(counts) == 1:
            return next(iter(counts))
        return ", ".join(f"{label} {count / self.parameters:.0%}" for label, count in counts.most_common())


def take_census(groups: Iterable[Sequence[tuple[StoredTensor, WeightFormat]]]) -> Census:
    """Each tensor comes with the format that it is to get. Those of a group must share one, or are widened."""
    counts: Counter[_Entry] = Counter()
    for group in groups:
        formats = {format for _, format in group}
        unalike = len(formats) > 1 and any(isinstance(format, Coding) for format in formats)
        for tensor, format in group:
            entry = _Entry(tensor.kind, tensor.format or tensor.dtype, torch.float32 if unalike else format)
            counts[entry] += math.prod(tensor.shape)
    return Census(counts)


def _label(entry: _Entry, held: WeightFormat) -> str:
    name = "int4" if held == INT4_BLOCKS else dtype_name(held)
    if not entry.kind or (isinstance(held, Coding) and held == entry.stored):
        return entry.kind or name
    exact = held in (torch.float32, entry.stored.exact_dtype if isinstance(entry.stored, Coding) else None)
    return f"{entry.kind} {'widened' if exact else 'rounded'} to {name}"
