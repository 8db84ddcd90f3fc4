"""A conversation, and how its template is to render it."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.text.prompts import ROLES
from trueodds.server.wire.base import Items, WireModel
from trueodds.server.wire.foreign import FOREIGN_MESSAGE_FIELDS


class TextPart(WireModel):
    type: Literal["text"]
    text: str


def text_of(content: object, text_types: tuple[str, ...] = ("text",)) -> object:
    """Joins a list of parts, each a refusal or of one of `text_types`. Anything else stays as it is."""

    def text_in(part: object) -> str:
        match part:
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": str(kind)} if kind not in text_types:
                raise ValueError(f"A part of type {kind} is not supported; this server reads only text")
            case {"type": "input_json", "data": dict(data) | list(data)}:
                return json.dumps(data, ensure_ascii=False)
            case {"type": "input_json"}:
                raise ValueError("An input_json part needs data: an object, or a list of objects")
            case {"type": str(), "text": str(text)}:
                return text
        raise ValueError(f'A part should be {{"type": "{text_types[0]}", "text": "..."}}')

    return "\n".join(map(text_in, content)) if isinstance(content, list) else content


def joined_parts(*text_types: str) -> BeforeValidator:
    """For a text that may come as a list of parts."""
    return BeforeValidator(lambda content: text_of(content, text_types), json_schema_input_type=str | list[TextPart])


Content = Annotated[str, joined_parts("text")]


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _thought_in(part: Json) -> str:
    """Anthropic's part holds a text, and Mistral's a list of text parts."""
    if not isinstance(thought := text_of(part.get("thinking")), str):
        raise ValueError('A thinking part should be {"type": "thinking", "thinking": "..."}')
    return thought


def _usable_role(role: str) -> str:
    if role == "function":
        raise ValueError("The role function is not supported: use tool, with tools")
    if role != (usual := role.strip().lower()) and usual in ROLES:
        raise ValueError(f"The role {role!r} should be written {usual!r}")
    if not role.isprintable() or role.isspace():
        raise ValueError("A role should be one line of printable characters")
    return role


class CalledFunction(WireModel):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | Json = "{}"


class ToolCall(WireModel):
    ignored = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(WireModel):
    unsupported: ClassVar = {"audio": (), "function_call": ()}
    ignored = frozenset({"annotations", "parsed"})
    foreign = FOREIGN_MESSAGE_FIELDS

    role: Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_usable_role)]
    """`system`, `developer` (read as `system`), `user`, `assistant`, `tool`, or any that the template tells apart."""
    content: Content | None = None
    """Text, or text parts, which are joined by newlines. An assistant's may have `thinking` parts, or be absent."""
    name: str | None = None
    refusal: str | None = None
    """Read as the content of an assistant's message that has none."""
    reasoning_content: str | None = None
    """An earlier reply's reasoning, for a template that shows it."""
    reasoning: str | None = None
    """Another name for `reasoning_content`."""
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_thinking_apart(cls, given: Any) -> Any:
        match given:
            case {"role": "assistant", "content": list(parts)} if any(map(_is_thinking, parts)):
                thoughts = "\n".join(_thought_in(part) for part in parts if _is_thinking(part))
                others = [part for part in parts if not _is_thinking(part)]
                return given | {"content": others, "reasoning_content": given.get("reasoning_content") or thoughts}
        return given

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        return self

    def for_template(self) -> Json:
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        given = {name: value for name, value in optional.items() if value}
        return {"role": role, "content": self.content or self.refusal or "", **given}


class ConversationFields(WireModel):
    messages: Items[Message] = Field(min_length=1)
    """A special token's spelling in a message stays text."""
    add_generation_prompt: bool = True
    """End the prompt by opening the assistant's turn. Off by default with `continue_final_message`."""
    continue_final_message: bool = False
    """Leave the last message open, so that the reply continues it."""
    chat_template_kwargs: Json = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: str | None = None
    """`none` turns thinking off. Any other turns it on, and goes to the chat template."""
    add_special_tokens: bool = False
    """Add the tokenizer's own special tokens, such as BOS, to what the template writes."""

    @model_validator(mode="after")
    def _opens_or_continues(self) -> Self:
        if self.continue_final_message:
            if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
                message = "continue_final_message and add_generation_prompt cannot both be true."
                raise InvalidRequest(message, "continue_final_message")
            self.add_generation_prompt = False
        return self

    @property
    def template_kwargs(self) -> Json:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return self.chat_template_kwargs | effort
