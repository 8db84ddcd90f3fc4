"""The envelope of a chat or completions reply, whole or streamed."""

import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from fastapi import Request, Response

from trueodds.server.generation.choices import Choices
from trueodds.server.output.records import Piece
from trueodds.server.output.transport import EventStream, JsonReply, while_connected
from trueodds.server.service import service_of
from trueodds.server.wire.sampling import ChoiceFields, StreamOptions

Json = dict[str, Any]


class View(Protocol):
    """How a route shows pieces. The methods return what goes in the envelope: `choices`, and maybe more."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def opening(self, piece: Piece) -> list[Json]:
        """The chunks that come before a choice's first token."""

    def whole(self, pieces: list[Piece]) -> Json: ...

    def chunk(self, piece: Piece) -> Json: ...


async def reply(request: Request, fields: ChoiceFields, choices: Choices, view: View) -> Response:
    envelope = {
        "id": f"{view.id_prefix}-{secrets.token_hex(16)}",
        "object": view.chunk_object if fields.stream else view.whole_object,
        "created": int(time.time()),
        "model": service_of(request).config.served_model_name,
    }
    if fields.stream:
        return EventStream(_chunks(envelope, fields.stream_options, choices, view), choices.close)
    try:
        pieces = await while_connected(request.receive, choices.whole())
    finally:
        choices.close()
    return JsonReply(envelope | view.whole(pieces) | {"usage": choices.usage()})


async def _chunks(
    envelope: Json, options: StreamOptions, choices: Choices, view: View
) -> AsyncIterator[Iterable[Json]]:
    def usage_at(piece: Piece) -> Json:
        if not options.include_usage:
            return {}
        return {"usage": choices.usage_at(piece) if options.continuous_usage_stats else None}

    def chunks_of(piece: Piece) -> Iterator[Json]:
        if piece.first:
            yield from ({**envelope, **chunk, **usage_at(replace(piece, generated=0))} for chunk in view.opening(piece))
        yield {**envelope, **view.chunk(piece), **usage_at(piece)}

    async for pieces in choices:
        yield (chunk for piece in pieces for chunk in chunks_of(piece))
    if options.include_usage:
        yield [envelope | {"choices": [], "usage": choices.usage()}]
