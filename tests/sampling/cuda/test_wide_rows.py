"""Rows of several tiles and of more groups than lanes, shaped so that each route of the search is taken."""

import pytest

from tests.gpu.device import sized
from tests.sampling.rig import Rig, assert_same, bits, random_logits, reference, triton
from tests.sampling.test_cpu import SHAPES, random_requests
from trueodds.sampling.cuda.layout import MAX_VOCAB_SIZE
from trueodds.sampling.params import ALL_LOGPROBS, LogprobsMode

pytestmark = pytest.mark.slow

WIDTH = 5003
LOADED = {"logprobs": 5, "temperature": 0.8, "min_p": 0.02, "top_k": 50, "top_p": 0.9, "frequency_penalty": 0.3}
REQUESTS = [
    LOADED,
    {"logprobs": 200, "temperature": 0},
    {"logprobs": 1, "temperature": 1.3, "logprobs_mode": LogprobsMode.RAW_LOGPROBS},
    {"logprobs": 140, "top_k": 150, "logprobs_mode": LogprobsMode.PROCESSED_LOGITS},
    {"logprobs": 0, "top_k": 3000, "top_p": 0.7003},
    {"logprobs": 0, "top_p": 0.02},
    {"logprobs": 20, "top_p": 0.6, "logprobs_mode": LogprobsMode.SCALED_LOGPROBS},
    {"logprobs": ALL_LOGPROBS, "min_p": 0.3},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_route_draws_as_the_oracle(shape):
    rig = Rig(triton(), WIDTH)
    rows = rig.admit_all(REQUESTS, logprobs_detail=True, output=range(0, 4000, 9))
    rig.checked_draw(SHAPES[shape](random_logits(1, WIDTH, spread=1)), rows)


def test_a_real_vocabulary_draws_as_the_oracle():
    (batch, width), greedy = sized((1, 49_152), (256, 151_936)), {"temperature": 0, "logprobs": 0}
    rig, logits = Rig(triton(), width, rows=batch, token_limit=width - 271), random_logits(batch, width)
    rows = rig.admit_all([[LOADED, greedy, {"logprobs": 1}][row % 3] for row in range(batch)])
    for _ in range(2):
        rig.checked_draw(logits, rows)


def test_a_row_has_the_same_bits_alone_and_in_a_crowd():
    batch, width = sized((6, 2100), (256, 49_152))
    logits, requests = random_logits(batch, width), random_requests(batch, width, 0)
    alone, crowd = Rig(triton(), width), Rig(triton(), width, rows=batch)
    expected = [alone.draw(logits[[row]], [alone.admit(0, seed=row, **requests[row])])[0] for row in range(batch)]
    assert bits(crowd.draw(logits, crowd.admit_all(requests))) == bits(expected)


@pytest.mark.parametrize("shape", ["few values", "sparse"])
def test_targets_of_one_row_are_ranked_as_by_the_reference(shape):
    scoring = (SHAPES[shape](random_logits(1, WIDTH, spread=1)), [0] * 4, [0, 2047, 2048, WIDTH - 1], 33, 0.7)
    assert_same(Rig(triton(), WIDTH).score(*scoring), Rig(reference(), WIDTH).score(*scoring))


def test_a_vocabulary_too_wide_for_the_keys_is_refused():
    with pytest.raises(ValueError, match=f"up to {MAX_VOCAB_SIZE} token ids"):
        Rig(triton(), MAX_VOCAB_SIZE + 1)
