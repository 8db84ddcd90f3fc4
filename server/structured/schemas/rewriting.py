"""Keywords that llguidance lacks, said in those that it has. Each rule changes one schema in place, or leaves it."""

from decimal import Decimal
from math import gcd
from typing import Any

from trueodds.server.encoding import Json
from trueodds.server.structured.parts import json_part, objection_to
from trueodds.server.structured.schemas.alternatives import KEYWORDS
from trueodds.server.structured.schemas.pointers import at, place_of
from trueodds.server.structured.schemas.strings import FORMATS

# Keywords that judge a value by themselves, and those that only hand its parts to other schemas.
ASSERTIONS = {
    *("type", "enum", "const", "required", "uniqueItems", "minProperties", "maxProperties", "minItems", "maxItems"),
    *KEYWORDS["number"],
    *KEYWORDS["string"],
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", *KEYWORDS["array"], *KEYWORDS["object"]}
_STANDARD_FORMATS = {*FORMATS, "idn-email", "idn-hostname", "uri-reference", "iri", "iri-reference", "uri-template"}
_STANDARD_FORMATS |= {"json-pointer", "relative-json-pointer", "regex"}
_LARGEST_MULTIPLE = 10**15


def rewrite(node: Json, root: Json) -> None:
    _drop_what_narrows_nothing(node)
    if (names := _names_as_members(node.get("propertyNames"), root)) is not None:
        _replace(node, "propertyNames", names)
    if "not" in node and (opposite := negated(node["not"])) is not None:
        _replace(node, "not", opposite)
    for key in ("dependencies", "dependentRequired", "dependentSchemas"):
        if isinstance(node.get(key), dict):
            _replace(node, key, *(_dependency(*each) for each in node[key].items()))
    if type(node.get("multipleOf")) in (int, float) and node["multipleOf"] > 0:
        _rewrite_multiple(node)


def negated(schema: Any) -> Any:
    """The schema of all other values, or None if that cannot be said."""
    if not isinstance(schema, dict):
        return not schema if isinstance(schema, bool) else None
    match list(_judging(schema).items()):
        case []:
            return False
        case [("required", list(keys))] if all(isinstance(key, str) for key in keys):
            return {"type": "object", "anyOf": [{"properties": {key: False}} for key in keys]} if keys else False
        case [("type", str(name))]:
            return negated({"type": [name]})
        case [("type", list(names))] if "integer" not in names or "number" in names:
            return {"type": others} if (others := [name for name in KEYWORDS if name not in names]) else False
        case [("anyOf", list(options))] if None not in (opposites := list(map(negated, options))):
            return {"allOf": opposites}
    return None


def _judging(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if key in ASSERTIONS or key in _APPLICATORS}


def _replace(node: Json, key: str, *schemas: Any) -> None:
    others = node.get("allOf", [])
    if isinstance(others, list):
        del node[key]
        if added := [schema for schema in schemas if schema is not True]:
            node["allOf"] = others + added


def _drop_what_narrows_nothing(node: Json) -> None:
    if isinstance(node.get("format"), str) and node["format"] not in _STANDARD_FORMATS:
        del node["format"]
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)


def _names_as_members(names: Any, root: Json) -> Any:
    """`propertyNames` as keywords about members, or None."""
    if isinstance(names, dict) and _judging(names).keys() == {"$ref"}:
        names = at(root, place_of(names["$ref"]))
    if not isinstance(names, dict):
        return True if names is True else None
    names = {key: value for key, value in _judging(names).items() if (key, value) != ("type", "string")}
    _drop_what_narrows_nothing(names)
    if names and names.keys() <= {"minLength", "maxLength"}:
        names = {"pattern": rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"}
    match list(names.items()):
        case []:
            return True
        case [("enum", list(keys))] if all(isinstance(key, str) for key in keys):
            return {"properties": dict.fromkeys(keys, True), "additionalProperties": False}
        case [("pattern", str(pattern))]:
            return {"patternProperties": {pattern: True}, "additionalProperties": False}
    return None


def _dependency(key: str, needs: Any) -> Json:
    present = {
        "type": "object",
        "required": [key],
        "allOf": [{"required": needs} if isinstance(needs, list) else needs],
    }
    return {"anyOf": [{"properties": {key: False}}, present]}


def _rewrite_multiple(node: Json) -> None:
    # A number must go on until it is a multiple, so only a bound can end it.
    for side, bound in (("Minimum", -_LARGEST_MULTIPLE), ("Maximum", _LARGEST_MULTIPLE)):
        if side.lower() not in node and f"exclusive{side}" not in node:
            node[side.lower()] = bound
    step = Decimal(repr(node["multipleOf"])).normalize()
    places = -int(step.as_tuple().exponent)
    if places <= 0:
        return
    # llguidance wants all of a step's decimals written, as in 0.70. So each shorter length gets its own step.
    count, options = int(step.scaleb(places)), []
    for fewer in range(places + 1):
        options.append(_multiple(count // gcd(count, 10**fewer), places - fewer))
    if options[0] is not None:
        _replace(node, "multipleOf", {"anyOf": [option for option in options if option is not None]})


def _multiple(count: int, places: int) -> Json | None:
    """Multiples of `count` / 10 ** `places`.

    llguidance finds a step's digits by multiplying floats, which fails for 0.07. It does find the least common multiple
    of two steps, and that of 0.01 and 0.035 is 0.07 too.
    """
    unit = Decimal(1).scaleb(-places)
    for divisor in (1, 2, 5, 4, 25, 8, 10, 20, 50, 125, 16, 40, 100, 625):
        schema = {"allOf": [{"multipleOf": float(unit)}, {"multipleOf": float(unit * count / divisor)}]}
        if gcd(count, divisor) == 1 and objection_to(json_part(schema)) is None:
            return schema
    return None
