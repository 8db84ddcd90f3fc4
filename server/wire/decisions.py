"""The body of /v1/decisions, as `openai.types.decision_create_params` has it."""

import json
from abc import abstractmethod
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, model_validator

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.wire.base import Items, WireModel, one_of
from trueodds.server.wire.items import CallItem, CustomCallItem, MessageItem, ResultItem, Text, as_items
from trueodds.server.wire.sampling import Priority

MAX_QUESTIONS, MAX_OPTIONS = 400, 255

_EXAMPLE: Json = {
    "input": "My parcel has not arrived after three weeks.",
    "questions": [
        {"type": "choice", "instructions": "What is wrong?", "choices": [{"value": "price"}, {"value": "delivery"}]}
    ],
}


def _typed(given: object) -> object:
    return given | {"type": given.get("type") or "message"} if isinstance(given, dict) else given


InputItem = Annotated[
    MessageItem | CallItem | CustomCallItem | ResultItem, Discriminator("type"), BeforeValidator(_typed)
]


class _Question(WireModel):
    instructions: Text
    name: str | None = None
    """Repeated in the answer. The model does not see it."""


class PredicateQuestion(_Question):
    type: Literal["predicate"]


class _QuestionWithOptions(_Question):
    @property
    @abstractmethod
    def options(self) -> list[tuple[str | bool, str | None]]:
        """Each value, with its description."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        [(value, count)] = Counter(value for value, _ in self.options).most_common(1)
        if count > 1:
            raise ValueError(f"{json.dumps(value, ensure_ascii=False)} is given {count} times; each must be unique")
        return self


class Choice(WireModel):
    value: Annotated[str | bool, one_of("a string or a boolean")]
    description: str | None = None


class ChoiceQuestion(_QuestionWithOptions):
    type: Literal["choice"]
    choices: Items[Choice] = Field(min_length=2, max_length=MAX_OPTIONS)

    @property
    def options(self) -> list[tuple[str | bool, str | None]]:
        return [(choice.value, choice.description) for choice in self.choices]


class Level(WireModel):
    label: str
    description: str | None = None


class ScoreQuestion(_QuestionWithOptions):
    type: Literal["score"]
    levels: Items[Level] = Field(min_length=2, max_length=MAX_OPTIONS)
    """From the lowest, whose value is 0."""

    @property
    def options(self) -> list[tuple[str | bool, str | None]]:
        return [(level.label, level.description) for level in self.levels]


Question = PredicateQuestion | ChoiceQuestion | ScoreQuestion


class DecisionRequest(WireModel):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    ignored = frozenset({"prompt_cache_options", "safety_identifier"})

    model: str | None = None
    input: Annotated[Items[InputItem], BeforeValidator(as_items, str | list[InputItem])]
    """A text, or a list of messages, tool calls and their outputs. It is computed once for all the questions."""
    questions: Items[Annotated[Question, Discriminator("type")]] = Field(min_length=1, max_length=MAX_QUESTIONS)
    prompt_cache_key: str = ""
    """Requests share cached prefixes only if they have the same key, `cache_salt` and API key."""
    cache_salt: str = ""
    priority: Priority = 0
    """Among one API key's requests, the lower goes first."""

    @model_validator(mode="after")
    def _is_a_conversation(self) -> Self:
        if not self.input:
            raise InvalidRequest("input must not be an empty list.", "input")
        called = {item.call_id for item in self.input if isinstance(item, CallItem | CustomCallItem)}
        for item in self.input:
            if isinstance(item, ResultItem) and item.call_id not in called:
                raise InvalidRequest(f"input has an output for {item.call_id!r}, but no call with that id.", "input")
        return self
