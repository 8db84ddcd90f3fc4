"""Two ways to a checkpoint's logprobs: through the whole engine, and by transformers' eager forward."""

import json
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from transformers import AutoConfig

from tests.tiny import model_class
from trueodds.engine import ALL_LOGPROBS, Completion, Engine, EngineConfig, LogprobsMode, SamplingParams
from trueodds.engine.cache_needs import CacheNeeds
from trueodds.engine.scheduling.speculation import Drafter

CONTEXT = 96
WINDOW = 24  # For windows, chunks and rope switches: past the start-up probe's reach, and inside the prompts'.
EVERYTHING = SamplingParams(
    max_tokens=6,
    ignore_eos=True,
    seed=0,
    logprobs=ALL_LOGPROBS,
    logprobs_mode=LogprobsMode.RAW_LOGPROBS,
    prompt_logprobs=ALL_LOGPROBS,
)


def random_ids(length, seed=0):
    return torch.randint(3, 250, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


# One crosses the window in its prompt and one as it generates; one stays short; the last forks from the first.
PROMPTS = [random_ids(58), random_ids(WINDOW - 3, 1), random_ids(2, 2), random_ids(58)[:37] + random_ids(3, 3)]


@dataclass(frozen=True)
class Run:
    ids: list[int]  # The prompt, then what was generated.
    logprobs: np.ndarray  # [len(ids) - 1, vocabulary]


def serve(folder, backend=None, **options):
    """By default with steps so small that prompts are cut, and share their steps with others' decoding."""
    small = {"max_model_len": CONTEXT, "max_num_seqs": 3, "max_num_batched_tokens": 19, "kv_cache_memory": 2**23}
    return Engine(EngineConfig(str(folder), **{"device": "cpu", "threads": 1} | small | options), backend=backend)


def limit_capacity(monkeypatch, **sizes):
    """For the engines that start from now on."""
    divide = CacheNeeds.divide
    monkeypatch.setattr(CacheNeeds, "divide", lambda *args, **options: divide(*args, **options)._replace(**sizes))


def run(engine, prompts=PROMPTS, params=EVERYTHING, cache_salt="", adapter=None):
    return _runs(engine, prompts, engine.generate(prompts, params, cache_salt, adapter=adapter))


def run_requests(engine, requests, between=lambda step, emitted: None):
    """Step by step, with a call after each."""
    engine.add(engine.prepare(requests))
    events, steps = [[] for _ in requests], count()
    while engine.busy:
        for _, event in (emitted := engine.step()):
            events[event.index].append(event)
        between(next(steps), emitted)
    return _runs(engine, [request.tokens for request in requests], map(Completion.fold, events))


def assert_same_runs(runs, expected):
    for own, other in zip(runs, expected, strict=True):
        assert own.ids == other.ids
        np.testing.assert_array_equal(own.logprobs, other.logprobs)


def _runs(engine, prompts, completions):
    runs = []
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.error is None
        entries = [*completion.prompt_logprobs, *(completion.logprobs or ())]
        logprobs = np.full((len(entries), engine.vocab_size), np.nan, np.float32)
        for row, entry in zip(logprobs, entries, strict=True):
            row[entry.top_ids] = entry.top_logprobs
        runs.append(Run([*prompt, *completion.token_ids], logprobs))
    return runs


def transformers_model(folder, loader=None, **options):
    loader = loader or model_class(
        AutoConfig.from_pretrained(folder, trust_remote_code=options.get("trust_remote_code", False))
    )
    return loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", **options
    )


@torch.no_grad()
def worst_error(runs, model, rope_switch=None):
    """Over every position and the whole vocabulary. Up to `rope_switch`, positions are judged as a short sequence's."""

    def expected(ids):
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)

    errors = []
    for own in runs:
        wanted = expected(own.ids[:-1])
        if rope_switch:
            wanted[:rope_switch] = expected(own.ids[:-1][:rope_switch])
        errors.append(np.abs(own.logprobs - wanted.numpy()).max())
    return float(np.max(errors))


def plan_line(engine, title):
    return dict(engine.plan.summary)[title]


def model_path(engine):
    return plan_line(engine, "Model path").partition(":")[0]


def assert_same_bits_however_it_runs(folder, monkeypatch, **options):
    # With two tokens to draw from, some drafts come true and some do not.
    params = replace(EVERYTHING, max_tokens=20, allowed_token_ids=[7, 8], frequency_penalty=1.0)
    roomy = serve(folder, threads=2, max_num_batched_tokens=128, speculation=False, **options)
    assert plan_line(roomy, "Same bits") == "promised"
    alone = [run(roomy, [prompt], params, cache_salt=str(index))[0] for index, prompt in enumerate(PROMPTS)]
    crowded, cached = run(roomy, params=params), run(roomy, params=params)

    limit_capacity(monkeypatch, blocks=9)
    monkeypatch.setattr(Drafter, "_cost", lambda drafter, rows: 1)
    tight = serve(folder, **options)
    chunked, stats = run(tight, params=params), tight.stats()
    assert stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.drafted_tokens
    for runs in (crowded, cached, chunked):
        assert_same_runs(runs, alone)
    return alone


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
