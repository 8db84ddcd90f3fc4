"""A client of a running server."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from trueodds.server.encoding import Json


class RemoteError(Exception):
    """Its message is for the user."""


class Remote:
    def __init__(self, url: str, key: str | None) -> None:
        self._url = re.sub(r"(/v1(/.*)?|/)$", "", url if "://" in url else f"http://{url}")
        self._key = key

    def get(self, path: str) -> Any:
        with self._open(path) as response:
            return json.load(response)

    def events(self, path: str, body: Json) -> Generator[Json, None, None]:
        """The JSON of each server-sent event. Closing it hangs up, which ends the request."""
        with self._open(path, body) as response:
            for data in (line[6:].strip() for line in response if line.startswith(b"data: ")):
                if data == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise RemoteError(event["error"]["message"])
                yield event
        raise RemoteError("The reply broke off.")

    @contextmanager
    def _open(self, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
        try:
            data = None if body is None else json.dumps(body).encode()
            request = Request(self._url + path, data, {"Content-Type": "application/json"})
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key}".encode().decode("latin-1"))
            with urlopen(request) as response:
                yield response
        except HTTPError as refusal:
            raise RemoteError(self._explained(refusal)) from None
        except (OSError, HTTPException, ValueError) as error:
            advice = "Start one with trueodds serve MODEL, or give its address with --url."
            cause = getattr(error, "reason", error)
            raise RemoteError(f"No server answers at {self._url} ({cause}). {advice}") from None

    def _explained(self, refusal: HTTPError) -> str:
        if refusal.code == 401:
            return f"The server {'refused that key' if self._key else 'needs a key'}: give one with --api-key."
        try:
            return str(json.load(refusal)["error"]["message"])
        except (ValueError, KeyError, TypeError):  # A proxy's own page.
            return f"{self._url} answered with status {refusal.code}."
