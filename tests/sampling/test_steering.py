"""The masks of stage 4, where they meet."""

import numpy as np
import pytest

from trueodds.sampling.bitmask import bitmask
from trueodds.sampling.params import SamplingParams
from trueodds.sampling.steering import Masks, Steering

WIDTH, EOS = 40, 2


class Only:
    """A grammar, and its own matcher."""

    def __init__(self, *token_ids):
        self.token_ids = token_ids

    def start(self):
        return self

    def fill_mask(self, mask):
        mask[:] = bitmask(self.token_ids, WIDTH)


def steer(**fields):
    # The second end-of-sequence id has no logit.
    return Steering(Masks(SamplingParams(**fields), WIDTH, [EOS, 99]))


def allowed(steering, prompt=(0,), output=()):
    mask = steering.mask([*prompt, *output], len(prompt), len(output))
    return {token for token in range(WIDTH) if mask is None or mask[token // 32] >> np.int32(token % 32) & 1}


def banned(*arguments):
    return set(range(WIDTH)) - allowed(*arguments)


def test_a_plain_request_brings_no_mask_and_can_overlap():
    steering = steer(top_p=0.5, frequency_penalty=1)
    assert (steering.mask([0], 1, 0), steering.needs_tokens) == (None, False)


def test_min_tokens_masks_every_ending_until_it_is_met():
    steering = steer(min_tokens=2, stop_token_ids=[31])
    assert [banned(steering, [0], [5] * length) for length in range(3)] == [{EOS, 31}, {EOS, 31}, set()]
    assert steering.mask([0, 5, 5], 1, 2) is None


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [([0], [], {9}), ([0], [5], {9, 6, 39}), ([0], [4, 5], {9, 6, 39, 7}), ([5], [], {9}), ([4], [5], {9, 6, 39})],
)
def test_a_bad_word_is_cut_at_its_last_token_if_it_began_in_the_output(prompt, output, expected):
    assert banned(steer(bad_words=[[9], [5, 6], [5, 39], [4, 5, 7]]), prompt, output) == expected


def test_one_step_s_bans_do_not_outlast_it():
    steering = steer(bad_words=[[5, 6]], min_tokens=2)
    assert [banned(steering, [0], output) for output in ([5], [5, 7])] == [{6, EOS}, set()]


def test_masks_intersect():
    steering = steer(allowed_token_ids=[EOS, 3, 4, 5], bad_words=[[4]], min_tokens=1, grammar=Only(EOS, 4, 5, 6))
    assert allowed(steering) == {5}


def test_a_grammar_that_can_only_end_outranks_min_tokens():
    assert allowed(steer(min_tokens=5, grammar=Only(EOS))) == {EOS}


@pytest.mark.parametrize(
    ("fields", "needs"),
    [
        ({"bad_words": [[5]], "allowed_token_ids": [5, 6], "min_tokens": 3}, False),
        ({"bad_words": [[5, 6]]}, True),
        ({"grammar": Only(1)}, True),
        ({"logits_processors": [lambda: print]}, True),
    ],
)
def test_only_what_reads_the_last_token_waits_for_it(fields, needs):
    assert steer(**fields).needs_tokens == needs
