"""Backs up from a prompt's end to a token boundary that no continuation can move.

Where no token of the vocabulary could lie across a place, every tokenization has a boundary there, and the merges on
its two sides never meet. That holds for any model of subwords, with a pre-tokenizer or without one. A pre-tokenizer
also looks ahead to the end of a run of white space, so the boundary is never inside the last run, or after it.

It all reads the ids' own bytes. So a normalizer has been applied, and SentencePiece's first space is a space.
"""

from bisect import bisect_right
from codecs import utf_8_decode
from collections.abc import Sequence

from trueodds.sampling.token_texts import PrefixIndex
from trueodds.server.text.vocabulary import Vocabulary

# In a longer run with no sure boundary, such as a row of dashes, the one so many tokens back is taken as it is.
MAX_BACKED_UP = 16


class Boundaries:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bytes_of = [
            b"" if token_id in vocabulary.special_ids else raw for token_id, raw in enumerate(vocabulary.bytes_of)
        ]
        self._index = PrefixIndex(vocabulary.bytes_of, vocabulary.special_ids)
        self._sorted = self._index.texts
        self.longest = max(map(len, self._sorted))  # In bytes.

    def back_up(self, token_ids: Sequence[int]) -> int:
        """How many tokens lie before the last sure boundary: perhaps all, or none. They must be the vocabulary's."""
        pieces = self._last_pieces(token_ids)
        text = b"".join(pieces)
        settled = len(_finished(text).rstrip().encode(errors="surrogateescape"))
        at, kept = len(text), len(token_ids)
        whole = kept  # The nearest such count at which no character is cut.
        for piece in pieces[: -MAX_BACKED_UP - 1 : -1]:
            if whole == kept and at <= settled and not self._may_span(text, at):
                break
            kept, at = kept - 1, at - len(piece)
            if not 0x80 <= piece[0] < 0xC0:  # Such a byte goes on with a character.
                whole = kept
        return whole

    def starting_with(self, prefix: bytes) -> list[int]:
        """The ids whose bytes begin with `prefix`, or equal it, in the order of their bytes. None is special."""
        return self._index.starting_with(prefix)

    def _last_pieces(self, token_ids: Sequence[int]) -> list[bytes]:
        """The bytes of the tokens that may be backed up over or reached into. Nothing merges with a special token."""
        pieces: list[bytes] = []
        reach = self.longest
        for token_id in reversed(token_ids):
            if reach <= 0 or not (raw := self._bytes_of[token_id]):
                break
            pieces.append(raw)
            reach -= len(raw) * (len(pieces) > MAX_BACKED_UP)
        return pieces[::-1]

    def _may_span(self, text: bytes, at: int) -> bool:
        """Whether some token agrees with `text`, as far as that goes, and has bytes on both sides of `at`."""
        for start in reversed(range(max(0, at - self.longest + 1), at)):
            for end in range(at, len(text) + 1):
                after = bisect_right(self._sorted, piece := text[start:end])
                if end > at and after and self._sorted[after - 1] == piece:
                    return True
                if after == len(self._sorted) or not self._sorted[after].startswith(piece):
                    break
            else:
                return True
        return False


def _finished(text: bytes) -> str:
    """Without a last character that is not whole."""
    return utf_8_decode(text, "surrogateescape", False)[0]
