"""The body of /v1/chat/completions."""

from typing import ClassVar, Self

from pydantic import ConfigDict, model_validator
from pydantic.config import JsonDict

from trueodds.engine import InvalidRequest
from trueodds.server.wire.messages import ConversationFields
from trueodds.server.wire.sampling import ChoiceFields, ThinkingBudget
from trueodds.server.wire.structured import ToolFields

_EXAMPLE: JsonDict = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 16, "logprobs": 3}


class ChatRequest(ChoiceFields, ConversationFields, ToolFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    unsupported: ClassVar = ChoiceFields.unsupported | {
        "audio": (),
        "modalities": (["text"], []),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "echo": (False,),
        "suffix": ("",),
        "documents": ([],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    ignored = ChoiceFields.ignored | {"prediction"}

    thinking_token_budget: ThinkingBudget = -1
    """A thought is closed after this many tokens, and the answer follows. -1 sets no limit."""

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        if self.thinking_budget is not None and self.ignore_eos:
            raise InvalidRequest("Give thinking_token_budget or ignore_eos, not both.", "thinking_token_budget")
        return self

    @property
    def thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget < 0 else self.thinking_token_budget
