"""What the scheduler and the kernels agree on: the size of a KV block, and where a recurrent state is kept."""

from collections.abc import Mapping
from typing import NamedTuple

BLOCK_SIZE = 16
NO_SLOT = 0  # To load it gives the empty state, and to save to it does nothing.


class StateSlots(NamedTuple):
    """The recurrent state of one span of a step. A slot that it saves to is no other span's, to load or to save."""

    load: int  # The state before its first token.
    saves: Mapping[int, int]  # By position: a slot of its own for the state after that token. One may be `load`.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
