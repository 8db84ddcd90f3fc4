"""`banned_text`: an automaton over a reply's bytes, which masks the tokens that would complete a string.

Its states are never listed. One is the text that a match could go on from, and its mask is made at first need.
"""

import threading
from bisect import bisect_left, bisect_right
from codecs import utf_8_decode
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from trueodds.sampling.bitmask import bitmask
from trueodds.sampling.prefixes import outermost
from trueodds.sampling.token_texts import START, TokenTexts, fold

_BAN_BYTES_KEPT = _MASK_BYTES_KEPT = 2**24
BYTES_PER_CHARACTER = 256  # Of a ban's strings, if no two are alike and each has four bytes.
_ENTRY_BYTES = 2048  # Beside a kept mask, with the longest state.
_LAST_CASED = 0x1FFFF  # No later plane has letter case.


class Place(NamedTuple):
    """A state of the automaton."""

    begun: bytes = b""  # The longest end of the folded text that a banned string begins with.
    pending: bytes = b""  # The bytes so far of a character that could be part of a match.


class Bans:
    """Those for one vocabulary. It keeps the latest of them, and their latest masks, for the requests to come."""

    def __init__(self, texts: TokenTexts) -> None:
        self.texts = texts
        self.foldings = {own: fold(own) for own in map(chr, range(_LAST_CASED + 1)) if fold(own) != own}
        self.numbers = count()
        # By a ban's number, so that no mask keeps its ban alive. Only the thread that draws uses it.
        self.masks: LRUCache[tuple[int, Place], NDArray[np.int32]] = LRUCache(
            _MASK_BYTES_KEPT, lambda mask: mask.nbytes + _ENTRY_BYTES
        )
        made: LRUCache[object, Ban] = LRUCache(_BAN_BYTES_KEPT, lambda ban: ban.nbytes)
        self._made = cached(made, lock=threading.Lock())(lambda *given: Ban(self, *given))

    def of(self, strings: Sequence[str], textless_ids: Collection[int] | None) -> "Ban":
        """From any thread. A match goes on across the `textless_ids`, which by default are the special tokens."""
        textless = self.texts.special_ids if textless_ids is None else textless_ids
        ban: Ban = self._made(frozenset(strings), frozenset(textless))
        return ban


class Ban:
    def __init__(self, bans: Bans, strings: Collection[str], textless_ids: frozenset[int]) -> None:
        self._texts, self._masks, self._number = bans.texts, bans.masks, next(bans.numbers)
        self._textless_ids, self._width = textless_ids, len(bans.texts.bytes_of)
        self._textless = bitmask([token for token in textless_ids if 0 <= token < self._width], self._width)
        folded = list(map(fold, strings))
        encoded = [own.encode() for own in folded]
        # Sorted. None begins with another, which would be found first anyway.
        self._strings = [encoded[at] for at in outermost(encoded)]
        # The tokens that hold no banned string by themselves.
        self.clean: NDArray[np.int32] = ~bitmask(self._texts.holding(self._strings), self._width) | self._textless
        self.nbytes = BYTES_PER_CHARACTER * (sum(map(len, strings)) + len(textless_ids)) + 2 * self.clean.nbytes
        # For the first bytes of each character that could be part of a match, the ways to finish it.
        self._finishes: dict[bytes, list[bytes]] = {}
        letters = set("".join(folded))
        cased = [own for own, plain in bans.foldings.items() if not plain or not letters.isdisjoint(plain)]
        for raw in map(str.encode, letters.union(cased)):
            for cut in range(1, len(raw)):
                self._finishes.setdefault(raw[:cut], []).append(raw[cut:])

    def after(self, place: Place, token_id: int, skip: int = 0) -> Place:
        """The token's first `skip` bytes are no part of the reply."""
        if token_id in self._textless_ids:
            return place
        text, pending = _read(place, self._texts.bytes_of[token_id][skip:])
        if pending and pending not in self._finishes:
            return Place()
        return Place(next((end for end, _ in self._open_ends(text)), b""), pending)

    def mask(self, place: Place) -> NDArray[np.int32]:
        """The tokens that complete no string from there. Callers must not change it."""
        if not (place.begun or place.pending):
            return self.clean
        if (mask := self._masks.get((self._number, place))) is None:
            completing = bitmask(self._finishing(place) if place.pending else self._going_on(place), self._width)
            mask = self._masks[self._number, place] = self.clean & ~completing | self._textless
        return mask

    def is_completed(self, place: Place, raw: bytes) -> bool:
        text, strings = _read(place, raw)[0], self._strings
        ends = (text[start:] for start in range(len(text)))
        return any(end.startswith(strings[bisect_right(strings, end) - 1]) for end in ends)

    def _going_on(self, place: Place) -> NDArray[np.int32]:
        rests = set()
        for end, first in self._open_ends(place.begun):
            last = bisect_right(self._strings, end + START, first)
            longest = len(end) + self._texts.longest
            rests |= {START + string[len(end) :] for string in self._strings[first:last] if len(string) < longest}
        return self._texts.holding(rests)

    def _finishing(self, place: Place) -> list[int]:
        """Any other token spoils the pending character, or makes it one that no string has."""
        texts = self._texts
        tokens = (token for rest in self._finishes[place.pending] for token in texts.prefixes.starting_with(rest))
        return [token for token in tokens if self.is_completed(place, texts.bytes_of[token])]

    def _open_ends(self, text: bytes) -> Iterator[tuple[bytes, int]]:
        """The ends of `text` that a string begins with, longest first, each with the first such string's place."""
        strings = self._strings
        for start in range(len(text)):
            at = bisect_left(strings, end := text[start:])
            if at < len(strings) and strings[at].startswith(end):
                yield end, at


def _read(place: Place, raw: bytes) -> tuple[bytes, bytes]:
    """The folded text once `raw` is written, and the bytes of an unfinished character after it."""
    raw = place.pending + raw
    text, used = utf_8_decode(raw, "replace", False)
    return place.begun + fold(text).encode(), raw[used:]
