"""From a body's bytes to its wire model. Each function raises InvalidRequest, which names the field at fault."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trueodds.engine import InvalidRequest
from trueodds.engine.offload import give_way
from trueodds.server.wire.reading import Reading

Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], body: bytes, reading: Reading) -> Model:
    try:
        value = (json.loads if len(body) < 2**20 else _parse_large)(body.decode())
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    try:
        return validate(model, value, reading)
    finally:
        reading.log()


def _parse_large(text: str) -> object:
    """The C parser would hold the GIL for long, unless it has Python functions to call on its way."""

    @lru_cache(2**18)  # Millions of token ids are then a few objects: less to hold, to collect and to free.
    def integer(digits: str) -> int:
        return int(digits)

    def members(found: dict[str, object]) -> dict[str, object]:
        give_way()
        return found

    return json.loads(text, parse_int=lambda it: integer(it), parse_float=lambda it: float(it), object_hook=members)


def validate(model: type[Model], value: object, reading: Reading | None = None) -> Model:
    try:
        return model.model_validate(value, context=reading)
    except ValidationError as error:
        raise refusal_of(error.errors(include_url=False, include_input=False)) from None


def refusal_of(problems: Sequence[Mapping[str, Any]]) -> InvalidRequest:
    # A union reports one problem for each member; the deepest is the one that the client most nearly met.
    same_field = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(same_field, key=lambda problem: len(problem["loc"]))
    path, message = problem["loc"], f"{problem['msg'].removeprefix('Value error, ').rstrip('.')}."
    cause = problem.get("ctx", {}).get("error")
    if path:
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
        return InvalidRequest(f"{place}: {message}", str(path[0]), getattr(cause, "code", None))
    if isinstance(cause, InvalidRequest):
        return cause
    return InvalidRequest(message if problem["type"] == "value_error" else "The body must be a JSON object.")
