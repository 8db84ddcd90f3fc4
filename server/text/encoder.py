"""Text to token ids, in parts small enough that a huge text takes little memory."""

import re
from collections.abc import Iterator
from itertools import islice

from tokenizers import Tokenizer

from trueodds.engine import InvalidRequest
from trueodds.engine.heap import uncollected
from trueodds.engine.offload import give_way

# A tokenizer needs some 200 bytes a character while it works.
PART_LENGTH = 2**16
MAX_PART_LENGTH = 2**21
_SEAM = re.compile(r"(?<=\S)[ \n](?=\S)")
_SEAM_CONTEXT = 256
_SEAMS_TRIED = 8
# One object for each id, or a token would take 40 bytes in place of 8.
_IDS: dict[int, int] = {}


def encode(backend: Tokenizer, text: str, stop_after: int | None = None) -> list[int]:
    """The ids of `text`, with nothing added. It may give up once it has more than `stop_after` of them."""
    token_ids = uncollected([])
    for start, end in _parts(backend, text):
        context = text[max(0, start - _SEAM_CONTEXT) : start]
        known = len(_encode_whole(backend, context)) if context else 0
        part = _encode_whole(backend, context + text[start:end])[known:]
        token_ids += map(_IDS.setdefault, part, part)
        if stop_after is not None and len(token_ids) > stop_after:
            break
    return token_ids


def encode_after(backend: Tokenizer, context: str, text: str) -> list[int] | None:
    """The ids that `text` adds to those of `context`, or None if it changes them."""
    before, both = _encode_whole(backend, context), _encode_whole(backend, context + text)
    return both[len(before) :] if both[: len(before)] == before else None


def _encode_whole(backend: Tokenizer, text: str) -> list[int]:
    give_way()
    # Unlike `encode`, the batch form releases the GIL.
    token_ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return token_ids


def _parts(backend: Tokenizer, text: str) -> Iterator[tuple[int, int]]:
    start = 0
    while len(text) - start > PART_LENGTH:
        end = _next_seam(backend, text, start)
        yield start, end
        start = end
    if start < len(text):
        yield start, len(text)


def _next_seam(backend: Tokenizer, text: str, start: int) -> int:
    """A gap between words, some way past `start`, that no token spans; or the text's end."""
    for near in range(start + PART_LENGTH, min(len(text), start + MAX_PART_LENGTH), PART_LENGTH):
        for gap in islice(_SEAM.finditer(text, near, near + PART_LENGTH), _SEAMS_TRIED):
            at = gap.start()
            if encode_after(backend, text[at - _SEAM_CONTEXT : at], text[at : at + _SEAM_CONTEXT]) is not None:
                return at
    if len(text) - start > MAX_PART_LENGTH:
        raise InvalidRequest(f"The text runs for over {MAX_PART_LENGTH} characters without a gap between words.")
    return len(text)
