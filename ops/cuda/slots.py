"""Recurrent states, in rows of a tensor [slots, floats]. NO_SLOT's row is neither read nor written.

A span may save over the slot that it loaded, so a kernel needs a barrier between its loads and its saves.
"""

import triton
import triton.language as tl

from trueodds.ops.paging import NO_SLOT

_NO_SLOT = tl.constexpr(NO_SLOT)


@triton.jit
def load_state(states: tl.tensor, slot: tl.tensor, at: tl.tensor, inside: tl.tensor, FLOATS: tl.constexpr) -> tl.tensor:
    return tl.load(states + slot.to(tl.int64) * FLOATS + at, mask=inside & (slot != _NO_SLOT), other=0.0)


@triton.jit
def save_state(
    states: tl.tensor, slot: tl.tensor, at: tl.tensor, inside: tl.tensor, state: tl.tensor, FLOATS: tl.constexpr
) -> None:
    tl.store(states + slot.to(tl.int64) * FLOATS + at, state, mask=inside & (slot != _NO_SLOT))
