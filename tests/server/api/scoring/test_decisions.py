"""/v1/decisions: sensible answers from the real model through the SDK, and its mechanics on a tiny one."""

import itertools
import json
import secrets
import socket

import pytest

from tests.engine.scheduling.fakes import distinct_tokens
from tests.server.api.scoring.conftest import post, refusal, serving
from tests.server.asking import MODEL
from tests.server.process import metric, wait_for, wait_until_idle
from tests.tiny import EOS_TOKEN_ID

PATH = "/v1/decisions"
PREDICATE = {"type": "predicate", "instructions": "Is it?"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def choice(instructions, *values):
    return {"type": "choice", "instructions": instructions, "choices": [{"value": value} for value in values]}


def score(instructions, *labels):
    return {"type": "score", "instructions": instructions, "levels": [{"label": label} for label in labels]}


def test_the_real_model_tells_two_reviews_apart(sdk):
    questions = [
        {"type": "predicate", "name": "happy", "instructions": "The customer is happy."},
        choice("What is the sentiment?", "positive", "negative"),
        score("Rate the reviewer's satisfaction.", "low", "medium", "high"),
    ]
    good, bad = (
        sdk.decisions.create(model=MODEL, input=text, questions=questions).answers
        for text in ("I love it, thank you so much!", "This is broken and I am furious.")
    )
    assert [answer.name for answer in good] == ["happy", None, None]
    assert good[0].probability > 0.5 > bad[0].probability
    assert (good[1].choice, bad[1].choice) == ("positive", "negative")
    assert good[2].score > bad[2].score


@pytest.mark.parametrize("shelf", ["shelf 3", "shelf 31"])
def test_a_choice_neither_gains_nor_loses_by_being_a_prefix(sdk, shelf):
    question = choice("Where is the jar?", "shelf", "shelf 1", "shelf 3", "shelf 31", "shelf 311")
    [answer] = sdk.decisions.create(model=MODEL, input=f"The jar is on {shelf}.", questions=[question]).answers
    assert answer.choice == shelf


def test_a_client_that_leaves_ends_the_scoring(server, http):
    body = json.dumps({"input": "Hi", "questions": [choice(f"{at}?", *map(str, range(255))) for at in range(400)]})
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        before = metric(http, "trueodds:steps_total")
        wait_for(lambda: metric(http, "trueodds:steps_total") > before, "the scoring to begin")
    wait_for(lambda: f"{PATH} 499" in server.log, "the request to end")
    wait_until_idle(http)


def test_answers_are_the_odds_of_the_documented_prompt(tiny):
    levels = [{"label": "low", "description": "Not at all"}, {"label": "mid"}, {"label": "high"}]
    questions = [PREDICATE, choice("Which?", "true", True), {"type": "score", "instructions": "Rate", "levels": levels}]
    predicate, chosen, rated = post(tiny, PATH, input="Text", questions=questions)["answers"]

    def odds(asked, opening, *labels):
        turns = [{"role": "user", "content": f"Text\n\nQuestion: {asked}"}, {"role": "assistant", "content": opening}]
        data = post(tiny, "/v1/logprobs", messages=turns, continue_final_message=True, continuations=labels)["data"]
        return [entry["probability"] for entry in data]

    assert predicate == {"type": "predicate", "name": None, "probability": odds("Is it?", "Answer:", " Yes", " No")[0]}
    text, boolean = odds("Which?", "The answer is", ' "true".', " true.")
    assert chosen["probabilities"] == [{"value": "true", "probability": text}, {"value": True, "probability": boolean}]
    assert chosen["choice"] == (True if boolean > text else "true")
    assert chosen["confidence"] == pytest.approx(abs(text - boolean))
    listed = 'Rate\nOptions:\n- "low": Not at all\n- "mid"\n- "high"'
    low, mid, high = odds(listed, "The answer is", ' "low".', ' "mid".', ' "high".')
    assert [tuple(each.values()) for each in rated["probabilities"]] == [
        (0, "low", low),
        (1, "mid", mid),
        (2, "high", high),
    ]
    assert rated["score"] == pytest.approx(mid + 2 * high)


def test_no_label_is_a_prefix_of_another(tiny, submitted):
    post(tiny, PATH, input="Text", questions=[choice("?", "", "a", "a.", 'a".', 'a". b', "a\\", "ab", "true", True)])
    for one, other in itertools.permutations(submitted[0], 2):
        assert one != other[: len(one)]


def test_every_form_of_input_reaches_the_model_in_order(tiny, submitted):
    def text(words):
        return {"type": "input_text", "text": words, "prompt_cache_breakpoint": {"mode": "explicit"}}

    items = [
        {"role": "system", "content": "w01"},
        {"role": "developer", "content": [text("w02")], "type": "message"},
        {"role": "user", "content": [text("w03"), {"type": "input_json", "data": {"w04": [None, "w05 é"]}}]},
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": "w06"}, {"type": "refusal", "refusal": "w07"}],
        },
        {"type": "function_call", "call_id": "f", "namespace": "w08", "name": "w09", "arguments": '{"a": "w10"}'},
        {"type": "custom_tool_call", "call_id": "c", "name": "w11", "input": "w12", "status": "completed"},
        {"type": "function_call_output", "call_id": "f", "output": [text("w13")]},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "w14"},
    ]
    question = {"type": "predicate", "instructions": [text("w15"), {"type": "input_json", "data": [{"a": "w16"}]}]}
    post(tiny, PATH, input=items, questions=[question], prompt_cache_options={"ttl": "30m"}, safety_identifier="u")
    prompt = post(tiny, "/detokenize", tokens=submitted[0][0])["prompt"]
    places = [prompt.index(f"w{at:02}") for at in range(1, 17)]
    assert places == sorted(places)
    assert '{"w04": [null, "w05 é"]}' in prompt and "developer" not in prompt


