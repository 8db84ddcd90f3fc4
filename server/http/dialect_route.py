"""Serves a dialect's function over HTTP. FastAPI only documents it: it would parse any body on the event loop."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute

from trueodds.engine.offload import offload
from trueodds.server.api.shared.reply import Reply, Stream
from trueodds.server.errors import REFUSALS, ApiError, as_api_error
from trueodds.server.http.errors import error_response
from trueodds.server.http.guards.body import hold_of
from trueodds.server.http.guards.keys import tenant_of
from trueodds.server.http.transport import EventStream, JsonReply, while_connected
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.parsing import parse
from trueodds.server.wire.reading import RELAXED_HEADER, Reading, naming_header

Dialect = Callable[[Any, Caller, Pipeline], Awaitable[Reply]]  # Its first parameter is `body`, a wire model.


def dialect_route(path: str, dialect: Dialect, pipeline: Pipeline, **documentation: Any) -> APIRoute:
    model = get_type_hints(dialect)["body"]

    async def handle(request: Request) -> Response:
        sent, reading = await request.body(), Reading(pipeline.config.ignore_foreign_fields)
        caller = request.state.caller = Caller(tenant_of(request.scope), len(sent), hold_of(request.scope))

        async def answer() -> Reply:
            body = await offload(caller.size, parse, model, sent, reading)
            pipeline.check_model(body.model)
            caller.priority, caller.streamed = getattr(body, "priority", 0), getattr(body, "stream", False)
            return await dialect(body, caller, pipeline)

        try:
            reply = await while_connected(request.receive, answer())
            response: Response = EventStream(reply) if isinstance(reply, Stream) else JsonReply(reply)
        except REFUSALS as refusal:
            response = error_response(_in_the_client_s_words(as_api_error(refusal), reading), request.scope)
        response.headers.update(reading.headers() | naming_header(RELAXED_HEADER, caller.relaxed, 128, "#/~$:"))
        return response

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            return handle

    def documented(body: model) -> Any: ...  # type: ignore[valid-type]

    return Route(path, documented, methods=["POST"], name=dialect.__name__, response_model=None, **documentation)


def _in_the_client_s_words(error: ApiError, reading: Reading) -> ApiError:
    if (spelling := reading.spellings.get(error.param or "")) is None:
        return error
    return ApiError(error.status, f"{spelling} is read as {error.param}. {error}", spelling, error.code, error.headers)
