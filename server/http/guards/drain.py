"""Lets open requests finish while new ones are turned away."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from trueodds.server.errors import ApiError
from trueodds.server.http.errors import error_response


class DrainGuard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._draining = False
        self._idle = asyncio.Event()
        self._idle.set()
        self.open_requests = 0

    async def drain(self) -> None:
        """From now on every request gets a 503, /health too. Returns when the open ones have ended."""
        self._draining = True
        await self._idle.wait()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._draining:
            headers = {"Retry-After": "1", "Connection": "close"}
            refusal = ApiError(503, "The server is shutting down.", code="shutting_down", headers=headers)
            return await error_response(refusal, scope)(scope, receive, send)
        self.open_requests += 1
        self._idle.clear()
        try:
            return await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1
            if not self.open_requests:
                self._idle.set()
