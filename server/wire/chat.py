"""The body of /v1/chat/completions."""

from typing import ClassVar

from pydantic import ConfigDict
from pydantic.config import JsonDict

from trueodds.server.wire.messages import ConversationFields
from trueodds.server.wire.sampling import ChoiceFields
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
