"""What a tool's schema says of values that are written without quotes: whether `7` is a number or a string."""

from collections.abc import Mapping
from typing import NamedTuple

from trueodds.server.encoding import Json
from trueodds.server.structured.schemas.alternatives import KEYWORDS, Alternatives, Tangled, member, type_of

_STEPS_FOR_A_CHARACTER = 4  # Of the schema's text: the time follows the request's size, whatever its $refs multiply to.
_WORDS_IN_A_STEP = 64


class ValueType(NamedTuple):
    types: frozenset[str] = frozenset(KEYWORDS)
    words: frozenset[str] = frozenset()  # The strings of its enums, which stay strings whatever they look like.

    def has(self, value: object) -> bool:
        return type_of(value) in self.types or (type(value) is int and "number" in self.types)


# By key. None stands for the keys that are not listed.
ParameterTypes = Mapping[str | None, ValueType]


def parameter_types(parameters: Json) -> ParameterTypes:
    """A key that is missing from the result may be anything."""
    alternatives = Alternatives(parameters, _STEPS_FOR_A_CHARACTER * len(str(parameters)))
    try:
        objects = [plain for plain in alternatives.of(parameters) if plain["type"] == "object"]
    except Tangled:
        objects = [{"properties": listed}] if isinstance(listed := parameters.get("properties"), dict) else []
    found: dict[str | None, ValueType] = {}
    for key in dict.fromkeys(
        [*(key for plain in objects for key in plain.get("properties", ())), None] if objects else []
    ):
        try:
            alternatives.spend(len(objects))
            # An alternative that does not list the key says nothing of it, where another one does.
            listing = [plain for plain in objects if key in plain.get("properties", ())] or objects
            values = [value for plain in listing for value in alternatives.of(member(plain, key))]
            alternatives.spend(sum(len(value.get("enum", ())) for value in values) // _WORDS_IN_A_STEP)
        except Tangled:
            values = _as_declared(objects[0], key)
        words = (word for value in values if value["type"] == "string" for word in value.get("enum", ()))
        found[key] = ValueType(frozenset(value["type"] for value in values or [{"type": "string"}]), frozenset(words))
    return found


def _as_declared(plain: Json, key: str | None) -> list[Json]:
    """By the `type` alone."""
    schema = member(plain, key)
    return Alternatives({}).of({"type": schema.get("type")} if isinstance(schema, dict) else True)
