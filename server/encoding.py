"""JSON, encoded in slices. A reply may hold millions of logprobs, which never exist as Python objects all at once."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic_core import to_json

Json = dict[str, Any]
Item = TypeVar("Item")

SLICE_ENTRIES = 512
# Stands for a sliced value while what surrounds it is encoded. No client ever sees it, so none can send it.
_HOLE = secrets.token_hex(16)
_ENCODED_HOLE = to_json(_HOLE)


class _Sliced:
    """Not a dataclass, which `to_json` would encode by itself."""

    def __init__(self, items: Sequence[Any], render: Callable[[Any], Any], step: int) -> None:
        self.items, self.render, self.step = items, render, step


def sliced(items: Sequence[Item], render: Callable[[Sequence[Item]], Any], weight: int = 1) -> Any:
    """Stands for `render(items)`, a list or a dict, and renders a long one slice by slice when it is encoded.

    `weight` is the number of entries that an item may hold. `render` gives each item at least one element.
    """
    step = max(1, SLICE_ENTRIES // weight)
    return render(items) if len(items) <= step else _Sliced(items, render, step)


def lazily(items: Sequence[Item], render: Callable[[Item], Any], weight: int = SLICE_ENTRIES) -> Any:
    """As `sliced`, for the list of `render(item)`. By default an item is large, and is a slice by itself."""
    return sliced(items, lambda part: list(map(render, part)), weight)


def encode_json(value: Any, before: bytes = b"", after: bytes = b"") -> Iterable[bytes]:
    """Floats get the shortest digits that read back as the same value, so equal logprobs compare equal."""
    holes: list[_Sliced] = []
    encoded = before + _encode(value, holes) + after
    return _fill(encoded, holes) if holes else (encoded,)


def _encode(value: Any, holes: list[_Sliced]) -> bytes:
    def leave_hole(part: object) -> str:
        if not isinstance(part, _Sliced):
            raise TypeError(f"{type(part).__name__} is not JSON.")
        holes.append(part)
        return _HOLE

    return to_json(value, fallback=leave_hole)


def _fill(encoded: bytes, holes: list[_Sliced]) -> Iterator[bytes]:
    head, *tails = encoded.split(_ENCODED_HOLE) if holes else [encoded]
    yield head
    for hole, tail in zip(holes, tails, strict=True):
        for start in range(0, len(hole.items), hole.step):
            inner: list[_Sliced] = []
            part = _encode(hole.render(hole.items[start : start + hole.step]), inner)
            # Neighbouring slices share one pair of brackets.
            part = b"," + part[1:] if start else part
            yield from _fill(part[:-1] if start + hole.step < len(hole.items) else part, inner)
        yield tail
