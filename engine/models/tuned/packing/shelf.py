"""Where a model's matrices are packed. It remembers each, so that new weights can take the same memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.ops.protocol import Matrix, Weight
from trueodds.ops.quantized import SLICE_ELEMENTS, Coding, Quantized, Rows, WeightFormat

Pack = Callable[[Weight | None], Weight]  # Into that weight, if it is given one.


class _Part(NamedTuple):
    """All that decides how a back end lays out a part of a matrix."""

    shape: tuple[int, ...]
    format: WeightFormat
    order: int | None  # If its inputs are reordered, the first part that has the same order.


@dataclass(frozen=True)
class Shelf(Generic[Weight]):
    held: dict[str, tuple[list[_Part], Weight]] = field(default_factory=dict)  # By name, each with its layout.

    def put(self, name: str, matrices: Sequence[Matrix], pack: Pack[Weight]) -> Weight:
        """`matrices` are one, or experts."""
        self.held[name] = _layout(matrices), (weight := pack(None))
        return weight


class Inspection(Shelf[Weight]):
    """Changes nothing. Raises Unsupported unless a `Refill` would succeed, with numbers that are finite."""

    def put(self, name: str, matrices: Sequence[Matrix], pack: Pack[Weight]) -> Weight:
        if name not in self.held:
            raise Unsupported(f"its {name} is not tied to its embedding, as the served one is")
        (layout, weight), new = self.held[name], _layout(matrices)
        if layout != new:
            raise Unsupported(
                f"{name} is stored as {_formats(new)}, and is served in another layout, as {_formats(layout)}"
            )
        if not all(map(_is_finite, matrices)):
            raise Unsupported(f"{name} holds NaN or infinity")
        return weight


class Refill(Shelf[Weight]):
    def put(self, name: str, matrices: Sequence[Matrix], pack: Pack[Weight]) -> Weight:
        return pack(self.held[name][1])


def _layout(matrices: Sequence[Matrix]) -> list[_Part]:
    layout = []
    for matrix in matrices:
        orders = [_order(part) for part in matrix.parts]
        for part, order in zip(matrix.parts, orders, strict=True):
            layout.append(_Part(tuple(part.shape), matrix.format_of(part), orders.index(order) if order else None))
    return layout


def _order(part: Rows) -> bytes:
    return part.order.numpy().tobytes() if isinstance(part, Quantized) and part.order is not None else b""


def _formats(layout: list[_Part]) -> str:
    names = (f"{it.format.bits}-bit codes" if isinstance(it.format, Coding) else str(it.format) for it in layout)
    return " and ".join(dict.fromkeys(names))


def _is_finite(matrix: Matrix) -> bool:
    """As it would be packed: rounding to float16 may overflow."""
    step = max(1, SLICE_ELEMENTS // matrix.parts[0].shape[1])
    slices = (matrix.floats(part[first : first + step]) for part in matrix.parts for first in range(0, len(part), step))
    ends = (end for rows in slices for end in rows.aminmax())
    return all(end.isfinite() for end in ends) and (matrix.bias is None or bool(matrix.bias.isfinite().all()))
