"""Ends a JSON number that would go on until `max_tokens`. llguidance has no bound on digits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trueodds.sampling.bitmask import bitmask
from trueodds.sampling.params import Grammar, GrammarMatcher

MAX_DIGITS, MAX_EXPONENT_DIGITS = 20, 3  # Enough for any 64-bit integer or float.
_LONG_RUN = re.compile(rb"(?:[0-9]{%d}|[0-9][eE][+-]?[0-9]{%d,})\Z" % (MAX_DIGITS, MAX_EXPONENT_DIGITS))
_IN_OR_AFTER_A_NUMBER = frozenset(b"0123456789.eE,]})< \t\r\n")


class NumberTokens:
    """A vocabulary's tokens, sorted by how they begin."""

    def __init__(self, bytes_of: Sequence[bytes], special_ids: frozenset[int]) -> None:
        def mask(ids: list[int]) -> NDArray[np.int32]:
            return bitmask(ids, len(bytes_of))

        self.bytes_of = bytes_of
        firsts = {at: raw[0] for at, raw in enumerate(bytes_of) if raw and at not in special_ids}
        self.digits = mask([at for at, first in firsts.items() if first in b"0123456789"])
        self.zeros = mask([at for at, first in firsts.items() if first == ord("0")])
        self.text = mask([at for at, first in firsts.items() if first not in _IN_OR_AFTER_A_NUMBER])


@dataclass(frozen=True)
class BoundedDigits:
    grammar: Grammar
    tokens: NumberTokens

    def start(self) -> GrammarMatcher:
        return _Matcher(self.grammar.start(), self.tokens)


class _Matcher:
    def __init__(self, inner: GrammarMatcher, tokens: NumberTokens) -> None:
        self._inner, self._tokens = inner, tokens
        self._tail = b""

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        self._inner.fill_mask(mask)
        # Where the grammar allows a letter or a quote, the digits are in a text.
        if not _LONG_RUN.search(self._tail) or (mask & self._tokens.text[: len(mask)]).any():
            return
        # A number that must be above 0 cannot end at 0.000, but it can after any other digit.
        for banned in (self._tokens.digits, self._tokens.zeros):
            if (left := mask & ~banned[: len(mask)]).any():
                mask[:] = left
                return

    def accept(self, token_id: int) -> None:
        self._inner.accept(token_id)
        self._tail = (self._tail + self._tokens.bytes_of[token_id])[-MAX_DIGITS:]
