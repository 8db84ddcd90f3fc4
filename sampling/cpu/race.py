"""Stage 8, the Gumbel-max draw. It takes logarithms only for the few tokens whose hash gives them a chance."""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from trueodds.ops.cpu.elementary import log
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.simd import Vector, bitcast, convert, fma, lane_ids, load, reduce_max, select, splat, to_bits
from trueodds.ops.cpu.target import LANES
from trueodds.sampling.cpu.row import BLOCK, Row, logit_of, within
from trueodds.sampling.noise import MULTIPLIER_1, MULTIPLIER_2

_MOST_NOISE = 23.0  # The least uniform, 2**-33, gives 22.9.
# noise <= -log(uniform), and a float's bits, read as an integer, are 2**23 * (127 + at most its log2).
_BOUND_SLOPE = -math.log(2) / 2**23
_BOUND_OFFSET = (127 + 24) * math.log(2) + 0.01  # The margin covers rounding.


@inline
def _mix(words: Vector) -> Vector:
    words = (words ^ (words >> 16)) * MULTIPLIER_1
    words = (words ^ (words >> 15)) * MULTIPLIER_2
    return words ^ (words >> 16)


@inline
def _noise(word: np.uint32) -> np.float32:
    uniform = min((np.float32(word) + np.float32(0.5)) * np.float32(2.0**-32), np.float32(1 - 2.0**-24))
    return np.float32(-log(-log(1 - np.float64(uniform))))  # The difference is exact in fp64.


@native
def race(row: Row, favourite: int, cut: int, key_low: int, key_high: int, position: int) -> int:
    """The token of `cut` that is highest with the noise of `sampling/noise.py`. `favourite` is the best without."""
    low, high = splat(np.uint32(key_low)), splat(np.uint32(key_high))
    inner = _mix(_mix(low ^ position) + high)
    outer = _mix(_mix(high + position) ^ low)
    peak, least = row.logits[favourite], logit_of(cut)
    winner, lead = favourite, _noise(reduce_max(_mix(_mix(inner ^ favourite) + outer)))
    for block in range(row.blocks):
        if row.peaks[block] < least or row.peaks[block] - peak + _MOST_NOISE < lead:
            continue
        for first in range(block * BLOCK, (block + 1) * BLOCK, LANES):
            logits = load(row.logits, first)
            words = _mix(_mix(bitcast(lane_ids() + first, np.uint32) ^ inner) + outer)
            leading = convert(bitcast(words >> 8, np.int32), np.float32)
            bound = fma(convert(bitcast(leading, np.int32), np.float32), _BOUND_SLOPE, _BOUND_OFFSET)
            rivals = to_bits((logits - peak + bound >= lead) & within(logits, first, cut))
            while rivals:
                lane = trailing_zeros(rivals)
                score = row.logits[first + lane] - peak + _noise(reduce_max(select(lane_ids() == lane, words, 0)))
                if score > lead or (score == lead and first + lane < winner):
                    winner, lead = first + lane, score
                rivals &= rivals - 1
    return winner
