"""Every failure, in OpenAI's error shape."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from trueodds.engine.errors import EngineStopped, Overloaded
from trueodds.sampling.errors import InvalidRequest

# Messages quote the request, which may be megabytes long.
MAX_MESSAGE_LENGTH = 2000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A failure with any status. For a plain 400, raise `InvalidRequest`."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        param = self.param and _printable(self.param)
        return {"error": {"message": _printable(str(self)), "type": kind, "param": param, "code": self.code}}

    def response(self) -> Response:
        """Also an ASGI application, for middleware: `await error.response()(scope, receive, send)`."""
        return Response(to_json(self.body()), self.status, self.headers, "application/json")


# What `as_api_error` has an answer for. Anything else is a 500.
REFUSALS = (ApiError, InvalidRequest, RequestValidationError, HTTPException, Overloaded, EngineStopped)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, str(error), error.param, error.code)
        case RequestValidationError():
            return _from_validation(error)
        case HTTPException(status_code=404):
            return ApiError(404, "There is no such route. OpenAI's begin with /v1, and /docs lists them all.")
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
        case Overloaded():
            message = f"{str(error).rstrip('.')} (--max-waiting-sequences)."
            return ApiError(429, message, code="overloaded", headers={"Retry-After": "1"})
        case EngineStopped():
            return ApiError(503, "The engine has stopped.", code="engine_stopped")
    return ApiError(500, "The server failed; its log has the cause.")


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    for kind in (*REFUSALS, Exception):
        app.add_exception_handler(kind, handle)


def _from_validation(error: RequestValidationError) -> ApiError:
    # A union reports one problem for each member; the deepest is the one that the client most nearly met.
    problems = error.errors()
    same_field = [problem for problem in problems if problem["loc"][:2] == problems[0]["loc"][:2]]
    problem = max(same_field, key=lambda problem: len(problem["loc"]))
    path = problem["loc"][1:]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequest) and not path:
        return as_api_error(cause)
    if not path and problem["type"] != "value_error":
        return ApiError(400, "The body must be a JSON object.")
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    message = f"{problem['msg'].removeprefix('Value error, ').rstrip('.')}."
    return ApiError(400, f"{place}: {message}", str(path[0])) if path else ApiError(400, message)


def _printable(text: str) -> str:
    shortened = text if len(text) <= MAX_MESSAGE_LENGTH else text[:MAX_MESSAGE_LENGTH] + "…"
    return shortened.encode(errors="backslashreplace").decode()
