"""What only the CPU kernels have: tiles of every shape, long contexts, threads, int8, and checks on their input."""

import psutil
import pytest
import torch

from tests.ops.rig import Network, Rig, assert_matches_reference, assert_same_bits
from trueodds.ops.batch import Span, make_batch
from trueodds.ops.cpu.kernels import CpuKernels
from trueodds.ops.cpu.tiles import MATMUL_ROWS
from trueodds.ops.protocol import Matrix

FORMATS = [(torch.bfloat16, None), (torch.float16, None), (torch.float32, None), (torch.bfloat16, "int8")]


@pytest.mark.parametrize(("dtype", "quantization"), FORMATS, ids=["bf16", "fp16", "fp32", "int8"])
def test_every_tile_gives_a_row_the_same_bits(dtype, quantization):
    rig = Rig(None)
    x = rig.host(250, 1000)  # More than one core's cache holds.
    for panels in range(1, 9):
        matrix = rig.matrix(16 * panels - 3, 1000, dtype)
        alone, team = CpuKernels(1), CpuKernels(3)
        whole = team.linear(x, team.pack(Matrix([matrix], quantization=quantization)))
        torch.testing.assert_close(whole, x @ matrix.float().T, rtol=0, atol=0.04 if quantization else 2e-5)
        weight = alone.pack(Matrix([matrix], quantization=quantization))
        for rows in range(1, 2 * MATMUL_ROWS + 2):
            assert_same_bits(alone.linear(x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_a_matrix_is_packed_in_many_slices(gated):
    def compute(rig):
        parts = [rig.matrix(333, 1500), rig.matrix(333, 1500)]
        weight = rig.kernels.pack(Matrix(parts, rig.host(666), activation="silu", gated=gated))
        return rig.kernels.linear(rig.floats(2, 1500), weight)

    assert_matches_reference(CpuKernels(2), compute)


def test_the_input_may_be_the_residual():
    def compute(rig):
        x = rig.floats(30, 500)
        return rig.kernels.linear(x, rig.kernels.pack(Matrix([rig.matrix(500, 500)])), residual=x)

    assert_matches_reference(CpuKernels(3), compute)


WINDOWS = pytest.mark.parametrize("window", [None, 5, 256, 300])


@WINDOWS
def test_a_context_of_several_segments_matches_the_reference(window):
    def compute(rig):
        return Network(rig.kernels, 1, 600, window=window).logits((0, 0, 600))

    assert_matches_reference(CpuKernels(2), compute)


@WINDOWS
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_long_context_has_the_same_bits_in_prefill_and_decode_on_any_threads(window, quantization):
    whole = Network(CpuKernels(3), 1, 600, quantization=quantization, window=window).logits((0, 0, 600))
    for step in 1, 7, 100:
        kernels = CpuKernels(1)
        network = Network(kernels, 1, 600, quantization=quantization, window=window)
        network.forward = kernels.capture(network.forward, step, network.block_table)
        pieces = [network.logits((0, start, min(step, 600 - start))) for start in range(0, 600, step)]
        assert_same_bits(torch.cat(pieces), whole)


def test_int8_keeps_each_weight_within_half_a_step_of_its_own_block():
    kernels, matrix = CpuKernels(1), Rig(None).host(40, 4, 32)
    matrix *= torch.tensor([1e-6, 1, 0, 1e4])[:, None]
    table = kernels.pack(Matrix([matrix.flatten(1)], quantization="int8"))
    stored = kernels.embed(torch.arange(40, dtype=torch.int32), table)
    assert ((stored.view_as(matrix) - matrix).abs() <= matrix.abs().amax(2, keepdim=True) / 250).all()
    assert torch.equal(kernels.linear(torch.eye(128), table).T, stored)


def test_each_matrix_has_a_format_of_its_own():
    kernels, ones = CpuKernels(1), torch.ones(64, 128)
    matrices = [Matrix([ones]), Matrix([ones.bfloat16()]), Matrix([ones], quantization="int8")]
    weights = list(map(kernels.pack, matrices))
    sizes = [kernels.packed_bytes(ones.numel(), matrix.format_of(matrix.parts[0])) for matrix in matrices]
    assert [weight.data.numel() for [(_, weight)] in weights] == sizes == [32768, 16384, 8704]
    with pytest.raises(ValueError, match="another shape, format or bias"):
        kernels.pack(matrices[0], into=weights[1])


def test_kv_pages_are_touched_only_when_used():
    kernels, process = CpuKernels(1), psutil.Process()
    rig = Rig(kernels)
    attention, qkv = rig.attention(4, 4, 64), rig.floats(16, 768)
    tokens = make_batch([0] * 16, [Span(0, 0, 16)], [0], rig.block_table(1, 16)).tokens
    kernels.store_kv(qkv, attention, kernels.allocate_kv([attention], 2), 0, tokens)  # Compiles.
    before = process.memory_info().rss
    pool = kernels.allocate_kv([attention] * 32, 1024)  # 1 GiB
    for layer in range(32):
        kernels.store_kv(qkv, attention, pool, layer, tokens)
    assert process.memory_info().rss - before < 16 * 2**20


def test_an_index_outside_its_table_is_an_error():
    kernels = CpuKernels(1)
    rig, network = Rig(kernels), Network(kernels, 1, 16)
    for ids in [5], [-1]:
        with pytest.raises(IndexError):
            kernels.embed(rig.integers(ids), kernels.pack(Matrix([rig.matrix(5, 8)])))
        with pytest.raises(IndexError):
            kernels.take(rig.floats(5, 8), rig.integers(ids))
    for span in Span(0, 16, 1), Span(2, 0, 1):
        with pytest.raises(IndexError):
            network.forward(make_batch([0], [span], [1], network.block_table))
    network.block_table[0, 0] = 99
    with pytest.raises(IndexError):
        network.logits((0, 0, 1))


def test_activations_of_the_wrong_kind_are_refused():
    kernels = CpuKernels(1)
    weight = kernels.pack(Matrix([torch.ones(4, 8)]))
    for x in torch.ones(2, 7), torch.ones(8, 2).T, torch.ones(2, 8, dtype=torch.float16):
        with pytest.raises(ValueError, match="not"):
            kernels.linear(x, weight)
    with pytest.raises(ValueError, match="norm of width 8"):
        kernels.linear(torch.ones(2, 8), weight, norm=Rig(kernels).norm(7))
    network = Network(kernels, 1, 16)
    with pytest.raises(ValueError, match="5 tokens"):
        kernels.capture(network.forward, 4, network.block_table)(network.batch((0, 0, 5)))
