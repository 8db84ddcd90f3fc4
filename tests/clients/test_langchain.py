import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.clients.common import QUESTION, REPORT, City, Forecast
from tests.server.asking import MODEL


@tool
def weather(city: City) -> str:
    """Reports a city's weather."""
    return REPORT


@pytest.fixture(params=["chat", "responses"])
def model(request):
    return ChatOpenAI(model=MODEL, temperature=0, max_retries=0, use_responses_api=request.param == "responses")


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(model, method):
    assert isinstance(model.with_structured_output(Forecast, method=method).invoke(QUESTION), Forecast)


def test_a_streamed_tool_round_trip(model):
    first, *others = model.bind_tools([weather], tool_choice="weather").stream(QUESTION)
    message = sum(others, first)
    (call,) = message.tool_calls
    result = weather.invoke(call)
    assert (result.content, result.tool_call_id) == (REPORT, call["id"])
    assert model.invoke([HumanMessage(QUESTION), message, result], max_tokens=8).text
