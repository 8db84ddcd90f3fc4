"""Failures as HTTP responses."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import Scope

from trueodds.server.errors import REFUSALS, ApiError, as_api_error, did_you_mean, is_anthropic_route
from trueodds.server.wire.parsing import refusal_of

# Those of llama.cpp, Ollama, TGI and SGLang whose names are unlike ours.
_OTHERS_ROUTES = {
    "/api/chat": "/v1/chat/completions",
    "/api/generate": "/v1/completions",
    "/generate": "/v1/completions",
    "/api/tags": "/v1/models",
    "/api/embed": "/v1/embeddings",
    "/props": "/server_info",
    "/apply-template": "/tokenize with messages",
    "/lora-adapters": "/v1/models",
}


def speaks_anthropic(scope: Scope) -> bool:
    return is_anthropic_route(route_of(scope))


def error_body(error: ApiError, scope: Scope) -> bytes:
    return to_json(error.body_at(route_of(scope), scope.get("state", {}).get("request_id")))


def route_of(scope: Scope) -> str:
    """The path that the router matches. A request's URL would not do: it is built from the Host header."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def error_response(error: Exception, scope: Scope) -> Response:
    """Also an ASGI application, for middleware: `await error_response(error, scope)(scope, receive, send)`."""
    match error:
        case RequestValidationError():  # Of a query. Each place starts with the word "query".
            error = refusal_of([problem | {"loc": problem["loc"][1:]} for problem in error.errors()])
        case HTTPException(status_code=404):
            error = ApiError(404, f"There is no such route.{_nearest_route(scope)} /docs lists them all.")
        case HTTPException(status_code=405, headers={"Allow": allowed}):
            error = ApiError(405, f"This route takes no {scope['method']}. Try {allowed}.", headers=error.headers)
        case HTTPException():
            error = ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    refusal = as_api_error(error)
    return Response(error_body(refusal, scope), refusal.status, refusal.headers, "application/json")


def _nearest_route(scope: Scope) -> str:
    """Clients add /v1 to a base URL that has it, or leave it out of one that lacks it, so it does not count."""
    sent = route_of(scope)[:200].lower().rstrip("/")
    if sent in _OTHERS_ROUTES:
        return f" Here, use {_OTHERS_ROUTES[sent]}."
    if not _bare(sent):
        return " An OpenAI client adds a route such as /chat/completions to the base URL, which ends in /v1."
    paths = [route.path for route in scope["app"].routes if getattr(route, "include_in_schema", False)]
    return did_you_mean(sent, (path for path in paths if "{" not in path), _bare)


def _bare(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "v1", "api", "openai"))


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    for kind in (*REFUSALS, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def add_refusal(app: FastAPI, path: str, message: str, status: int = 400) -> None:
    """For a route that other servers have."""

    async def refusal() -> None:
        raise ApiError(status, message, code="unsupported_route")

    app.add_api_route(path, refusal, methods=["GET", "POST", "DELETE"], include_in_schema=False)
