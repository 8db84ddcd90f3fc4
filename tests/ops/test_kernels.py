"""Every back end against the reference, at sizes that fill no whole vector, panel or block."""

from dataclasses import replace

import pytest
import torch

from tests.ops.rig import Network, Rig, assert_matches_reference
from trueodds.ops.batch import Span, make_batch
from trueodds.ops.paging import StateSlots
from trueodds.ops.protocol import ClampedSwiglu, Experts, Matrix

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear_reads_stacked_parts_of_any_strides(kernels, dtype):
    def compute(rig):
        parts = [rig.matrix(37, 75, dtype), rig.matrix(75, 50, dtype).T, rig.matrix(6, 75, dtype)[::2]]
        return rig.kernels.linear(rig.floats(15, 75), rig.kernels.pack(Matrix(parts)))

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "sigmoid", "tanh", None])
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
    qkv = rig.floats(count, attention.qkv_width) * scale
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
        ((4, 2, 16), {"sinks": True, "window": 9}),
    ],
    ids=["grouped", "partly rotated", "window", "cap and norms", "sinks"],
)
def test_attention_in_prefill_and_decode(kernels, shape, fields):
    def compute(rig):
        cache = paged(rig, rig.attention(*shape, **fields), 2, 48)
        return [attend(rig, *cache, (0, 0, 35), (1, 0, 3)), attend(rig, *cache, (1, 3, 5), (0, 35, 1))]

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize(("heads", "head_dim"), [(2, 32), (3, 26)])
def test_attention_both_ways_sees_all_of_its_span_and_no_other(kernels, heads, head_dim):
    def compute(rig):
        qkv = rig.floats(321, 3 * heads * head_dim) * 2
        qkv[50:59] = torch.nan
        out = rig.kernels.attend_both_ways(qkv, heads, 0.2, rig.whole_spans(50, 9, 261, 1))
        return [
            out[:50],
            out[59:],
            out[50:59].isnan(),
            rig.kernels.attend_both_ways(qkv[:0], heads, 1.0, rig.whole_spans()),
        ]

    assert_matches_reference(kernels, compute)


def test_what_another_sequence_left_in_a_block_reaches_no_result(kernels):
    def compute(rig):
        cache = paged(rig, rig.attention(4, 2, 16), 1, 32)
        attend(rig, *cache, (0, 0, 32), scale=torch.nan)
        return [attend(rig, *cache, (0, 0, 18)), attend(rig, *cache, (0, 18, 1))]

    assert_matches_reference(kernels, compute)


def test_a_layer_reads_the_kv_of_another_and_stores_none(kernels):
    def compute(rig):
        attention, *rest = paged(rig, rig.attention(4, 2, 16, normed=True), 2, 32)
        sharing, spans = replace(attention, shares_kv=True, k_norm=None, v_norm=None), [(0, 0, 20), (1, 0, 3)]
        attend(rig, attention, *rest, *spans)
        return [attend(rig, sharing, *rest, *spans), attend(rig, attention, *rest, (0, 20, 1))]

    assert_matches_reference(kernels, compute)


def test_blocks_that_have_left_the_window_reach_no_result(kernels):
    def compute(rig):
        attention, pool, table = paged(rig, rig.attention(4, 2, 16, window=10), 2, 48)
        attend(rig, attention, pool, table, (0, 0, 42))
        attend(rig, attention, pool, table, (1, 0, 32), scale=torch.nan)
        table[0, :2] = table[1, :2]
        return attend(rig, attention, pool, table, (0, 42, 3))

    assert_matches_reference(kernels, compute)


def test_multiply(kernels):
    def compute(rig):
        x, multiply = rig.floats(3, 45), rig.kernels.multiply
        return [
            multiply(x, 0.22, residual=rig.floats(3, 45)),
            multiply(x, rig.floats(3, 45)),
            multiply(x, rig.floats(3, 1)),
            x,
        ]

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize(
    ("count", "top_k", "fields"),
    [(5, 2, {"renormalize": False}), (19, 3, {"bias": True, "activation": ClampedSwiglu(1.702, 0.8)}), (2, 2, {})],
    ids=["shares of all", "biased and clamped", "all chosen"],
)
def test_experts(kernels, count, top_k, fields):
    def compute(rig):
        experts = rig.experts(count, top_k, 44, 37, scales=rig.floats(count) if fields else None, **fields)
        return [rig.kernels.mix_experts(*rig.floats(2, tokens, 44), experts) for tokens in (0, 1, 21)]

    assert_matches_reference(kernels, compute)


