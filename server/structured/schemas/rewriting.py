"""Keywords that llguidance lacks, said in those that it has. Each rule changes one schema in place, or leaves it."""

from typing import Any

from trueodds.server.encoding import Json
from trueodds.server.structured.schemas.alternatives import KEYWORDS
from trueodds.server.structured.schemas.multiples import bound_multiples, decimal_multiples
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
        bound_multiples(node)
        if (steps := decimal_multiples(node["multipleOf"])) is not None:
            _replace(node, "multipleOf", steps)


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
        names = at(root, place_of(names["$ref"], root))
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
