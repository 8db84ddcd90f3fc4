"""From a request's texts, pairs and ids to what a model that pools is given. Call it through `offload`."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import product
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
        self._writes = cache(self._probe_template)

    @property
    def is_for_pairs(self) -> bool:
        """Of a model with one label: whether it is more likely a reranker than a reward model."""
        return self.templates_texts or self.prompts.template is None

    def rendered(self, texts: list[str], prompt: str = "") -> list[int]:
        """One text or a pair, through the chat template."""
        turns = [("system", prompt)] * bool(prompt) + list(zip(_ROLES[len(texts)], texts, strict=True))
        kwargs = dict(self.pooling.template_kwargs or {})
        opens = bool(kwargs.pop("add_generation_prompt", False))
        chat = Conversation([{"role": role, "content": text} for role, text in turns], None, kwargs, opens)
        return self.prompts.chat(chat, must_fit=False)

    def check_template(self, texts: int) -> None:
        """A template passes over a role that it does not know, and every input would then get the same result."""
        if not self._writes(texts):
            advice = (
                "It may be for pairs: try /v1/rerank." if texts == 1 else "Give a --chat-template that writes both."
            )
            roles = " or ".join(_ROLES[texts])
            raise InvalidRequest(f"The chat template leaves out a message with the role {roles}. {advice}")

    def _probe_template(self, texts: int) -> bool:
        renderings = [tuple(self.rendered(list(own))) for own in product("ab", repeat=texts)]
        return len(set(renderings)) == len(renderings)

    def prompt_named(self, name: str | None) -> str:
        if name is not None and name not in self.pooling.prompts:
            known = ", ".join(map(repr, self.pooling.prompts)) or "none"
            raise InvalidRequest(f"The checkpoint has no prompt named {name[:100]!r}. It has {known}.", "prompt_name")
        return self.pooling.default_prompt if name is None else self.pooling.prompts[name]

    def prompt_for(self, *, query: bool) -> str:
        """For a query or for a document. Neither gets the default prompt, which may be the other's."""
        names = ["query"] if query else ["document", "passage", "corpus"]
        return next((self.pooling.prompts[name] for name in names if name in self.pooling.prompts), "")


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
        if self._framing.templates_texts and framed:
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
        self._framing.check_template(len(texts))
        rendered = self._framing.rendered(texts, prompt)
        if self._cut is None:
            return self._filled(BARE, rendered)
        blanks = [[*texts[:at], "", *texts[at + 1 :]] for at in range(len(texts))]
        frame, own = Frame.of_template(rendered, [self._framing.rendered(blank, prompt) for blank in blanks])
        return self._filled(frame, *own)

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
