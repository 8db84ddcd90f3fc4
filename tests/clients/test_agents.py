import asyncio

import pytest
from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI

from tests.clients.common import QUESTION, REPORT, City, Forecast
from tests.server.asking import MODEL


@function_tool
def weather(city: City) -> str:
    """Reports a city's weather."""
    return REPORT


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", [OpenAIResponsesModel, OpenAIChatCompletionsModel], ids=["responses", "chat"])
def test_a_tool_round_trip_ends_in_a_structured_reply(route, streamed):
    # After the call, the runner leaves the choice to the model. The bias on "{" and '{"' makes it answer.
    settings = ModelSettings(temperature=0, tool_choice="weather", extra_body={"logit_bias": {"107": 20, "39428": 20}})

    async def run():
        async with AsyncOpenAI(max_retries=0) as client:
            model = route(MODEL, client)
            agent = Agent("Forecaster", model=model, tools=[weather], output_type=Forecast, model_settings=settings)
            if not streamed:
                return await Runner.run(agent, QUESTION, max_turns=2)
            result = Runner.run_streamed(agent, QUESTION, max_turns=2)
            async for _ in result.stream_events():
                continue
            return result

    result = asyncio.run(run())
    assert [item.output for item in result.new_items if item.type == "tool_call_output_item"] == [REPORT]
    assert isinstance(result.final_output, Forecast)
