"""The cluster's entry: it guards each request, and relays it to the replica that its prefix points to."""

import asyncio
import logging
import time
from collections import ChainMap
from collections.abc import Iterable
from typing import Any

from fastapi import Request
from prometheus_client.core import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trueodds.engine import Overloaded
from trueodds.server.cluster.affinity import affinity_key, response_ids_in
from trueodds.server.errors import ApiError, as_api_error
from trueodds.server.flags import ClusterFlags
from trueodds.server.http.errors import error_body, error_response, speaks_anthropic
from trueodds.server.http.guards.keys import tenant_of
from trueodds.server.http.guards.stack import GuardedApp
from trueodds.server.http.metrics import exposition
from trueodds.server.logs import configure_logging
from trueodds.server.pipeline.store import Stored

logger = logging.getLogger(__name__)

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers", "state")
_BROADCAST_SECONDS = 30
_STATUS_SECONDS = 1


class Ingress:
    def __init__(self, flags: ClusterFlags, replicas: DeploymentHandle) -> None:
        configure_logging(flags.log_format, flags.log_level)
        self._replicas = replicas
        self._status: asyncio.Task[Any] | None = None
        self._status_expiry = 0.0
        self._guarded = GuardedApp(self._route, flags, count=lambda status: None)  # Replicas count what they answer.

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _without_request_id(self._guarded)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # The first two are about all replicas, and must not wait in the queue of a busy cluster.
            match scope["method"], scope["path"]:
                case "GET", "/health":
                    await self._check_health()
                    await JSONResponse({"status": "ok"})(scope, receive, send)
                case "GET", "/metrics":
                    await exposition(_Merged(await self._ask_all("metrics")))(scope, receive, send)
                case _:
                    await self._relay(scope, receive, send)
        except ApiError as refusal:
            await error_response(refusal, scope)(scope, receive, send)

    async def _check_health(self) -> None:
        """Goes by Ray's own health checks: asking the replicas would wait for the slowest."""
        # /health needs no key, so the answer is cached to protect Ray's controller.
        if self._status is None or (self._status.done() and time.monotonic() > self._status_expiry):
            self._status = asyncio.create_task(asyncio.to_thread(serve.status))
            self._status_expiry = time.monotonic() + _STATUS_SECONDS
        application = (await asyncio.shield(self._status)).applications.get(self._replicas.app_name)
        replicas = application and application.deployments.get(self._replicas.deployment_name)
        if not (replicas and replicas.replica_states.get("RUNNING")):
            raise _unavailable("No replica is running.")

    async def _ask_all(self, method: str, *args: Any, **options: Any) -> list[Any]:
        """The answers of the replicas that are alive."""
        try:
            asked = self._replicas.broadcast(method, *args, **options)
            answers = await asked.results_async(timeout_s=_BROADCAST_SECONDS, return_exceptions=True)
        except (TimeoutError, RayServeException) as fault:
            raise _unavailable("A replica did not answer in time; send the request again.") from fault
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def _borrow(self, request: Request, body: bytes) -> dict[str, Stored]:
        """The stored responses that a request names, from whichever replicas made them."""
        path = request.scope["path"]
        if not path.startswith("/v1/responses") or not (named := response_ids_in(path.encode() + b" " + body)):
            return {}
        lent = await self._ask_all("lend", tenant_of(request.scope), named, forget=request.method == "DELETE")
        return dict(ChainMap(*lent))

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await request.body()
        session = request.headers.get("x-session-id") or affinity_key(body, tenant_of(request.scope))
        handle = self._replicas.options(stream=True, session_id=session or "")
        reply = handle.relay.remote({key: scope[key] for key in _SCOPE_KEYS}, body, await self._borrow(request, body))
        start: Message | None = None
        ended = False
        try:
            async for relayed in reply:
                scope["state"].update(relayed.state)
                for message in relayed.messages:
                    start = start or message
                    ended = message is not start and not message.get("more_body")
                    await send(message)
        except BackPressureError as fault:
            raise as_api_error(Overloaded("Every replica is full, and so is the queue")) from fault
        except (RayError, RayServeException) as fault:
            logger.error("A replica failed request %s: %s", scope["state"]["request_id"], fault)
            error = _unavailable("The replica that had this request has stopped; send it again.")
            if start is None:
                raise error from fault
            if not ended:
                if not dict(start["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"):
                    raise  # Half a JSON document can only be cut off.
                name = b"event: error\n" if speaks_anthropic(scope) else b""
                await send({"type": "http.response.body", "body": b"%bdata: %b\n\n" % (name, error_body(error, scope))})
        finally:
            if not ended:
                reply.cancel()


class _Merged:
    """A collector of several replicas' metrics. The text format allows each family only once."""

    def __init__(self, replicas: Iterable[list[Metric]]) -> None:
        self._families: dict[str, Metric] = {}
        for families in replicas:
            for family in families:
                if (first := self._families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def _unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="replica_unavailable", headers={"Retry-After": "1"})


def _without_request_id(app: ASGIApp) -> ASGIApp:
    """Ray's proxy gives each request its id, and adds that header to the reply itself."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        await app(scope, receive, send_without)

    return call
