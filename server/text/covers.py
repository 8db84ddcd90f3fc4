"""The token paths that cover a text: each begins with the text, and needs its last token for that.

All but the last token are the path's stem, and are as the tokenizer writes them in some text that begins so. The last
is any token that begins with what the stem leaves. This is ByteSampler's tree (arXiv 2506.14123), with every such
last token where that has only the tokenizer's own. The tokenizer is asked as it is, so no rule of it is copied here.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, takewhile
from threading import Lock
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from trueodds.engine import InvalidRequest
from trueodds.server.text.boundary import MAX_BACKED_UP, Boundaries
from trueodds.server.text.midway import Midway
from trueodds.server.text.patterns import any_of
from trueodds.server.text.prompts import Prompts
from trueodds.server.text.vocabulary import Vocabulary

Ids = tuple[int, ...]

# Around a boundary at which a word begins, for every pre-tokenizer. So it can start reading there.
_WORD_BEGINS = re.compile(rb"\S |\n\w")
# What a pre-tokenizer may be looking ahead for.
_NEXT = (b"", b"a", b"A", b"1", b".", b" ", b"\t", b"\n", b"\r", b" a", b"\na")
_FILLERS = [bytes([byte]) * count for count in (1, 2, 3) for byte in (0x80, 0x9F, 0xA5, 0xBF)]
_MOST_BACKED_UP = 4 * MAX_BACKED_UP
_TRIED_AT_ONCE = 32
_MOST_TRIED_BYTES = 2**24  # Over all of a text's places. Without a bound, a page of spaces would take seconds.
_REMEMBERED_ENDINGS, _REMEMBERED_IDS = 4096, 2**19


class Cover(NamedTuple):
    """The paths with one stem."""

    stem: Ids
    endings: NDArray[np.int32]  # Their last tokens.


class Covers:
    def __init__(self, prompts: Prompts, vocabulary: Vocabulary, logits_width: int) -> None:
        self._prompts, self._vocabulary, self._bytes_of = prompts, vocabulary, vocabulary.bytes_of
        self._logits_width = logits_width
        self._boundaries, self._midway = Boundaries(vocabulary), Midway(prompts.backend)
        self._spelling = re.compile(any_of(vocabulary.special_id_of))
        self._endings = lru_cache(_REMEMBERED_ENDINGS)(self._find_endings)
        self._stems = cached(LRUCache(_REMEMBERED_IDS, _size_in_ids), lock=Lock())(self._find_stems)

    def open_from(self, token_ids: list[int]) -> int:
        """Where their open end begins: it holds all that a continuation can move, and can be tokenized by itself."""
        start = min(self._boundaries.back_up(token_ids), len(token_ids) - self.is_text(token_ids[-1]))
        for further in range(_MOST_BACKED_UP):
            if not (start and self.is_text(token_ids[start - 1])):
                break
            seam = self._bytes_of[token_ids[start - 1]][-1:] + self._bytes_of[token_ids[start]][:1]
            if _WORD_BEGINS.match(seam) or (further >= MAX_BACKED_UP and self._stands_alone(token_ids[start:])):
                break
            start -= 1
        return start

    def is_text(self, token_id: int) -> bool:
        return bool(self._bytes_of[token_id]) and token_id not in self._vocabulary.special_ids

    def spell(self, token_ids: Iterable[int]) -> bytes:
        """Their bytes. What is no text is spelled as no text can be."""
        return b"".join(self._bytes_of[it] if self.is_text(it) else b"\xff%d\xff" % it for it in token_ids)

    def extend(self, end: str, text: str, *, plain: bool) -> list[int]:
        """The ids of an open end and of `text` after it. If `plain`, a special token's spelling in that stays text."""
        special = None if plain else self._spelling.search(text)
        at = special.start() if special else len(text)
        token_ids = self._midway.encode(end + text[:at], self._prompts.max_model_len)
        if not all(map(self.is_text, token_ids)):
            raise InvalidRequest("This model's tokenizer cannot write it as text.")
        return token_ids + self._prompts.text(text[at:], add_special_tokens=False) if special else token_ids

    def covers(self, token_ids: list[int], salt: str) -> list[Cover]:
        """Of the text of `token_ids`, which begin where an open end does. The first has their own path.

        What is found is remembered for requests with this `salt`, and no others can tell by their speed.
        """
        if not self.is_text(token_ids[-1]):
            return [Cover(tuple(token_ids[:-1]), np.array(token_ids[-1:], np.int32))]
        start = self.open_from(token_ids)
        kept, end = tuple(token_ids[:start]), self.spell(token_ids[start:])
        stems = dict.fromkeys([tuple(token_ids[start:-1]), *self._stems(end, salt)])
        found = [Cover(kept + stem, self.cover(end, stem).endings) for stem in stems]
        if token_ids[-1] not in found[0].endings:
            raise InvalidRequest(f"The model has no logit for its last token, id {token_ids[-1]}.")
        return [it for it in found if len(it.endings)]

    def cover(self, text: bytes, token_ids: Sequence[int]) -> Cover:
        """The one whose stem `token_ids` begin with. They agree with `text` as far as both go."""
        stem = tuple(token_ids[: self.count_within(len(text) - 1, token_ids)])
        return Cover(stem, self._endings(text[len(self.spell(stem)) :]))

    def spelled_as(self, raw: bytes) -> list[int]:
        """The tokens with just these bytes, by rising id: a piece, and its byte fallback."""
        same = takewhile(lambda it: self._bytes_of[it] == raw, self._boundaries.starting_with(raw))
        return [it for it in same if it < self._logits_width]

    def count_within(self, length: int, token_ids: Iterable[int]) -> int:
        """How many of them end within their first `length` bytes."""
        return bisect_right(list(accumulate(len(self._bytes_of[it]) for it in token_ids)), length)

    def _stands_alone(self, token_ids: list[int]) -> bool:
        """Within a long word, one may begin inside a character, or inside a group of digits."""
        return self._midway.encode_each([self.spell(token_ids).decode(errors="replace")]) == [token_ids]

    def _find_endings(self, rest: bytes) -> NDArray[np.int32]:
        """By rising id, which for most vocabularies puts the commonest first."""
        token_ids = np.sort(np.array(self._boundaries.starting_with(rest), np.int32))
        return token_ids[token_ids < self._logits_width]

    def _find_stems(self, text: bytes, salt: str) -> list[Ids]:
        """At each byte, it tries the tokens that could be the last, until the tokenizer begins one there."""
        stems = self._stems_before(text, _NEXT)
        for start in range(max(0, len(text) - self._boundaries.longest), len(text)):
            endings = self._endings(text[start:])[: _MOST_TRIED_BYTES // len(text) ** 2]
            for first in range(0, len(endings), _TRIED_AT_ONCE):
                if start in stems.values():
                    break
                tokens = map(self._bytes_of.__getitem__, endings[first : first + _TRIED_AT_ONCE].tolist())
                stems |= self._stems_before(text, [raw[len(text) - start :] for raw in tokens])
        return list(stems)

    def _stems_before(self, text: bytes, sequels: Iterable[bytes]) -> dict[Ids, int]:
        """Each with its length in bytes. Where a normalizer rewrites the text's end, there is none."""
        longer = self._midway.encode_each([whole for sequel in sequels for whole in _completed(text + sequel)])
        paths = {tuple(ids[: self.count_within(len(text) - 1, ids) + 1]): None for ids in longer}
        return {path[:-1]: len(self.spell(path[:-1])) for path in paths if self.spell(path).startswith(text)}


def _size_in_ids(stems: list[Ids]) -> int:
    return 256 + sum(map(len, stems))  # The first stands for the text.


def _completed(raw: bytes) -> Iterator[str]:
    """Its text; or if it ends inside a character, some texts that begin with it."""
    try:
        yield raw.decode()
    except UnicodeDecodeError:
        for filler in _FILLERS:
            with suppress(UnicodeDecodeError):
                yield (raw + filler).decode()
