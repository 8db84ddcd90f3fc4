"""The bodies of Anthropic's /v1/messages and /v1/messages/count_tokens, and the chat request that they stand for."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.config import JsonDict

from trueodds.server.encoding import Json
from trueodds.server.wire.base import Integer, Items, WireModel
from trueodds.server.wire.chat import ChatRequest
from trueodds.server.wire.messages import Content
from trueodds.server.wire.parsing import validate
from trueodds.server.wire.sampling import SamplingFields
from trueodds.server.wire.structured import FunctionName, OptionalStructure

_EXAMPLE: JsonDict = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 16}
_AS_IN_CHAT = {*SamplingFields.model_fields, "chat_template_kwargs", "structured_outputs", "max_tokens"}
# Chat's fields, and what they are called here.
RENAMED = {"response_format": "output_config.format"}
_SEAL = "trueodds:"


def sealed(thought: str) -> str:
    """The signature of a thought that is not displayed. It holds the thought, for the next turn."""
    return _SEAL + b64encode(thought.encode()).decode()


class _Block(WireModel):
    ignored = frozenset({"cache_control"})  # Every prefix is cached.


class TextBlock(_Block):
    ignored = _Block.ignored | {"citations", "parsed_output"}

    type: Literal["text"]
    text: str


class ThinkingBlock(_Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = ""
    """Another server's encrypted thought, which cannot be shown to this model."""

    @property
    def thought(self) -> str:
        if not self.thinking and self.signature.startswith(_SEAL):
            with suppress(ValueError):
                return b64decode(self.signature.removeprefix(_SEAL)).decode()
        return self.thinking


class ToolUseBlock(_Block):
    unsupported: ClassVar = {"caller": ({"type": "direct"},), "toolset_name": ()}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(_Block):
    type: Literal["tool_reference"]
    tool_name: str
    """A tool with `defer_loading`, which the model is shown from now on."""

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ToolResultBlock(_Block):
    unsupported: ClassVar = {"status": ("completed",), "toolset_name": ()}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[TextBlock | ToolReference, Field(discriminator="type")]], BeforeValidator(_as_blocks)
    ] = Field(default_factory=list)
    is_error: bool = False
    """The model reads "Error: " before the content."""

    def for_chat(self) -> Json:
        text = "Error: " * self.is_error + "\n".join(block.text for block in self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class UserMessage(WireModel):
    role: Literal["user", "system"]
    content: Annotated[
        Items[Annotated[TextBlock | ToolResultBlock, Field(discriminator="type")]], BeforeValidator(_as_blocks)
    ]

    def for_chat(self) -> list[Json]:
        messages = []
        for _, run in groupby(self.content, type):
            blocks = list(run)
            messages += [block.for_chat() for block in blocks if isinstance(block, ToolResultBlock)]
            if texts := [block.text for block in blocks if isinstance(block, TextBlock)]:
                messages.append({"role": self.role, "content": "\n".join(texts)})
        return messages or [{"role": self.role, "content": ""}]


class AssistantMessage(WireModel):
    role: Literal["assistant"]
    content: Annotated[
        Items[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]],
        BeforeValidator(_as_blocks),
    ]

    def for_chat(self) -> list[Json]:
        calls = [block for block in self.content if isinstance(block, ToolUseBlock)]
        message = {
            "role": "assistant",
            "content": "\n".join(block.text for block in self.content if isinstance(block, TextBlock)),
            "reasoning_content": "\n".join(block.thought for block in self.content if isinstance(block, ThinkingBlock)),
            "tool_calls": [{"id": it.id, "function": {"name": it.name, "arguments": it.input}} for it in calls],
        }
        return [message]


def _not_anthropics_own(tool: object) -> object:
    if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "custom"):
        raise ValueError(f"A tool of type {kind} is not supported; describe a tool with input_schema")
    return tool


