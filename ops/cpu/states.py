"""One layer's recurrent states, and how compiled code finds a span's among them."""

from typing import NamedTuple

from torch import Tensor

from trueodds.ops.batch import Batch
from trueodds.ops.cpu.calls import Floats, Integers
from trueodds.ops.cpu.jit import inline


class States(NamedTuple):
    starts: Integers
    loads: Integers
    saves: Integers
    data: Floats
    slots: int
    floats: int


def state_fields(states: Tensor, floats: int, batch: Batch) -> States:
    if states.shape[1] != floats:
        raise ValueError(f"Expected states of {floats} floats, not {states.shape[1]}.")
    return States(batch.tokens.starts, batch.loads, batch.saves, states, len(states), floats)


@inline
def count_spans(states: States, tokens: int) -> int:
    """Or -1, if a slot is outside the states."""
    for token in range(tokens):
        if not (0 <= states.loads[token] < states.slots and 0 <= states.saves[token] < states.slots):
            return -1
    spans = 0
    while states.starts[spans] < tokens:
        spans += 1
    return spans
