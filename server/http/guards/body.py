"""Reads a request's body within bounds, and hands it on as UTF-8 JSON whatever its headers say."""

import asyncio
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trueodds.engine import InvalidRequest
from trueodds.engine.offload import offload
from trueodds.server.config import Limits
from trueodds.server.errors import ApiError
from trueodds.server.http.errors import error_response
from trueodds.server.http.guards.json_text import clean_json

_BODY_HEADERS = (b"content-type", b"content-length", b"transfer-encoding")


@dataclass(frozen=True)
class BodyGuard:
    app: ASGIApp
    limits: Limits
    timeout: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            sent = await self._read(Request(scope, receive))
            body = sent and await offload(len(sent), clean_json, sent, self.limits)
        except (ApiError, InvalidRequest) as refusal:
            return await error_response(refusal, scope)(scope, receive, send)
        except ClientDisconnect:
            return None

        scope["headers"] = [
            *(header for header in scope["headers"] if header[0] not in _BODY_HEADERS),
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
        ]
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)

    async def _read(self, request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "A compressed body is not supported; send it without Content-Encoding.")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self.timeout):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            message = f"The body did not arrive within {self.timeout:g} s (--client-timeout)."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self.limits.max_body_bytes:
            message = f"The body has too many bytes; {self.limits.describe('max_body_bytes')}."
            raise ApiError(413, message, code="limit_exceeded")
