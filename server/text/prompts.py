"""Texts and conversations as prompts. Their time grows with the text, so call them through `offload`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from trueodds.engine import InvalidRequest, StartupError
from trueodds.server.encoding import Json
from trueodds.server.text.dates import STRFTIME_MACRO, parse_date, strftime_codes
from trueodds.server.text.encoder import encode
from trueodds.server.text.specials import SpecialTokens

# Names that would steer the renderer, `chat_template` above all, rather than be the template's variables.
_RESERVED_KWARGS = frozenset(
    {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "conversations", "messages"}
) - {"documents"}
_PROBE = "probecontent"
ROLES = ("system", "developer", "user", "assistant", "tool")  # Any other is up to the template.


@dataclass(frozen=True)
class Text:
    text: str  # A special token's spelling in it is that token.
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Conversation:
    """Messages and tools are in OpenAI's chat form. A special token's spelling in any of their strings stays text."""

    messages: list[Json]
    tools: list[Json] | None = None
    template_kwargs: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @property
    def continued(self) -> str:
        """The text of the final message, if the reply continues it."""
        return self.messages[-1]["content"] if self.continue_final_message else ""


Prompt = Text | Conversation | list[int]


class Prompts:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_model_len: int,
        chat_template: str | None = None,
        trust_special_tokens: bool = False,
        template_date: datetime | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self._template_override = chat_template
        self._trust_special_tokens = trust_special_tokens
        self.template_date = template_date

        # A copy, because transformers leaves each call's truncation set on the one that processors share.
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        probe = self.backend.encode("a")
        added = [token_id for token_id, special in zip(probe.ids, probe.special_tokens_mask, strict=True) if special]
        leading = len(list(takewhile(bool, probe.special_tokens_mask)))
        self._opening, self._closing = added[:leading], added[leading:]
        self.backend.post_processor = None  # It would also trim a token's leading space from its offsets.
        self._specials = SpecialTokens(self.backend, tokenizer.unk_token_id)
        self._max_characters = max_model_len * max(map(len, self.backend.get_vocab()))
        self._content_as_parts = False
        self._check_template()
        self._content_as_parts = not self._shows(_PROBE) and self._shows(_as_parts(_PROBE))

    @property
    def template(self) -> str | None:
        """The Jinja source for a chat without tools."""
        try:
            return self.tokenizer.get_chat_template(self._template_override)
        except ValueError:
            return None

    @property
    def reads_the_clock(self) -> bool:
        """Whether a chat, with tools or without, can have another prompt tomorrow."""
        return self.template_date is None and "strftime_now" in str(
            self._template_override or self.tokenizer.chat_template
        )

    def text(
        self, text: str, add_special_tokens: bool = True, *, must_fit: bool = True, closed: bool = False
    ) -> list[int]:
        """A completions prompt, in which a special token's spelling is that token.

        `closed` is for a text that nothing follows: only that may get the end token which some tokenizers append.
        """
        token_ids = encode(self.backend, text, self._room_for(text, "prompt") if must_fit else None)
        token_ids = self._framed(token_ids, closed) if add_special_tokens else token_ids
        return self.fitting(token_ids, "prompt") if must_fit else token_ids

    def unframed(self, text: str, stop_after: int | None, *, plain: bool, before: str = "") -> list[int]:
        """With nothing added. If it is `plain`, spellings stay text as in a message, but for those `before` it."""
        hidden = self._specials.hide(text) if plain and not self._trust_special_tokens else text
        if hidden == text:
            return encode(self.backend, before + text, stop_after)
        return self._specials.encode(before + hidden, stop_after)

    def within_text(self, text: str, *, plain: bool = False, after: str = "\n") -> list[int]:
        """The ids of `text`, by default in the middle of a reply, where SentencePiece adds no space before it."""

        def read(before: str, text: str) -> list[int]:
            return self.fitting(
                self.unframed(text, self._room_for(text, "prompt"), plain=plain, before=before), "prompt"
            )

        before, both = read(after, ""), read(after, text)
        return both[len(before) :] if both[: len(before)] == before else read("", text)

    def offsets(self, text: str, token_ids: list[int]) -> list[int]:
        """The character at which each token starts, where `token_ids` came from `self.text(text)`."""
        encoding = self.backend.encode_batch([text])[0]
        added, opened = len(token_ids) - len(encoding), encoding.ids[: len(self._opening)] == self._opening
        opening = 0 if opened else min(added, len(self._opening))
        return [0] * opening + [start for start, _ in encoding.offsets] + [len(text)] * (added - opening)

    def chat(
        self,
        chat: Conversation,
        render: Callable[[Conversation], str] | None = None,
        *,
        must_fit: bool = True,
        closed: bool = False,
    ) -> list[int]:
        """The ids of `apply_chat_template`, except that a spelling in any of the request's strings stays text.

        `render` stands for the template, so a spelling that it adds is that token.
        """
        render = render or self.render
        text = render(chat)
        room = self._room_for(text, "messages") if must_fit else None
        given = list(vars(chat).values())
        if self._trust_special_tokens or (hidden := self._specials.hide(given)) == given:
            token_ids = encode(self.backend, text, room)
        else:
            token_ids = self._specials.encode(render(Conversation(*hidden)), room)
        token_ids = self._framed(token_ids, closed) if chat.add_special_tokens else token_ids
        return self.fitting(token_ids, "messages") if must_fit else token_ids

    def render(self, chat: Conversation) -> str:
        if self.template is None:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE.",
                "messages",
                "no_chat_template",
            )
        for name in _RESERVED_KWARGS.intersection(chat.template_kwargs):
            raise InvalidRequest(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        options: Json = {
            **chat.template_kwargs,
            "tools": chat.tools,
            **self._dated(self.tokenizer.get_chat_template(self._template_override, chat.tools), chat.template_kwargs),
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        messages = chat.messages
        if self._content_as_parts:
            messages = [{**message, "content": _as_parts(message["content"])} for message in messages]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # A template is a program, and its input is the request.
            raise InvalidRequest(f"The chat template rejects these messages: {error}", "messages") from error

    def fitting(self, token_ids: list[int], param: str) -> list[int]:
        """Returns `token_ids`, or refuses them if the context cannot hold them."""
        if len(token_ids) > self.max_model_len:
            raise self._too_long(f"at least {len(token_ids)} tokens", param)
        return token_ids

    def _room_for(self, text: str, param: str) -> int:
        """The context's length. A text that not even the longest tokens could fit in it is refused unread."""
        if len(text) > self._max_characters:
            raise self._too_long(f"{len(text)} characters", param)
        return self.max_model_len

    def _too_long(self, size: str, param: str) -> InvalidRequest:
        message = f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has {size}."
        return InvalidRequest(message, param, "context_length_exceeded")

    def _dated(self, source: str, template_kwargs: Mapping[str, Any]) -> Json:
        """The options that render `source` at the request's date, or the operator's, or now."""
        given = template_kwargs.get("template_date")
        try:
            date = parse_date(given) if given is not None else self.template_date or datetime.now(UTC)
        except ValueError as error:
            raise InvalidRequest(f"template_date: {error}", "chat_template_kwargs") from None
        if "strftime_now" not in source:
            return {"chat_template": source}
        return {"chat_template": STRFTIME_MACRO + source, "strftime_codes": strftime_codes(date)}

    def _shows(self, content: object) -> bool:
        """A multimodal model's template may take only a list of parts, and pass over a string in silence."""
        with suppress(InvalidRequest):
            return _PROBE in self.render(Conversation([{"role": "user", "content": content}]))
        return False

    def _framed(self, token_ids: list[int], closed: bool) -> list[int]:
        """Adds what the tokenizer would, but no second beginning-of-sequence to a text that spells its own."""
        opened = token_ids[: len(self._opening)] == self._opening
        token_ids[:0] = [] if opened else self._opening  # In place, since there may be millions.
        token_ids += self._closing if closed else []
        return token_ids

    def _check_template(self) -> None:
        try:
            self.render(Conversation([{"role": "user", "content": "Hi"}]))
        except InvalidRequest as refusal:
            # Any other refusal is about this conversation, or says that the model serves completions only.
            if self._template_override is not None and isinstance(cause := refusal.__cause__, TemplateSyntaxError):
                line = cause.lineno - ("strftime_now" in self._template_override)  # The date macro adds a line.
                raise StartupError(f"--chat-template is not valid Jinja: line {line}: {cause.message}") from cause


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
