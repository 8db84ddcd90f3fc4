"""API keys. Every path needs one unless it is listed by name, so a new route is guarded from the start."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from trueodds.server.errors import ApiError
from trueodds.server.http.errors import error_response


class KeyGuard:
    """Notes whose key a request has, for `tenant_of`."""

    def __init__(self, app: ASGIApp, keys: Collection[str], public_paths: Collection[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self._public_paths = frozenset(public_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The path that the router matches. A request's URL would not do: it is built from the Host header.
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if self._digests and path not in self._public_paths:
            headers = Headers(scope=scope)
            scheme, _, token = headers.get("authorization", "").partition(" ")
            keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            offered = [_digest(key.strip(" ").encode("latin-1")) for key in keys]
            # Digests have one length, and every one is compared, so the time taken says nothing about any key.
            matches = [digest for each in offered for digest in self._digests if hmac.compare_digest(each, digest)]
            if not matches:
                message = "This server needs a valid API key, sent as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
                refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
                return await error_response(refusal, scope)(scope, receive, send)
            scope["state"].update(tenant=matches[0], key_number=self._digests.index(matches[0]) + 1)
        return await self._app(scope, receive, send)


def tenant_of(scope: Scope) -> str:
    return str(scope.get("state", {}).get("tenant", ""))


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
