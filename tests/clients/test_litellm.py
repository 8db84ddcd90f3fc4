import json

import litellm
import pytest

from tests.clients.common import GRANITE, MAX_TOKENS, QUESTION, REPORT, WEATHER, Forecast
from tests.server.asking import MODEL

MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0, "max_tokens": MAX_TOKENS}


def test_structured_output_with_logprobs():
    reply = litellm.completion(f"openai/{MODEL}", MESSAGES, response_format=Forecast, logprobs=True, **GREEDY)
    (choice,) = reply.choices
    Forecast.model_validate_json(choice.message.content)
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("provider", "prefix"), [("openai", "/v1"), ("anthropic", "")])
def test_granite_calls_a_tool_and_reads_its_result(granite, provider, prefix, streamed):
    def ask(messages):
        request = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "auto", "stream": streamed}
        reply = litellm.completion(
            f"{provider}/{GRANITE}", messages, api_base=granite.url + prefix, **request, **GREEDY
        )
        return (litellm.stream_chunk_builder(list(reply)) if streamed else reply).choices[0]

    first = ask(MESSAGES)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    second = ask([*MESSAGES, first.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}])
    assert second.finish_reason == "stop" and "snow" in second.message.content
