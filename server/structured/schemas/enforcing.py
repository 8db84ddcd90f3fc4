"""Turns a schema as it was sent into one that llguidance takes, and says what that one leaves out."""

import json
from itertools import permutations
from typing import Any, NamedTuple

from trueodds.server.encoding import Json
from trueodds.server.structured.parts import json_part, objection_to
from trueodds.server.structured.schemas.alternatives import Tangled
from trueodds.server.structured.schemas.closing import closed
from trueodds.server.structured.schemas.overlap import Overlap
from trueodds.server.structured.schemas.pointers import Place, at, place_of, pointer, reachable, within
from trueodds.server.structured.schemas.rewriting import ASSERTIONS, negated, rewrite

_SHAPES = ("type", "properties", "required", "additionalProperties", "patternProperties")


class Gap(NamedTuple):
    """Something that a schema asks for, and that its grammar does not enforce."""

    place: str  # A JSON pointer, down to the keyword.
    cause: str


def enforceable(schema: Json, *, search: bool) -> tuple[Json, list[Gap]]:
    """Without `search`, what only llguidance can find fault with stays in. Looking for it takes many compilations."""
    narrow = closed(schema)
    root: Json = json.loads(json.dumps(narrow))  # A copy in which no two places share a schema.
    nodes = reachable(root)
    targets = {place: at(root, place_of(node.get("$ref"), root)) for place, node in nodes.items()}
    gaps = []
    if "$schema" in root and objection_to(json_part({"$schema": root["$schema"]})):
        del root["$schema"]
    for place, node in nodes.items():
        if isinstance(node.get("oneOf"), list) and not _as_any_of(node, place, narrow, schema):
            gaps.append(Gap(pointer((*place, "oneOf")), "its alternatives may overlap; use anyOf"))
        rewrite(node, narrow)
    for place, node in nodes.items():
        if targets[place] is not None:
            _repoint(node, targets[place], root)
    for place, node in nodes.items() if search else ():
        gaps += [Gap(pointer((*place, key)), cause) for key, cause in _drop_faults(node, root, targets[place]).items()]
    return root, gaps


def _as_any_of(node: Json, place: Place, narrow: Json, sent: Json) -> bool:
    """Makes the node's `oneOf` an `anyOf`. Returns whether that allows only what the `oneOf` does."""
    options = node.pop("oneOf")
    opposites = list(map(negated, options))
    exact = _exclusive(at(narrow, place), at(sent, place), narrow, sent)
    if not exact and None not in opposites:
        options = [{"allOf": [it, *opposites[:index], *opposites[index + 1 :]]} for index, it in enumerate(options)]
        exact = True
    node |= {"allOf": [{"anyOf": options}, *node.get("allOf", ())]} if "anyOf" in node else {"anyOf": options}
    return exact


def _exclusive(written: Json, judged: Json, narrow: Json, sent: Json) -> bool:
    """Whether what the model can write for one alternative, with its objects closed, fits no other as it was sent."""
    overlap, shared = Overlap(narrow, sent), {key: written[key] for key in _SHAPES if key in written}
    try:
        pairs = permutations(range(len(written["oneOf"])), 2)
        if all(overlap.excluded(shared | {"allOf": [written["oneOf"][i]]}, judged["oneOf"][j]) for i, j in pairs):
            return True
    except Tangled:
        pass
    return objection_to(json_part(within(sent, judged))) is None  # It is quicker with hundreds of constants.


def _repoint(node: Json, target: Any, root: Json) -> None:
    """A `$ref` may lead through a keyword that has been rewritten."""
    if at(root, place_of(node["$ref"], root)) is not target:
        definitions = root.setdefault("$defs", {})
        definitions[name := f"moved-{len(definitions)}"] = target
        node["$ref"] = f"#/$defs/{name}"


def _drop_faults(node: Json, root: Json, target: Any) -> dict[str, str]:
    """Removes the node's keywords that llguidance refuses, and returns each with the cause."""
    faults = {}
    if "$ref" in node and target is None and objection_to(json_part(within(root, {"$ref": node["$ref"]}))):
        faults["$ref"] = "it leads nowhere inside the schema"
    own = {key: value for key, value in node.items() if key in ASSERTIONS}
    if isinstance(node.get("patternProperties"), dict):
        own["patternProperties"] = dict.fromkeys(node["patternProperties"], True)
    if objection_to(json_part(own)):
        kept: Json = {}
        for key in sorted(own, key=lambda key: key != "type"):
            if objection := objection_to(json_part(kept | {key: own[key]})):
                faults[key] = "this keyword is not supported" if "Unimplemented" in objection else objection
            else:
                kept[key] = own[key]
    for key in faults:
        del node[key]
    if "patternProperties" in faults:  # It would now judge the keys that the patterns allowed.
        node.pop("additionalProperties", None)
    return faults
