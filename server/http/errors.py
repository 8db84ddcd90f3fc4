"""Failures as HTTP responses."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from trueodds.server.errors import REFUSALS, ApiError, as_api_error
from trueodds.server.wire.parsing import refusal_of


def error_response(error: Exception) -> Response:
    """Also an ASGI application, for middleware: `await error_response(error)(scope, receive, send)`."""
    match error:
        case RequestValidationError():  # Of a query. Each place starts with the word "query".
            error = refusal_of([problem | {"loc": problem["loc"][1:]} for problem in error.errors()])
        case HTTPException(status_code=404):
            error = ApiError(404, "There is no such route. OpenAI's begin with /v1, and /docs lists them all.")
        case HTTPException():
            error = ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    refusal = as_api_error(error)
    return Response(to_json(refusal.body()), refusal.status, refusal.headers, "application/json")


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (*REFUSALS, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
