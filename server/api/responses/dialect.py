"""A request as a chat's job, and its choice as a response, whole or streamed."""

import secrets
import time
from collections.abc import AsyncIterator, Iterable
from itertools import count

from trueodds.engine import InvalidRequest
from trueodds.engine.offload import UNBOUNDED, offload
from trueodds.server.api.responses.history import conversation, named_responses, record
from trueodds.server.api.responses.output import Output
from trueodds.server.api.shared.jobs import chat_job
from trueodds.server.api.shared.odds import LogprobsView
from trueodds.server.api.shared.reply import Reply, Stream, usage_json
from trueodds.server.encoding import Json
from trueodds.server.errors import stream_error
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline, Run
from trueodds.server.pipeline.records import Piece
from trueodds.server.wire.items import Item
from trueodds.server.wire.responses import RENAMED, ResponsesRequest


async def create_response(body: ResponsesRequest, caller: Caller, pipeline: Pipeline) -> Reply:
    named = named_responses(pipeline.responses, caller.tenant, body)
    caller.size += sum(len(stored.items) for stored in named.values())  # A small body may name a long conversation.
    try:
        items = await offload(caller.size, conversation, body, named)
        run = await pipeline.start(await offload(caller.size, lambda: chat_job(body.for_chat(items), pipeline)), caller)
    except InvalidRequest as refusal:
        raise _renamed(refusal) from refusal
    response = _Response(body, items, run, caller, pipeline)
    return Stream(response.events(), run.choices.close, named=True) if body.stream else await response.whole()


def _renamed(refusal: InvalidRequest) -> InvalidRequest:
    """A refusal of the chat request, in this route's words."""
    message = str(refusal)
    for name in ("max_tokens", "response_format"):
        message = message.replace(name, RENAMED[name])
    return InvalidRequest(message, RENAMED.get(refusal.param or "", refusal.param), refusal.code)


class _Response:
    """One response while it is written. Read it once, through `whole` or `events`."""

    def __init__(self, body: ResponsesRequest, items: list[Item], run: Run, caller: Caller, pipeline: Pipeline) -> None:
        self._choices, self._store, self._tenant = run.choices, pipeline.responses, caller.tenant
        self._items = items
        defaults = {"temperature", "top_p"} - body.model_fields_set
        self._begun: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            **pipeline.origin,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **body.echo(),
            **{name: value for name, value in pipeline.defaults.items() if name in defaults},
        }
        self._output = Output(
            self._begun["id"], run.shape, LogprobsView.of(body, run.job.logprobs, pipeline.vocabulary)
        )
        self._numbers = count()

    async def whole(self) -> Json:
        (piece,) = await self._choices.whole()
        for _ in self._output.add(piece):
            continue
        return await self._finish(piece)

    async def events(self) -> AsyncIterator[Iterable[Json]]:
        yield self._numbered(
            {"type": f"response.{name}", "response": self._begun} for name in ("created", "in_progress")
        )
        try:
            async for pieces in self._choices:
                yield self._numbered(event for piece in pieces for event in self._output.add(piece))
            response = await self._finish(pieces[-1])
        except Exception as error:
            yield self._numbered(self._failure(error))
        else:
            yield self._numbered([{"type": f"response.{response['status']}", "response": response}])

    def _numbered(self, events: Iterable[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    async def _finish(self, last: Piece) -> Json:
        """The response is stored before the client has it, so the next request can name it."""
        response = self._so_far()
        if last.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if not response["store"]:
            return response
        stored = await offload(UNBOUNDED, record, response, self._items, self._store.capacity)
        return response | {"store": stored is not None and self._store.put(self._tenant, response["id"], stored)}

    def _failure(self, error: Exception) -> list[Json]:
        body = stream_error(error)
        cause = {"code": "server_error", "message": body["error"]["message"]}
        response = self._so_far() | {"status": "failed", "error": cause, "store": False}
        return [{**body["error"], **body, "type": "error"}, {"type": "response.failed", "response": response}]

    def _so_far(self) -> Json:
        usage = usage_json(self._choices.usage, "input", reasoning=self._output.reader.reasoning_tokens)
        return self._begun | {"output": self._output.items, "usage": usage}
