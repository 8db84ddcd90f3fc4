"""Keeps a special token's spelling in a user's string as text, while the template's own stay control tokens.

The spellings in the user's strings are hidden behind placeholders while the template runs, so all that remain in
its output are the template's. Those are renamed to aliases that no user knows, the placeholders are spelled out again,
and a tokenizer that knows only the aliases reads the result. So the text around them tokenizes as it always does.
"""

import json
import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import Unigram

from trueodds.engine import InvalidRequest
from trueodds.server.text.encoder import encode
from trueodds.server.text.patterns import any_of

_ID_DIGITS = 7
_FENCE_ID = 10**_ID_DIGITS - 1  # Its placeholder stands for no text.
_NEVER_CHOSEN = -10_000.0  # A piece's score, below that of any spelling letter by letter.


class SpecialTokens:
    def __init__(self, backend: Tokenizer, unknown_id: int | None) -> None:
        self._backend = backend
        self._tokens = {key: token for key, token in backend.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: token_id for token_id, token in self._tokens.items()}
        self._control_ids = self._tokens.keys() - {unknown_id}
        # Digits pass unchanged through whatever a template does to a string: tojson, trim, upper.
        self._placeholder = str(10**24 + secrets.randbelow(10**24))
        self._alias = secrets.token_hex(12)
        spelling = any_of(self._ids)
        self._spelling = re.compile(spelling)
        self._spelling_or_placeholder = re.compile(rf"{spelling}|{self._placeholder}([0-9]{{{_ID_DIGITS}}})")
        # The starts and ends of spellings, from two characters up. Plain words are left out, since they may be keys.
        self._cuts = range(2, max(map(len, self._ids), default=0))
        cuts = [(text, cut) for text in self._ids for cut in range(2, len(text))]
        self._heads = {text[:cut] for text, cut in cuts if not text[:cut].isalnum()}
        self._tails = {text[-cut:] for text, cut in cuts if not text[-cut:].isalnum()}

    def hide(self, value: Any) -> Any:
        """JSON data with the spellings in all its strings hidden, keys included."""
        if isinstance(value, str):
            return self._fenced(self._spelling.sub(lambda found: self._placeholder_of(self._ids[found[0]]), value))
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        return value

    def encode(self, text: str, stop_after: int | None = None) -> list[int]:
        """The ids of `text`, in which the hidden spellings are text and the others are control tokens."""
        reader, real_ids = self._alias_reader
        token_ids = encode(reader, self._spelling_or_placeholder.sub(self._swap, text), stop_after)
        # The model may have no other way to write it.
        for token_id in self._control_ids.intersection(token_ids):
            raise InvalidRequest(f"This model's tokenizer cannot write {self._tokens[token_id].content} as text.")
        return [real_ids.get(token_id, token_id) for token_id in token_ids]

    def _fenced(self, text: str) -> str:
        """Fences off a partial spelling at an edge of `text`, which the template's own text might complete."""
        core, fence = text.strip(), self._placeholder_of(_FENCE_ID)
        before = fence if any(core[:cut] in self._tails for cut in self._cuts) else ""
        after = fence if any(core[-cut:] in self._heads for cut in self._cuts) else ""
        return text.replace(core, before + core + after, 1) if before or after else text

    def _placeholder_of(self, token_id: int) -> str:
        return f"{self._placeholder}{token_id:0{_ID_DIGITS}}"

    def _swap(self, found: re.Match[str]) -> str:
        if found[1] is None:
            return self._alias_of(self._ids[found[0]])
        token_id = int(found[1])
        return "" if token_id == _FENCE_ID else self._tokens[token_id].content

    def _alias_of(self, token_id: int) -> str:
        return f"<{self._alias}{token_id}>"

    @cached_property
    def _alias_reader(self) -> tuple[Tokenizer, dict[int, int]]:
        """Made at first need, since it doubles the tokenizer's memory. The map gives each alias's real id."""
        saved = self._backend.to_str()
        if isinstance(self._backend.model, Unigram):  # It would match them as pieces, as SentencePiece never does.
            pieces = (parsed := json.loads(saved))["model"]["vocab"]
            for token_id in self._tokens.keys() & range(len(pieces)):
                pieces[token_id][1] = _NEVER_CHOSEN
            saved = json.dumps(parsed)
        reader = Tokenizer.from_str(saved)
        reader.encode_special_tokens = True
        reader.add_tokens(
            [
                AddedToken(self._alias_of(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token_id, token in self._tokens.items()
            ]
        )
        alias_ids = reader.get_vocab()
        return reader, {alias_ids[self._alias_of(token_id)]: token_id for token_id in self._tokens}
