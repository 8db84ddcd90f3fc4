"""`token_healing` and `banned_text` through the application, on byte-level and SentencePiece vocabularies."""

import math
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from transformers import TokenizersBackend

from tests.server.asking import choice, post
from tests.server.text.trained import EOS, random_text, trained
from tests.tiny import write_checkpoint
from trueodds.engine import Engine, EngineConfig, SamplingParams
from trueodds.server.config import ServerConfig
from trueodds.server.http.app import create_app
from trueodds.server.pipeline.healer import draw, open_end
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.processors import ProcessorRegistry

CONTEXT = 96
TRIMMING = "{% for message in messages %}{{ bos_token }}{{ message.content | trim }}{{ eos_token }}{% endfor %}"
HEALED = {"token_healing": True, "seed": 1, "return_token_ids": True}


@pytest.fixture(scope="module", params=["gpt2", "sentencepiece"])
def pipeline(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp(request.param), vocab_size=400)
    tokenizer = TokenizersBackend(tokenizer_object=trained(request.param), bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TRIMMING
    tokenizer.save_pretrained(folder)
    config = EngineConfig(
        str(folder), device="cpu", threads=1, max_model_len=CONTEXT, max_num_seqs=16, kv_cache_memory=2**22
    )
    return Pipeline(Engine(config), ServerConfig(served_model_name="tiny"), ProcessorRegistry([]))


@pytest.fixture(scope="module")
def tiny(pipeline):
    with TestClient(create_app(pipeline)) as client:
        yield client


def spelled(pipeline, token_ids):
    vocabulary = pipeline.vocabulary
    return b"".join(vocabulary.bytes_of[token] for token in token_ids if token not in vocabulary.special_ids)


def test_a_healed_prompt_and_its_reply_spell_the_prompt_and_the_new_text(pipeline, tiny):
    rng = random.Random(0)
    prompts = [random_text(rng, 12) for _ in range(60)]
    choices = post(tiny, prompt=prompts, **HEALED, n=4, max_tokens=3, logprobs=0)["choices"]
    moved = 0
    for own in choices:
        sent = pipeline.prompts.text(prompts[own["index"] // 4])
        whole, before = spelled(pipeline, own["prompt_token_ids"] + own["token_ids"]), spelled(pipeline, sent)
        assert whole.startswith(before) and whole[len(before) :].decode(errors="replace") == own["text"]
        assert own["text"] or own["finish_reason"] == "stop"
        moved += own["prompt_token_ids"] != sent
    assert moved > 40


def test_the_server_s_seed_repeats_the_openings_too(pipeline):
    rng, config = random.Random(0), replace(pipeline.engine.engine.config, seed=1)
    asked = {"prompt": [random_text(rng, 12) for _ in range(20)], "n": 8, "token_healing": True, "max_tokens": 1}

    def run():
        with TestClient(create_app(Pipeline(Engine(config), pipeline.config, pipeline.registry))) as client:
            return [tuple(own["prompt_token_ids"]) for own in post(client, **asked, return_token_ids=True)["choices"]]

    assert run() == (first := run())
    assert len(set(first)) > 20


def test_every_longer_text_s_own_tokens_take_one_of_the_openings(pipeline, tiny):
    rng = random.Random(1)
    for _ in range(150):
        text = f"a.{random_text(rng, 6)}"
        sent, longer = (pipeline.prompts.text(own) for own in (text, text + random_text(rng, 3)))
        kept, openings, _ = open_end(sent, pipeline.covers, "", CONTEXT)
        taken = []
        for stem, overlap in openings:
            head, raw = [*kept, *stem], spelled(pipeline, longer[len(kept) + len(stem) :][:1])
            taken.append(longer[: len(head)] == head and raw.startswith(overlap) and raw != overlap)
        assert sum(taken) == 1, text


def first_odds(pipeline, tiny, prompt, keeps=lambda new: True):
    """By brute force, the share of each path: an opening, and a token whose new text `keeps` takes."""
    sent, odds = pipeline.prompts.text(prompt), {}
    kept, openings, _ = open_end(sent, pipeline.covers, "", CONTEXT)
    length = len(spelled(pipeline, sent))
    for stem, overlap in openings:
        head = [*kept, *stem]
        asked = {"echo": True, "logprobs": -1, "logprobs_mode": "raw_logprobs", "return_tokens_as_token_ids": True}
        scores = choice(tiny, prompt=head, max_tokens=1, **asked)["logprobs"]
        for token in range(pipeline.prompts.backend.get_vocab_size()):
            whole = spelled(pipeline, [*head, token])
            if whole.startswith(spelled(pipeline, sent)) and (whole[length:] or not overlap) and keeps(whole[length:]):
                odds[*head, token] = math.exp(
                    sum(scores["token_logprobs"][1:-1]) + scores["top_logprobs"][-1][f"token_id:{token}"]
                )
    return {path: each / sum(odds.values()) for path, each in odds.items()}


@pytest.mark.parametrize(
    ("prompt", "fields", "keeps"),
    [
        ("b.s a", {}, lambda new: True),
        ("ab \n ", {}, lambda new: True),
        ("b.s ", {"banned_text": ["A", " b"]}, lambda new: not re.search(b"a| b", new.lower())),
        ("b.s ", {"structured_outputs": {"regex": "[abl]+"}}, lambda new: re.fullmatch(b"[abl]+", new)),
    ],
    ids=["word", "white space", "ban", "grammar"],
)
def test_the_first_token_is_drawn_and_reported_with_its_path_s_share(pipeline, tiny, prompt, fields, keeps):
    expected, drawn = first_odds(pipeline, tiny, prompt, keeps), Counter()
    for seed in range(4):
        for own in post(tiny, prompt=prompt, **HEALED | fields | {"seed": seed}, n=128, max_tokens=1, logprobs=0)[
            "choices"
        ]:
            path = *own["prompt_token_ids"], *own["token_ids"]
            assert own["logprobs"]["token_logprobs"] == [pytest.approx(math.log(expected[path]), abs=1e-4)]
            drawn[path[:-1]] += 1
    assert len(drawn) > 1
    for head in {path[:-1] for path in expected}:
        share = sum(each for path, each in expected.items() if path[:-1] == head)
        assert abs(drawn[head] - 512 * share) <= 1 + 4 * math.sqrt(512 * share * (1 - share))


@pytest.mark.parametrize(
    ("fields", "shares"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [4 / 38, 25 / 38, 9 / 38]),
        ({"top_k": 2}, [0, 5 / 8, 3 / 8]),
        ({"min_p": 0.5}, [0, 5 / 8, 3 / 8]),
        ({"top_p": 0.7}, [0, 5 / 8, 3 / 8]),
        ({"top_p": 0}, [0, 1, 0]),
    ],
)
def test_an_opening_is_drawn_as_a_token_is(fields, shares):
    drawn = list(draw([*np.log([2, 5, 3]), -math.inf], SamplingParams(n=1000, **fields), 1))
    assert {at: math.exp(logprob) for at, logprob in drawn} == pytest.approx(
        {at: it for at, it in enumerate(shares) if it}
    )
    assert np.bincount([at for at, _ in drawn], minlength=3) / 1000 == pytest.approx(shares, abs=0.05)


def test_a_prompt_is_healed_alike_alone_and_among_others(tiny):
    prompts, asked = ["b.s a", "ab \n ", "l 世", "s"] * 3, HEALED | {"n": 2, "max_tokens": 12, "logprobs": 2}
    together = post(tiny, prompt=prompts, **asked)["choices"]
    alone = [own for prompt in prompts[:4] for own in post(tiny, prompt=prompt, **asked)["choices"]] * 3
    assert [own | {"index": 0} for own in together] == [own | {"index": 0} for own in alone]


def test_a_space_that_the_template_trims_is_not_written_twice(pipeline, tiny):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b.s "}]
    reply = post(tiny, messages=messages, continue_final_message=True, **HEALED, max_tokens=2)
    [own] = reply["choices"]
    whole = spelled(pipeline, reply["prompt_token_ids"] + own["token_ids"]).decode(errors="replace")
    assert whole.endswith("b.s " + own["message"]["content"])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"token_healing": True},
        {"skip_special_tokens": False},
        {"skip_special_tokens": False, "include_stop_str_in_output": True, "ignore_eos": False},
        {"structured_outputs": {"regex": "[^<]*"}, "ignore_eos": False},
    ],
    ids=["plain", "healed", "specials", "closing", "grammar"],
)
def test_no_reply_holds_a_banned_string_whatever_the_bias(pipeline, tiny, fields):
    banned, bytes_of = ["AB", "É", "世界", "s l", "s>"], pipeline.vocabulary.bytes_of
    tempting = "|".join(banned).lower().encode()
    bias = {str(token): 100 for token, raw in enumerate(bytes_of) if raw and (raw in tempting or token <= EOS)}
    asked = {"prompt": ["b.a", "l s "], "n": 8, "seed": 1, "max_tokens": 60, "ignore_eos": True, "logit_bias": bias}

    def found(**more):
        texts = [own["text"].lower() for own in post(tiny, **asked | fields | more)["choices"]]
        return [string for string in banned if any(string.lower() in text for text in texts)]

    assert len(found()) >= 3
    assert found(banned_text=banned) == []


def test_an_end_token_that_is_not_shown_is_not_banned(tiny):
    asked = {
        "prompt": "a",
        "banned_text": ["s>"],
        "skip_special_tokens": False,
        "logit_bias": {str(EOS): 100},
        "seed": 1,
    }
    assert choice(tiny, **asked)["finish_reason"] == "stop"
    assert choice(tiny, **asked, include_stop_str_in_output=True)["finish_reason"] == "length"
