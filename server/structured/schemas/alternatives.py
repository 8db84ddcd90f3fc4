"""Multiplies out a schema's `$ref`, `allOf`, `anyOf` and `oneOf` into plain alternatives, each of one type.

Keywords that a grammar cannot enforce are left out, so the alternatives allow all that the schema does, and maybe more.
"""

from itertools import product
from typing import Any

from trueodds.server.encoding import Json
from trueodds.server.structured.schemas.pointers import at, place_of

_NUMBER, _SCHEMA = (int, float), (dict, bool)
# What narrows a value of each type, with the form that the keyword's own value has.
KEYWORDS: dict[str, dict[str, Any]] = {
    "null": {},
    "boolean": {},
    "number": dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    "string": {"minLength": _NUMBER, "maxLength": _NUMBER, "pattern": str, "format": str},
    "array": {"minItems": _NUMBER, "maxItems": _NUMBER, "items": (*_SCHEMA, list)}
    | {"prefixItems": list, "additionalItems": _SCHEMA},
    "object": {"minProperties": _NUMBER, "maxProperties": _NUMBER, "required": list, "properties": dict}
    | {"additionalProperties": _SCHEMA, "patternProperties": dict},
}
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_MEMBERS = {"properties", "additionalProperties", "patternProperties"}
_ELEMENTS = {"items", "prefixItems", "additionalItems"}
_CUMULATIVE = {"pattern", "format", "multipleOf"}
_MAX_DEPTH, _STEPS = 32, 200_000


class Tangled(Exception):
    """The schema is malformed, or combines others in a way that cannot be multiplied out."""


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def member(plain: Json, key: str | None) -> Any:
    """The schema of an object's `key`, or with None that of the keys which it does not list."""
    others = True if "patternProperties" in plain else plain.get("additionalProperties", True)
    return plain.get("properties", {}).get(key, others)


class Alternatives:
    """For the schemas inside `root`. All its work shares one budget of steps."""

    def __init__(self, root: Json, steps: int = _STEPS) -> None:
        self._root = root
        self._steps = steps

    def of(self, schema: Any, depth: int = 0) -> list[Json]:
        """Each has a `type`, that type's KEYWORDS and maybe an `enum`. Raises Tangled.

        Where a keyword has several values that cannot be made one, the further ones are under `allOf`.
        """
        if schema is False:
            return []
        if schema is True:
            schema = {}
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            raise Tangled
        found = _own(schema)
        self.spend(1 + sum(len(each.get("enum", ())) + len(each.get("properties", ())) for each in found))
        choices = [[each] for each in _list(schema, "allOf")]
        choices += [_list(schema, key) for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            choices.append([at(self._root, place_of(schema["$ref"]))])
        for choice in choices:
            options = [plain for each in choice for plain in self.of(each, depth + 1)]
            self.spend(len(found) * len(options))
            found = [both for pair in product(found, options) if (both := self._merged(*pair))]
        return found

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise Tangled

    def _merged(self, one: Json, other: Json) -> Json | None:
        types = {one["type"], other["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = one | other | {"type": min(types)}
        if "allOf" in both:
            both["allOf"] = one.get("allOf", []) + other.get("allOf", [])
            self.spend(len(both["allOf"]))
        for key in [key for key in one if key in other and key not in {*_MEMBERS, "type", "allOf"}]:
            self.spend(len(one[key]) * len(other[key]) if key == "enum" else 1)
            if key in _CUMULATIVE and one[key] != other[key]:
                both["allOf"] = [*both.get("allOf", ()), {key: one[key]}]
            else:
                both[key] = _stricter(key, one[key], other[key])
        for family, dependent in ((_MEMBERS, "patternProperties"), (_ELEMENTS, "prefixItems")):
            if dependent in both and one.keys() & family and other.keys() & family:
                raise Tangled
        if one.keys() & _MEMBERS and other.keys() & _MEMBERS:
            keys = one.get("properties", {}) | other.get("properties", {})
            self.spend(len(keys))
            both["properties"] = {key: _all_of(member(one, key), member(other, key)) for key in keys}
            both["additionalProperties"] = _all_of(member(one, None), member(other, None))
        return both if both.get("enum") != [] else None


def _own(schema: Json) -> list[Json]:
    types = schema.get("type", list(KEYWORDS))
    types = types if isinstance(types, list) else [types]
    values = [schema["const"]] if "const" in schema else _list(schema, "enum") if "enum" in schema else None
    if not all(isinstance(key, str) for key in _list(schema, "required")):
        raise Tangled
    found = []
    for name in types:
        if not isinstance(name, str) or (forms := KEYWORDS.get(name.replace("integer", "number"))) is None:
            raise Tangled
        plain = {"type": name} | {key: schema[key] for key in forms if key in schema}
        if not all(isinstance(plain[key], form) for key, form in forms.items() if key in plain):
            raise Tangled
        if values is not None:
            plain["enum"] = [it for it in values if _same_kind(type_of(it), name)]
        found += [plain] if plain.get("enum") != [] else []
    return found


def _same_kind(one: str, other: str) -> bool:
    return one == other or {one, other} == {"integer", "number"}


def _list(schema: Json, key: str) -> list[Any]:
    if not isinstance(value := schema.get(key, []), list):
        raise Tangled
    return value


def _stricter(key: str, one: Any, other: Any) -> Any:
    if one == other:
        return one
    if key.lower().removeprefix("exclusive").startswith(("min", "max")):
        return (max if "min" in key.lower() else min)(one, other)
    if key == "required":
        return list(dict.fromkeys(one + other))
    if key == "enum":
        return [value for value in one if value in other]
    if key == "items" and list not in (type(one), type(other)):
        return _all_of(one, other)
    raise Tangled


def _all_of(one: Any, other: Any) -> Any:
    if one is False or other is False:
        return False
    return other if one is True else one if other is True else {"allOf": [one, other]}