def test_of_experts_that_tie_the_first_are_chosen_and_no_other_is_read(kernels):
    rig = Rig(kernels)
    router = kernels.pack(Matrix([torch.zeros(5, 8)], torch.tensor([0.0, 1, 1, 1, 1])))
    up = kernels.pack_experts([Matrix([torch.eye(8) * it]) for it in (torch.nan, 2, 4, torch.nan, torch.nan)])
    experts, x = Experts(router, up, up, 2), rig.floats(3, 8)
    torch.testing.assert_close(kernels.mix_experts(x, x, experts), x * (4 + 16) / 2)


def test_a_token_of_nans_is_routed_without_harm_to_its_neighbours(kernels):
    rig = Rig(kernels)
    experts, x = rig.experts(5, 2, 24, 16), rig.floats(3, 24)
    clean = kernels.mix_experts(x, x, experts)
    x[1] = torch.nan
    mixed = kernels.mix_experts(x, x, experts)
    assert mixed[1].isnan().all()
    torch.testing.assert_close(mixed[::2], clean[::2])


# Spans that are shorter than a convolution, save in their middle, save over what they loaded, and share a load.
RECURRENT_STEPS = [
    [(0, 0, 9, 0, {1: 5, 4: 1, 8: 2}), (1, 0, 1, 0, {0: 3})],
    [(1, 1, 2, 3, {1: 3, 2: 4}), (0, 9, 1, 2, {9: 2}), (2, 5, 3, 1, {7: 6}), (3, 5, 1, 1, {})],
    [(0, 10, 1, 2, {}), (1, 2, 1, 3, {}), (2, 8, 1, 6, {}), (3, 3, 1, 4, {}), (4, 2, 1, 5, {}), (5, 5, 1, 1, {})],
]


@pytest.mark.parametrize("fields", [(4, 277, False, True), (3, 20, True, False)], ids=["silu", "bias"])
def test_convolution(kernels, fields):
    def compute(rig):
        convolution, batches = rig.convolution(*fields), [rig.recurrent_batch(*step) for step in RECURRENT_STEPS]
        states = rig.states(convolution)
        return [rig.kernels.convolve(rig.floats(len(it.saves), fields[1]), convolution, states, it) for it in batches]

    assert_matches_reference(kernels, compute)


@pytest.mark.parametrize("shape", [(2, 6, 12, 10), (1, 1, 20, 72)], ids=["grouped", "wide"])
def test_delta_rule(kernels, shape):
    def compute(rig):
        rule, (key_heads, heads, key_dim, value_dim) = rig.delta_rule(*shape), shape
        states, results = rig.states(rule), []
        for batch in (rig.recurrent_batch(*step) for step in RECURRENT_STEPS):
            qkv = rig.floats(len(batch.saves), 2 * key_heads * key_dim + heads * value_dim)
            gates = rig.floats(len(qkv), heads * (value_dim + 2))
            gates[-1, -1], gates[0, -1] = 200, -200  # A state that is wiped, and one that is kept whole.
            results.append(rig.kernels.delta_rule(qkv, gates, rule, states, batch))
        return results

    assert_matches_reference(kernels, compute)


def test_a_captured_pass_routes_and_carries_its_state(kernels):
    def compute(rig):
        kernels, table = rig.kernels, rig.block_table(4, 16)
        convolution, rule, experts = rig.convolution(4, 32), rig.delta_rule(1, 2, 8, 8), rig.experts(4, 2, 16, 8)
        qkv, gates = (kernels.pack(Matrix([rig.host(9, width)])) for width in (32, 20))
        tails, memories = rig.states(convolution), rig.states(rule)

        def forward(batch):
            mixed = kernels.convolve(kernels.embed(batch.token_ids, qkv), convolution, tails, batch)
            x = kernels.delta_rule(mixed, kernels.embed(batch.token_ids, gates), rule, memories, batch)
            x = kernels.take(x, batch.output_index)
            return kernels.multiply(kernels.mix_experts(x, x, experts), 0.5, residual=x)

        def step(start, length, *rows):
            slots = [StateSlots(row + 1 if start else 0, {start + length - 1: row + 1}) for row in rows]
            ids = [(row + at) % 9 for row in rows for at in range(start, start + length)]
            return captured(make_batch(ids, [Span(row, start, length) for row in rows], [1] * len(rows), table, slots))

        captured = kernels.capture(forward, 12, table)
        steps = [(0, 3, 0, 1, 2, 3), (3, 1, 0, 1, 2, 3), (4, 1, 2, 0, 1), (4, 1, 3)]  # Row 3 sits a padded step out.
        return [step(*own).clone() for own in steps]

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
