"""Stage 7 and the top-k list as cuts, found by radix selection: linear in time whatever the logits are."""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from trueodds.ops.cpu.elementary import exp, log
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.simd import Pointer, load, store, to_bits
from trueodds.ops.cpu.target import LANES
from trueodds.sampling.cpu.row import (
    BINS,
    BLOCK,
    ID_BITS,
    LAST_ID,
    POSSIBLE,
    Row,
    key_of,
    logit_of,
    token_of,
    weigh,
    within,
)

_BIN_BITS = BINS.bit_length() - 1


@inline
def min_p_cut(peak: np.float32, min_p: float) -> int:
    gap = np.float32(log(np.float64(min_p)))
    least = peak + gap
    # Beside a large peak the sum may round down, past the bound.
    return max(POSSIBLE, key_of(least, LAST_ID) + (1 << ID_BITS if least - peak < gap else 0))


@native
def top_k_cut(row: Row, cut: int, k: int) -> int:
    """The best `k` tokens of `cut`, or all of it."""
    size = 0
    for block in range(row.blocks):
        # No higher than the key of the block's best token: so k blocks prove that k tokens reach the k-th of these.
        row.keys[size] = key = key_of(row.peaks[block], (block + 1) * BLOCK - 1)
        size += key >= cut
    if size > k:
        cut = select_key(row, size, False, float(k))
    size = gather(row, cut)
    return select_key(row, size, False, float(k)) if size > k else cut


@inline
def top_p_cut(row: Row, peak: np.float32, cut: int, top_p: np.float32) -> int:
    """The shortest run from the top of `cut` that has `top_p` of its mass."""
    target = top_p * np.float32(weigh(row, peak, cut)[0])
    # Most tokens lie far below the few that count, so reach down only until the mass is there.
    reach = np.float32(5)
    nearer = key_of(peak - reach, LAST_ID)
    while nearer > cut and np.float32(weigh(row, peak, nearer)[0]) < target:
        reach *= np.float32(1.5)
        nearer = key_of(peak - reach, LAST_ID)
    size = gather(row, max(cut, nearer))
    for first in range(0, size, LANES):
        store(row.weights, first, exp(load(row.weights, first) - peak))
    return select_key(row, size, True, float(target))


@native
def gather(row: Row, cut: int) -> int:
    """Lists the keys of the cut in `row.keys` and their logits in `row.weights`, by id. Returns how many."""
    size = 0
    least = logit_of(cut)
    for block in range(row.blocks):
        if row.peaks[block] >= least:
            found = 0
            for offset in range(0, BLOCK, LANES):
                first = block * BLOCK + offset
                found |= to_bits(within(load(row.logits, first), first, cut)) << offset
            while found:
                token = block * BLOCK + trailing_zeros(found)
                row.keys[size], row.weights[size] = key_of(row.logits[token], token), row.logits[token]
                size += 1
                found &= found - 1
    return size


@native
def select_key(row: Row, size: int, weighted: bool, target: float) -> int:
    """Of the first `size` keys, the highest at which the weight from the top reaches `target`, or else the lowest.

    Each key weighs 1 unless `weighted`. The keys and weights are used up.
    """
    keys, weights, bins = row.keys, row.weights, row.bins
    above = 0.0
    while size > 1:
        low = high = keys[0]
        for index in range(size):
            low, high = min(low, keys[index]), max(high, keys[index])
        shift = max(64 - leading_zeros(high - low) - _BIN_BITS, 0)
        chosen = (high - low) >> shift
        for index in range(chosen + 1):
            bins[index] = 0.0
        for index in range(size):
            bins[(keys[index] - low) >> shift] += weights[index] if weighted else 1.0
        while chosen > 0 and above + bins[chosen] < target:
            above += bins[chosen]
            chosen -= 1
        left = 0
        for index in range(size):
            keys[left] = key = keys[index]
            weights[left] = weights[index]
            left += (key - low) >> shift == chosen
        size = left
    return int(keys[0])


@inline
def list_best(row: Row, cut: int, k: int, token_ids: Pointer) -> int:
    """Writes the best `k` tokens of `cut`, best first, and returns how many there were."""
    size = gather(row, top_k_cut(row, cut, k)) if k > 0 else 0
    # A Shell sort of those alone: Numba takes seconds to compile numpy's.
    keys, gap = row.keys, size
    while gap > 1:
        gap = max(gap * 4 // 9, 1)
        for index in range(gap, size):
            key, place = keys[index], index
            while place >= gap and keys[place - gap] < key:
                keys[place] = keys[place - gap]
                place -= gap
            keys[place] = key
    for index in range(size):
        token_ids[index] = token_of(keys[index])
    return size
