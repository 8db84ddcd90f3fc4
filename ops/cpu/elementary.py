"""Elementary functions of our own: a C library's last bits differ between processors."""

import numpy as np

from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.simd import Vector, bitcast, fma, maximum, minimum, select

# Adding this rounds to an integer, which is left in the low bits together with fp32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127
_LN2, _LOG2_E = 0.6931471805599453, 1.4426950408889634
_LN2_HIGH = float(np.float32(_LN2))
_LN2_LOW = _LN2 - _LN2_HIGH
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# e**r = 1 + r + r**2 * P(r) on |r| <= ln(2) / 2, where P interpolates at Chebyshev's nodes.
_P0, _P1, _P2, _P3, _P4 = 0.5, 0.16666578, 0.041666556, 0.008363173, 0.0013926176
# The normal distribution's integral from 0 to x is x * N(x**2) / D(x**2): a minimax fit, up to where it rounds to 1/2.
_NORMAL_END = 5.5
_N0, _N1, _N2, _N3, _N4, _N5 = 0.39894223, 0.033852786, 0.0046772696, 0.00016882716, 6.3521325e-06, 2.2749324e-08
_D1, _D2, _D3, _D4, _D5 = 0.25152227, 0.028645953, 0.0018844532, 7.3648e-05, 1.1975038e-06


@inline
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(2**n, f) such that e**x = 2**n * (1 + f), for x in [-88, 88]."""
    rounded = fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    tail = fma(fma(fma(fma(r, _P4, _P3), r, _P2), r, _P1), r, _P0)
    return bitcast(bitcast(rounded, np.int32) << 23, np.float32), fma(r * r, tail, r)


@inline
def exp(x: Vector) -> Vector:
    """Within 2 ulp on [-87, 88]. Exactly 1 at 0, exactly 0 below -87, e**88 above 88, and NaN for NaN."""
    power, fraction = _split_exp(minimum(88.0, maximum(-87.0, x)))
    return select(x < -87.0, 0.0, fma(power, fraction, power))


@inline
def tanh(x: Vector) -> Vector:
    """Accurate near 0 too, where a soft cap multiplies the error."""
    power, fraction = _split_exp(minimum(40.0, maximum(-40.0, x + x)))
    less_one = fma(power, fraction, power - 1.0)
    return less_one / (less_one + 2.0)


@inline
def silu(x: Vector) -> Vector:
    return x / (exp(-x) + 1.0)


@inline
def gelu(x: Vector) -> Vector:
    """x times the normal distribution's function, which is within 2e-7."""
    near = minimum(_NORMAL_END, x)
    square = near * near
    above = fma(fma(fma(fma(fma(square, _N5, _N4), square, _N3), square, _N2), square, _N1), square, _N0)
    below = fma(fma(fma(fma(fma(square, _D5, _D4), square, _D3), square, _D2), square, _D1), square, 1.0)
    return select(x < -_NORMAL_END, 0.0, x * fma(near, above / below, 0.5))


@native
def log(x: float) -> float:
    """Of one positive, normal fp64, within 3 ulp. With x = m * 2**n and s = (m - 1) / (m + 1), log m is 2 atanh s."""
    bits = np.float64(x).view(np.int64)
    n = (bits - _SQRT_HALF_BITS) >> 52
    m = np.int64(bits - (n << 52)).view(np.float64)
    s, series = (m - 1) / (m + 1), 0.0
    for odd in range(21, 0, -2):
        series = series * (s * s) + 2 / odd
    return float(n * _LN2 + s * series)
