"""Gives each request an id and one line in the log. The line holds no body, query or header but that id."""

import logging
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("trueodds.requests")

CLIENT_LEFT = 499  # nginx's status for a request that got no reply.
_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:/+=-]{1,128}")
_LOGGED_PATH_LENGTH = 200


@dataclass(frozen=True)
class RequestLog:
    app: ASGIApp
    count: Callable[[int], None]  # Called with each request's status.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if _REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex
        state = scope.setdefault("state", {})
        state["request_id"] = request_id
        status = CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            self.count(status)
            _log(scope, status, time.perf_counter() - started)


def _log(scope: Scope, status: int, seconds: float) -> None:
    state = scope["state"]
    usage = state["caller"].usage if "caller" in state else None
    summary = {
        "method": scope["method"],
        "path": _printable(scope["path"]),
        "status": status,
        "duration_ms": round(seconds * 1000, 1),
    }
    known = {
        "prompt_tokens": usage and usage.prompt_tokens,
        "completion_tokens": usage and usage.completion_tokens,
        "key": state.get("key_number"),
        "client": _printable(scope["client"][0]) if scope.get("client") else None,
        "request_id": state["request_id"],
    }
    details = {name: value for name, value in known.items() if value is not None}
    pairs = " ".join(f"{name}={value}" for name, value in details.items())
    logger.info("%s %s %d %.0f ms %s", *summary.values(), pairs, extra={"fields": summary | details})


def _printable(text: str) -> str:
    return quote(text[:_LOGGED_PATH_LENGTH], safe="/:", errors="replace")
