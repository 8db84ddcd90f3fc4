"""What a processor can count on, and what it cannot harm."""

import math
import threading
from dataclasses import replace
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
import pytest
import torch

from tests.sampling import oracle
from tests.sampling.rig import bits
from tests.tiny import VOCAB_SIZE
from trueodds.engine import ALL_LOGPROBS, Engine, EngineConfig, InvalidRequest, SamplingParams
from trueodds.engine.request import requests_for
from trueodds.sampling.processors.chain import ProcessorChain
from trueodds.sampling.results import Sample

PROMPT = list(range(30, 60))
PLAIN = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, logprobs=2)


def steered(*factories, **fields):
    return replace(PLAIN, logits_processors=factories, **fields)


def edit(function):
    """The factory of a processor that has no state."""
    return lambda: function


def bits_of(completion):
    return bits([Sample(entry.token_id, entry) for entry in completion.logprobs])


class Diary:
    """Writes down its calls, and steers by their number, so that one call too many changes the reply."""

    def __init__(self, calls):
        self.calls = calls

    def __call__(self, input_ids, logits):
        self.calls.append(list(input_ids))
        logits[10 + len(self.calls)] += 4


def test_a_stateful_processor_is_called_once_a_token_through_chunks_and_preemption(engine, tiny_folder):
    tight = Engine(
        EngineConfig(
            tiny_folder, device="cpu", threads=1, max_num_batched_tokens=7, max_model_len=128, kv_cache_memory=2**19
        )
    )
    prompts, diaries = [[7 + index, *PROMPT] for index in range(3)], [[], [], []]
    completions = tight.generate(prompts, [steered(partial(Diary, calls), max_tokens=70) for calls in diaries])
    assert tight.stats().preemptions > 0
    for prompt, calls, completion in zip(prompts, diaries, completions, strict=True):
        assert calls == [prompt + completion.token_ids[:length] for length in range(70)]
        assert bits_of(completion) == bits_of(engine.generate([prompt], steered(partial(Diary, []), max_tokens=70))[0])


def test_it_is_not_called_for_drafts_scores_or_after_the_end(engine):
    calls = []
    params = steered(partial(Diary, calls), allowed_token_ids=[5, 6], bad_words=[[5] * 10], prompt_logprobs=0)
    [completion] = engine.generate([[5] * 20], replace(params, logit_bias={5: 100}, stop_token_ids=[6]))
    assert completion.token_ids == [5] * 9 + [6] and len(calls) == 10


def test_it_gets_a_row_of_fp32_with_torch_on_one_thread():
    seen, before = [], torch.get_num_threads()
    logits = torch.zeros(VOCAB_SIZE)

    def look(input_ids, row):
        seen.append((row.shape, row.dtype, row.data_ptr(), torch.get_num_threads()))

    torch.set_num_threads(2)
    try:
        ProcessorChain([edit(look)], None, 0, 0).run([1], logits)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert seen == [((VOCAB_SIZE,), torch.float32, logits.data_ptr(), 1)]


def test_each_choice_has_its_own_instance_and_seed(engine):
    def seeds_of(**fields):
        built = []

        def factory(tokenizer, seed):
            assert tokenizer is engine.checkpoint.tokenizer
            built.append(seed)
            return lambda input_ids, logits: None

        engine.prepare(requests_for([PROMPT], steered(factory, factory, n=3, **fields)))
        return built

    assert len({*seeds_of(seed=1), *seeds_of(seed=-1), *seeds_of(seed=None), *seeds_of(seed=None)}) == 24
    assert seeds_of(seed=1) == seeds_of(seed=1)
    assert seeds_of(seed=None, temperature=0) == seeds_of(seed=None, temperature=0)


def test_processed_logprobs_show_the_processors_in_their_order(engine):
    def first_entry(params, mode):
        params = replace(params, max_tokens=1, logprobs=0, logprob_token_ids=range(20), logprobs_mode=mode)
        return engine.generate([PROMPT], params)[0].logprobs[0].top_logprobs

    def lift(input_ids, logits):
        logits[5] += 3

    params = steered(edit(lift), edit(lambda input_ids, logits: logits.mul_(2)), allowed_token_ids=range(20))
    raw = first_entry(PLAIN, "raw_logits")
    assert first_entry(params, "raw_logits").tolist() == raw.tolist()
    expected = oracle.log_softmax((raw + 3 * (np.arange(20) == 5)) * 2 / 1.6)
    assert first_entry(replace(params, temperature=1.6), "processed_logprobs") == pytest.approx(expected, abs=1e-5)


