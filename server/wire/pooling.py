"""The bodies of /v1/embeddings, /v1/rerank, /score and /classify."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.wire.base import Integer, Items, WireModel, one_of
from trueodds.server.wire.foreign import FOREIGN_POOLING_FIELDS
from trueodds.server.wire.messages import ConversationFields, Message
from trueodds.server.wire.sampling import Priority
from trueodds.server.wire.scoring import Prompts
from trueodds.server.wire.structured import Tool

Texts = Annotated[str | Annotated[Items[str], Field(min_length=1)], one_of("a string, or a list of at least one")]

_OF_A_CONVERSATION = (
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
    "reasoning_effort",
)
_QUERY, _DOCUMENTS = "Where do penguins live?", ["Penguins live in Antarctica.", "Paris is in France."]
_RERANK: Json = {"query": _QUERY, "documents": _DOCUMENTS, "top_n": 1}
_SCORE: Json = {"text_1": _QUERY, "text_2": _DOCUMENTS}
_INPUT: Json = {"input": _DOCUMENTS}


class PoolingFields(WireModel):
    unsupported: ClassVar = {"chat_template": (), "stream": (False,)}
    ignored = frozenset({"user", "request_id"})
    foreign, wrappers = FOREIGN_POOLING_FIELDS, ("extra_body",)

    model: str | None = None
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    """Cut each input to so many tokens; -1 is the context. Without it, an input that is too long is refused."""
    truncation_side: Literal["left", "right"] | None = None
    """The end that is cut off. By default the tokenizer's, which is usually the right."""
    cache_salt: str = ""
    """Requests share cached prefixes only if they have the same salt and API key."""
    priority: Priority = 0
    """Among one API key's requests, the lower goes first."""

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_something(cls, tokens: int) -> int:
        if tokens == 0:
            raise ValueError("Input should be at least 1, or -1 for the context")
        return tokens


class InputOrMessages(PoolingFields, ConversationFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_INPUT]})

    input: Prompts | None = None
    """Text, which may spell special tokens, or token ids; or a list of such inputs."""
    messages: Items[Message] = Field(default_factory=list)
    """In place of `input`: one conversation, as in chat."""
    tools: Items[Tool] = Field(default_factory=list)
    """Shown to the model as in chat."""
    add_generation_prompt: bool = False
    """End the conversation by opening the assistant's turn."""
    add_special_tokens: bool = False
    """Add the tokenizer's own special tokens, such as [CLS]. By default true for text, and otherwise false."""
    prompt_name: str | None = None
    """Put this one of the checkpoint's prompts before each text, in place of its default."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.input is not None) == bool(self.messages):
            raise InvalidRequest("Give either input or messages.", "input")
        for name in () if self.messages else _OF_A_CONVERSATION:
            if getattr(self, name):
                raise InvalidRequest(f"{name} needs messages.", name)
        return self


class EmbeddingsRequest(InputOrMessages):
    unsupported: ClassVar = InputOrMessages.unsupported | {"use_activation": (True,)}

    encoding_format: Literal["float", "base64"] = "float"
    """base64 is of little-endian float32."""
    dimensions: Annotated[Integer, Field(ge=1)] | None = None
    """Keep only the first so many, before normalising."""
    normalize: bool | None = None
    """Give each embedding length 1. By default as the checkpoint says."""
    input_type: Literal["query", "document", "passage", "search_query", "search_document"] | None = None
    """Use the checkpoint's prompt for that role, if it has one."""


class ClassifyRequest(InputOrMessages):
    use_activation: bool = True
    """With false, `probs` holds the logits too."""


class PairFields(PoolingFields):
    use_activation: bool = True
    """With false, a cross-encoder's score is its logit, whatever its checkpoint says."""


class Document(WireModel):
    text: str


def _as_document(given: object) -> object:
    return given if isinstance(given, dict) else {"text": given}


class RerankRequest(PairFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_RERANK]})

    query: str
    documents: Items[Annotated[Document, BeforeValidator(_as_document, str | Document)]] = Field(min_length=1)
    """Each is a string or `{"text": ...}`. A special token's spelling stays text, in the query too."""
    top_n: Annotated[Integer, Field(ge=0)] = 0
    """Return only the best so many; 0 is all."""
    return_documents: bool = True
    """Give each result its `document`."""


class ScoreRequest(PairFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_SCORE]})

    text_1: Texts
    """One query for all the documents, or one for each."""
    text_2: Texts
    """The documents."""
