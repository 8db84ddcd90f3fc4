"""Prompts that come back, and their scores."""

import pytest

from tests.server.asking import CAT, DOG, EOS, HI, LONE_C3, VOCAB, choice, forced, post, stream

SCORE = {"echo": True, "logprobs": 2, "max_tokens": 0}


def test_scoring_gives_the_raw_logprobs_of_generating(http):
    made = choice(
        http, prompt=[CAT], max_tokens=6, seed=1, logprobs=2, logprobs_mode="raw_logprobs", return_token_ids=True
    )
    reply = post(http, prompt=[CAT, *made["token_ids"]], **SCORE, cache_salt="cold", temperature=0.5)
    (scored,) = reply["choices"]
    for column in ("token_logprobs", "top_logprobs"):
        assert scored["logprobs"][column] == [None, *made["logprobs"][column]]
    assert (scored["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 0)


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_count_characters_through_the_prompt_and_the_reply(http, as_ids):
    text = "é 🦊 ran<|im_end|> off"
    ids = choice(http, prompt=text, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    ended = choice(http, prompt=ids if as_ids else text, **SCORE | {"max_tokens": 2}, **forced(CAT))
    assert ended["text"] == text + " cat cat"
    tokens, offsets = ended["logprobs"]["tokens"], ended["logprobs"]["text_offset"]
    assert len(tokens) == len(ids) + 2
    assert offsets == sorted(offsets)
    for token, offset in zip(tokens, offsets, strict=True):
        assert ended["text"][offset:].startswith((" 🦊", "🦊") if token.startswith("bytes:") else token)


def test_a_prompt_that_ends_in_half_a_character_keeps_its_offsets(http):
    ended = choice(http, prompt=[DOG, LONE_C3], **SCORE | {"max_tokens": 1}, **forced(CAT))
    assert (ended["text"], ended["logprobs"]["text_offset"]) == (" dog\ufffd cat", [0, 4, 5])


def test_an_evaluation_gets_an_entry_for_the_end_of_sequence(http):
    odds = choice(http, prompt=[[CAT, DOG]], **SCORE | {"max_tokens": 1}, **forced(EOS))["logprobs"]
    assert odds["tokens"] == [" cat", " dog", "<|im_end|>"]
    assert odds["top_logprobs"][1][" dog"] == odds["token_logprobs"][1]


def test_a_prompt_alone_comes_back_whole_and_streamed(http):
    assert choice(http, prompt="Rivers run", echo=True, max_tokens=0)["text"] == "Rivers run"
    whole = choice(http, prompt=[CAT], **SCORE)
    assert whole["logprobs"] == {
        "tokens": [" cat"],
        "token_logprobs": [None],
        "top_logprobs": [None],
        "text_offset": [0],
    }
    assert [chunk["choices"] for chunk in stream(http, prompt=[CAT], **SCORE)] == [[whole]]


def test_prompt_logprobs_are_the_echoed_scores_by_id(http):
    prompt = [CAT, DOG, CAT]
    ended = choice(http, prompt=prompt, **SCORE, prompt_logprobs=4)
    first, *positions = ended["prompt_logprobs"]
    assert first is None
    for token, position, echoed in zip(prompt[1:], positions, ended["logprobs"]["top_logprobs"][1:], strict=True):
        actual, *others = [entry["rank"] for entry in position.values()]
        assert others == [rank for rank in (1, 2, 3, 4) if rank != actual]
        wanted = [entry for key, entry in position.items() if entry["rank"] <= 2 or key == str(token)]
        assert echoed == {entry["decoded_token"]: entry["logprob"] for entry in wanted}


def test_chat_scores_its_prompt(http):
    reply = post(http, messages=HI, max_tokens=0, prompt_logprobs=0, return_token_ids=True)
    assert [list(each) for each in reply["prompt_logprobs"][1:]] == [[str(id)] for id in reply["prompt_token_ids"][1:]]
    assert reply["choices"][0]["message"]["content"] == ""


@pytest.mark.parametrize("alternatives", [1, 5, 512, 513, pytest.param(-1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("route", ["completions", "chat"])
def test_the_actual_token_leads_each_map_whole_and_streamed(http, route, alternatives):
    """Inspect AI reads the first entry. The prompts have tokens of rank 1, of a middle rank and of a very low one."""
    prompt = {"prompt": "The capital of France is Paris zebra"} if route == "completions" else {"messages": HI}
    asked = prompt | {"max_tokens": 0, "prompt_logprobs": alternatives, "return_token_ids": True}
    if route == "chat" and alternatives == -1:
        asked |= {"messages": [{"role": "system", "content": "Hi"}], "add_generation_prompt": False}
    for reply in (post(http, **asked), stream(http, **asked)[0]):
        holder = reply if route == "chat" else reply["choices"][0]
        for token, position in zip(holder["prompt_token_ids"][1:], holder["prompt_logprobs"][1:], strict=True):
            actual, *others = [entry["rank"] for entry in position.values()]
            assert next(iter(position)) == str(token)
            assert others == [
                rank for rank in range(1, 1 + (VOCAB if alternatives == -1 else alternatives)) if rank != actual
            ]
