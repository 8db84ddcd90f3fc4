"""Earlier turns, replayed or stored."""

import openai
import pytest

from tests.server.asking import HI, choice
from tests.server.structured.families import CALLS, DIAL
from tests.server.structured.serving import says
from trueodds.server.errors import ApiError
from trueodds.server.pipeline.store import ResponseStore, Stored
from trueodds.server.structured.formats import HERMES

TOOLS = [{"type": "function", **DIAL}]
THEIRS = {"authorization": "Bearer theirs"}


def odds(responses, **fields):
    """The next token's logprobs: a fingerprint of the prompt."""
    response = responses.create(**fields, tools=TOOLS, max_output_tokens=1, temperature=0, top_logprobs=3)
    return [entry.model_dump() for entry in response.output[0].content[0].logprobs]


def test_every_way_to_give_history_makes_chats_prompt(tiny, responses):
    script = says(f"<think>Hm.</think>So:{CALLS[HERMES] % 1}{CALLS[HERMES] % 2}")
    first = responses.create(input="Hi", instructions="Not kept.", tools=TOOLS, extra_body=script)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in first.output[2:]]

    tools = [{"type": "function", "function": DIAL}]
    message = choice(tiny, messages=HI, tools=tools, **script)["message"]
    answers = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in message["tool_calls"]]
    messages = [{"role": "system", "content": "Be brief."}, *HI, message, *answers]
    expected = choice(tiny, messages=messages, tools=tools, max_tokens=1, temperature=0, logprobs=3)["logprobs"][
        "content"
    ]

    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    assert len(expected) == 1
    for history in (
        {"previous_response_id": first.id, "input": results},
        {"input": [*HI, *first.output, *results]},
        {"input": [*parts, *(item.model_dump() for item in first.output), *results]},
        {"input": [*HI, *references, *results]},
    ):
        assert odds(responses, instructions="Be brief.", **history) == expected
    assert odds(responses, instructions="Be brief.", input=[*HI, *first.output[1:], *results]) != expected


def test_a_chain_outlives_its_first_link(responses):
    first = responses.create(input="One", extra_body=says("1"))
    *_, last = responses.create(input="Two", previous_response_id=first.id, stream=True, extra_body=says("2"))
    responses.delete(first.id)
    turns = zip(["user", "assistant"] * 3, ["One", "1", "Two", "2", "Three"], strict=False)
    replayed = [{"role": role, "content": content} for role, content in turns]
    assert odds(responses, input="Three", previous_response_id=last.response.id) == odds(responses, input=replayed)


def test_a_response_is_kept_for_its_key_until_it_is_deleted(responses):
    created = responses.create(input="Hi", metadata={"run": "7"}, top_logprobs=2, max_output_tokens=4)
    uses = (
        lambda **options: responses.retrieve(created.id, **options),
        lambda **options: responses.create(input="Hi", previous_response_id=created.id, **options),
        lambda **options: responses.create(input=[{"id": created.output[0].id}], **options),
        lambda **options: responses.delete(created.id, **options),
    )

    def assert_unknown(**options):
        for use in uses:
            with pytest.raises(openai.NotFoundError, match=created.id):
                use(**options)

    assert_unknown(extra_headers=THEIRS)
    assert responses.retrieve(created.id) == created and created.metadata == {"run": "7"}
    responses.delete(created.id)
    assert_unknown()


@pytest.mark.parametrize("fields", [{"store": False}, {"top_logprobs": 250}], ids=["asked", "too-large"])
def test_a_response_that_is_not_stored_says_so(responses, fields):
    created = responses.create(input="Hi", max_output_tokens=12, extra_body={"ignore_eos": True, "seed": 1}, **fields)
    assert created.store is False
    with pytest.raises(openai.NotFoundError, match="--max-stored-response-bytes"):
        responses.retrieve(created.id)


def test_a_reference_must_be_known_and_come_once(responses):
    item_id = responses.create(input="Hi", extra_body=says("Yes")).output[0].id
    with pytest.raises(openai.BadRequestError, match="twice"):
        responses.create(input=[{"id": item_id}] * 2)
    with pytest.raises(openai.NotFoundError, match="No item"):
        responses.create(input=[{"id": item_id + "9"}])


def test_a_full_store_takes_the_least_used_response_of_the_largest_tenant():
    store, entry = ResponseStore(40), Stored(b"12345", b"67890")
    assert all(store.put(*name, entry) for name in ("a1", "b1", "b2", "b3"))
    store.get("b", "1")
    assert store.put("b", "4", entry) and not store.put("a", "2", Stored(b"x" * 41, b""))
    with pytest.raises(ApiError):
        store.get("b", "2")
    assert all(store.get(*name) is entry for name in ("a1", "b1", "b3", "b4"))
