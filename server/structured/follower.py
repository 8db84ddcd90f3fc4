"""Reads a reply on the engine's thread, for masks that depend on where in it the model is."""

from collections.abc import Sequence
from dataclasses import dataclass

from trueodds.server.structured.parser import Part, ReplyParser
from trueodds.server.structured.shape import ReplyShape
from trueodds.server.text.decoder import Decoder


@dataclass(frozen=True)
class Spelling:
    """A vocabulary as the parser sees it."""

    bytes_of: Sequence[bytes]
    unseen_ids: frozenset[int]  # Special tokens that are no part of any markup.

    def of(self, token_id: int) -> bytes:
        return b"" if token_id in self.unseen_ids else self.bytes_of[token_id]


class Follower:
    def __init__(self, shape: ReplyShape) -> None:
        self.parser, self.decoder = ReplyParser(shape), Decoder()

    def read(self, written: bytes) -> list[Part]:
        return self.parser.feed(self.decoder.add(written)[1])