def test_it_cannot_bring_back_a_masked_token(engine):
    flatten = edit(lambda input_ids, logits: logits.zero_())
    [completion] = engine.generate([PROMPT], steered(flatten, allowed_token_ids=[8, 9, 299], logprobs=ALL_LOGPROBS))
    assert all(entry.top_ids.tolist() == [8, 9] for entry in completion.logprobs)


def test_what_it_does_to_its_arguments_stays_with_it(engine):
    kept = []

    def meddle(input_ids, logits):
        for old in kept:
            old.fill_(math.nan)
        kept.append(logits.unsqueeze_(0))
        input_ids.clear()

    completions = engine.generate([PROMPT] * 2, [steered(edit(meddle)), PLAIN])
    assert bits_of(completions[0]) == bits_of(completions[1])


@runtime_checkable
class DynamoProtocol(Protocol):
    def __call__(self, input_ids, logits) -> None: ...


class Spell(DynamoProtocol):
    """As one is written for NVIDIA Dynamo: it subclasses a protocol, takes the tokenizer and counts its calls."""

    def __init__(self, tokenizer):
        self.script, self.done = [*tokenizer.encode("the sea", add_special_tokens=False), tokenizer.eos_token_id], 0

    def __call__(self, input_ids, logits):
        logits[:] = torch.where(torch.arange(len(logits)) == self.script[self.done], 0, -math.inf)
        self.done += 1


class Nothing(DynamoProtocol):
    def __call__(self, input_ids, logits):
        return logits


def test_processors_written_for_dynamo(engine):
    [completion] = engine.generate([PROMPT], steered(Nothing, Spell, ignore_eos=False))
    assert engine.checkpoint.tokenizer.decode(completion.token_ids) == "the sea<|im_end|>"


def test_processors_of_transformers_equal_the_fields(engine):
    from transformers import LogitsProcessorList, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

    penalty = partial(RepetitionPenaltyLogitsProcessor, penalty=1.5)
    theirs = [steered(penalty, partial(TopKLogitsWarper, top_k=4))]
    theirs.append(steered(lambda: LogitsProcessorList([penalty(), TopKLogitsWarper(4)])))
    *completions, ours, plain = engine.generate(
        [PROMPT] * 4, [*theirs, replace(PLAIN, repetition_penalty=1.5, top_k=4), PLAIN]
    )
    assert bits_of(completions[0]) == bits_of(completions[1]) == bits_of(ours) != bits_of(plain)


class Saboteur:
    def __init__(self, deed):
        self.deed = deed

    def __call__(self, input_ids, logits):
        return self.deed(logits) if len(input_ids) == len(PROMPT) + 3 else None


def leave(logits):
    raise SystemExit("bye")


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        (lambda logits: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (leave, "raised SystemExit: bye"),
        (lambda logits: logits.resize_(10**6), "raised RuntimeError"),
        (lambda logits: logits[:5], "must return None or logits of shape [300]"),
        (lambda logits: logits.index_fill_(0, torch.tensor(9), math.nan), "wrote NaN or +inf"),
        (lambda logits: logits + math.inf, "wrote NaN or +inf"),
        (lambda logits: logits.fill_(-math.inf), "left no token"),
    ],
)
def test_a_failing_processor_ends_its_own_request_and_is_named(engine, deed, message):
    # The last one would hide the damage, if that were looked for only at the end.
    repair = edit(lambda input_ids, logits: logits.nan_to_num_(0, 0))
    failing = steered(Nothing, partial(Saboteur, deed), repair)
    before, failed, after = engine.generate([PROMPT] * 3, [PLAIN, failing, steered(Nothing)])
    assert (failed.token_ids, failed.finish_reason) == (before.token_ids[:3], "error")
    assert failed.error.startswith("Logits processor 'Saboteur' ") and message in failed.error
    assert bits_of(before) == bits_of(after) == bits_of(engine.generate([PROMPT], PLAIN)[0])
    assert (engine.stats().running, engine.stats().blocks_held) == (0, 0)


def test_a_row_that_the_masks_emptied_is_not_blamed_on_a_processor(engine):
    [completion] = engine.generate([PROMPT], steered(Nothing, allowed_token_ids=[5], bad_words=[[5, 5]]))
    assert completion.error.startswith("No token is left")


@pytest.mark.parametrize(
    ("factory", "message"), [(Saboteur, "missing 1 required"), (threading.Event, "cannot be called")]
)
def test_one_that_cannot_be_built_is_refused_before_admission(engine, factory, message):
    with pytest.raises(InvalidRequest, match=f"'{factory.__name__}' could not be built: .*{message}"):
        engine.prepare(requests_for([PROMPT], steered(factory)))
