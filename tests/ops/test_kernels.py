"""Every back end against the reference, at sizes that fill no whole vector, panel or block."""

import pytest
import torch

from tests.ops.rig import Network, Rig, assert_matches_reference
from trueodds.ops.batch import Span, make_batch
from trueodds.ops.protocol import Matrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear_reads_stacked_parts_of_any_strides(kernels, dtype):
    def compute(rig):
        parts = [rig.matrix(37, 75, dtype), rig.matrix(75, 50, dtype).T, rig.matrix(6, 75, dtype)[::2]]
        return rig.kernels.linear(rig.floats(15, 75), rig.kernels.pack(Matrix(parts)))

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_linear_fuses_norm_bias_activation_and_residual(kernels, activation, gated):
    def compute(rig):
        parts = [rig.matrix(53, 44) * 3 for _ in range(1 + gated)]
        weight = rig.kernels.pack(Matrix(parts, rig.host(53 * len(parts)), activation=activation, gated=gated))
        norm = rig.norm(44, centered=not gated)
        return rig.kernels.linear(rig.floats(3, 44) + 1, weight, norm=norm, residual=rig.floats(3, 53))

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize("soft_cap", [None, 1.5])
def test_logits(kernels, soft_cap):
    def compute(rig):
        return rig.kernels.logits(rig.floats(2, 32), rig.kernels.pack(Matrix([rig.matrix(301, 32)])), soft_cap=soft_cap)

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed_and_take(kernels, dtype):
    def compute(rig):
        table, ids = rig.kernels.pack(Matrix([rig.matrix(71, 45, dtype)])), rig.integers([70, 0, 17, 32, 17])
        added = rig.kernels.embed(ids, table, scale=1.5, residual=rig.floats(5, 45))
        return [rig.kernels.embed(ids, table), rig.kernels.take(added, rig.integers([4, 1, 2]))]

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
def test_norm(kernels, centered):
    def compute(rig):
        x, norm = rig.floats(3, 77) + 2, rig.norm(77, centered)
        return [rig.kernels.norm(x, norm), rig.kernels.norm(x, norm, residual=rig.floats(3, 77)), x]

    assert_matches_reference(kernels, compute)


def attend(rig, attention, pool, table, *spans, scale=1.0):
    """Stores fresh tokens in the second layer, and attends from them."""
    spans = [Span(*span) for span in spans]
    count = sum(span.length for span in spans)
    tokens = make_batch([0] * count, spans, [0] * len(spans), table).tokens
    qkv = rig.floats(count, (attention.heads + 2 * attention.kv_heads) * attention.head_dim) * scale
    return rig.kernels.attend(rig.kernels.store_kv(qkv, attention, pool, 1, tokens), attention, pool, 1, tokens)


def paged(rig, attention, rows, length):
    table = rig.block_table(rows, length)
    return attention, rig.kernels.allocate_kv([rig.attention(2, 1, 8), attention], table.numel()), table


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ((9, 3, 64), {}),
        ((2, 2, 80), {"rotated": 20}),
        ((7, 1, 24), {"rotated": 0, "window": 21}),
        ((4, 2, 16), {"soft_cap": 2.0, "normed": True}),
    ],
    ids=["grouped", "partly rotated", "window", "cap and norms"],
)
def test_attention_in_prefill_and_decode(kernels, shape, fields):
    def compute(rig):
        cache = paged(rig, rig.attention(*shape, **fields), 2, 48)
        return [attend(rig, *cache, (0, 0, 35), (1, 0, 3)), attend(rig, *cache, (1, 3, 5), (0, 35, 1))]

    assert_matches_reference(kernels, compute)


def test_what_another_sequence_left_in_a_block_reaches_no_result(kernels):
    def compute(rig):
        cache = paged(rig, rig.attention(4, 2, 16), 1, 32)
        attend(rig, *cache, (0, 0, 32), scale=torch.nan)
        return [attend(rig, *cache, (0, 0, 18)), attend(rig, *cache, (0, 18, 1))]

    assert_matches_reference(kernels, compute)


def test_copied_blocks_carry_a_sequence_on(kernels):
    def compute(rig):
        attention, pool, table = cache = paged(rig, rig.attention(4, 2, 16), 2, 32)
        attend(rig, *cache, (0, 0, 20))
        pool.copy_blocks(list(zip(*table[:2].tolist(), strict=True)))
        return attend(rig, attention, pool, table, (1, 20, 2))

    assert_matches_reference(kernels, compute)


def test_a_captured_pass_serves_batches_of_every_size(kernels):
    def compute(rig):
        network = Network(rig.kernels, 2, 48)
        forward = rig.kernels.capture(network.forward, 40, network.block_table)
        batches = [
            network.batch((0, 0, 7), outputs=[0]),
            network.batch((0, 7, 30), (1, 0, 10), outputs=[2, 10]),
            network.batch((1, 10, 1)),
        ]
        return [forward(batch).clone() for batch in batches]

    assert_matches_reference(kernels, compute)


def test_there_may_be_no_tokens(kernels):
    rig = Rig(kernels)
    weight = kernels.pack(Matrix([rig.matrix(9, 20)]))
    assert kernels.linear(rig.floats(0, 20), weight, norm=rig.norm(20)).shape == (0, 9)
    assert kernels.logits(rig.floats(0, 20), weight).shape == (0, 9)
    assert kernels.embed(rig.integers([]), weight).shape == (0, 20)


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_a_captured_forward_reads_what_is_packed_into_its_weight(kernels, gated):
    rig = Rig(kernels)
    old, new = (Matrix([rig.matrix(24, 40), rig.matrix(24, 40)], rig.host(48), "silu", gated) for _ in range(2))
    table, weight, blocks = kernels.pack(Matrix([rig.host(9, 40)])), kernels.pack(old), rig.block_table(2, 16)

    def forward(batch, weight=weight):
        return kernels.take(kernels.linear(kernels.embed(batch.token_ids, table), weight), batch.output_index)

    captured, batch = kernels.capture(forward, 4, blocks), make_batch([7], [Span(0, 0, 1)], [1], blocks)
    before = captured(batch).clone()
    kernels.pack(new, into=weight)
    assert torch.equal(captured(batch), forward(batch, kernels.pack(new)))
    assert not torch.equal(captured(batch), before)
    with pytest.raises(ValueError, match="bias"):
        kernels.pack(Matrix(new.parts, None, "silu", gated), into=weight)
