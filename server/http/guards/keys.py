"""API keys. Every path needs one unless it is listed by name, so a new route is guarded from the start."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from trueodds.server.errors import ApiError
from trueodds.server.http.errors import error_response, route_of

# They change what everyone is served.
ADMIN_PATHS = (
    *("/v1/load_lora_adapter", "/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights"),
    *("/pause", "/resume", "/is_paused", "/reset_prefix_cache"),
)


class KeyGuard:
    """Notes whose key a request has, for `tenant_of`. An admin key passes wherever an API key does."""

    def __init__(
        self, app: ASGIApp, keys: Collection[str], public_paths: Collection[str], admin_keys: Collection[str] = ()
    ) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in (*keys, *admin_keys)]
        self._needs_key, self._admin_digests = bool(keys), self._digests[len(keys) :]
        self._public_paths = frozenset(public_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = route_of(scope)
        # The router's patterns also match a path with a newline after it.
        for_admins = bool(self._admin_digests) and path.rstrip("\n") in ADMIN_PATHS
        if for_admins or (self._needs_key and path not in self._public_paths):
            headers = Headers(scope=scope)
            scheme, _, token = headers.get("authorization", "").partition(" ")
            keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            offered = [_digest(key.strip(" ").encode("latin-1")) for key in keys]
            # Digests have one length, and every one is compared, so the time taken says nothing about any key.
            matches = [digest for each in offered for digest in self._digests if hmac.compare_digest(each, digest)]
            if not matches or (for_admins and set(matches).isdisjoint(self._admin_digests)):
                needs = "route needs the --admin-key" if for_admins else "server needs a valid API key"
                message = f"This {needs}, sent as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
                refusal = ApiError(
                    403 if matches else 401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"}
                )
                return await error_response(refusal, scope)(scope, receive, send)
            scope["state"].update(tenant=matches[0], key_number=self._digests.index(matches[0]) + 1)
        return await self._app(scope, receive, send)


def tenant_of(scope: Scope) -> str:
    return str(scope.get("state", {}).get("tenant", ""))


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
