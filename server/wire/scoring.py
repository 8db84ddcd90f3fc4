"""The bodies of /v1/logprobs, /tokenize and /detokenize."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from trueodds.engine import InvalidRequest
from trueodds.sampling.params import GREEDY_BELOW
from trueodds.server.encoding import Json
from trueodds.server.wire.base import Items, TokenIds, WireModel, listed, one_of
from trueodds.server.wire.foreign import FOREIGN_FIELDS, WRAPPERS
from trueodds.server.wire.messages import ConversationFields, Message
from trueodds.server.wire.sampling import Alternatives, Priority
from trueodds.server.wire.structured import Tool

TextOrIds = Annotated[str | TokenIds, one_of("a string or a list of token ids")]
Prompts = Annotated[
    str | TokenIds | Items[str | TokenIds], one_of("a string, a list of token ids, or a list of either")
]

_CALIBRATIONS = '"batch", {"prompt": ...} or {"messages": [...]}'
_EXAMPLE: Json = {"prompt": "The capital of France is", "continuations": [" Paris", " a banana split"]}


class PromptOrMessages(ConversationFields):
    unsupported: ClassVar = {"chat_template": (), "truncate_prompt_tokens": ()}

    model: str | None = None
    prompt: TextOrIds | None = None
    """Text, which may spell special tokens, or token ids."""
    messages: Items[Message] = Field(default_factory=list)
    """In place of `prompt`: a conversation, as in chat."""
    tools: Items[Tool] = Field(default_factory=list)
    """Shown to the model as in chat."""
    add_special_tokens: bool = False
    """Add the tokenizer's own special tokens, such as BOS. By default true for `prompt`, and false for `messages`."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.prompt is not None) == bool(self.messages):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        if self.prompt is not None and self.tools:
            raise InvalidRequest("tools need messages.", "tools")
        if self.prompt is not None and "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = True
        return self


class ContentFree(WireModel):
    """Contexts that say nothing, such as the prompt with "N/A" for its text."""

    prompt: Prompts | None = None
    messages: Items[Message] = Field(default_factory=list)


class LogprobsRequest(PromptOrMessages):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    # What would shape a draw. Scores are raw, but for `temperature`.
    unsupported: ClassVar = PromptOrMessages.unsupported | {
        "logit_bias": ({},),
        "repetition_penalty": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "banned_text": ([],),
        "logits_processors": ([],),
        "min_p": (0,),
        "top_k": (0, -1),
        "top_p": (1,),
        "stream": (False,),
    }
    foreign, wrappers = FOREIGN_FIELDS, WRAPPERS

    prompt: Prompts | None = None  # type: ignore[assignment]  # `contexts` gives bodies with one each.
    """Text, which may spell special tokens, or token ids; or a list of such prompts."""
    continuations: Items[TextOrIds] = Field(min_length=1)
    """Each is scored after each context."""
    join: Literal["tokens", "text"] = "tokens"
    """`tokens` tokenizes a continuation by itself. `text` gives the odds of the text, wherever the prompt was cut."""
    calibration: Annotated[Literal["batch"] | ContentFree, one_of(_CALIBRATIONS)] | None = None
    """Add `calibrated_probability`, which divides by the mean over the prompts, or over content-free contexts."""
    top_logprobs: Alternatives | None = None
    """Report this many alternatives at each token of a continuation; -1 is the whole vocabulary."""
    temperature: float = Field(1.0, ge=GREEDY_BELOW, le=2)
    """Divides the logits at each token."""
    return_tokens_as_token_ids: bool = False
    """Spell tokens as `token_id:N`."""
    cache_salt: str = ""
    """Requests share cached prefixes only if they have the same salt and API key."""
    priority: Priority = 0
    """Among one API key's requests, the lower goes first."""

    @model_validator(mode="after")
    def _has_a_meaning(self) -> Self:
        for at, given in enumerate(self.continuations if self.join == "text" else ()):
            if not isinstance(given, str):
                raise InvalidRequest(f'continuations[{at}] is token ids, but join "text" scores text.', "continuations")
        if self.calibration == "batch" and self.prompt_count < 2:
            raise InvalidRequest('calibration "batch" needs a list of prompts: one is its own mean.', "calibration")
        own, free = "messages" if self.messages else "prompt", self.calibration
        if isinstance(free, ContentFree) and (free.model_fields_set != {own} or getattr(free, own) == []):
            raise InvalidRequest(f"calibration needs {own} of its own, and nothing else.", "calibration")
        return self

    @property
    def prompt_count(self) -> int:
        return len(listed(self.prompt))

    @property
    def context_count(self) -> int:
        free = self.calibration
        return self.prompt_count + (len(listed(free.prompt)) if isinstance(free, ContentFree) else 0)

    def contexts(self) -> Iterator[tuple[str, PromptOrMessages]]:
        """The prompts, and then the content-free ones, each as a body of its own. All but a sole prompt have a name."""
        for at, prompt in enumerate(given := listed(self.prompt)):
            yield f"prompt[{at}]" if given is self.prompt else "", self.model_copy(update={"prompt": prompt})
        if isinstance(free := self.calibration, ContentFree):
            for prompt in listed(free.prompt):
                yield "calibration", self.model_copy(update={"prompt": prompt, "messages": free.messages})


class TokenizeRequest(PromptOrMessages):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The sky is"}]})

    return_token_strs: bool = False
    """Add `token_strs`, spelled as in logprobs."""


class DetokenizeRequest(WireModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [100, 101]}]})

    model: str | None = None
    tokens: TokenIds
