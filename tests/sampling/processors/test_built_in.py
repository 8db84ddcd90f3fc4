"""Each built-in processor against its definition, written out the slow way."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.sampling import oracle
from tests.sampling.rig import random_logits
from tests.tiny import EOS_TOKEN_ID
from trueodds.engine import InvalidRequest, SamplingParams
from trueodds.engine.request import requests_for
from trueodds.sampling.processors.dry import Dry
from trueodds.sampling.processors.forcing import HelloWorld
from trueodds.sampling.processors.shaping import TopNSigma, Xtc
from trueodds.server.pipeline.processors import ProcessorRegistry

REGISTRY = ProcessorRegistry()


def request(name, args=None, **fields):
    return SamplingParams(**{"seed": 0, "max_tokens": 30} | fields, logits_processors=[REGISTRY.factory(name, args)])


def applied(processor, logits, input_ids=(0,)):
    row = torch.tensor(logits, dtype=torch.float32)
    processor(list(input_ids), row)
    return row.numpy()


def test_temperature_equals_the_field(engine):
    halved = request("temperature", {"temperature": 0.5}, logprobs=0, top_p=0.9)
    ours, field = engine.generate([[5]] * 2, [halved, replace(halved, logits_processors=(), temperature=0.5)])
    assert [(e.token_id, e.logprob) for e in ours.logprobs] == [(e.token_id, e.logprob) for e in field.logprobs]


@pytest.mark.parametrize(
    ("name", "args", "text"),
    [
        ("hello_world", None, "Hello world!"),
        ("force_text", {"text": " é\n猫"}, " é\n猫"),
        ("force_text", {"text": ""}, ""),
    ],
)
def test_forced_text_is_certain_and_then_ends(engine, name, args, text):
    for completion in engine.generate([[5]], request(name, args, n=2, logprobs=5, temperature=2)):
        assert engine.checkpoint.tokenizer.decode(completion.token_ids[:-1]) == text
        assert (completion.token_ids[-1], completion.finish_reason) == (EOS_TOKEN_ID, "stop")
        assert all(entry.top_logprobs.tolist() == [0] for entry in completion.logprobs)


def test_without_end_the_model_goes_on_from_the_forced_text(engine):
    start = engine.checkpoint.tokenizer.encode("the sea")
    [forced] = engine.generate([[5]], request("force_text", {"text": "the sea", "end": False}))
    [free] = engine.generate([[5, *start]], SamplingParams(seed=0, max_tokens=30 - len(start)))
    assert forced.token_ids == start + free.token_ids


def test_hello_world_needs_an_end_of_sequence_token():
    with pytest.raises(ValueError, match="no end-of-sequence token"):
        HelloWorld(SimpleNamespace(eos_token_id=None))


@pytest.mark.parametrize("n", [0.1, 1, 2.5])
def test_top_n_sigma_keeps_what_is_within_n_deviations_of_the_top(n):
    [logits] = random_logits(1, 500) + 7
    logits[::3] = -np.inf
    expected = np.where(logits >= logits.max() - n * logits[np.isfinite(logits)].std(), logits, -np.inf)
    assert applied(TopNSigma(n), logits).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("threshold", "removed"), [(0.01, [0, 1, 2, 3]), (0.12, [1, 3]), (0.2, [1]), (0.3, []), (0.6, [])]
)
def test_xtc_removes_all_but_the_least_of_the_tokens_over_the_threshold(threshold, removed):
    logits = np.log(np.array([0.1, 0.45, 0.15, 0.25, 0.05], np.float32))
    expected = np.where(np.isin(range(5), removed), -np.inf, logits)
    assert applied(Xtc(1, threshold, seed=0), logits).tolist() == expected.tolist()


def test_xtc_acts_with_its_probability_and_by_its_seed():
    def acted(seed):
        processor = Xtc(0.3, seed=seed)
        return [applied(processor, [1, 0])[0] == -math.inf for _ in range(400)]

    assert acted(1) == acted(1) != acted(2)
    assert sum(acted(1)) == pytest.approx(120, abs=3 * math.sqrt(400 * 0.3 * 0.7))


class Letters:
    TEXTS = ("a", "b", "c", "x\n")

    def decode(self, token_ids):
        return "".join(self.TEXTS[token] for token in token_ids)


def dry_penalties(tokens, multiplier, base, allowed_length, penalty_last_n, sequence_breakers):
    def breaks(run):
        # Whether a breaker ends in the first token of `run`, the last `run` tokens.
        before, upto = Letters().decode(tokens[:-run]), Letters().decode(tokens[: len(tokens) - run + 1])
        return any(breaker in upto[max(len(before) - len(breaker) + 1, 0) :] for breaker in sequence_breakers)

    window = tokens if penalty_last_n == -1 else tokens[max(len(tokens) - penalty_last_n, 0) :]
    penalties = np.zeros(len(Letters.TEXTS))
    for place, token in enumerate(window):
        run = 0
        while run < place and window[place - run - 1] == window[-run - 1] and not breaks(run + 1):
            run += 1
        if run >= allowed_length and not any(breaker in Letters.TEXTS[token] for breaker in sequence_breakers):
            penalties[token] = max(penalties[token], multiplier * base ** (run - allowed_length))
    return penalties


@pytest.mark.parametrize("breakers", [[], ["\n"], ["ca", "x"]])
@pytest.mark.parametrize(("allowed_length", "penalty_last_n"), [(2, -1), (1, 9), (3, 30), (2, 0)])
def test_dry_lowers_the_tokens_that_would_extend_a_repeat(breakers, allowed_length, penalty_last_n):
    source, settings, lowered = random.Random(0), (0.8, 1.75, allowed_length, penalty_last_n, breakers), 0
    for _ in range(4):
        tokens = source.choices(range(4), [8, 6, 2, 1], k=20) * 3
        processor = Dry(*settings, tokenizer=Letters())
        for length in range(source.randint(1, 45), len(tokens)):
            expected = dry_penalties(tokens[:length], *settings)
            assert -applied(processor, [0] * 4, tokens[:length]) == pytest.approx(expected, rel=1e-6)
            lowered += expected.any()
    assert bool(lowered) == (penalty_last_n != 0)


def test_dry_stays_finite_in_an_endless_repeat(engine):
    [completion] = engine.generate(
        [[70] * 400], request("dry", {"base": 1e9}, allowed_token_ids=[70], temperature=1e-5)
    )
    assert completion.token_ids == [70] * 30


def test_dry_breaks_a_loop(engine):
    looping = request("dry", logit_bias={70: 12}, temperature=0, ignore_eos=True)
    stuck, freed = engine.generate([[5]] * 2, [replace(looping, logits_processors=()), looping])
    assert stuck.token_ids == [70] * 30 and freed.token_ids[:3] == [70] * 3 and len(set(freed.token_ids)) > 1


def test_the_odds_after_top_n_sigma_are_those_of_what_it_kept(engine):
    params = request("top_n_sigma", {"n": 1.5}, allowed_token_ids=range(100), logprobs=-1, max_tokens=1)
    [kept], [every] = (
        each.logprobs for each in engine.generate([[5]] * 2, [params, replace(params, logits_processors=())])
    )
    near = every.top_logprobs >= every.top_logprobs[0] - 1.5 * every.top_logprobs.std()
    assert kept.top_ids.tolist() == every.top_ids[near].tolist()
    assert kept.top_logprobs == pytest.approx(oracle.log_softmax(every.top_logprobs[near]), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("temperature", {"temperature": 0}),
        ("temperature", {"temperature": -1}),
        ("temperature", {"temperature": 1e-40}),
        ("top_n_sigma", {"n": 0}),
        ("xtc", {"probability": 1.1}),
        ("xtc", {"threshold": 0}),
        ("dry", {"base": 0.5}),
        ("dry", {"allowed_length": 0}),
        ("dry", {"penalty_last_n": 10**30}),
        ("dry", {"sequence_breakers": [""]}),
        ("force_text", {"text": "a" * 70_000}),
    ],
)
def test_an_argument_out_of_range_is_refused_by_name(engine, name, args):
    with pytest.raises(InvalidRequest, match=f"'{name}' could not be built: ValueError: {next(iter(args))} "):
        engine.prepare(requests_for([[5]], request(name, args)))
