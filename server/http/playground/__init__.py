"""The playground and /docs: static files that hold no data and call only the public routes."""

from collections.abc import Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# The browser itself then refuses anything from outside, and any script that text might smuggle in.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_DOCS_POLICY = f"{_POLICY}; img-src 'self' data:"  # Swagger UI's style sheet holds its icons.


def _router(served: Mapping[str, Traversable], policy: str) -> APIRouter:
    """A route for each file, so that no path of a request ever reaches the file system."""
    router = APIRouter(include_in_schema=False)
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}

    def add(path: str, content: bytes, media_type: str) -> None:
        @router.api_route(path, methods=["GET", "HEAD"])
        async def send() -> Response:
            return Response(content, media_type=media_type, headers=headers)

    for path, file in served.items():
        add(path, file.read_bytes(), _TYPES[_suffix(file)])
    return router


def _suffix(file: Traversable) -> str:
    return file.name.rpartition(".")[2]


def _by_path(*served: Traversable) -> dict[str, Traversable]:
    pages = {"index.html": "/", "docs.html": "/docs"}
    return {pages.get(file.name, f"/playground/{file.name}"): file for file in served if _suffix(file) in _TYPES}


_own, _swagger = files(__name__), files("fastapi_offline") / "static"
_docs = _by_path(
    *(_own / name for name in ("docs.html", "docs.js", "icon.svg")),
    *(_swagger / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")),
)
_page = {path: file for path, file in _by_path(*_own.iterdir()).items() if path not in _docs}

router, docs_router = _router(_page, _POLICY), _router(_docs, _DOCS_POLICY)
PUBLIC_PATHS = (*_page, *(path for path in _docs if path != "/docs"))
