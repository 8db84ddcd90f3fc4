"""The guards, in their order."""

from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from trueodds.server.flags import ServeFlags
from trueodds.server.http import playground
from trueodds.server.http.guards.body import BodyGuard
from trueodds.server.http.guards.drain import DrainGuard
from trueodds.server.http.guards.keys import KeyGuard
from trueodds.server.http.guards.origins import OriginGuard, is_loopback
from trueodds.server.http.guards.request_log import RequestLog
from trueodds.server.pipeline.budget import Budget

# They hold no data, so they need no key.
PUBLIC_PATHS = ("/health", "/docs", "/openapi.json", *playground.PUBLIC_PATHS)


class GuardedApp:
    """For HTTP requests only: it takes no lifespan events."""

    def __init__(
        self, app: ASGIApp, flags: ServeFlags, count: Callable[[int], None], budget: Budget | None = None
    ) -> None:
        # From the inside out. A body without a key is never read, and an allowed origin can read every refusal.
        app = BodyGuard(app, budget or Budget(flags.limits()), flags.client_timeout)
        app = KeyGuard(app, flags.api_key or (), PUBLIC_PATHS, flags.admin_key or ())
        app = self.gate = DrainGuard(app)
        app = OriginGuard(app, flags.origins, local_only=is_loopback(flags.host) and not flags.api_key)
        self._app = RequestLog(app, count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._app(scope, receive, send)
