"""From a request's texts, pairs and ids to what a model that pools is given. Call it through `offload`."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from trueodds.engine import InvalidRequest
from trueodds.engine.checkpoint.pooling import Pooling
from trueodds.server.text.frames import BARE, Cut, Frame
from trueodds.server.text.prompts import Conversation, Prompts

_ROLES = {1: ["user"], 2: ["query", "document"]}  # As sentence-transformers and vLLM name them to a template.


class Input(NamedTuple):
    token_ids: list[int]
    token_types: Sequence[int] = ()
    pooled_from: int = 0


class Framing:
    """One for the server."""

    def __init__(self, prompts: Prompts, pooling: Pooling, own_template: bool) -> None:
        """With its `own_template`, the operator says how a pair is to be written."""
        self.prompts, self.pooling = prompts, pooling
        self.single, self.pair = Frame.probe(prompts, 1), Frame.probe(prompts, 2)
        self.templates_texts = pooling.template_kwargs is not None
        self.templates_pairs = self.templates_texts or own_template

    def prompt_named(self, name: str | None) -> str:
        if name is not None and name not in self.pooling.prompts:
            known = ", ".join(map(repr, self.pooling.prompts)) or "none"
            raise InvalidRequest(f"The checkpoint has no prompt named {name[:100]!r}. It has {known}.", "prompt_name")
        return self.pooling.default_prompt if name is None else self.pooling.prompts[name]

    def prompt_for(self, *, query: bool) -> str:
        """As sentence-transformers' `encode_query` and `encode_document` choose."""
        names = ["query"] if query else ["document", "passage", "corpus"]
        return self.prompt_named(next((name for name in names if name in self.pooling.prompts), None))


class Inputs:
    """One for a request. Its methods raise InvalidRequest for an input that is empty or too long."""

    def __init__(self, framing: Framing, truncate: int | None, side: str | None) -> None:
        self._framing, self._prompts = framing, (prompts := framing.prompts)
        context, left = prompts.max_model_len, (side or prompts.tokenizer.truncation_side) == "left"
        if (truncate or 0) > context:
            message = f"truncate_prompt_tokens is {truncate}, but the context is {context} tokens. -1 stands for that."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        self._cut = None if truncate is None else Cut(context if truncate == -1 else truncate, left)
        self._encode = partial(prompts.unframed, stop_after=None if self._cut and left else context)
        self._repeated = cache(self._encode)  # For a query or a prompt. Callers must not change its lists.

    def ids(self, token_ids: list[int], *, framed: bool) -> Input:
        return self._filled(self._framing.single if framed else BARE, token_ids)

    def text(self, text: str, prompt: str, *, framed: bool = True) -> Input:
        """A special token's spelling in it is that token, as for sentence-transformers. In a pair it stays text."""
        if self._framing.templates_texts:
            return self._templated([text], prompt)
        frame = self._framing.single if framed else BARE
        filled = self._filled(frame, self._encode(prompt + text, plain=False))
        if self._framing.pooling.with_prompt or not prompt:
            return filled
        first = len(frame.opening) + len(self._repeated(prompt, plain=False))
        if first >= len(filled.token_ids):
            raise InvalidRequest("It has no tokens after its prompt, and this model pools only those.")
        return filled._replace(pooled_from=first)

    def pair(self, query: str, document: str) -> Input:
        prompt = self._framing.pooling.default_prompt
        if self._framing.templates_pairs:
            return self._templated([query, document], prompt)
        texts = self._repeated(query, plain=True, before=prompt), self._encode(document, plain=True)
        return self._filled(self._framing.pair, *texts)

    def _templated(self, texts: list[str], prompt: str) -> Input:
        def rendered(contents: list[str]) -> list[int]:
            turns = [("system", prompt)] * bool(prompt) + list(zip(_ROLES[len(texts)], contents, strict=True))
            kwargs = dict(self._framing.pooling.template_kwargs or {})
            opens = bool(kwargs.pop("add_generation_prompt", False))
            chat = Conversation([{"role": role, "content": text} for role, text in turns], None, kwargs, opens)
            return self._prompts.chat(chat, must_fit=False)

        if self._cut is None:
            return self._filled(BARE, rendered(texts))
        return self._filled(*Frame.of_template(rendered(texts), rendered([""] * len(texts))))

    def _filled(self, frame: Frame, *texts: list[int]) -> Input:
        length, context = frame.size + sum(map(len, texts)), self._prompts.max_model_len
        if not length:
            raise InvalidRequest("It is empty: it has no tokens.")
        if length > context and self._cut is None:
            raise InvalidRequest(
                f"This model's maximum context length is {context} tokens, but it has at least {length}. "
                "Send truncate_prompt_tokens: -1 to have it cut.",
                code="context_length_exceeded",
            )
        return Input(*frame.fill(texts, self._cut))
