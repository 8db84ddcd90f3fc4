"""How runs of token ids, or of bytes, begin alike."""

from collections.abc import Sequence


def common_length(left: list[int], right: list[int]) -> int:
    shorter = min(len(left), len(right))
    if left[:shorter] == right[:shorter]:
        return shorter
    return next(at for at in range(shorter) if left[at] != right[at])


def outermost(runs: Sequence[bytes] | Sequence[list[int]]) -> list[int]:
    """The places of those that begin with no other, sorted by their runs. Of equal ones, the first."""
    found: list[int] = []
    for at in sorted(range(len(runs)), key=runs.__getitem__):  # All that begin with one come right after it.
        if not found or runs[at][: len(runs[found[-1]])] != runs[found[-1]]:
            found.append(at)
    return found
