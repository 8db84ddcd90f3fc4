"""What a chat or completions reply has around its choices, whole or streamed."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from typing import Literal

from trueodds.server.api.shared.ids import new_key
from trueodds.server.api.shared.odds import LogprobsView
from trueodds.server.api.shared.reply import Reply, Stream, usage_json
from trueodds.server.encoding import Json
from trueodds.server.pipeline.caller import Usage
from trueodds.server.pipeline.pipeline import Pipeline, Run
from trueodds.server.pipeline.records import Piece
from trueodds.server.wire.sampling import ChoiceFields


class Envelope(ABC):
    """A dialect's subclass shows the pieces. Its methods return what goes inside: `choices`, and maybe more."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    usage_words: Literal["prompt", "chat"] = "prompt"

    def __init__(self, fields: ChoiceFields, run: Run, pipeline: Pipeline) -> None:
        self.fields, self.run = fields, run
        self.logprobs = LogprobsView.of(fields, run.job.logprobs, pipeline.vocabulary)
        self.prompt_logprobs = LogprobsView.of(fields, run.job.prompt_logprobs, pipeline.vocabulary)
        self.head = {
            "id": f"{self.id_prefix}-{new_key(16)}",
            "object": self.chunk_object if fields.stream else self.whole_object,
            "created": int(time.time()),
            **run.origin.of_reply(),
        }

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Json: ...

    @abstractmethod
    def chunk(self, piece: Piece) -> Json: ...

    def opening(self, piece: Piece) -> Json | None:
        """A chunk that comes before a choice's first token."""
        return None

    def about_choice(self, piece: Piece) -> Json:
        about: Json = {"finish_reason": piece.finish_reason}
        if piece.finish_reason is not None:
            about["stop_reason"] = piece.stop_reason
        return about | self.run.origin.of_piece(piece)

    async def reply(self) -> Reply:
        choices = self.run.choices
        if self.fields.stream:
            return Stream(self._batches(), choices.close)
        pieces = await choices.whole(self.fields.n)
        self._follow(pieces)
        return self.head | self.whole(pieces) | self._usage(choices.usage)

    async def _batches(self) -> AsyncIterator[Iterable[Json]]:
        async for pieces in self.run.choices:
            yield (chunk for piece in pieces for chunk in self._chunks(piece))
        if self.fields.stream_options.include_usage:
            yield [self.head | {"choices": []} | self._usage(self.run.choices.usage)]

    def _chunks(self, piece: Piece) -> Iterator[Json]:
        self._follow([piece])
        if piece.first and (opening := self.opening(piece)):
            yield {**self.head, **opening, **self._usage_at(replace(piece, generated=0, reasoning_tokens=0))}
        yield {**self.head, **self.chunk(piece), **self._usage_at(piece)}

    def _follow(self, pieces: list[Piece]) -> None:
        if (origin := self.run.origin).live:
            origin.add(pieces)
            self.head |= origin.of_reply()

    def _usage_at(self, piece: Piece) -> Json:
        options = self.fields.stream_options
        if not (options.include_usage and options.continuous_usage_stats):
            return {"usage": None} if options.include_usage else {}
        prompt = self.run.prompts[piece.index // self.fields.n]
        return self._usage(Usage(len(prompt.token_ids), piece.cached_tokens, piece.generated, piece.reasoning_tokens))

    def _usage(self, usage: Usage) -> Json:
        return {"usage": usage_json(usage, self.usage_words)}