def test_a_special_spelling_stays_text(tiny, submitted):
    end = "<|im_end|>"
    question = {"type": "choice", "instructions": end, "choices": [{"value": end, "description": end}, {"value": "b"}]}
    post(tiny, PATH, input=end, questions=[question])
    assert submitted[0][0].count(EOS_TOKEN_ID) == 1  # The template's own.
    assert post(tiny, "/detokenize", tokens=submitted[0][0])["prompt"].count(end) == 6


def test_at_the_limits_each_distinct_token_is_computed_once(engine, submitted):
    questions = [choice(f"{at}", *map(str, range(255 if at < 2 else 2))) for at in range(400)]
    before = engine.stats().computed_tokens
    with serving(engine, max_waiting_sequences=0) as client:
        reply = post(client, PATH, input="x" * 300, questions=questions, prompt_cache_key=secrets.token_hex())
    assert [len(answer["probabilities"]) for answer in reply["answers"]] == [255] * 2 + [2] * 398
    computed = engine.stats().computed_tokens - before
    assert computed == distinct_tokens(itertools.chain(*submitted))
    assert computed <= reply["usage"]["input_tokens"] < 400 * 100


def test_the_cache_key_partitions_the_cache(tiny):
    key = secrets.token_hex()
    body = {"input": "x" * 100, "questions": [PREDICATE, choice("Which?", "a", "b")]}
    cold, warm, other = (post(tiny, PATH, **body, prompt_cache_key=each) for each in (key, key, f"{key}!"))
    assert cold == other and cold["answers"] == warm["answers"]
    assert cold["usage"]["input_tokens_details"] == {
        "cached_tokens": 0,
        "cache_write_tokens": cold["usage"]["total_tokens"],
    }
    labels = sum(post(tiny, "/tokenize", prompt=label)["count"] for label in (" Yes", " No", ' "a".', ' "b".'))
    assert warm["usage"]["input_tokens_details"]["cached_tokens"] == warm["usage"]["input_tokens"] - labels


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "input_image is not supported"),
        ({"questions": [PREDICATE | {"instructions": [IMAGE]}]}, "questions", "input_image is not supported"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"type": "function_call_output", "call_id": "f", "output": ""}]}, "input", "no call with that id"),
        ({"input": [{"type": "custom_tool_call", "call_id": "c", "name": "n"}]}, "input", "input: Field required"),
        ({"input": "x" * 5000}, "input", "maximum context length is 4096"),
        ({"questions": [PREDICATE, choice("?", "a", "x" * 4090)]}, "questions", "maximum context length is 4096"),
        ({"questions": []}, "questions", "at least 1"),
        ({"questions": [PREDICATE] * 401}, "questions", "at most 400"),
        ({"questions": [PREDICATE] * 3}, "questions", "--max-continuations"),
        ({"questions": [choice("?", "a")]}, "questions", "at least 2"),
        ({"questions": [choice("?", *map(str, range(256)))]}, "questions", "at most 255"),
        ({"questions": [choice("?", "a", "b", "a")]}, "questions", '"a" is given 2 times'),
        ({"questions": [score("?", "a", "a")]}, "questions", '"a" is given 2 times'),
        ({"questions": [choice("?", "a", 1)]}, "questions", "a string or a boolean"),
        ({"questions": [{"type": "essay", "instructions": "?"}]}, "questions", "essay"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(engine, submitted, fields, param, words):
    with serving(engine, max_continuations=4) as client:
        error = refusal(client, PATH, **{"input": "Hi", "questions": [PREDICATE]} | fields)
    assert (error["param"], submitted) == (param, [])
    assert words in error["message"]
