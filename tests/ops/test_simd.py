"""The vector primitives against numpy."""

import numpy as np
import pytest
import torch

from trueodds.ops.cpu import simd
from trueodds.ops.cpu.elementary import exp, gelu, log, tanh
from trueodds.ops.cpu.jit import jit
from trueodds.ops.cpu.target import LANES


@jit
def exp_and_tanh(x, exps, tanhs):
    for at in range(0, x.size, LANES):
        values = simd.load_first(x, at, x.size - at, 0.0)
        simd.store_first(exps, at, x.size - at, exp(values))
        simd.store_first(tanhs, at, x.size - at, tanh(values))


def elementary(x):
    """(exp, tanh), after checking that nothing was written past the end."""
    out = np.full((2, len(x) + LANES), 7, np.float32)
    exp_and_tanh(np.asarray(x, np.float32), *out)
    assert (out[:, len(x) :] == 7).all()
    return out[:, : len(x)]


def test_exp_and_tanh_are_accurate():
    x = np.concatenate([np.linspace(-87, 88, 100_001), np.geomspace(1e-20, 1, 1000)]).astype(np.float32)
    exps, tanhs = elementary(x)
    np.testing.assert_allclose(exps, np.exp(x.astype(np.float64)), rtol=2**-22)
    np.testing.assert_allclose(tanhs, np.tanh(x.astype(np.float64)), rtol=2**-21)


@jit
def gelu_in_place(x):
    for at in range(0, x.size, LANES):
        simd.store_first(x, at, x.size - at, gelu(simd.load_first(x, at, x.size - at, 0.0)))


def test_gelu_is_accurate_at_any_size():
    x = torch.cat([torch.linspace(-8, 8, 100_001), torch.tensor([-3e38, -1e6, 1e6, 1e38, torch.nan])])
    gelu_in_place(found := x.numpy().copy())
    error = (torch.from_numpy(found) - torch.nn.functional.gelu(x.double())).abs()
    assert (error <= 3e-7 * x.abs())[:-1].all() and (found[-5:-3] == 0).all() and np.isnan(found[-1])


def test_exp_and_tanh_at_the_edges():
    exps, tanhs = elementary([0, -87.5, -np.inf, np.nan, np.inf])
    np.testing.assert_array_equal(exps[:4], [1, 0, 0, np.nan])
    np.testing.assert_array_equal(tanhs, [0, -1, -1, np.nan, 1])


@jit
def logs(x):
    for at in range(x.size):
        x[at] = log(x[at])


def test_log_is_accurate():
    x = np.concatenate([np.geomspace(1e-300, 1e300, 10_001), np.linspace(0.5, 2, 10_001), [1, 1 + 2**-52, 1 - 2**-53]])
    expected = np.log(x)
    logs(x)
    np.testing.assert_allclose(x, expected, rtol=2**-50)


@jit
def mixed(words, floats, out):
    word, value = simd.load(words, 0), simd.load(floats, 0)
    word ^= word >> 16
    simd.store(words, 0, word * 0x846CA68B + simd.bitcast(simd.lane_ids(), np.uint32))
    positive = simd.from_bits(simd.to_bits(value > 0))
    simd.store(out, 0, simd.select(~positive, -value, 2.0 / value) + simd.convert(word & 255, np.float32))
    wide = simd.convert(abs(value), np.float64) + simd.splat(1.0)
    return simd.reduce_sum(wide), simd.reduce_max(value), simd.reduce_min(simd.maximum(value, -0.25))


def test_operators_agree_with_numpy():
    random = np.random.default_rng(0)
    words, floats = random.integers(2**32, size=LANES, dtype=np.uint32), random.standard_normal(LANES, np.float32)
    shifted, out = words ^ (words >> 16), np.empty(LANES, np.float32)
    total, most, least = mixed(words, floats, out)
    np.testing.assert_array_equal(words, shifted * np.uint32(0x846CA68B) + np.arange(LANES, dtype=np.uint32))
    np.testing.assert_array_equal(out, np.where(floats > 0, 2 / floats, -floats) + (shifted & 255).astype(np.float32))
    assert total == pytest.approx(np.abs(floats).sum(dtype=np.float64) + LANES, rel=1e-14)
    assert (most, least) == (floats.max(), -0.25)
