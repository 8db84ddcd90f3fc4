import openai
import pytest

from tests.clients.common import GRANITE, QUESTION, REPORT, WEATHER, Forecast, Place
from tests.server.asking import MODEL

MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY = {"model": MODEL, "temperature": 0}
ONE_CALL = {"tools": [openai.pydantic_function_tool(Place)], "tool_choice": "required"}


def test_chat_parse_and_its_stream_helper_agree(sdk):
    request = {"messages": MESSAGES, "response_format": Forecast, "logprobs": True, **GREEDY}
    (whole,) = sdk.chat.completions.parse(**request).choices
    with sdk.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert isinstance(whole.message.parsed, Forecast)
    assert (streamed.message.parsed, streamed.logprobs.content) == (whole.message.parsed, whole.logprobs.content)


def test_a_streamed_chat_call_is_valid_input(sdk):
    with sdk.chat.completions.stream(messages=MESSAGES, **ONE_CALL, **GREEDY) as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Place)
    messages = [*MESSAGES, first.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
    second = sdk.chat.completions.create(messages=messages, max_tokens=8, **GREEDY)
    assert second.choices[0].message.content


def test_parse_raises_on_a_cut_reply(sdk):
    with pytest.raises(openai.LengthFinishReasonError):
        sdk.chat.completions.parse(messages=MESSAGES, response_format=Forecast, max_tokens=3, **GREEDY)


def test_responses_parse_and_its_stream_helper_agree(sdk):
    request = {"input": QUESTION, "text_format": Forecast, **GREEDY}
    whole = sdk.responses.parse(**request)
    with sdk.responses.stream(**request) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        streamed = stream.get_final_response()
    assert isinstance(whole.output_parsed, Forecast)
    assert (text, streamed.output_parsed) == (whole.output_text, whole.output_parsed)


def test_a_streamed_responses_call_is_valid_input_replayed_or_stored(sdk):
    with sdk.responses.stream(input=QUESTION, **ONE_CALL, **GREEDY) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert isinstance(call.parsed_arguments, Place)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    stored = sdk.responses.create(input=[result], previous_response_id=first.id, max_output_tokens=8, **GREEDY)
    replayed = sdk.responses.create(input=[*MESSAGES, call, result], max_output_tokens=8, **GREEDY)
    assert stored.output_text == replayed.output_text != ""


def test_granite_calls_a_tool_and_reads_its_result(granite, sdk):
    create = sdk.with_options(base_url=f"{granite.url}/v1").chat.completions.create
    request = {"model": GRANITE, "tools": [{"type": "function", "function": WEATHER}], "tool_choice": "auto"}
    first = create(messages=MESSAGES, temperature=0, **request).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.arguments) == ("tool_calls", '{"city": "Paris"}')
    messages = [*MESSAGES, first.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
    assert "snow" in create(messages=messages, temperature=0, **request).choices[0].message.content
    assert "hermes format (the model's own)" in granite.log
