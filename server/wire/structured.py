"""The request fields that ask for structured output or offer tools."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, field_validator, model_validator
from pydantic_core import from_json

from trueodds.server.encoding import Json
from trueodds.server.structured.demand import ToolMode
from trueodds.server.wire.base import Items, WireModel, one_of


def _parsed(schema: object) -> object:
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


class NamedSchema(WireModel):
    name: str = "response"
    description: str | None = None
    content: Json = Field(alias="schema")
    """A JSON Schema. It constrains the reply, and is not shown to the model."""
    strict: bool | None = None
    """The schema is enforced either way."""


class ResponseFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_a_bare_schema(cls, given: Any) -> Any:
        """llama.cpp and SGLang take it as `schema`, and TGI as `value`."""
        match given:
            case {"schema": schema, **rest} | {"value": schema, **rest} if schema:
                if rest.get("type") in ("json_object", "json_schema") and rest.get("json_schema") is None:
                    return rest | {"type": "json_schema", "json_schema": {"schema": schema}}
        return given

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema and the type "json_schema" go together')
        return self


class StructuredOutputs(WireModel):
    unsupported: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: Annotated[Json, BeforeValidator(_parsed, Json | str)] | None = Field(None, alias="json")
    """A JSON Schema, as an object or as text."""
    json_object: bool = False
    """Any JSON object."""
    regex: str | None = None
    """The whole reply matches it."""
    choice: Annotated[Items[str], Field(min_length=1), one_of('a list of texts, as in ["yes", "no"]')] | None = None
    """The reply is one of these."""
    grammar: str | None = None
    """Lark or GBNF."""

    @field_validator("regex")
    @classmethod
    def _ends_whole(cls, regex: str) -> str:
        if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
            raise ValueError("It ends in a backslash that escapes nothing")
        return regex

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = (self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("Give exactly one of json, json_object, regex, choice and grammar")
        return self


OptionalStructure = Annotated[StructuredOutputs | None, BeforeValidator(lambda value: None if value == {} else value)]


class FunctionName(WireModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]+$", max_length=256)


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    """A JSON Schema of an object. Without it, the function takes no arguments."""
    strict: bool = False
    """Enforce `parameters` even where `tool_choice` leaves the call to the model."""

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, schema: Json) -> Json:
        if schema.get("type", "object") != "object":
            raise ValueError('Its type should be "object"')
        return schema


class Tool(WireModel):
    type: Literal["function"]
    function: Function
    _sent: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(value)
        if isinstance(value, dict):
            tool._sent = {**value, "function": {key: it for key, it in value["function"].items() if it is not None}}
        return tool

    @property
    def sent(self) -> Json:
        """The tool with all its keys in their order, since templates print it whole."""
        return self._sent


class NamedChoice(WireModel):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(WireModel):
    mode: Literal["auto", "required"]
    tools: Items[NamedChoice] = Field(min_length=1)


class AllowedChoice(WireModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class AnswerFields(WireModel):
    response_format: ResponseFormat | None = None
    """Holds the reply to any JSON object, or to a JSON Schema."""
    structured_outputs: OptionalStructure = None
    """Holds the reply to a JSON Schema, a regex, a list of choices or a grammar."""


class ToolFields(AnswerFields):
    tools: Items[Tool] = Field(default_factory=list)
    """Functions that the reply may call."""
    tool_choice: Annotated[
        ToolMode | Annotated[NamedChoice | AllowedChoice, Field(discriminator="type")],
        one_of('"none", "auto", "required", {"type": "function", "function": {"name": ...}} or allowed_tools'),
    ] = "auto"
    """A required or named call is enforced by a grammar."""
    parallel_tool_calls: bool = True
    """Whether a reply may hold more than one call."""
