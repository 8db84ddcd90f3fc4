"""The body of /v1/completions."""

from typing import Annotated, ClassVar, Self

from pydantic import ConfigDict, model_validator
from pydantic.config import JsonDict

from trueodds.engine import InvalidRequest
from trueodds.server.wire.base import Items, TokenIds, listed, one_of
from trueodds.server.wire.sampling import ChoiceFields
from trueodds.server.wire.structured import AnswerFields

_EXAMPLE: JsonDict = {"prompt": "The sky is", "max_tokens": 8, "logprobs": 3}
_FORMS = "a string, a list of strings, a list of token ids, or a list of such lists"


class CompletionRequest(ChoiceFields, AnswerFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    unsupported: ClassVar = ChoiceFields.unsupported | {
        "suffix": ("",),
        "tools": ([],),
    }

    prompt: Annotated[str | Items[str] | TokenIds | Items[TokenIds], one_of(_FORMS)]
    """Text, token ids, or a list of either. Text may spell special tokens. Choices are ordered prompt by prompt."""
    echo: bool = False
    """Begin each choice with its prompt. With `logprobs`, the prompt is scored too."""
    token_healing: bool = False
    """The prompt may end inside a token. The reply has only the new text."""
    add_special_tokens: bool = True
    """Add the tokenizer's own special tokens, such as BOS, to a text prompt."""

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if not all(self.prompts):
            raise InvalidRequest("The prompt is empty.", "prompt")
        if self.echo and self.logprob_token_ids:
            raise InvalidRequest("logprob_token_ids cannot be reported for an echoed prompt.", "logprob_token_ids")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        return listed(self.prompt)
