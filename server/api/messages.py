"""Anthropic's /v1/messages: a chat request on the way in, and content blocks on the way out."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from pydantic_core import from_json, to_json

from trueodds.engine.offload import offload
from trueodds.server.api.shared.blame import renaming
from trueodds.server.api.shared.ids import new_key
from trueodds.server.api.shared.jobs import chat_job, count_tokens
from trueodds.server.api.shared.message import MessageReader
from trueodds.server.api.shared.reply import Reply, Stream
from trueodds.server.encoding import Json
from trueodds.server.errors import stream_error
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline, Run
from trueodds.server.pipeline.records import Piece
from trueodds.server.structured.parser import Part
from trueodds.server.wire.anthropic import RENAMED, CountTokensRequest, MessagesRequest, sealed

_BLOCK_TYPES = {"reasoning": "thinking", "content": "text", "call": "tool_use", "arguments": "tool_use"}


async def create_message(body: MessagesRequest, caller: Caller, pipeline: Pipeline) -> Reply:
    with renaming(RENAMED):
        job = await offload(caller.size, lambda: chat_job(body.for_chat(), pipeline))
        # A block's `input` is an object, so it could not hold arguments that are not JSON.
        run = await pipeline.start(replace(job, demand=replace(job.demand, well_formed=True)), caller)
    message = _Message(body, run)
    return Stream(message.events(), run.choices.close, named=True) if body.stream else await message.whole()


async def count_message_tokens(body: CountTokensRequest, caller: Caller, pipeline: Pipeline) -> Json:
    with renaming(RENAMED):
        return {"input_tokens": await offload(caller.size, lambda: count_tokens(body.for_chat(), pipeline))}


class _Message:
    """One message while it is written. Read it once, through `whole` or `events`."""

    def __init__(self, body: MessagesRequest, run: Run) -> None:
        self._choices, self._reader, self._max_tokens = run.choices, MessageReader(run.shape), body.max_tokens
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._head = {"id": f"msg_{new_key(16)}", "type": "message", "role": "assistant"}
        self._origin = run.origin
        self._blocks: list[Json] = []  # Those that are done.
        self._block: Json | None = None
        self._texts: list[str] = []

    async def whole(self) -> Json:
        (piece,) = await self._choices.whole()
        self._origin.add([piece])
        for _ in self._add(piece):
            continue
        head = self._head | self._origin.of_reply() | self._origin.of_sole_choice()
        return head | {"content": self._blocks, **self._ending(piece), "usage": self._usage()}

    async def events(self) -> AsyncIterator[Iterable[Json]]:
        try:
            async for pieces in self._choices:
                yield [event for piece in pieces for event in self._events(piece)]
        except Exception as error:
            yield [stream_error(error).anthropic_body()]

    def _events(self, piece: Piece) -> Iterator[Json]:
        self._origin.add([piece])
        if piece.first:  # Only now is it known how much of the prompt was cached.
            usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
            begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": self._head | self._origin.of_reply() | begun}
        yield from self._add(piece)
        if piece.finish_reason is not None:
            origin = self._origin.of_sole_choice()
            yield {"type": "message_delta", "delta": self._ending(piece), "usage": self._usage(), **origin}
            yield {"type": "message_stop"}

    def _add(self, piece: Piece) -> Iterator[Json]:
        for part in self._reader.parts(piece):
            if self._block is None or part.kind == "call" or self._block["type"] != _BLOCK_TYPES[part.kind]:
                yield from self._close()
                yield self._open(part)
            if part.kind != "call":
                self._texts.append(part.text)
                yield from self._deltas(part)
        if piece.finish_reason is not None:
            if self._block is None:  # Clients take a first block for granted.
                yield self._open(Part("content", "", 0))
            yield from self._close()

    def _open(self, part: Part) -> Json:
        blanks: dict[str, Json] = {
            "reasoning": {"thinking": "", "signature": ""},
            "content": {"text": ""},
            "call": {"id": f"toolu_{new_key(12)}", "name": part.text, "input": {}},
        }
        self._block, self._texts = {"type": _BLOCK_TYPES[part.kind], **blanks[part.kind]}, []
        return self._event("start", content_block=self._block)

    def _deltas(self, part: Part) -> Iterator[Json]:
        if part.kind == "arguments":
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": part.text})
        elif not (part.kind == "reasoning" and self._hides_thoughts):
            kind = _BLOCK_TYPES[part.kind]
            yield self._event("delta", delta={"type": f"{kind}_delta", kind: part.text})

    def _close(self) -> Iterator[Json]:
        if (block := self._block) is None:
            return
        text, done = "".join(self._texts), dict(block)
        if block["type"] == "tool_use":
            with suppress(ValueError):  # A limit may have cut the arguments anywhere.
                value = from_json(text, allow_partial=True)
                done["input"] = from_json(to_json(value, inf_nan_mode="strings"))  # No float holds 1e999.
        elif block["type"] == "thinking" and self._hides_thoughts:
            done["signature"] = sealed(text)
            yield self._event("delta", delta={"type": "signature_delta", "signature": done["signature"]})
        else:
            done[block["type"]] = text
        yield self._event("stop")
        self._blocks.append(done)
        self._block = None

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks), **fields}

    def _ending(self, last: Piece) -> Json:
        finish_reason, sequence = self._reader.finish_reason(last), None
        if finish_reason == "length":
            reason = "max_tokens" if last.generated >= self._max_tokens else "model_context_window_exceeded"
        elif finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` leaves out those that were read from the cache."""
        usage = self._choices.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
