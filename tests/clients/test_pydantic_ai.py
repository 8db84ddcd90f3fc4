import pytest
from pydantic_ai import Agent, NativeOutput

from tests.clients.common import MAX_TOKENS, QUESTION, REPORT, City, Forecast
from tests.server.asking import MODEL

SETTINGS = {"temperature": 0, "max_tokens": MAX_TOKENS}
each_route = pytest.mark.parametrize("model", [f"openai:{MODEL}", f"openai-chat:{MODEL}"], ids=["responses", "chat"])


@each_route
@pytest.mark.parametrize("output_type", [Forecast, NativeOutput(Forecast)], ids=["tool", "native"])
def test_structured_output(model, output_type):
    agent = Agent(model, output_type=output_type, model_settings=SETTINGS, retries=0)
    assert isinstance(agent.run_sync(QUESTION).output, Forecast)


@each_route
def test_a_streamed_tool_round_trip(model):
    asked = []

    def weather(city: City) -> str:
        """Reports a city's weather."""
        asked.append(city)
        return REPORT

    async def read_all(context, events):
        async for _ in events:
            continue

    def settings(context):
        return SETTINGS | {"tool_choice": "none" if asked else "required"}

    agent = Agent(model, tools=[weather], output_type=NativeOutput(Forecast), model_settings=settings, retries=0)
    result = agent.run_sync(QUESTION, event_stream_handler=read_all)
    assert len(asked) == 1 and isinstance(result.output, Forecast)
