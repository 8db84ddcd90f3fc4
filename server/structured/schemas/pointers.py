"""Places in a schema, and the `$ref`s that lead to them."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from trueodds.server.encoding import Json

Place = tuple[str, ...]

_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_A_LIST = ("items", "prefixItems", "anyOf", "allOf", "oneOf")
_HOLD_BY_NAME = ("properties", "patternProperties", "dependencies", "dependentSchemas")


def pointer(place: Place) -> str:
    return "#" + "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in place)


def place_of(ref: object, root: Json) -> Place | None:
    """None unless `ref` is a JSON pointer into `root`, or names one of its definitions."""
    if not isinstance(ref, str):
        return None
    if isinstance(base := root.get("$id"), str) and ref.partition("#")[0] == base.removesuffix("#"):
        ref = "#" + ref.partition("#")[2]
    if not (ref == "#" or ref.startswith("#/")):
        return next((place for place, it in definitions(root) if ref in (it.get("$id"), f"#{it.get('$anchor')}")), None)
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in unquote(ref).split("/")[1:])


def at(root: Any, place: Place | None) -> Any:
    """None if there is no such place."""
    if place is None:
        return None
    try:
        for step in place:
            root = root[int(step)] if isinstance(root, list) else root[step]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def reachable(root: Json) -> dict[Place, Json]:
    """The schemas that judge some part of a value. A definition that nothing refers to is not among them."""
    found: dict[Place, Json] = {(): root}
    waiting: list[Place] = [()]
    for place in waiting:
        for inner in _places_from(place, found[place], root):
            if inner not in found and isinstance(node := at(root, inner), dict):
                found[inner] = node
                waiting.append(inner)
    return found


def within(root: Json, schema: Json) -> Json:
    """`schema` as a document of its own, in which its `$ref`s still start from `root`."""
    whole = {key: value for key, value in root.items() if key != "$schema"}  # Old drafts read $id differently.
    base = given if ":" in (given := str(root.get("$id")).removesuffix("#")) else "urn:whole"
    whole |= {"$id": base, "$defs": {**root.get("$defs", {}), "the-part": schema}}
    return {"$ref": f"{base}#/$defs/the-part", "$defs": {"whole": whole}}


def definitions(root: Json) -> Iterator[tuple[Place, Json]]:
    for key in ("$defs", "definitions"):
        if isinstance(named := root.get(key), dict):
            yield from (((key, name), it) for name, it in named.items() if isinstance(it, dict))


def _places_from(place: Place, node: Json, root: Json) -> Iterator[Place]:
    for key, value in node.items():
        if key in _HOLD_ONE and isinstance(value, dict):
            yield (*place, key)
        elif key in _HOLD_A_LIST and isinstance(value, list):
            yield from ((*place, key, str(index)) for index in range(len(value)))
        elif key in _HOLD_BY_NAME and isinstance(value, dict):
            yield from ((*place, key, name) for name in value)
        elif key == "$ref" and (target := place_of(value, root)) is not None:
            yield target
