"""Quantized weights on the CPU, against the gguf package's decoding of the same bytes."""

import hashlib
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from tests.ggml import TYPES, random_matrix
from tests.ops.rig import Rig, assert_same_bits
from trueodds.engine.checkpoint.gguf.blocks import BLOCK_TYPES
from trueodds.ops.cpu.kernels import CpuKernels
from trueodds.ops.cpu.tiles import MATMUL_ROWS
from trueodds.ops.protocol import Experts, Matrix, Norm
from trueodds.ops.quantized import Coding, Factor, Quantized, columns
from trueodds.ops.reference import ReferenceKernels

ERRORS = {"fp32": 1e-6, "int8": 1e-2}  # Of a result's typical size.
each_arithmetic = pytest.mark.parametrize("arithmetic", ERRORS)
RECORDED = {
    "Q8_0": "de56178cb3a1",
    "Q4_K": "5359c51c5d74",
    "Q5_1": "0edce64e6210",
    "Q6_K": "745ff8112004",
    "IQ4_NL": "24d338e5d5cb",
}


def assert_near(result, wanted, arithmetic):
    assert (result - wanted).std() < ERRORS[arithmetic] * wanted.std()


def ids(count):
    return torch.arange(count, dtype=torch.int32)


@each_arithmetic
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_type_keeps_its_weights_and_its_width_and_a_row_its_bits(kind, arithmetic):
    (quantized, floats), x = random_matrix(kind, 128, 512), Rig(None).host(2 * MATMUL_ROWS + 3, 512)
    alone, team = CpuKernels(1, arithmetic), CpuKernels(3, arithmetic)
    weight = alone.pack(Matrix([quantized]))
    assert torch.equal(quantized.floats(), floats)
    assert torch.equal(alone.embed(ids(128), weight), floats)
    block, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    held = weight[0].weight.data.numel()
    assert held == alone.packed_bytes(floats.numel(), quantized.coding)
    assert held / (floats.numel() // block * size) < (1.2 if kind == "Q2_K" else 1.08)
    whole = team.linear(x, team.pack(Matrix([quantized])))
    assert_near(whole, x @ floats.T, arithmetic)
    for rows in range(1, MATMUL_ROWS + 3):
        assert_same_bits(alone.linear(x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("kind", RECORDED)
def test_bits_are_those_of_every_other_processor(kind):
    x, digest = torch.from_numpy(np.random.RandomState(0).randint(-999, 999, (9, 256)) / 77).float(), hashlib.sha256()
    for arithmetic in ERRORS:
        kernels = CpuKernels(1, arithmetic)
        digest.update(kernels.linear(x, kernels.pack(Matrix([random_matrix(kind, 40, 256)[0]]))).numpy().tobytes())
    assert digest.hexdigest()[:12] == RECORDED[kind]


def plain(coding, codes, *factors, order=None):
    return Quantized(coding, tuple(codes.shape), (codes, *factors), lambda *stored: stored, order)


@pytest.mark.parametrize("bits", range(1, 9))
def test_no_integer_sum_overflows(bits):
    """Activations that round exactly, whatever room is left for 16-bit sums, beside the largest codes."""
    kernels, coding = CpuKernels(1, "int8"), Coding(bits, (Factor(torch.float32, 32),))
    codes = torch.full((16, 64), 2**bits - 1, dtype=torch.uint8)
    codes[1, ::2] = 0
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [1.0, 0.0]]).repeat(1, 32)
    result = kernels.linear(x, kernels.pack(Matrix([plain(coding, codes, torch.ones(16, 2))])))
    torch.testing.assert_close(result, x @ codes.float().T, rtol=0.02, atol=0)


@each_arithmetic
def test_bytes_with_offsets_are_read_back(arithmetic):
    kernels, block = CpuKernels(1, arithmetic), (Factor(torch.float32, 32),)
    codes, x = torch.arange(256, dtype=torch.uint8).view(4, 64), Rig(None).host(50, 64)
    weight = kernels.pack(Matrix([plain(Coding(8, block, block), codes, torch.full((4, 2), 0.5), -torch.ones(4, 2))]))
    assert torch.equal(kernels.embed(ids(4), weight), codes / 2 - 1)
    assert_near(kernels.linear(x, weight), x @ (codes / 2 - 1).T, arithmetic)


def test_every_fp8_number_is_read():
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8).repeat(3, 1)
    scales, kernels = torch.tensor([[1.0], [3e-7], [1e9]]).repeat(1, 2), CpuKernels(1, "int8")
    weight = kernels.pack(Matrix([plain(Coding(8, (Factor(torch.float32, 128),), fp8=True), codes, scales)]))
    assert torch.equal(kernels.embed(ids(3), weight), codes.view(torch.float8_e4m3fn).float() * scales[:, :1])


