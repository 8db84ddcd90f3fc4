"""Serves a dialect's function over HTTP. FastAPI only documents it: it would parse any body on the event loop."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute

from trueodds.server.api.routes import Route
from trueodds.server.api.shared.exchange import Exchange, wire_model
from trueodds.server.api.shared.reply import Reply, Stream
from trueodds.server.errors import REFUSALS
from trueodds.server.http.errors import error_response
from trueodds.server.http.guards.body import hold_of
from trueodds.server.http.guards.keys import tenant_of
from trueodds.server.http.transport import EventStream, JsonReply, while_connected
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire import replies
from trueodds.server.wire.reading import Reading


def add_dialect(app: FastAPI, pipeline: Pipeline, route: Route) -> None:
    path, dialect, served_by, tag, summary, shape = route
    model = wire_model(dialect)

    async def handle(request: Request) -> Response:
        sent, reading = await request.body(), Reading(pipeline.config.ignore_foreign_fields)
        caller = request.state.caller = Caller(tenant_of(request.scope), len(sent), hold_of(request.scope))
        exchange = Exchange(pipeline, caller, reading)

        async def answer() -> Reply:
            route.check(pipeline)
            return await dialect(await exchange.read(dialect, sent), caller, pipeline)

        try:
            reply = await while_connected(request.receive, answer())
            response: Response = EventStream(reply) if isinstance(reply, Stream) else JsonReply(reply)
        except REFUSALS as refusal:
            response = error_response(exchange.refusal(refusal), request.scope)
        finally:
            caller.adapter = None  # An idle connection keeps its last request, and would keep the adapter loaded.
        response.headers.update(exchange.headers())
        return response

    class Handled(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            return handle

    def documented(body: model) -> Any: ...  # type: ignore[valid-type]

    responses = (replies.documented(shape) if shape else {}) | app.router.responses
    about: dict[str, Any] = {"name": dialect.__name__, "tags": [tag], "summary": summary, "responses": responses}
    about["include_in_schema"] = served_by(pipeline)
    app.router.routes.append(Handled(path, documented, methods=["POST"], response_model=None, **about))
