"""Each token's own bytes, and how replies spell it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from trueodds.engine import InvalidRequest
from trueodds.engine.offload import give_way
from trueodds.server.text.decoder import Decoder

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Covers the tokenizer's ids and the logits', whichever reach further. An id without a token has no bytes."""

    def __init__(self, backend: Tokenizer, logits_width: int) -> None:
        tokens = {token_id: token for token, token_id in backend.get_vocab(with_added_tokens=True).items()}
        added = backend.get_added_tokens_decoder()
        self.special_id_of = {token.content: token_id for token_id, token in added.items() if token.special}
        self.special_ids = frozenset(self.special_id_of.values())
        self.special_ids_in = cache(self._special_ids_in)  # Thousands of tokens, and only a few markups.

        steps = set(_decoder_steps(json.loads(backend.decoder.__getstate__()) if backend.decoder else {}))
        read = _read_byte_level() if "ByteLevel" in steps else _read_through(backend)
        self.bytes_of = [b""] * max(logits_width, max(tokens) + 1)
        fallback_ids = set()
        for token_id, token in tokens.items():
            if token_id in self.special_ids or (token_id in added and "ByteLevel" in steps):
                self.bytes_of[token_id] = token.encode()
            elif "ByteFallback" in steps and (byte := _BYTE_FALLBACK.fullmatch(token)):
                self.bytes_of[token_id] = bytes.fromhex(byte[1])
                fallback_ids.add(token_id)
            else:
                self.bytes_of[token_id] = read(token)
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

    def check_ids(self, token_ids: list[int], param: str) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < len(self.bytes_of):
                last = len(self.bytes_of) - 1
                raise InvalidRequest(f"{param} has token id {token_id}; ids run from 0 to {last}.", param)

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


def spell_id(token_id: int) -> str:
    return f"token_id:{token_id}"


def _decoder_steps(decoder: dict[str, object]) -> Iterable[object]:
    yield decoder.get("type")
    if isinstance(inner := decoder.get("decoders"), list):
        for step in inner:
            yield from _decoder_steps(step)


def _read_byte_level() -> Callable[[str], bytes]:
    # Any other character stays out of Latin-1.
    as_latin_1 = dict.fromkeys(range(256), 256) | {ord(shown): byte for byte, shown in bytes_to_unicode().items()}

    def read(token: str) -> bytes:
        try:
            return token.translate(as_latin_1).encode("latin-1")
        except UnicodeEncodeError:  # The tokenizer's own decoder also takes such a token as it is written.
            return token.encode()

    return read


def _read_through(backend: Tokenizer) -> Callable[[str], bytes]:
    """Decodes each token after another one, since a decoder drops the first token's leading space."""
    decode: Callable[[list[str]], str] = backend.decoder.decode if backend.decoder else " ".join
    return lambda token: decode(["a", token])[1:].encode()


def _distinct_spellings(bytes_of: list[bytes], fallback_ids: set[int]) -> list[str]:
    """Spellings are the keys of `top_logprobs`, so no two may be equal."""
    owners = Counter(bytes_of)
    spellings: list[str] = []
    taken = {""}
    for token_id, raw in enumerate(bytes_of):
        spelling = raw.decode(errors="replace")
        if spelling.encode() != raw or (token_id in fallback_ids and owners[raw] > 1):
            spelling = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        spellings.append(spell_id(token_id) if spelling in taken else spelling)
        taken.add(spelling)
    return spellings
