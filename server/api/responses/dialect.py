"""A request as a chat's job, and its choice as a response, whole or streamed."""

import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from itertools import count

from trueodds.engine.offload import offload
from trueodds.server.api.responses.history import conversation, named_responses, record
from trueodds.server.api.responses.output import Output
from trueodds.server.api.shared.blame import renaming
from trueodds.server.api.shared.ids import new_key
from trueodds.server.api.shared.jobs import chat_job, count_tokens
from trueodds.server.api.shared.odds import LogprobsView
from trueodds.server.api.shared.reply import Reply, Stream, usage_json
from trueodds.server.encoding import Json
from trueodds.server.errors import stream_error
from trueodds.server.pipeline.budget import BYTES_PER_BODY_BYTE
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.job import Job
from trueodds.server.pipeline.pipeline import Pipeline, Run
from trueodds.server.pipeline.records import Piece
from trueodds.server.wire.items import Item
from trueodds.server.wire.response_tools import CustomTool
from trueodds.server.wire.responses import RENAMED, ResponsesRequest


async def create_response(body: ResponsesRequest, caller: Caller, pipeline: Pipeline) -> Reply:
    with renaming(RENAMED):
        items = await _conversation(body, caller, pipeline)
        run = await pipeline.start(await offload(caller.size, _job, body, items, pipeline), caller)
    response = _Response(body, items, run, caller, pipeline)
    return Stream(response.events(), run.choices.close, named=True) if body.stream else await response.whole()


async def count_input_tokens(body: ResponsesRequest, caller: Caller, pipeline: Pipeline) -> Json:
    with renaming(RENAMED):
        items = await _conversation(body, caller, pipeline)
        tokens = await offload(caller.size, lambda: count_tokens(body.for_chat(items), pipeline))
    return {"object": "response.input_tokens", "input_tokens": tokens}


async def _conversation(body: ResponsesRequest, caller: Caller, pipeline: Pipeline) -> list[Item]:
    named = named_responses(pipeline.responses, caller.tenant, body)
    earlier = sum(len(stored.items) for stored in named.values())  # A small body may name a long conversation.
    caller.hold.take(earlier * BYTES_PER_BODY_BYTE)
    caller.size += earlier
    return await offload(caller.size, conversation, body, named)


def _job(body: ResponsesRequest, items: list[Item], pipeline: Pipeline) -> Job:
    job = chat_job(body.for_chat(items), pipeline)
    grammars = {offer.name: offer.tool.grammar for offer in body.offers if isinstance(offer.tool, CustomTool)}
    functions = [it._replace(input_grammar=grammars.get(it.name)) for it in job.demand.functions]
    return replace(job, demand=replace(job.demand, functions=functions))


class _Response:
    """One response while it is written. Read it once, through `whole` or `events`."""

    def __init__(self, body: ResponsesRequest, items: list[Item], run: Run, caller: Caller, pipeline: Pipeline) -> None:
        self._choices, self._store, self._tenant = run.choices, pipeline.responses, caller.tenant
        self._items, self._size = items, caller.size
        self._origin = run.origin
        run.choices.output_is_kept = True
        defaults = {"temperature", "top_p"} - body.model_fields_set
        self._begun: Json = {
            "id": f"resp_{new_key(16)}",
            "object": "response",
            "created_at": int(time.time()),
            **run.origin.of_reply(),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **body.echo(),
            **{name: value for name, value in pipeline.defaults.items() if name in defaults},
        }
        logprobs = LogprobsView.of(body, run.job.logprobs, pipeline.vocabulary)
        self._output = Output(self._begun["id"], run.shape, logprobs, body.offers)
        self._token_size = 4 if logprobs is None else 64 * (logprobs.alternatives + 1)  # In the stored JSON.
        self._numbers = count()

    async def whole(self) -> Json:
        (piece,) = await self._choices.whole()
        for _ in self._add(piece):
            continue
        return await self._finish(piece)

    async def events(self) -> AsyncIterator[Iterable[Json]]:
        yield self._numbered(
            {"type": f"response.{name}", "response": self._begun} for name in ("created", "in_progress")
        )
        try:
            async for pieces in self._choices:
                yield self._numbered(event for piece in pieces for event in self._add(piece))
            response = await self._finish(pieces[-1])
        except Exception as error:
            yield self._numbered(self._failure(error))
        else:
            yield self._numbered([{"type": f"response.{response['status']}", "response": response}])

    def _add(self, piece: Piece) -> Iterable[Json]:
        self._origin.add([piece])
        return self._output.add(piece)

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
        size = self._size + self._choices.usage.completion_tokens * self._token_size
        stored = await offload(size, record, response, self._items, self._store.capacity)
        return response | {"store": stored is not None and self._store.put(self._tenant, response["id"], stored)}

    def _failure(self, error: Exception) -> list[Json]:
        body = stream_error(error).body()
        cause = {"code": "server_error", "message": body["error"]["message"]}
        response = self._so_far() | {"status": "failed", "error": cause, "store": False}
        return [{**body["error"], **body, "type": "error"}, {"type": "response.failed", "response": response}]

    def _so_far(self) -> Json:
        usage = usage_json(self._choices.usage, "input")
        return self._begun | self._origin.of_sole_choice() | {"output": self._output.items, "usage": usage}