def shuffled(kind, rows, inputs, seed=0):
    """With its columns out of order."""
    (quantized, floats), order = (
        random_matrix(kind, rows, inputs, seed),
        np.random.RandomState(seed).permutation(inputs),
    )
    return replace(quantized, order=torch.from_numpy(order)), floats[:, order.argsort()]


@each_arithmetic
def test_parts_may_differ_in_type_and_in_order_and_fill_no_whole_panel(arithmetic, caplog):
    rig, kernels = Rig(None), CpuKernels(2, arithmetic)
    floats = rig.matrix(5, 96)
    pairs = [random_matrix("Q4_0", 21, 96), random_matrix("Q4_0", 9, 96, 1), random_matrix("Q8_0", 7, 96)]
    pairs += [(floats, floats), shuffled("Q4_1", 19, 96), shuffled("Q4_1", 3, 96, 1)]
    matrix, wide = (Matrix(parts, rig.host(64).sin(), "silu") for parts in zip(*pairs, strict=True))
    wide, reference = replace(wide, bias=matrix.bias), ReferenceKernels(torch.device("cpu"))
    x, residual, norm = rig.host(11, 96), rig.host(11, 64), Norm(rig.host(96), 1e-5, rig.host(96), centered=True)
    wanted = reference.linear(x, reference.pack(wide), norm=norm, residual=residual.clone())
    assert_near(kernels.linear(x, kernels.pack(matrix), norm=norm, residual=residual), wanted, arithmetic)
    assert torch.equal(reference.pack(matrix).matrix, reference.pack(wide).matrix)
    assert torch.equal(kernels.embed(ids(19), kernels.pack(Matrix(matrix.parts[4:5]))), wide.parts[4])
    assert not caplog.messages


@each_arithmetic
@pytest.mark.parametrize(
    ("up_kind", "shift"), [("Q4_1", 0), ("Q8_0", 0), ("Q4_1", 9)], ids=["alike", "types", "orders"]
)
def test_experts_each_have_an_order_of_their_own(arithmetic, up_kind, shift, caplog):
    rig, results = Rig(None), []
    x, router = rig.host(30, 64), Matrix([rig.matrix(4, 64)])
    ups = [(shuffled("Q4_1", 32, 64, seed), shuffled(up_kind, 32, 64, seed + shift)) for seed in range(4)]
    downs = [(shuffled if seed else random_matrix)("Q5_0", 64, 32, seed) for seed in range(4)]
    for side, kernels in enumerate([CpuKernels(2, arithmetic), CpuKernels(1)]):
        up = kernels.pack_experts([Matrix([it[side] for it in pair], None, "silu", True) for pair in ups])
        down = kernels.pack_experts([Matrix([pair[side]]) for pair in downs])
        results.append(kernels.mix_experts(x, x, Experts(CpuKernels(1).pack(router), up, down, 2)))
    assert (results[0] - results[1]).std() < 2 * ERRORS[arithmetic] * results[1].std()
    assert ("widened to float32" in caplog.text) == bool(shift)


@each_arithmetic
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(arithmetic):
    kernels, x = CpuKernels(1, arithmetic), Rig(None).host(3, 256)
    weight, x[0] = kernels.pack(Matrix([random_matrix("Q4_K", 40, 256)[0]])), 0
    before, x[1, 70] = kernels.linear(x, weight), torch.nan
    after = kernels.linear(x, weight)
    assert not (after[1].isfinite().any() or before[0].any())
    assert_same_bits(after[::2], before[::2])


@pytest.mark.parametrize(("first", "end", "stays"), [(256, 768, True), (0, 256, True), (128, 256, False)])
def test_columns_stay_quantized_if_they_are_whole_blocks(first, end, stays):
    quantized, floats = random_matrix("Q6_K", 5, 768)
    cut = columns(quantized, first, end)
    assert isinstance(cut, Quantized) == stays
    assert torch.equal(cut.floats() if stays else cut, floats[:, first:end])


def test_int4_keeps_each_weight_within_a_step_of_its_own_block():
    kernels, matrix = CpuKernels(1), Rig(None).host(40, 4, 32)
    matrix *= torch.tensor([1e-6, 1, 0, 1e4])[:, None]
    table = kernels.pack(Matrix([matrix.flatten(1)], quantization="int4"))
    stored = kernels.embed(ids(40), table).view_as(matrix)
    assert ((stored - matrix).abs() <= (matrix.amax(2, keepdim=True) - matrix.amin(2, keepdim=True)) / 14).all()
