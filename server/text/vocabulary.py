"""Each token's own bytes, and how replies spell it."""

from collections import Counter
from functools import cache

from tokenizers import Tokenizer

from trueodds.engine.checkpoint.token_bytes import read_token_bytes
from trueodds.engine.offload import give_way
from trueodds.sampling.errors import check_ids
from trueodds.server.text.decoder import Decoder


class Vocabulary:
    """Covers the tokenizer's ids and the logits', whichever reach further. An id without a token has no bytes."""

    def __init__(self, backend: Tokenizer, logits_width: int) -> None:
        self.bytes_of, self.special_id_of, fallback_ids = read_token_bytes(backend, logits_width)
        self.special_ids = frozenset(self.special_id_of.values())
        self.special_ids_in = cache(self._special_ids_in)  # Thousands of tokens, and only a few markups.
        self.spellings = _distinct_spellings(self.bytes_of, fallback_ids)

        # SentencePiece puts a space before a text's first word, and takes it off again when it decodes.
        probe = backend.encode("a", add_special_tokens=False).ids
        self._adds_space = self._join(probe).startswith(" ") and not backend.decode(probe).startswith(" ")

    def added_space(self, token_ids: list[int]) -> int:
        """1 if a text that begins with these tokens has a first space that only the tokenizer put there, else 0."""
        return int(self._adds_space and self._join(token_ids[:1]).startswith(" "))

    def decode(self, token_ids: list[int]) -> str:
        """A whole text, with its special tokens spelled."""
        return self._join(token_ids)[self.added_space(token_ids) :]

    def offsets(self, token_ids: list[int]) -> list[int]:
        """The character of `decode(token_ids)` in which each token begins."""
        decoder, dropped = Decoder(), self.added_space(token_ids)
        return [max(0, decoder.add(self.bytes_of[token_id])[0] - dropped) for token_id in token_ids]

    def check_ids(self, token_ids: list[int], param: str, advice: str = "") -> None:
        check_ids(token_ids, len(self.bytes_of), param, advice)

    def text_bytes(self, token_ids: list[int], param: str) -> int:
        """The length of their text in UTF-8. It checks the ids."""
        self.check_ids(token_ids, param)
        give_way()
        return sum(len(self.bytes_of[token_id]) for token_id in token_ids)

    def _special_ids_in(self, markup: str) -> frozenset[int]:
        return frozenset(token_id for text, token_id in self.special_id_of.items() if text in markup)

    def _join(self, token_ids: list[int]) -> str:
        # Not bytes.join, which takes 80 bytes of scratch memory a token.
        joined = bytearray()
        for token_id in token_ids:
            joined += self.bytes_of[token_id]
        return joined.decode(errors="replace")


def spell_bytes(raw: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def spell_id(token_id: int) -> str:
    return f"token_id:{token_id}"


def _distinct_spellings(bytes_of: list[bytes], fallback_ids: set[int]) -> list[str]:
    """Spellings are the keys of `top_logprobs`, so no two may be equal."""
    owners = Counter(bytes_of)
    spellings: list[str] = []
    taken = {""}
    for token_id, raw in enumerate(bytes_of):
        spelling = raw.decode(errors="replace")
        if spelling.encode() != raw or (token_id in fallback_ids and owners[raw] > 1):
            spelling = spell_bytes(raw)
        spellings.append(spell_id(token_id) if spelling in taken else spelling)
        taken.add(spelling)
    return spellings
