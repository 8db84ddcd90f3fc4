"""Reads a route's body. FastAPI would do it on the event loop, however large the body."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from trueodds.sampling.errors import InvalidRequest
from trueodds.server.errors import REFUSALS, ApiError, as_api_error
from trueodds.server.service import offload, service_of
from trueodds.server.wire.reading import Reading

# The C parser holds the GIL from start to end, unless it has Python functions to call on its way.
_YIELDING_BYTES = 2**20
_YIELDING_DECODER = json.JSONDecoder(
    parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits), object_hook=lambda members: members
)


class WireRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        model = self.body_field and self.body_field.field_info.annotation
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            return handle

        async def parse_and_handle(request: Request) -> Response:
            body, reading = await request.body(), Reading(service_of(request).config.ignore_foreign_fields)
            try:
                parsed = await offload(request, _parse, model, body, reading)
                response = await handle(_ParsedRequest(request, body, parsed))
            except REFUSALS as refusal:
                response = _in_the_client_s_words(as_api_error(refusal), reading).response()
            response.headers.update(reading.headers())
            return response

        return parse_and_handle


class _ParsedRequest(Request):
    """Its JSON is a model already, which FastAPI does not validate again."""

    def __init__(self, request: Request, body: bytes, parsed: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._raw, self._parsed = body, parsed

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> BaseModel:
        return self._parsed


def _parse(model: type[BaseModel], body: bytes, reading: Reading) -> BaseModel:
    try:
        value = _YIELDING_DECODER.decode(body.decode()) if len(body) > _YIELDING_BYTES else json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    try:
        return model.model_validate(value, context=reading)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        raise RequestValidationError([{**each, "loc": ("body", *each["loc"])} for each in problems]) from None
    finally:
        reading.log()


def _in_the_client_s_words(error: ApiError, reading: Reading) -> ApiError:
    if (spelling := reading.spellings.get(error.param or "")) is None:
        return error
    return ApiError(error.status, f"{spelling} is read as {error.param}. {error}", spelling, error.code, error.headers)
