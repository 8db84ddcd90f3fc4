"""The shapes of replies: to the OpenAI SDK, to /docs, and streamed beside whole."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.asking import CAT, CONTEXT, DOG, EOS, HI, LONE_C3, MODEL, choice, forced, post, stream
from trueodds.server.wire.replies import ChatReply, CompletionReply

# The SDK marks the completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

EVERYTHING = {"logprobs": 2, "logprobs_detail": True, "return_token_ids": True, "prompt_logprobs": 1}
TALE = {"prompt": "A short tale:", "seed": 31, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}


def add_up(total, part):
    """Joins a chunk's choice to those before it, as a client would."""
    for key, value in part.items():
        if isinstance(value, dict) and key in ("delta", "logprobs"):
            total[key] = add_up(total.get(key) or {}, value)
        elif isinstance(value, str | list) and total.get(key):
            total[key] = total[key] + value
        elif value is not None or key not in total:
            total[key] = value
    return total


@pytest.mark.parametrize(
    "route", [{"messages": HI}, {"prompt": ["Hi", "🦊🦊🦊"], "echo": True}], ids=["chat", "completions"]
)
@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 3, "n": 2, "temperature": 1.5, "stop": ["e t", "ou"], **EVERYTHING},
        {"logprobs": 1, "stop": "t c", **forced(CAT)},
        {"logprobs": 1, "stop": " cat cat dog", **forced(CAT)},
        {"logprobs": 1, **forced(LONE_C3)},
        {"logprobs": 1, **forced(EOS)},
    ],
    ids=["everything", "stopped", "nearly stopped", "half characters", "ended at once"],
)
def test_a_whole_reply_is_the_sum_of_its_stream(http, route, fields):
    body = route | fields | {"max_tokens": 5, "stream_options": {"include_usage": True}}
    whole, chunks = post(http, **body), stream(http, **body)
    for reply in (whole, *chunks):
        (ChatReply if "messages" in body else CompletionReply).model_validate(reply)
    summed = [{} for _ in whole["choices"]]
    for part in (part for chunk in chunks for part in chunk["choices"]):
        assert not summed[part["index"]].get("finish_reason")
        add_up(summed[part["index"]], part)
    for streamed, expected in zip(summed, whole["choices"], strict=True):
        if "message" in expected:
            expected["delta"] = {key: value for key, value in expected.pop("message").items() if value is not None}
        assert streamed == expected
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for key in ("prompt_token_ids", "prompt_logprobs"):
        assert [chunk[key] for chunk in chunks if key in chunk] == ([whole[key]] if key in whole else [])


def test_the_sdk_reads_chat(sdk):
    asked = {"model": MODEL, "messages": HI, "max_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = sdk.chat.completions.create(**asked, **forced(CAT))
    assert [each.message.content for each in whole.choices] == [" cat cat cat"] * 2
    assert (whole.model, whole.usage.prompt_tokens, whole.usage.completion_tokens) == (MODEL, 31, 6)
    with sdk.chat.completions.stream(**asked, **forced(CAT), stream_options={"include_usage": True}) as events:
        events.until_done()
        streamed = events.current_completion_snapshot
    assert [each.logprobs for each in streamed.choices] == [each.logprobs for each in whole.choices]
    assert streamed.usage.total_tokens == 37


def test_the_sdk_reads_completions(sdk):
    whole = sdk.completions.create(
        model=MODEL, prompt=[[CAT], [DOG, DOG]], n=2, max_tokens=2, logprobs=0, **forced(DOG)
    )
    assert [(each.index, each.text) for each in whole.choices] == [(index, " dog dog") for index in range(4)]
    assert whole.choices[0].logprobs.text_offset == [0, 4]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 8)
    # The SDK's strict types leave no room for the null finish_reason that OpenAI also streams: so, one token.
    (chunk,) = sdk.completions.create(model=MODEL, prompt="Hi", max_tokens=1, stream=True, **forced(DOG))
    assert (chunk.choices[0].text, chunk.choices[0].finish_reason) == (" dog", "length")


