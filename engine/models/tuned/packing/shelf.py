"""Where a model's matrices are packed. It remembers each, so that new weights can take the same memory."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.ops.protocol import Matrix, Weight
from trueodds.ops.quantized import SLICE_ELEMENTS, Quantized

Pack = Callable[[Weight | None], Weight]  # Into that weight, if it is given one.


@dataclass(frozen=True)
class Shelf(Generic[Weight]):
    held: dict[str, tuple[Hashable, Weight]] = field(default_factory=dict)  # By name, each with its layout.

    def put(self, name: str, matrices: Sequence[Matrix], pack: Pack[Weight]) -> Weight:
        """`matrices` are one, or experts."""
        self.held[name] = _layout(matrices), (weight := pack(None))
        return weight


class Inspection(Shelf[Weight]):
    """Changes nothing. Raises Unsupported unless a `Refill` would succeed, with numbers that are finite."""

    def put(self, name: str, matrices: Sequence[Matrix], pack: Pack[Weight]) -> Weight:
        layout, weight = self.held.get(name, (None, None))
        if weight is None or layout != _layout(matrices):
            raise Unsupported(f"{name} is not stored, or tied, as in the served weights")
        if not all(map(_is_finite, matrices)):
            raise Unsupported(f"{name} holds NaN or infinity")
        return weight


class Refill(Shelf[Weight]):
    def put(self, name: str, matrices: Sequence[Matrix], pack: Pack[Weight]) -> Weight:
        return pack(self.held[name][1])


def _layout(matrices: Sequence[Matrix]) -> Hashable:
    """All that decides how a back end lays them out."""
    layout = []
    for matrix in matrices:
        orders = [
            it.order.numpy().tobytes() if isinstance(it, Quantized) and it.order is not None else b""
            for it in matrix.parts
        ]
        for part, order in zip(matrix.parts, orders, strict=True):
            layout.append((tuple(part.shape), matrix.format_of(part), bool(order), orders.index(order)))
    return tuple(layout)


def _is_finite(matrix: Matrix) -> bool:
    """As it would be packed: rounding to float16 may overflow."""
    step = max(1, SLICE_ELEMENTS // matrix.parts[0].shape[1])
    slices = (matrix.floats(part[first : first + step]) for part in matrix.parts for first in range(0, len(part), step))
    ends = (end for rows in slices for end in rows.aminmax())
    return all(end.isfinite() for end in ends) and (matrix.bias is None or bool(matrix.bias.isfinite().all()))
