"""Closes the objects of a JSON Schema to the keys that they list.

JSON Schema allows other keys unless it is told not to, and pydantic does not tell it. A small model then invents keys
until `max_tokens`. Closing only narrows a schema, so a reply still validates against the one that was sent. The
exception is `oneOf`, whose alternatives must be compared with those that were sent.
"""

from typing import Any

from trueodds.server.encoding import Json

_HOLD_ONE = ("items", "additionalItems", "additionalProperties", "anyOf", "oneOf", "prefixItems")  # Or a list.
_HOLD_BY_NAME = ("properties", "$defs", "definitions")
_LEAD_ON = {"$ref", "anyOf", "oneOf"}
_SHAPES = {*_LEAD_ON, "properties", "additionalProperties", "required", "minProperties", "items", "prefixItems"}
_MAY_NEED_OTHER_KEYS = {"additionalProperties", "minProperties", "const", "enum"}


class _Combined(Exception):
    """Several schemas apply to one value, so none of them lists all its keys."""


def closed(schema: Json) -> Json:
    """A schema that combines others is returned as it is."""
    try:
        return dict(_close(schema))
    except _Combined:
        return schema


def _close(node: Any) -> Any:
    if isinstance(node, list):
        return [_close(each) for each in node]
    if not isinstance(node, dict):
        return node
    keys = node.keys()
    if keys & {"allOf", "patternProperties"} or (keys & _LEAD_ON and len(keys & _SHAPES) > 1):
        raise _Combined
    result = node | {key: _close(node[key]) for key in _HOLD_ONE if key in node}
    for key in _HOLD_BY_NAME:
        if isinstance(node.get(key), dict):
            result[key] = {name: _close(each) for name, each in node[key].items()}
    if _lists_its_keys(node):
        result["additionalProperties"] = False
    return result


def _lists_its_keys(node: Json) -> bool:
    listed, required = node.get("properties"), node.get("required", [])
    if node.keys() & _MAY_NEED_OTHER_KEYS or not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return bool(listed) and all(isinstance(key, str) and key in listed for key in required)
