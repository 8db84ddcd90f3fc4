"""Proves that no value fits two schemas, so that a `oneOf` of them is an `anyOf`."""

from itertools import product
from math import inf
from typing import Any

from trueodds.server.encoding import Json
from trueodds.server.structured.schemas.alternatives import Alternatives, member, same_kind

_MAX_DEPTH = 6
_SIZES = ("Length", "Items", "Properties")


class Overlap:
    """Compares schemas of two documents. Its methods raise Tangled."""

    def __init__(self, left: Json, right: Json) -> None:
        self._left, self._right = Alternatives(left), Alternatives(right)

    def excluded(self, one: Any, other: Any, depth: int = 0) -> bool:
        """False where it cannot tell."""
        pairs = product(self._left.of(one), self._right.of(other))
        return depth < _MAX_DEPTH and all(self._apart(*pair, depth + 1) for pair in pairs)

    def _apart(self, one: Json, other: Json, depth: int) -> bool:
        self._left.spend(1)
        if not same_kind(one["type"], other["type"]):
            return True
        if "enum" in one and "enum" in other:
            return not any(value in other["enum"] for value in one["enum"])
        if _below(one, other) or _below(other, one):
            return True
        if max(one.get("minItems", 0), other.get("minItems", 0)) > 0:
            return self.excluded(_first_item(one), _first_item(other), depth)
        keys = dict.fromkeys([*one.get("required", ()), *other.get("required", ())])
        return any(self.excluded(member(one, key), member(other, key), depth) for key in keys)


def _below(one: Json, other: Json) -> bool:
    if any(one.get(f"max{size}", inf) < other.get(f"min{size}", 0) for size in _SIZES):
        return True
    (top, top_open), (bottom, bottom_open) = _bound(one, "Maximum", inf), _bound(other, "Minimum", -inf)
    return top < bottom or (top == bottom and (top_open or bottom_open))


def _bound(plain: Json, side: str, unbounded: float) -> tuple[float, bool]:
    """A number's bound, and whether the bound itself is left out. Draft 4 says that with a boolean."""
    exclusive = plain.get(f"exclusive{side}", False)
    return (plain.get(side.lower(), unbounded), exclusive) if isinstance(exclusive, bool) else (exclusive, True)


def _first_item(plain: Json) -> Any:
    items = plain.get("prefixItems") or plain.get("items", True)
    return (items or [True])[0] if isinstance(items, list) else items
