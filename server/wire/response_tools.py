"""The tools of a Responses request. To the model, each is a function of chat's."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.structured.demand import INPUT_KEY, InputGrammar, ToolMode
from trueodds.server.wire.base import Items, WireModel
from trueodds.server.wire.structured import Function, FunctionName

_KINDS = ("function", "custom", "namespace")
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "defer_loading": (False,),
    "async": (False,),
    "allowed_callers": (["direct"], ["direct", "programmatic"], ["programmatic", "direct"]),
}
_FREE_TEXT = {"type": "object", "properties": {INPUT_KEY: {"type": "string"}}, "required": [INPUT_KEY]}


def qualified(namespace: str | None, name: str) -> str:
    """The name that the model knows."""
    return f"{namespace}.{name}" if namespace else name


def _not_hosted(given: object) -> object:
    if isinstance(given, dict) and (kind := given.get("type", "function")) not in (*_KINDS, "allowed_tools"):
        raise ValueError(
            f"A tool of type {kind} is not supported; this server has function, custom and namespace tools"
        )
    return given


HOSTED_REFUSED = BeforeValidator(_not_hosted)


def _described(function: Json, *paragraphs: str | None) -> Json:
    return function | {"description": text} if (text := "\n\n".join(filter(None, paragraphs))) else function


class FunctionTool(Function):
    unsupported: ClassVar = _UNSUPPORTED

    type: Literal["function"]
    output_schema: Json | None = None
    """Shown to the model, after the description."""

    def function(self) -> Json:
        returns = self.output_schema and f"Its result follows this JSON Schema: {json.dumps(self.output_schema)}"
        sent = self.model_dump(exclude={"type", "output_schema"}, exclude_unset=True)
        return _described(sent, self.description, returns or None)


class AnyText(WireModel):
    type: Literal["text"]


class GrammarText(WireModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(FunctionName):
    unsupported: ClassVar = _UNSUPPORTED

    type: Literal["custom"]
    description: str | None = None
    format: AnyText | GrammarText = Field(default=AnyText(type="text"), discriminator="type")
    """A grammar is shown to the model, and always enforced."""

    @property
    def grammar(self) -> InputGrammar | None:
        return InputGrammar(self.format.syntax, self.format.definition) if self.format.type == "grammar" else None

    def function(self) -> Json:
        rules = (
            self.grammar
            and f"The {INPUT_KEY} must match this {self.grammar.syntax} grammar:\n{self.grammar.definition}"
        )
        function = _described({"name": self.name}, self.description, rules)
        return function | {"parameters": _FREE_TEXT, "strict": True}


class Namespace(FunctionName):
    type: Literal["namespace"]
    description: str | None = None
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


ResponseTool = Annotated[FunctionTool | CustomTool | Namespace, Field(discriminator="type"), HOSTED_REFUSED]


class Offer(NamedTuple):
    """A tool that may be called."""

    tool: FunctionTool | CustomTool
    namespace: str | None = None
    introduction: str | None = None  # Its namespace's description, which only the first member carries.

    @property
    def name(self) -> str:
        return qualified(self.namespace, self.tool.name)

    def for_chat(self) -> Json:
        function = self.tool.function() | {"name": self.name}
        return {"type": "function", "function": _described(function, self.introduction, function.get("description"))}


def offers_in(tools: Sequence[FunctionTool | CustomTool | Namespace]) -> Iterator[Offer]:
    for tool in tools:
        if not isinstance(tool, Namespace):
            yield Offer(tool)
            continue
        introduction = tool.description and f"About all {tool.name}.* functions: {tool.description}"
        yield from (Offer(it, tool.name, None if index else introduction) for index, it in enumerate(tool.tools))


class NamedTool(FunctionName):
    type: Literal["function", "custom", "namespace"]
    namespace: str | None = Field(None, exclude_if=lambda namespace: namespace is None)

    def among(self, offers: Sequence[Offer]) -> list[Json]:
        """As chat names functions. A member may be named without its namespace, if no other tool has that name."""
        if self.type == "namespace":
            found = [offer for offer in offers if offer.namespace == self.name]
        else:
            found = [offer for offer in offers if offer.name == qualified(self.namespace, self.name)]
            members = [offer for offer in offers if offer.tool.name == self.name and not self.namespace]
            found = found or (members if len(members) == 1 else [])
        if not found:
            raise InvalidRequest(f"tool_choice names {self.name}, which is not one of the tools.", "tool_choice")
        return [{"type": "function", "function": {"name": offer.name}} for offer in found]

    def for_chat(self, offers: Sequence[Offer]) -> Json:
        first, *others = named = self.among(offers)
        return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": named}} if others else first


class AllowedTools(WireModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Annotated[NamedTool, HOSTED_REFUSED]] = Field(min_length=1, max_length=1024)

    def for_chat(self, offers: Sequence[Offer]) -> Json:
        named = {it["function"]["name"]: it for tool in self.tools for it in tool.among(offers)}
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": list(named.values())}}


ResponseToolChoice = ToolMode | Annotated[NamedTool | AllowedTools, Field(discriminator="type")]
