import typing

import anthropic
import pytest
from anthropic import types

from tests.clients.common import GRANITE, MAX_TOKENS, QUESTION, REPORT, WEATHER, Forecast
from tests.server.asking import MODEL
from trueodds.server.wire import anthropic as wire

MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY = {"max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}
TOOLS = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]


@pytest.fixture
def messages():
    """Each reply and event is checked against the SDK's types."""
    return anthropic.Anthropic(max_retries=0, _strict_response_validation=True).messages


def test_a_whole_message_and_its_stream_agree(messages):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {"model": MODEL, "system": system, "messages": MESSAGES}
    whole = messages.create(**request, stop_sequences=[" Paris"], **GREEDY)
    with messages.stream(**request, stop_sequences=[" Paris"], **GREEDY) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    assert whole.content[0].text == text == streamed.content[0].text != ""
    assert (whole.stop_reason, whole.stop_sequence) == (streamed.stop_reason, " Paris") == ("stop_sequence", " Paris")
    usage = streamed.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == messages.count_tokens(**request).input_tokens


def test_thinking_streams_as_a_block_of_its_own(messages):
    script = {"logits_processors": [{"name": "force_text", "args": {"text": "<think>Hm.</think>Snow."}}]}
    thinking = {"type": "enabled", "budget_tokens": 100}
    with messages.stream(
        model=MODEL, messages=MESSAGES, max_tokens=200, thinking=thinking, extra_body=script
    ) as stream:
        thought, text = stream.get_final_message().content
    assert (thought.thinking, text.text) == ("Hm.", "Snow.")


def test_parse(messages):
    reply = messages.parse(model=MODEL, messages=MESSAGES, output_format=Forecast, **GREEDY)
    assert isinstance(reply.parsed_output, Forecast)


def test_a_refusal_is_the_sdk_s_own_error(messages):
    with pytest.raises(anthropic.NotFoundError) as raised:
        messages.create(model="other", messages=MESSAGES, max_tokens=1)
    assert types.ErrorResponse.model_validate(raised.value.body).error.type == "not_found_error"


@pytest.mark.parametrize("streamed", [False, True])
def test_granite_calls_a_tool_and_reads_its_result(granite, streamed):
    messages = anthropic.Anthropic(base_url=granite.url, _strict_response_validation=True).messages

    def ask(history):
        request = {"model": GRANITE, "messages": history, "tools": TOOLS, **GREEDY}
        if not streamed:
            return messages.create(**request)
        with messages.stream(**request) as stream:
            return stream.get_final_message()

    first = ask(MESSAGES)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
    second = ask([*MESSAGES, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert second.stop_reason == "end_turn" and "snow" in second.content[0].text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (types.message_create_params.MessageCreateParamsStreaming, wire.MessagesRequest),
        (types.MessageCountTokensParams, wire.CountTokensRequest),
        (types.OutputConfigParam, wire.OutputOptions),
        (types.ThinkingConfigEnabledParam, wire.ThinkingOptions),
        (types.ToolParam, wire.ClientTool),
        (types.TextBlockParam, wire.TextBlock),
        (types.ThinkingBlockParam, wire.ThinkingBlock),
        (types.ToolUseBlockParam, wire.ToolUseBlock),
        (types.ToolResultBlockParam, wire.ToolResultBlock),
    ],
    ids=lambda it: it.__name__,
)
def test_every_field_of_the_sdk_is_known(theirs, ours):
    known = {*ours.own, *ours.unsupported, *ours.ignored, "stop_sequences"}
    assert typing.get_type_hints(theirs).keys() - known == set()
