"""The body of /v1/responses, and the chat request that it stands for."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.config import JsonDict

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.wire.base import Integer, Items, WireModel, one_of
from trueodds.server.wire.chat import ChatRequest
from trueodds.server.wire.items import InputItem, Item, MessageItem, ReasoningItem, as_items, as_messages
from trueodds.server.wire.parsing import validate
from trueodds.server.wire.response_tools import HOSTED_REFUSED, Offer, ResponseTool, ResponseToolChoice, offers_in
from trueodds.server.wire.sampling import Alternatives, SamplingFields, ThinkingBudget
from trueodds.server.wire.structured import NamedSchema, OptionalStructure

_EXAMPLE: JsonDict = {"input": "Name a colour.", "max_output_tokens": 16}
_LOGPROBS = "message.output_text.logprobs"
_AS_IN_CHAT = {*SamplingFields.model_fields, "chat_template_kwargs", "structured_outputs", "parallel_tool_calls"}
_AS_IN_CHAT |= {"thinking_token_budget"}
# Chat's fields, and what they are called here.
RENAMED = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class PlainFormat(WireModel):
    type: Literal["text", "json_object"]

    def for_chat(self) -> Json:
        return {"type": self.type}


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def for_chat(self) -> Json:
        return {"type": self.type, "json_schema": self}


class TextOptions(WireModel):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: PlainFormat | SchemaFormat = Field(default=PlainFormat(type="text"), discriminator="type")


class ReasoningOptions(WireModel):
    unsupported: ClassVar = {"mode": ("standard",), "experimental": ({},)}
    ignored = frozenset({"summary", "generate_summary"})  # The reasoning itself is returned.

    effort: str | None = None
    """As chat's `reasoning_effort`."""
    context: Literal["auto", "current_turn"] | None = None
    """Which earlier reasoning the model reads: what the template keeps, or only that since the last user's message."""


class CacheOptions(WireModel):
    unsupported: ClassVar = {"prewarm": (False,), "comparison_response_id": ()}
    ignored = frozenset({"mode", "ttl"})  # Every prefix is cached.


class ResponsesRequest(SamplingFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    unsupported: ClassVar = SamplingFields.unsupported | {
        "access_programs": ({}, {"cyber": "standard"}),
        "background": (False,),
        "background_options": ({},),
        "context_management": ([],),
        "conversation": (),
        "image": ({},),
        "moderation": (),
        "personality": (),
        "prompt": (),
        "truncation": ("disabled",),
        # Chat's, which a client may carry over.
        "n": (1,),
        "best_of": (1,),
        "logprobs": (False,),
        "max_tokens": (),
        "max_completion_tokens": (),
        "messages": (),
        "reasoning_effort": (),
        "response_format": (),
    }
    # max_tool_calls counts hosted tools only.
    ignored = SamplingFields.ignored | {"max_tool_calls", "storage_routing", "stream_options"}
    renamed: ClassVar = {"max_tokens": "max_output_tokens"}

    input: Annotated[Items[InputItem], BeforeValidator(as_items, str | list[InputItem])] = Field(default_factory=list)
    """A user's text, or items: messages, reasoning, tool calls, their outputs, and references to stored items."""
    instructions: str | None = None
    """The system message. `previous_response_id` does not carry it over."""
    previous_response_id: str | None = None
    """A stored response, whose input and output come before `input`."""
    store: bool = True
    """Keep the response in this process's memory, for GET and `previous_response_id`."""
    stream: bool = False
    """Send server-sent events."""
    max_output_tokens: Integer | None = Field(None, ge=1)
    """By default, the rest of the context."""
    include: Items[str] = Field(default_factory=list)
    """`message.output_text.logprobs` turns logprobs on."""
    top_logprobs: Alternatives = 0
    """Alternatives beside each token, or -1 for the whole vocabulary. Any but 0 turns logprobs on."""
    text: TextOptions = TextOptions()
    """`format` holds the reply to any JSON object, or to a JSON Schema."""
    structured_outputs: OptionalStructure = None
    """As in chat."""
    tools: Items[ResponseTool] = Field(default_factory=list)
    """Functions, tools that take free text, and namespaces of both."""
    tool_choice: Annotated[
        ResponseToolChoice,
        one_of('"none", "auto", "required", {"type": "function", "name": ...} or allowed_tools'),
        HOSTED_REFUSED,
    ] = "auto"
    """A required or named call is enforced by a grammar."""
    parallel_tool_calls: bool = True
    """Whether a reply may hold more than one call."""
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: ThinkingBudget = -1
    """As in chat."""
    prompt_cache_options: CacheOptions | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    metadata: Metadata = Field(default_factory=dict, max_length=16)
    """Returned with the response."""

    @cached_property
    def offers(self) -> list[Offer]:
        return list(offers_in(self.tools))

    def for_chat(self, items: Sequence[Item]) -> ChatRequest:
        """`items` is the whole conversation, with what the store held of it."""
        if self.reasoning.context == "current_turn":
            asked = max(
                (at for at, it in enumerate(items) if isinstance(it, MessageItem) and it.role == "user"), default=0
            )
            items = [it for at, it in enumerate(items) if at > asked or not isinstance(it, ReasoningItem)]
        if not (messages := as_messages(self.instructions, items)):
            raise InvalidRequest("input is empty.", "input")
        logprobs = _LOGPROBS in self.include or self.top_logprobs != 0
        translated = {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if logprobs else False,
            "response_format": self.text.format.for_chat(),
            "tools": [tool.for_chat() for tool in self.offers],
            "tool_choice": self.tool_choice
            if isinstance(self.tool_choice, str)
            else self.tool_choice.for_chat(self.offers),
            "reasoning_effort": self.reasoning.effort,
        }
        shared = {name: getattr(self, name) for name in _AS_IN_CHAT & self.model_fields_set}
        return validate(ChatRequest, shared | translated)

    def echo(self) -> Json:
        """The fields that a response repeats."""
        repeated = {"instructions", "previous_response_id", "store", "max_output_tokens", "top_logprobs", "metadata"}
        repeated |= {"text", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "temperature", "top_p"}
        return self.model_dump(include=repeated, by_alias=True) | {"background": False, "truncation": "disabled"}
