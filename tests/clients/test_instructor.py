import instructor
import pytest

from tests.clients.common import MAX_TOKENS, QUESTION, Forecast
from tests.server.asking import MODEL

REQUEST = {"model": MODEL, "temperature": 0, "max_tokens": MAX_TOKENS, "response_model": Forecast, "max_retries": 0}
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_a_reply_validates_at_the_first_try(sdk, mode):
    client = instructor.from_openai(sdk, mode=instructor.Mode[mode])
    assert isinstance(client.create(messages=MESSAGES, **REQUEST), Forecast)


def test_partial_objects_grow_into_the_whole_one(sdk):
    client = instructor.from_openai(sdk)
    partials = [each.model_dump() for each in client.create_partial(messages=MESSAGES, **REQUEST)]
    assert partials[0] != partials[-1] == client.create(messages=MESSAGES, **REQUEST).model_dump()
