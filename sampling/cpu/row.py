"""One row of logits in a thread's scratch memory, and the passes over it.

A token's *key* is an int64 that orders tokens by rising logit, then falling id, so no two are equal. A *cut* is a key,
and stands for the tokens whose keys reach it: every filter and every top-k list is a cut. The row keeps the highest
logit of each block of tokens, and a pass skips the blocks that lie below its cut.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueodds.ops.cpu.elementary import exp
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.simd import (
    Pointer,
    Vector,
    fma,
    from_bits,
    lane_ids,
    load,
    load_first,
    maximum,
    pointer,
    reduce_max,
    reduce_sum,
    select,
    splat,
    store,
    to_bits,
)
from trueodds.ops.cpu.target import CACHE_LINE, LANES, SUM_LANES

BLOCK = 64
BINS = 256
ID_BITS = 30
LAST_ID = (1 << ID_BITS) - 1
# The cuts at -inf and at the lowest finite logit.
EVERY_TOKEN, POSSIBLE = -0x7F800000 << ID_BITS, -0x7F7FFFFF << ID_BITS
NEVER = np.float32(-np.inf)


class Row(NamedTuple):
    blocks: int
    logits: Pointer  # fp32 [blocks * BLOCK], -inf past the vocabulary
    peaks: Pointer  # fp32 [blocks]
    # For selection.
    keys: Pointer  # int64 [blocks * BLOCK]
    weights: Pointer  # fp32 [blocks * BLOCK]
    bins: Pointer  # fp64 [BINS]


def scratch_for(threads: int, vocab_size: int) -> NDArray[np.uint8]:
    """[threads, bytes], each on cache lines of its own. Pages that selection never reaches stay untouched."""
    blocks = -(-vocab_size // BLOCK)
    size = -(-(16 * blocks * BLOCK + 8 * BINS + 4 * blocks) // CACHE_LINE) * CACHE_LINE
    memory = np.zeros(threads * size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][: threads * size].reshape(threads, size)


@inline
def row_at(address: int, vocab_size: int) -> Row:
    """Lays a row out over one thread's part of `scratch_for`."""
    blocks = -(-vocab_size // BLOCK)
    size = blocks * BLOCK
    return Row(
        blocks,
        pointer(address, np.float32),
        pointer(address + 16 * size + 8 * BINS, np.float32),
        pointer(address + 8 * size, np.int64),
        pointer(address + 4 * size, np.float32),
        pointer(address + 16 * size, np.float64),
    )


@inline
def key_of(logit: np.float32, token: int) -> int:
    bits = int(np.float32(logit).view(np.int32))
    # Sign and magnitude become two's complement, in which -0.0 equals 0.0.
    return (bits if bits >= 0 else -(bits & 0x7FFFFFFF)) << ID_BITS | LAST_ID - token


@inline
def logit_of(key: int) -> np.float32:
    ordered = key >> ID_BITS
    return np.int32(ordered if ordered >= 0 else -ordered | -0x80000000).view(np.float32)


@inline
def token_of(key: int) -> int:
    return LAST_ID - (key & LAST_ID)


@inline
def within(logits: Vector, first: int, cut: int) -> Vector:
    """The mask of those tokens from `first` on that `cut` holds."""
    least = logit_of(cut)
    return (logits > least) | ((logits == least) & (lane_ids() <= token_of(cut) - first))


@native
def fill(row: Row, source: Pointer, size: int, mask: int) -> bool:
    """Copies `size` logits in, under the bitmask at the address `mask` if not 0. False if any is NaN or +inf."""
    broken, words = 0, pointer(mask, np.int32)
    for first in range(0, row.blocks * BLOCK, LANES):
        logits = load_first(source, first, size - first, NEVER)
        broken |= to_bits(~(logits < np.inf))
        if mask and first < size:
            logits = select(from_bits(words[first >> 5] >> (first & 31)), logits, NEVER)
        store(row.logits, first, logits)
    return broken == 0


@native
def scale(row: Row, temperature: np.float32) -> int:
    """Divides by `temperature`, finds the blocks' peaks, and returns the best token."""
    best = 0
    for block in range(row.blocks):
        peaks = splat(NEVER)
        for offset in range(0, BLOCK, LANES):
            logits = load(row.logits, block * BLOCK + offset)
            if temperature != 1:
                logits = logits / temperature
                store(row.logits, block * BLOCK + offset, logits)
            peaks = maximum(peaks, logits)
        row.peaks[block] = reduce_max(peaks)
    peak = NEVER
    for block in range(row.blocks):
        if row.peaks[block] > peak:
            best, peak = block * BLOCK, row.peaks[block]
    while row.logits[best] < peak:
        best += 1
    return best


@native
def weigh(row: Row, peak: np.float32, cut: int) -> tuple[float, float]:
    """Over the cut, the sums of w = exp(logit - peak) and of w * log(w). Their order is fixed by the ids alone."""
    mass = moment = 0.0
    least = logit_of(cut)
    for block in range(row.blocks):
        if row.peaks[block] >= least:
            masses = moments = splat(np.float32(0))
            for lane in range(0, SUM_LANES, LANES):
                own_masses = own_moments = splat(np.float32(0))
                for offset in range(lane, BLOCK, SUM_LANES):
                    logits = load(row.logits, block * BLOCK + offset)
                    # exp is exactly 0 at -100, where -inf would make the moment NaN.
                    gaps = select(within(logits, block * BLOCK + offset, cut), maximum(logits - peak, -100.0), -100.0)
                    weights = exp(gaps)
                    own_masses, own_moments = own_masses + weights, fma(weights, gaps, own_moments)
                masses, moments = masses + own_masses, moments + own_moments
            mass, moment = mass + reduce_sum(masses), moment + reduce_sum(moments)
    return mass, moment


@native
def count(row: Row, cut: int) -> int:
    counts = splat(np.int32(0))
    least = logit_of(cut)
    for block in range(row.blocks):
        if row.peaks[block] >= least:
            for offset in range(0, BLOCK, LANES):
                first = block * BLOCK + offset
                counts = select(within(load(row.logits, first), first, cut), counts + 1, counts)
    return int(reduce_sum(counts))


@native
def mark(row: Row, cut: int, words: Pointer) -> None:
    """Sets the cut's tokens in a bitmask."""
    least = logit_of(cut)
    for block in range(row.blocks):
        if row.peaks[block] >= least:
            for first in range(block * BLOCK, (block + 1) * BLOCK, LANES):
                bits = to_bits(within(load(row.logits, first), first, cut))
                if bits != 0:  # None lies past the last word.
                    words[first >> 5] |= bits << (first & 31)