def test_the_sdk_reads_models_and_errors(sdk):
    (card,) = sdk.models.list()
    assert (card.id, card.max_model_len) == (MODEL, CONTEXT)
    assert sdk.models.retrieve(MODEL) == sdk.models.retrieve(MODEL.split("/")[1]) == card
    with pytest.raises(openai.NotFoundError, match=MODEL) as refused:
        sdk.chat.completions.create(model="gpt-4", messages=HI)
    assert (refused.value.code, refused.value.param) == ("model_not_found", "model")


def test_a_reply_is_valid_input(sdk):
    message = sdk.chat.completions.create(model=MODEL, messages=HI, **forced(EOS)).choices[0].message
    again = sdk.chat.completions.create(model=MODEL, messages=[*HI, message.model_dump(), *HI], max_tokens=1)
    assert again.usage.prompt_tokens > 31


def test_the_sdk_gets_the_same_bits_alone_in_a_crowd_and_from_the_cache(sdk):
    def tale(**fields):
        return sdk.completions.create(model=MODEL, prompt="", extra_body=TALE | fields).choices[0].logprobs

    alone = tale(cache_salt="alone")
    with ThreadPoolExecutor(4) as pool:
        crowd = [pool.submit(tale, prompt=[CAT] * size, logprobs=size, top_p=0.8) for size in (5, 9, 17)]
        assert tale(cache_salt="crowd") == alone == tale(cache_salt="alone")
        assert all(each.result() != alone for each in crowd)


def test_choices_come_prompt_by_prompt(http):
    asked = {"seed": 5, "n": 2, "max_tokens": 3}
    together = post(http, prompt=["One", "Two"], **asked)["choices"]
    apart = [each for prompt in ("One", "Two") for each in post(http, prompt=prompt, **asked)["choices"]]
    assert [each["text"] for each in together] == [each["text"] for each in apart]


def test_only_chat_leaves_out_the_final_end_of_sequence(http):
    asked = {"logprobs": 0, **forced(EOS)}
    assert choice(http, prompt="Hi", **asked)["logprobs"]["tokens"] == ["<|im_end|>"]
    assert choice(http, messages=HI, **asked)["logprobs"]["content"] == []
    assert len(choice(http, messages=HI, **asked, return_token_ids=True)["logprobs"]["content"]) == 1


def test_half_a_character_keeps_its_bytes(http):
    ended = choice(http, messages=HI, max_tokens=1, logprobs=True, **forced(LONE_C3))
    (entry,) = ended["logprobs"]["content"]
    assert (ended["message"]["content"], entry["token"], entry["bytes"]) == ("\ufffd", r"bytes:\xc3", [0xC3])


def test_completions_list_the_chosen_token_beside_the_alternatives(http):
    odds = choice(http, prompt="Hi", max_tokens=1, logprobs=2, logprobs_mode="raw_logprobs", **forced(CAT))["logprobs"]
    (top,) = odds["top_logprobs"]
    assert (len(top), top[" cat"]) == (3, odds["token_logprobs"][0])


def test_the_processors_are_listed_with_their_arguments(http):
    listed = {each["name"]: each for each in http.get("/v1/logits_processors").json()["data"]}
    assert {"dry", "hello_world", "slow"} <= set(listed)
    assert "temperature" in listed["temperature"]["args_schema"]["properties"]


def test_the_docs_describe_every_field_and_their_examples_work(http):
    assert "/openapi.json" in http.get("/docs").text
    assert http.head("/health").status_code == 200
    document = http.get("/openapi.json").json()
    for name in ("ChatRequest", "CompletionRequest"):
        schema = document["components"]["schemas"][name]
        assert [field for field, about in schema["properties"].items() if "description" not in about] == []
        assert post(http, **schema["examples"][0] | {"max_tokens": 1})["choices"]
    assert not any("422" in method["responses"] for path in document["paths"].values() for method in path.values())
