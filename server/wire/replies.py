"""The replies' shapes, for /docs. Replies are built as plain data, which is faster; tests hold them to these models."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from trueodds.server.encoding import Json


class Reply(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)


class Error(Reply):
    message: str
    type: str
    param: str | None
    """The request field at fault."""
    code: str | None


class ErrorReply(Reply):
    error: Error


class PromptDetails(Reply):
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""


class CompletionDetails(Reply):
    reasoning_tokens: int
    """Those of thoughts, with their markers."""


class Usage(Reply):
    prompt_tokens: int
    """Each prompt counts once, whatever `n` is."""
    completion_tokens: int
    """Every generated token, a final end-of-sequence included."""
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | None = None
    """In chat."""


class Detail(Reply):
    """With `logprobs_detail`."""

    id: int | None = None
    rank: int | None = None
    """From 1, in the chosen mode."""
    raw_logprob: float | None = None
    entropy: float | None = None
    """Of the processed distribution, in nats."""
    kept: int | None = None
    """The tokens that `min_p`, `top_k` and `top_p` left."""


class Alternative(Reply):
    token: str
    r"""A token that is not valid UTF-8 is spelled as in `bytes:\xc3`."""
    logprob: float
    """-9999.0 if the token could not be drawn."""
    bytes: list[int]


class ChatToken(Detail, Alternative):
    top_logprobs: list[Alternative]
    """Best first."""


class ChatLogprobs(Reply):
    content: list[ChatToken]
    refusal: None


class CompletionLogprobs(Reply):
    """Columns, with an entry for each token. An echoed prompt's first token has nulls."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    """The alternatives, and the token itself."""
    text_offset: list[int]
    """The character of the choice's text in which the token begins."""
    detail: list[Detail | None] | None = None


class RankedToken(Reply):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class AssistantMessage(Reply):
    role: Literal["assistant"] | None = None
    content: str | None = None
    refusal: None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None


class VersionRun(Reply):
    version: int
    tokens: int


class Choice(Reply):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None = None
    """The stop string or stop token id that ended the choice."""
    token_ids: list[int] | None = None
    """With `return_token_ids`."""
    weight_versions: list[VersionRun] | None = None
    """With `--weights-dir`: in order, how many of its tokens each version of the weights drew."""


class ChatChoice(Choice):
    message: AssistantMessage | None = None
    """In a whole reply."""
    delta: AssistantMessage | None = None
    """In a chunk."""
    logprobs: ChatLogprobs | None


class AboutPrompt(Reply):
    prompt_token_ids: list[int] | None = None
    """With `return_token_ids`."""
    prompt_logprobs: PromptLogprobs | None = None
    """For each prompt token but the first, the token and its alternatives by id."""


class CompletionChoice(AboutPrompt, Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Envelope(Reply):
    id: str
    created: int
    model: str
    system_fingerprint: str
    """It changes whenever the same request could get other bits."""
    weight_version: int | None = None
    """With `--weights-dir`: the latest version of the weights that had a part in it."""
    usage: Usage | None = None


class ChatReply(AboutPrompt, Envelope):
    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]


class CompletionReply(Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


def documented(model: type[Reply]) -> dict[int | str, Json]:
    """A generating route's `responses`."""
    description = "The reply. With `stream`, `data:` events of the same shape, and then `data: [DONE]`."
    return {200: {"model": model, "description": description, "content": {"text/event-stream": {}}}}
