"""Every sampler reports the oracle's odds, for draws and for known tokens."""

import numpy as np
import pytest

from tests.sampling import oracle
from tests.sampling.rig import Rig, assert_same, random_logits
from trueodds.sampling.params import ALL_LOGPROBS, LogprobsMode

WIDTH = 301
STEERED = {"logit_bias": {7: 8, 100: -3}, "temperature": 0.7, "top_k": 4, "logprobs_detail": True}
EVEN = range(0, WIDTH, 2)


@pytest.mark.parametrize("mode", LogprobsMode)
def test_each_mode_reports_its_stage(backend, mode):
    requests = [
        {"logprobs": 6},
        {"logprobs": 6, "temperature": 0},
        {"logprobs": 6, "logprob_token_ids": [300, 8, 7, 8, 0]},
        {"logprobs": ALL_LOGPROBS},
    ]
    rig, logits = Rig(backend, WIDTH, token_limit=290), random_logits(4, WIDTH)
    logits[:, 295], logits[:, 20] = 15, -np.inf
    rows = rig.admit_all(requests, logprobs_mode=mode, **STEERED)
    rig.checked_draw(logits, rows, allowed={2: EVEN, 3: EVEN}, edits={0: lambda row: row[::5].add_(1.5)})


def test_each_row_gets_as_many_alternatives_as_it_asked_for(backend):
    rig, counts = Rig(backend, WIDTH), [None, 0, 1, 20, 10**9]
    samples = rig.checked_draw(random_logits(5, WIDTH), rig.admit_all([{"logprobs": count} for count in counts]))
    assert [sample.logprobs and len(sample.logprobs.top_ids) for sample in samples] == [None, 0, 1, 20, WIDTH]


def test_a_filtered_token_keeps_its_place_and_a_masked_one_does_not(backend):
    rig, logits = Rig(backend, 5), np.array([[1, 5, 2, 4, 3]], np.float32)
    [sample] = rig.checked_draw(logits, [rig.admit(0, top_k=2, logprobs=5)], allowed={0: [0, 2, 3, 4]})
    assert sample.logprobs.top_ids.tolist() == [3, 4, 2, 0]
    assert np.exp(sample.logprobs.top_logprobs) == pytest.approx([0.731059, 0.268941, 0, 0], abs=1e-6)


def test_the_whole_vocabulary_is_in_order_and_sums_to_one(backend):
    rig = Rig(backend, 2500)
    rows = rig.admit_all([{}, {"top_p": 0.71}], logprobs=ALL_LOGPROBS)
    for sample in rig.checked_draw(random_logits(2, 2500).round(1), rows):
        assert np.exp(sample.logprobs.top_logprobs).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("alternatives", "temperature"), [(0, 1.0), (5, 0.6), (WIDTH, 1.0)])
def test_known_tokens_are_scored_and_ranked(backend, alternatives, temperature):
    logits = random_logits(4, WIDTH).round(1)
    logits[3, 100:] = -np.inf
    sources, tokens = [3, 0, 3, 2, 0, 3], [0, 289, 200, 300, 289, 31]
    samples = Rig(backend, WIDTH, token_limit=290).score(logits, sources, tokens, alternatives, temperature)
    pairs = zip(sources, tokens, strict=True)
    assert_same(samples, [oracle.score(logits[source], token, alternatives, temperature) for source, token in pairs])


def test_scoring_gives_the_very_bits_of_raw_logprobs(backend):
    rig, logits = Rig(backend, 2500, token_limit=2490), random_logits(4, 2500)
    requests = [{}, {"temperature": 0}, STEERED, {"logprobs_detail": True}]
    drawn = rig.draw(logits, rig.admit_all(requests, logprobs=4, logprobs_mode=LogprobsMode.RAW_LOGPROBS))
    scored = rig.score(logits, range(4), [sample.token_id for sample in drawn], 4)
    for made, known in zip([each.logprobs for each in drawn], [each.logprobs for each in scored], strict=True):
        assert (made.logprob, made.top_ids.tolist()) == (known.logprob, known.top_ids.tolist())
        assert made.top_logprobs.tobytes() == known.top_logprobs.tobytes()
    [detailed] = rig.draw(logits[:1], [rig.admit(0, logprobs=0, **STEERED)])
    assert detailed.logprobs.raw_logprob == rig.score(logits, [0], [detailed.token_id])[0].logprobs.logprob


@pytest.mark.parametrize("width", [WIDTH, 2500])
def test_a_sampling_mask_holds_exactly_the_ids_with_odds(backend, width):
    """Rounded logits tie at the filters' edges."""
    requests = [{}, {"top_p": 0.83}, {"min_p": 0.01, "top_k": 70}, STEERED, {"top_p": 0.95, "frequency_penalty": 1}]
    logits, masked = random_logits(5, width).round(0), {"logprobs": 1, "logprobs_mode": "raw_logprobs"}
    steering = {"allowed": {0: range(1, width, 2)}, "edits": {1: lambda row: row[::3].fill_(-np.inf)}}
    rig = Rig(backend, width, token_limit=width - 9)
    whole = rig.draw(logits, rig.admit_all(requests, logprobs=ALL_LOGPROBS, output=[31, 31]), **steering)
    rows = rig.admit_all(requests, **masked, sampling_mask=True, output=[31, 31])
    others = [rig.admit(5, **masked), rig.admit(6, **masked, temperature=0, top_p=0.5, sampling_mask=True)]
    *samples, unasked, greedy = rig.checked_draw(logits, rows + others, **steering)
    for sample, odds in zip(samples, (each.logprobs for each in whole), strict=True):
        assert sample.logprobs.sampling_mask.tolist() == sorted(odds.top_ids[odds.top_logprobs > -np.inf])
    assert unasked.logprobs.sampling_mask is None
    assert greedy.logprobs.sampling_mask.tolist() == [greedy.token_id]
