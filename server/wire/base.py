"""What all request bodies have in common."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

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

from trueodds.server.wire.foreign import Translation
from trueodds.server.wire.reading import Names, Reading


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _ids_in_place(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would copy millions of ids in one call, and hold the GIL for all of it."""
    return value if isinstance(value, list) and all(type(item) is int for item in value) else handler(value)


# Known fields that would change the output and are not honoured, each with the values that change nothing.
Unsupported = dict[str, tuple[object, ...]]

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


class WireModel(BaseModel):
    """`null` means absent, and no type passes for another: `true` is not 1. A field's docstring goes to /docs."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    unsupported: ClassVar[Unsupported] = {}
    # Known fields that have no bearing on the output.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Other servers' fields, and the objects in which they send more.
    foreign: ClassVar[Mapping[str, Translation]] = {}
    wrappers: ClassVar[tuple[str, ...]] = ()
    # Chat's names, into which those are translated, where this body has others.
    renamed: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, body: Any, info: ValidationInfo) -> Any:
        return (info.context or Reading()).sift(body, _names_of(cls)) if isinstance(body, dict) else body


@cache
def _names_of(model: type[WireModel]) -> Names:
    own = frozenset(field.alias or name for name, field in model.model_fields.items())
    return Names(own, model.unsupported, model.ignored, model.foreign, model.wrappers, model.renamed)
