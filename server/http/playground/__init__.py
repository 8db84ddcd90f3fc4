"""The playground: static files that hold no data and call only the public routes."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # The browser itself then refuses anything from outside, and any script that text might smuggle in.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _sender(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return send


def _add_files(router: APIRouter) -> tuple[str, ...]:
    """A route for each file, so that no path of a request ever reaches the file system."""
    paths = []
    for file in files(__name__).iterdir():
        if media_type := _TYPES.get(file.name.rpartition(".")[2]):
            paths.append("/" if file.name == "index.html" else f"/playground/{file.name}")
            router.add_api_route(paths[-1], _sender(file.read_bytes(), media_type), include_in_schema=False)
    return tuple(paths)


router = APIRouter()
PUBLIC_PATHS = _add_files(router)
