"""Each line's way through its dialect, to its result."""

import hashlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime, time

from trueodds.engine import EngineStopped, InvalidRequest
from trueodds.engine.fingerprint import fingerprint
from trueodds.engine.offload import offload
from trueodds.server.api.routes import ROUTES
from trueodds.server.api.shared.exchange import Exchange
from trueodds.server.api.shared.ids import derive_keys, new_key
from trueodds.server.batch.feeder import Crowded, feed
from trueodds.server.batch.index import Entry, Index
from trueodds.server.batch.requests import BatchRequest, read_request
from trueodds.server.batch.results import NotWritten, Results, result_id
from trueodds.server.batch.tally import Tally
from trueodds.server.encoding import Json
from trueodds.server.errors import REFUSALS, ApiError
from trueodds.server.pipeline.budget import BYTES_PER_BODY_BYTE, BYTES_PER_JSON_ITEM, Hold
from trueodds.server.pipeline.caller import Caller, Usage
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.json_text import clean_json

logger = logging.getLogger(__name__)

_ROUTES = {route.path: route for route in ROUTES}
_LINES_PER_ROW = 2  # One runs, and the next is ready in the queue.


class Answerer:
    def __init__(self, pipeline: Pipeline, index: Index, results: Results, seed: int) -> None:
        """Raises StartupError if the earlier results had other settings."""
        self._pipeline, self._index, self._results, self._seed = pipeline, index, results, seed
        self._settings = _settings(pipeline, seed)
        results.resume(self._settings)
        self.tally = Tally(index.lines, results.kept, results.headers)
        self._dated: Json = {}
        if pipeline.prompts.reads_the_clock:  # A batch may run past midnight, or go on next week.
            day = results.template_date or datetime.now(UTC).date()
            pipeline.prompts.template_date = datetime.combine(day, time(), UTC)
            self._dated = {"template_date": day.isoformat()}
            logger.info("For all of this batch, the chat template's date is %s.", day)

    async def answer_all(self, advance: Callable[[int], object]) -> None:
        """Inside `pipeline.running()`. Raises EngineStopped, NotWritten or StartupError."""

        async def answer(entry: Entry) -> None:
            await self._answer(entry)
            advance(1)

        await feed(self._index.unanswered(), answer, _LINES_PER_ROW * self._pipeline.plan.max_num_seqs)

    async def _answer(self, entry: Entry) -> None:
        with self._pipeline.budget.hold("") as hold:  # Until the result is written.
            request = await self._read(entry, hold)
            if (fault := _fault(request, entry)) is None:
                return await self._send(request, entry, hold)
            # A reader that looks results up by custom_id must find the first line's.
            named = self._named(_digest(entry.number, request.digest), None if entry.first else request.custom_id)
            self._write(entry, named | {"response": None, "error": _error(fault, entry)})

    async def _read(self, entry: Entry, hold: Hold) -> BatchRequest:
        config = self._pipeline.config
        try:
            hold.take(size := hold.affordable(entry.size * BYTES_PER_BODY_BYTE))
        except ApiError:
            raise Crowded from None
        content = self._index.content(entry)
        request = await offload(entry.size, read_request, content, config.limits, config.ignore_foreign_fields)
        hold.give_back(size)
        return request

    async def _send(self, request: BatchRequest, entry: Entry, hold: Hold) -> None:
        named = self._named(request.digest, request.custom_id)
        derive_keys(named["id"])
        request_id = new_key(16)
        seed = int(_digest(self._seed, request.subject)[:13], 16)  # Small enough for a reader's doubles.
        caller = Caller(size=len(request.body), hold=hold, spare_seed=seed)
        exchange = Exchange(self._pipeline, caller, request.reading)

        def result(status: int, body: object, error: Json | None) -> Json:
            response = {"status_code": status, "request_id": request_id, "body": body}
            told = {"headers": headers} if (headers := exchange.headers()) else {}
            return named | {"response": response | told, "error": error}

        try:
            reply = await self._reply(request, exchange)
            repeating = ({"seed": seed} if caller.seed_used else {}) | self._dated
            # A long reply is rendered while it is written, and may fail only then.
            self._write(entry, result(200, reply, None) | repeating, caller.usage)
        except NotWritten:
            raise
        except Exception as cause:
            if not self._pipeline.engine.alive:
                raise EngineStopped from None
            if (error := exchange.refusal(cause)).status == 429:
                raise Crowded from None
            if not isinstance(cause, REFUSALS):
                logger.exception("Line %d failed.", entry.number)
            self._write(entry, result(error.status, error.body_at(request.url, request_id), _error(error, entry)))

    async def _reply(self, request: BatchRequest, exchange: Exchange) -> object:
        caller, route = exchange.caller, _ROUTES[request.url]
        route.check(self._pipeline)
        caller.hold.take(caller.size * BYTES_PER_BODY_BYTE)
        sent, items = await offload(caller.size, clean_json, request.body, self._pipeline.config.limits)
        caller.hold.take(items * BYTES_PER_JSON_ITEM)
        body = await exchange.read(route.dialect, sent)
        if caller.streamed:
            raise InvalidRequest("stream is not supported in a batch.", "stream", "unsupported_parameter")
        return await route.dialect(body, caller, self._pipeline)

    def _named(self, digest: str, custom_id: str | None) -> Json:
        return {"id": result_id(self._settings, digest), "custom_id": custom_id}

    def _write(self, entry: Entry, result: Json, usage: Usage | None = None) -> None:
        """On the event loop, so that nothing can come between a line's parts. No client waits there."""
        self._results.add(entry.number, result)
        self.tally.add(result, usage)


def _fault(request: BatchRequest, entry: Entry) -> ApiError | None:
    """Why the line cannot be sent at all."""
    if entry.first:
        message = f"Its custom_id {request.custom_id!r} is that of line {entry.first}."
        return ApiError(400, message, "custom_id", "duplicate_custom_id")
    if request.fault is None and request.url not in _ROUTES:
        message = f"The url {request.url[:200]!r} is none of {', '.join(_ROUTES)}."
        return ApiError(404, message, "url", "invalid_url")
    return request.fault


def _error(error: ApiError, entry: Entry) -> Json:
    told = error.body()["error"]
    message = f"Line {entry.number}: {told['message']}"
    return {"code": told["code"] or told["type"], "message": message, "param": told["param"], "line": entry.number}


def _settings(pipeline: Pipeline, seed: int) -> str:
    """A digest of all that a success depends on, besides its line."""
    config, models = pipeline.config, (pipeline.catalog.base, *pipeline.catalog.adapters.values())
    origins = [pipeline.origin(Caller(model=it.name, adapter=it.adapter)).of_reply() for it in models]
    return fingerprint(
        sorted(map(str, origins)),
        (pipeline.plan.max_model_len, config.limits.max_logprob_entries),  # Either can end a reply.
        (config.ignore_foreign_fields, config.return_sampling_mask, seed),
    ).removeprefix("fp_")


def _digest(number: int, digest: str) -> str:
    return hashlib.sha256(f"{number}:{digest}".encode()).hexdigest()[:32]
