"""A small client for any OpenAI-compatible server. It shares the cores with the server, so it does little."""

import http.client
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

Json = dict[str, Any]
Result = TypeVar("Result")


class Client:
    def __init__(self, url: str) -> None:
        """Raises OSError while nothing answers at `url`."""
        self._url = urlsplit(url.rstrip("/").removesuffix("/v1"))
        card = json.loads(self.get("/v1/models"))["data"][0]
        self._model, self.generates = card["id"], card.get("task", "generate") == "generate"

    @property
    def port(self) -> int | None:
        return self._url.port

    def complete(self, body: Json) -> Json:
        return self.post(_route(body), {"model": self._model, **body})

    def get(self, path: str) -> str:
        with self._send(path, None) as reply:
            return reply.read().decode()

    def post(self, path: str, body: Json) -> Json:
        with self._send(path, body) as reply:
            return dict(json.load(reply))

    def arrivals(self, body: Json) -> list[float]:
        """Seconds from the request to each chunk of its stream."""
        start = time.perf_counter()
        with self._send(_route(body), {"model": self._model, **body, "stream": True}) as reply:
            return [time.perf_counter() - start for line in reply if line.startswith(b"data: {")]

    @contextmanager
    def _send(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        with closing(kind(self._url.netloc, timeout=900)) as link:
            payload = json.dumps(body) if body else None
            link.request(
                "POST" if body else "GET", self._url.path + path, payload, {"Content-Type": "application/json"}
            )
            reply = link.getresponse()
            if reply.status != 200:
                raise OSError(f"HTTP {reply.status} from {path}: {reply.read(300)!r}")
            yield reply


def together(call: Callable[[Json], Result], bodies: Sequence[Json]) -> list[Result]:
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(call, bodies))


def _route(body: Json) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"
