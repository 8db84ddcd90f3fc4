"""What all request bodies have in common."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from trueodds.engine.heap import uncollected
from trueodds.server.wire.reading import Names, Reading


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _ids_in_place(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would copy millions of ids in one call, and hold the GIL for all of it."""
    are_ids = isinstance(value, list) and all(type(item) is int for item in value)
    return uncollected(cast(list[int], value)) if are_ids else handler(value)


Item = TypeVar("Item")
# Without fail_fast, a list of a million wrong items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenIds = Annotated[Items[int], WrapValidator(_ids_in_place)]
Integer = Annotated[int, BeforeValidator(_whole)]  # To JSON, 16.0 is 16.


def one_of(forms: str) -> WrapValidator:
    """For a union: one refusal that lists its `forms`, in place of one for each member."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {forms}") from None

    return WrapValidator(validate)


def listed(prompt: str | Sequence[object] | None) -> list[str | list[int]]:
    """One prompt, a text or ids, as a list of one. A list of several is returned as it is."""
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return cast(list[str | list[int]], prompt if several else [prompt])


class WireModel(BaseModel, Names):
    """`null` means absent, and no type passes for another: `true` is not 1. A field's docstring goes to /docs."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.own = frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, body: Any, info: ValidationInfo) -> Any:
        return (info.context or Reading()).sift(body, cls) if isinstance(body, dict) else body
