"""Multiplies out a schema's `$ref`, `allOf`, `anyOf` and `oneOf` into plain alternatives, each of one type.

Keywords that a grammar cannot enforce are left out, so the alternatives allow all that the schema does, and maybe more.
"""

from itertools import product
from typing import Any

from trueodds.server.encoding import Json
from trueodds.server.structured.schemas.pointers import at, definitions, place_of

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
    """The schema is none, leads nowhere, or is too much work to multiply out."""


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def same_kind(one: str, other: str) -> bool:
    """Whether a value can have both types."""
    return one == other or {one, other} == {"integer", "number"}


def member(plain: Json, key: str | None) -> Any:
    """The schema of an object's `key`, or with None that of the keys which it does not list."""
    others = True if "patternProperties" in plain else plain.get("additionalProperties", True)
    return plain.get("properties", {}).get(key, others)


class Alternatives:
    """For the schemas inside `root`. All its work shares one budget of steps."""

    def __init__(self, root: Json, steps: int = _STEPS) -> None:
        self._root = root
        self._steps = steps
        self._by_ref: dict[str, list[Json]] = {}

    def of(self, schema: Any, depth: int = 0) -> list[Json]:
        """Each has a `type`, that type's KEYWORDS and maybe an `enum`. Raises Tangled.

        What cannot be made one with those is under `allOf`.
        """
        if schema is False:
            return []
        if schema is True:
            schema = {}
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            raise Tangled
        self.spend(1 + sum(len(_list(schema, key)) for key in ("type", "enum", "required")))
        found = _own(schema)
        choices = [[each] for each in _list(schema, "allOf")]
        choices += [_list(schema, key) for key in ("anyOf", "oneOf") if key in schema]
        optional = [[plain for each in choice for plain in self.of(each, depth + 1)] for choice in choices]
        for options in optional + ([self._referred(schema["$ref"], depth + 1)] if "$ref" in schema else []):
            self.spend(len(found) * len(options))
            found = [both for pair in product(found, options) if (both := self._merged(*pair))]
        return found

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise Tangled

    def _referred(self, ref: object, depth: int) -> list[Json]:
        if (name := str(ref)) not in self._by_ref:
            self.spend(0 if name.startswith("#/") else sum(1 for _ in definitions(self._root)))
            self._by_ref[name] = self.of(at(self._root, place_of(ref, self._root)), depth)
        return self._by_ref[name]

    def _merged(self, one: Json, other: Json) -> Json | None:
        if not same_kind(one["type"], other["type"]):
            return None
        if _interlock(one, other):
            return one | {"allOf": [*one.get("allOf", ()), other]}
        both = one | other | {"type": min(one["type"], other["type"])}  # "integer", if either is.
        if "allOf" in both:
            both["allOf"] = one.get("allOf", []) + other.get("allOf", [])
            self.spend(len(both["allOf"]))
        for key in [key for key in one if key in other and key not in {*_MEMBERS, "type", "allOf"}]:
            self.spend(len(one[key]) * len(other[key]) if key == "enum" else 1)
            if key in _CUMULATIVE and one[key] != other[key]:
                both["allOf"] = [*both.get("allOf", ()), {key: one[key]}]
            else:
                both[key] = _stricter(key, one[key], other[key])
        if one.keys() & _MEMBERS and other.keys() & _MEMBERS:
            keys = one.get("properties", {}) | other.get("properties", {})
            self.spend(len(keys))
            both["properties"] = {key: _all_of(member(one, key), member(other, key)) for key in keys}
            both["additionalProperties"] = _all_of(member(one, None), member(other, None))
        return both if both.get("enum") != [] else None


def _interlock(one: Json, other: Json) -> bool:
    """Whether both judge the members or the items, and one of them by pattern or by position."""
    positional = any("prefixItems" in it or isinstance(it.get("items"), list) for it in (one, other))
    family = _ELEMENTS if positional else _MEMBERS if "patternProperties" in one | other else set()
    return bool(one.keys() & family and other.keys() & family)


def _own(schema: Json) -> list[Json]:
    """A malformed keyword is left out too."""
    named = _list(schema, "type") or [schema.get("type")]
    types = [name for name in (*KEYWORDS, "integer") if name in named] or list(KEYWORDS)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    found = []
    for name in types:
        forms = KEYWORDS[name.replace("integer", "number")]
        plain = {"type": name} | {key: schema[key] for key, form in forms.items() if isinstance(schema.get(key), form)}
        if "required" in plain:
            plain["required"] = [key for key in plain["required"] if isinstance(key, str)]
        if isinstance(values, list):
            plain["enum"] = [it for it in values if same_kind(type_of(it), name)]
        found += [plain] if plain.get("enum") != [] else []
    return found


def _list(schema: Json, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _stricter(key: str, one: Any, other: Any) -> Any:
    if one == other:
        return one
    if key.lower().removeprefix("exclusive").startswith(("min", "max")):
        return (max if "min" in key.lower() else min)(one, other)
    if key == "required":
        return list(dict.fromkeys(one + other))
    if key == "enum":
        return [value for value in one if value in other]
    return _all_of(one, other)


def _all_of(one: Any, other: Any) -> Any:
    if one is False or other is False:
        return False
    return other if one is True else one if other is True else {"allOf": [one, other]}
