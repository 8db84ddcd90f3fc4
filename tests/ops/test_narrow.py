"""Products that round their factors, in every format whether or not this processor would choose it."""

import numpy as np
import pytest
import torch

from tests.ops.rig import Network, Rig, assert_same_bits
from trueodds.ops.cpu import kernels as module
from trueodds.ops.cpu.formats import FORMATS, Narrow
from trueodds.ops.cpu.kernels import CpuKernels
from trueodds.ops.cpu.tiles import MATMUL_ROWS
from trueodds.ops.protocol import Matrix

NARROW = {layout.product.numbers: layout for layout in FORMATS if isinstance(layout, Narrow)}
ERRORS = {"bf16": 4e-3, "int16": 3e-4, "int8": 1.5e-2}  # Of a result's typical size.


@pytest.fixture(params=NARROW)
def numbers(request, monkeypatch):
    monkeypatch.setattr(module, "choose_layout", lambda dtype, arithmetic: NARROW[request.param])
    return request.param


def test_every_tile_is_near_the_truth_and_gives_a_row_the_same_bits(numbers):
    rig, alone, team = Rig(None), CpuKernels(1), CpuKernels(3)
    x = rig.host(250, 1000)
    for panels in 1, 2, 3, 8:
        matrix = rig.matrix(16 * panels - 3, 1000)
        whole = team.linear(x, team.pack(Matrix([matrix])))
        assert 0 < (whole - x @ matrix.T).std() < ERRORS[numbers]
        weight = alone.pack(Matrix([matrix]))
        for rows in range(1, 2 * MATMUL_ROWS + 2):
            assert_same_bits(alone.linear(x[-rows:], weight), whole[-rows:])


def worst_blocks():
    """Each also as what the rotation turns into it: level blocks, and blocks that lie all in a few places."""
    places = [range(64), [0], [0, 1], [0, 1, 2, 3], [0, 1, 4, 5], [0, 1, 4, 5, 8, 9, 12, 13], range(16), range(48, 64)]
    plain = torch.stack([torch.zeros(64).index_fill(0, torch.tensor(list(own)), 1) for own in places])
    hadamard = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(64)] for row in range(64)])
    signs = torch.tensor([-1.0 if 0x9E3779B97F4A7C15 >> lane & 1 else 1.0 for lane in range(64)])
    blocks = torch.cat([plain, plain @ hadamard * signs / 8])
    return torch.cat([blocks, -blocks])


def test_no_integer_sum_overflows(numbers):
    kernels, blocks = CpuKernels(1), worst_blocks()
    lengths = blocks.norm(dim=1)
    error = kernels.linear(blocks, kernels.pack(Matrix([blocks]))) - blocks @ blocks.T
    assert (error.abs() / lengths.outer(lengths)).max() < 2 * ERRORS[numbers]


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_the_error_is_relative_to_a_row_s_size(numbers, size):
    rig, kernels = Rig(None), CpuKernels(1)
    x, matrix = rig.host(4, 128), rig.matrix(50, 128)
    assert (kernels.linear(x * size, kernels.pack(Matrix([matrix]))) / size - x @ matrix.T).std() < ERRORS[numbers]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(numbers, value):
    rig, kernels = Rig(None), CpuKernels(1)
    x, weight = rig.host(3, 100), kernels.pack(Matrix([rig.matrix(40, 100)]))
    x[0] = 0
    before = kernels.linear(x, weight)
    x[1, 70] = value
    after = kernels.linear(x, weight)
    assert not after[1].isfinite().any()
    assert not before[0].any()
    assert_same_bits(after[::2], before[::2])


def test_an_embedding_is_read_back(numbers):
    kernels, table = CpuKernels(1), Rig(None).host(45, 100)
    read = kernels.embed(torch.arange(45, dtype=torch.int32), kernels.pack(Matrix([table])))
    assert (read - table).std() < ERRORS[numbers]


@pytest.mark.parametrize("window", [None, 300])
def test_float16_kv_is_near_float32_with_the_same_bits_in_prefill_and_decode(window):
    def network(threads, kv_dtype):
        return Network(CpuKernels(threads, kv_dtype=kv_dtype), 1, 600, window=window)

    whole, stepped = network(3, torch.float16).logits((0, 0, 600)), network(1, torch.float16)
    assert 0 < (whole - network(2, torch.float32).logits((0, 0, 600))).std() < 1e-3 * whole.std()
    assert_same_bits(torch.cat([stepped.logits((0, start, 5)) for start in range(0, 600, 5)]), whole)