class ClientTool(FunctionName):
    unsupported: ClassVar = {"allowed_callers": (["direct"],)}
    ignored = _Block.ignored | {"type", "eager_input_streaming"}

    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = Field(default_factory=list)
    """Shown to the model, after the description."""
    strict: bool | None = None
    """Enforce `input_schema` even where `tool_choice` leaves the call to the model."""
    defer_loading: bool = False
    """Leave it out of the prompt until a `tool_reference` or `tool_choice` names it."""

    def for_chat(self) -> Json:
        examples = (f"An example of its input: {json.dumps(it, ensure_ascii=False)}" for it in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples])) or None
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class ToolMode(WireModel):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | Json:
        return "required" if self.type == "any" else self.type


class OneTool(FunctionName):
    type: Literal["tool"]
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | Json:
        return {"type": "function", "function": {"name": self.name}}


class ThinkingOptions(WireModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0)
    """A thought is closed after this many tokens."""
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """All but `omitted` return the thought itself."""


class OutputFormat(WireModel):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputOptions(WireModel):
    effort: str | None = None
    """As chat's `reasoning_effort`."""
    format: OutputFormat | None = None
    """Holds the reply to a JSON Schema."""


class CountTokensRequest(SamplingFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": _EXAMPLE["messages"]}]})

    unsupported: ClassVar = SamplingFields.unsupported | {
        **dict.fromkeys(("container", "compaction", "thread", "resumption", "fallbacks", "output_format"), ()),
        "mcp_servers": ([],),
        # Chat's, which a client may carry over.
        **dict.fromkeys(("n", "best_of"), (1,)),
        **dict.fromkeys(("logprobs", "logprobs_detail"), (False,)),
        **dict.fromkeys(("top_logprobs", "logprob_token_ids", "reasoning_effort", "response_format"), ()),
    }
    ignored = (
        SamplingFields.ignored
        | {"cache_control", "diagnostics", "inference_geo", "speed"}
        | {"user_profile_id", "workspace_id"}
    )

    messages: Items[Annotated[UserMessage | AssistantMessage, Field(discriminator="role")]] = Field(min_length=1)
    """If the last is the assistant's, the reply continues it."""
    system: Content = ""
    """Text, or text blocks, which are joined by newlines."""
    tools: Items[Annotated[ClientTool, BeforeValidator(_not_anthropics_own)]] = Field(default_factory=list)
    tool_choice: ToolMode | OneTool = Field(default=ToolMode(type="auto"), discriminator="type")
    """`any` and `tool` are enforced by a grammar."""
    thinking: ThinkingOptions | None = None
    """By default, the chat template decides."""
    output_config: OutputOptions = OutputOptions()
    structured_outputs: OptionalStructure = None
    """As in chat."""
    chat_template_kwargs: Json = Field(default_factory=dict)
    """Variables for the chat template."""

    def for_chat(self) -> ChatRequest:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [each for message in self.messages for each in message.for_chat()]
        serial, output, last = self.tool_choice.disable_parallel_tool_use, self.output_config, messages[-1]
        translated = {
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
            "tools": [tool.for_chat() for tool in self._loaded_tools()],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": None if serial is None else not serial,
            "response_format": output.format
            and {"type": "json_schema", "json_schema": {"schema": output.format.content}},
            "reasoning_effort": output.effort,
        }
        if self.thinking and self.thinking.type == "disabled":
            translated["reasoning_effort"] = "none"
        elif self.thinking:
            translated["chat_template_kwargs"] = {"enable_thinking": True} | self.chat_template_kwargs
            translated["thinking_token_budget"] = self.thinking.budget_tokens
        return validate(
            ChatRequest, {name: getattr(self, name) for name in _AS_IN_CHAT & self.model_fields_set} | translated
        )

    def _loaded_tools(self) -> list[ClientTool]:
        results = (it for message in self.messages for it in message.content if isinstance(it, ToolResultBlock))
        named = {it.tool_name for result in results for it in result.content if isinstance(it, ToolReference)}
        named |= {self.tool_choice.name} if isinstance(self.tool_choice, OneTool) else set()
        return [tool for tool in self.tools if not tool.defer_loading or tool.name in named]


class MessagesRequest(CountTokensRequest):
    """`stop_sequences` is read as `stop`."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    max_tokens: Integer = Field(ge=1)
    stream: bool = False
    """Send server-sent events."""
