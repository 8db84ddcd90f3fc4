"""Each token's own adapter, on every back end."""

import hashlib

import numpy as np
import pytest
import torch

from tests.ops.rig import Rig, assert_matches_reference, assert_same_bits
from trueodds.ops.batch import Span, make_batch
from trueodds.ops.cpu.kernels import CpuKernels
from trueodds.ops.protocol import Adapters, LowRank, Matrix, Norm

INPUTS, HEIGHT = 75, 37
SLOTS = [[0], [1], [2], [3], [0]]  # By row. The last is padding.
ROWS = [1] * 8 + [0, 2, 1, 3, 0, 0] + [2] * 7


def change(rig, ranks):
    """As for two stacked projections, each with ranks of its own."""
    return LowRank(rig.matrix(sum(ranks), INPUTS), torch.block_diag(*(rig.host(HEIGHT, it) / 4 for it in ranks)))


def adapted(rig, **options):
    """Slot 1 has held a higher rank, slot 2 changes only the second projection, and slot 3 changes nothing."""
    weight = rig.kernels.pack(Matrix([rig.matrix(HEIGHT, INPUTS) for _ in range(2)], rig.host(2 * HEIGHT), **options))
    bank = rig.kernels.allocate_bank(weight, 4, 40)
    for slot in (1, 2, 3):
        bank.fill(slot, LowRank(*(it * torch.nan for it in change(rig, [20, 20]))))
    for slot, ranks in enumerate(([18, 3], [0, 5], [0, 0]), start=1):
        bank.fill(slot, change(rig, ranks))
    return weight, bank


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_an_adapter_comes_between_the_norm_and_the_activation(kernels, gated):
    def compute(rig):
        weight, bank = adapted(rig, activation="silu", gated=gated)
        x, residual = rig.floats(len(ROWS), INPUTS) + 1, rig.floats(len(ROWS), HEIGHT * (2 - gated))
        adapters = Adapters(bank, rig.integers(ROWS), rig.integers(SLOTS))
        return rig.kernels.linear(x, weight, norm=rig.norm(INPUTS, not gated), residual=residual, adapters=adapters)

    assert_matches_reference(kernels, compute)


def test_an_adapter_is_a_change_to_the_matrix(kernels):
    rig = Rig(kernels)
    matrix, (down, up), x = rig.matrix(2 * HEIGHT, INPUTS), change(rig, [4, 4]), rig.floats(2, INPUTS)
    bank = kernels.allocate_bank(weight := kernels.pack(Matrix([matrix])), 2, 8)
    bank.fill(1, LowRank(down, up))
    found = kernels.linear(x, weight, adapters=Adapters(bank, rig.integers([1, 0]), rig.integers(SLOTS)))
    expected = torch.stack([(matrix + up @ down) @ x[0].cpu(), matrix @ x[1].cpu()])
    torch.testing.assert_close(found.cpu(), expected)


def assert_each_token_keeps_its_bits(kernels, **options):
    rig = Rig(kernels)
    (weight, bank), x, rows = adapted(rig, **options), rig.floats(len(ROWS), INPUTS), rig.integers(ROWS)
    crowd = kernels.linear(x, weight, adapters=Adapters(bank, rows, rig.integers(SLOTS)))
    for own in (slice(0, 1), slice(7, 8), slice(9, 11), slice(15, 21)):
        alone = kernels.linear(x[own], weight, adapters=Adapters(bank, rows[own], rig.integers(SLOTS)))
        assert_same_bits(alone, crowd[own])
    base, unchanged = kernels.linear(x, weight), (rows == 0) | (rows == 3)
    assert_same_bits(crowd[unchanged], base[unchanged])
    return (crowd - base)[~unchanged]


def test_a_token_has_the_same_bits_beside_any_adapters(kernels):
    if not kernels.batch_invariant:
        pytest.skip("This back end does not promise the same bits.")
    assert assert_each_token_keeps_its_bits(kernels).abs().amax(1).min() > 0.1


def test_an_adapter_is_as_exact_over_narrow_weights():
    exact = assert_each_token_keeps_its_bits(CpuKernels(1))
    narrow = assert_each_token_keeps_its_bits(CpuKernels(3, "int8"), quantization="int8")
    torch.testing.assert_close(narrow, exact)


def test_an_adapter_s_bits_are_those_of_every_other_processor():
    """The two projections meet inside a vector of either width."""
    source, kernels = np.random.RandomState(0), CpuKernels(1)

    def numbers(*shape):
        return torch.from_numpy(source.randint(-999, 999, shape) / 7777).float()

    bank = kernels.allocate_bank(weight := kernels.pack(Matrix([numbers(2 * HEIGHT, INPUTS)])), 2, 21)
    bank.fill(1, LowRank(numbers(21, INPUTS), torch.block_diag(numbers(HEIGHT, 18), numbers(HEIGHT, 3))))
    adapters = Adapters(bank, torch.ones(13, dtype=torch.int32), torch.tensor(SLOTS, dtype=torch.int32))
    found = kernels.linear(numbers(13, INPUTS), weight, norm=Norm(numbers(INPUTS), 1e-5), adapters=adapters)
    assert hashlib.sha256(found.numpy().tobytes()).hexdigest()[:12] == "ab6c12f51ca9"


def test_a_captured_pass_reads_each_batch_s_rows_and_what_is_filled_later(kernels):
    rig = Rig(kernels)
    (weight, bank), table = adapted(rig), kernels.pack(Matrix([rig.host(9, INPUTS)]))
    slots, blocks = rig.integers(SLOTS), rig.block_table(4, 16)

    def forward(batch):
        x = kernels.take(kernels.embed(batch.token_ids, table), batch.output_index)
        return kernels.linear(x, weight, adapters=Adapters(bank, batch.outputs.rows, slots))

    captured = kernels.capture(forward, 8, blocks)
    for rows in ([3, 1, 2], [0, 3]):
        bank.fill(3, change(rig, [2, 2]))
        batch = make_batch(rows, [Span(row, 0, 1) for row in rows], [1] * len(rows), blocks)
        torch.testing.assert_close(captured(batch).clone(), forward(batch))
