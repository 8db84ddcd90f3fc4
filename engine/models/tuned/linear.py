"""A packed matrix that knows which of the checkpoint's projections it holds, so that an adapter can change it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from trueodds.ops.protocol import Weight


class Origin(NamedTuple):
    """Some rows of one projection."""

    module: str  # As in layers.0.self_attn.q_proj.
    shape: tuple[int, int]  # Its outputs and its inputs.
    rows: range


@dataclass(frozen=True, eq=False)
class Linear(Generic[Weight]):
    weight: Weight
    origins: Sequence[Origin]  # Of its rows, in order.
