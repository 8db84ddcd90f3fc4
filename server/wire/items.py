"""The items of a Responses conversation, and the chat messages that they stand for."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from trueodds.server.encoding import Json
from trueodds.server.structured.demand import INPUT_KEY
from trueodds.server.wire.base import WireModel
from trueodds.server.wire.foreign import FOREIGN_MESSAGE_FIELDS
from trueodds.server.wire.messages import joined_parts
from trueodds.server.wire.response_tools import qualified

Text = Annotated[str, joined_parts("input_text", "output_text", "reasoning_text", "summary_text", "text", "input_json")]


class _Item(WireModel):
    unsupported: ClassVar = {"async": (False,), "async_": (False,), "caller": ({"type": "direct"},)}
    ignored = frozenset({"status", "phase", "encrypted_content", "parsed_arguments", "created_by"})

    id: str | None = None


class MessageItem(_Item):
    foreign = FOREIGN_MESSAGE_FIELDS

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None

    def for_chat(self, arguments: str | Json) -> Json:
        return {"id": self.call_id, "function": {"name": qualified(self.namespace, self.name), "arguments": arguments}}


class CallItem(_Call):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(_Call):
    type: Literal["custom_tool_call"]
    input: str


class ResultItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    """The tool's, for a result whose call is not in the conversation."""
    namespace: str | None = None
    output: Text


class ItemReference(WireModel):
    type: Literal["item_reference"]
    id: str
    """The id of an item in a stored response's output."""


def _typed(item: object) -> object:
    """A message or a reference may leave its type out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


Item = MessageItem | ReasoningItem | CallItem | CustomCallItem | ResultItem
InputItem = Annotated[Item | ItemReference, Field(discriminator="type"), BeforeValidator(_typed)]


def as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def as_messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    """The items of one reply become one assistant's message, the same that chat would have returned."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def reply(continues: bool) -> Json:
        if not (continues and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        last = messages[-1] if messages else {}
        match item:
            case ReasoningItem() if text := item.content or item.summary:
                reply(continues=False)["reasoning_content"] = text
            case CallItem() | CustomCallItem():
                call = item.for_chat(item.arguments if isinstance(item, CallItem) else {INPUT_KEY: item.input})
                reply(continues=True).setdefault("tool_calls", []).append(call)
            case ResultItem():
                name = item.name and qualified(item.namespace, item.name)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "name": name, "content": item.output})
            case MessageItem(role="assistant"):
                reply(continues="tool_calls" in last or not last.get("content"))["content"] += item.content
            case MessageItem(role="system" | "developer") if instructions and len(messages) == 1:
                last["content"] += f"\n\n{item.content}"  # Many templates take only one system message.
            case MessageItem():
                messages.append({"role": item.role, "content": item.content})
    return messages
