"""A token's bits are the same in every batch and chunking, on each back end that promises it."""

import pytest
import torch

from tests.ops.rig import Network, Rig, assert_same_bits


@pytest.fixture(autouse=True)
def promised(kernels):
    if not kernels.batch_invariant:
        pytest.skip("This back end does not promise the same bits.")


@pytest.mark.parametrize(
    "fields", [{}, {"window": 19, "soft_cap": 3.0, "normed": True, "sinks": True}], ids=["plain", "window"]
)
def test_alone_in_chunks_and_in_a_crowd(kernels, fields):
    whole = Network(kernels, 3, 48, **fields).logits((0, 0, 41))
    network = Network(kernels, 3, 48, **fields)
    pieces = [
        network.logits((0, 0, 1)),
        network.logits((1, 0, 20), (0, 1, 22), (2, 0, 3))[20:42],
        network.logits((0, 23, 17)),
        network.logits((2, 3, 1), (0, 40, 1))[1:],
    ]
    assert_same_bits(torch.cat(pieces), whole)


def test_attention_both_ways_alone_and_in_a_crowd(kernels):
    rig = Rig(kernels)
    qkv = rig.floats(100, 3 * 2 * 24)
    crowd = kernels.attend_both_ways(qkv, 2, 0.2, rig.whole_spans(21, 70, 9))
    assert_same_bits(kernels.attend_both_ways(qkv[21:91].clone(), 2, 0.2, rig.whole_spans(70)), crowd[21:91])


def test_experts_give_a_token_the_same_bits_beside_any_others(kernels):
    rig = Rig(kernels)
    experts, x = rig.experts(6, 3, 40, 24), rig.floats(70, 40)
    pieces = [kernels.mix_experts(part, part, experts) for part in x.split([1, 2, 30, 37])]
    assert_same_bits(torch.cat(pieces), kernels.mix_experts(x, x, experts))


def test_a_recurrent_state_has_the_same_bits_wherever_it_was_saved(kernels):
    rig = Rig(kernels)
    convolution, rule, x, gates = (
        rig.convolution(4, 72, silu=True),
        rig.delta_rule(1, 2, 16, 20),
        rig.floats(40, 72),
        rig.floats(40, 44),
    )
    tails, memories = rig.states(convolution), rig.states(rule)

    def run(*spans):
        batch, tokens = (
            rig.recurrent_batch(*spans),
            [at for _, start, length, *_ in spans for at in range(start, start + length)],
        )
        return kernels.delta_rule(
            kernels.convolve(x[tokens], convolution, tails, batch), gates[tokens], rule, memories, batch
        )

    whole = run((0, 0, 40, 0, {10: 7, 15: 6}))
    pieces = [
        run((0, 0, 1, 0, {0: 1})),
        run((1, 0, 3, 0, {}), (0, 1, 9, 1, {9: 2}))[3:],
        run((0, 10, 1, 2, {10: 2}), (1, 11, 29, 7, {})),
    ]
    assert_same_bits(torch.cat(pieces), whole)
