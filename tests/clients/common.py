"""What each client is asked for. The model is too small to choose well, so the tests check shapes and round trips."""

from typing import Literal

from pydantic import BaseModel, Field

GRANITE = "ibm-granite/granite-4.0-350m"
City = Literal["Paris", "Rome"]
QUESTION = "What is the weather in Paris?"
REPORT = "It is snowing."
MAX_TOKENS = 300  # So that a reply that never ends fails soon.


class Place(BaseModel):
    city: City
    coastal: bool


class Forecast(BaseModel):
    """A forecast. Its schema has $defs and $ref."""

    place: Place
    degrees: int = Field(ge=-40, le=50)


WEATHER = {
    "name": "get_weather",
    "description": "Reports the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
