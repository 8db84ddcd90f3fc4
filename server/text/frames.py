"""What a model that pools reads: a text or a pair inside its special tokens or its template, cut only if asked."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from trueodds.engine import InvalidRequest
from trueodds.sampling.prefixes import common_length
from trueodds.server.text.prompts import Prompts


class Cut(NamedTuple):
    tokens: int  # The most that are left, with the frame.
    left: bool  # Whether a text loses its beginning, and not its end.


class _Part(NamedTuple):
    text: int | None  # Which of the texts goes here; or None, for the `token_ids`.
    token_ids: list[int]
    types: list[int]  # One for each of those ids, or the one that all of a text's tokens get.


class Frame:
    """The tokens around one text, or around and between two."""

    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts = parts
        self.size = sum(len(part.token_ids) for part in parts)

    @classmethod
    def probe(cls, prompts: Prompts, texts: int) -> "Frame":
        """As the tokenizer frames so many. Call it once: it changes the tokenizer's settings."""
        encoded = prompts.tokenizer(*"ab"[:texts])
        types = encoded.get("token_type_ids") or [0] * len(encoded.input_ids)
        parts = []
        for text, tokens in groupby(zip(encoded.sequence_ids(), encoded.input_ids, types, strict=True), itemgetter(0)):
            _, ids, own = map(list, zip(*tokens, strict=True))
            parts.append(_Part(None, ids, own) if text is None else _Part(text, [], own[:1]))
        return cls(parts)

    @classmethod
    def of_template(cls, rendered: list[int], blanks: list[list[int]]) -> tuple["Frame", list[list[int]]]:
        """Takes a rendering apart. A text is what differs from that one of `blanks` which leaves it out."""
        parts, texts, done = list[_Part](), [list[int]() for _ in blanks], 0
        for start, text in sorted((common_length(rendered, blank), text) for text, blank in enumerate(blanks)):
            end = len(rendered) - common_length(rendered[start:][::-1], blanks[text][start:][::-1])
            before, texts[text] = rendered[done:start], rendered[max(done, start) : end]
            parts += _Part(None, before, [0]), _Part(text, [], [0])
            done = max(done, end)
        return cls([*parts, _Part(None, rendered[done:], [0])]), texts

    @property
    def opening(self) -> list[int]:
        return self._parts[0].token_ids

    @property
    def closing(self) -> list[int]:
        return self._parts[-1].token_ids

    def fill(self, texts: Sequence[list[int]], cut: Cut | None) -> tuple[list[int], list[int]]:
        """The ids, and their types unless all are 0."""
        if cut is not None:
            if cut.tokens <= self.size:
                message = f"truncate_prompt_tokens must be over {self.size}, the tokens that this model adds to a text."
                raise InvalidRequest(message, "truncate_prompt_tokens")
            kept = zip(texts, _shares(list(map(len, texts)), cut.tokens - self.size), strict=True)
            texts = [ids[len(ids) - count :] if cut.left else ids[:count] for ids, count in kept]
        token_ids: list[int] = []
        types: list[int] = []
        typed = any(any(part.types) for part in self._parts)
        for text, ids, own in self._parts:
            token_ids += ids if text is None else texts[text]
            types += () if not typed else own if text is None else own * len(texts[text])
        return token_ids, types


BARE = Frame([_Part(0, [], [0])])


def _shares(lengths: list[int], room: int) -> list[int]:
    """As tokenizers' `longest_first`: the longer of two is cut until they are equal, and it keeps an odd token."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    shares = [shorter, min(max(lengths), room - shorter)]
    return shares[::-1] if lengths[0] > lengths[1] else shares
