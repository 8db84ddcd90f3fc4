"""`multipleOf`, in the forms that llguidance gets right.

It finds a step's digits by multiplying a float by ten until it is whole, which fails for 0.07. But it does take the
least common multiple of several steps, and a neighbouring float may round to the right digits.
"""

from decimal import Decimal
from math import gcd, isqrt, ulp

from trueodds.server.encoding import Json
from trueodds.server.structured.parts import json_part, objection_to

_LARGEST_MULTIPLE = 9 * 10**18  # llguidance's ranges are of 64-bit integers.
_MAX_BOUNDED = 10_000  # With a bound, a mask's time grows with the step's digits.
_MAX_COUNT, _MAX_PLACES = 2**32, 10  # llguidance's own limits on a step's digits.


def bound_multiples(node: Json) -> None:
    """A number must go on until it is a multiple, so only a bound can end it."""
    if _digits(node["multipleOf"])[0] > _MAX_BOUNDED:
        return
    for side, bound in (("Minimum", -_LARGEST_MULTIPLE), ("Maximum", _LARGEST_MULTIPLE)):
        if side.lower() not in node and f"exclusive{side}" not in node:
            node[side.lower()] = bound


def decimal_multiples(step: float) -> Json | None:
    """The schema of its multiples. None if `step` is whole, or cannot be said."""
    count, places = _digits(step)
    if not 0 < places <= _MAX_PLACES or count >= _MAX_COUNT:
        return None
    # llguidance wants all of a step's decimals written, as in 0.70. So each shorter length gets its own step.
    finest, *shorter = (_multiples(count // gcd(count, 10**fewer), places - fewer) for fewer in range(places + 1))
    return finest and {"anyOf": [finest, *filter(None, shorter)]}


def _digits(step: float) -> tuple[int, int]:
    """0.07 is 7 with 2 places."""
    exact = Decimal(repr(step)).normalize()
    places = max(0, -int(exact.as_tuple().exponent))
    return int(exact.scaleb(places)), places


def _multiples(count: int, places: int) -> Json | None:
    """Of `count` / 10 ** `places`. 0.57 is the least common multiple of 0.03 and 0.19, and 0.23 of 0.01 and 0.046."""
    unit = Decimal(1).scaleb(-places)
    for divisor in (each for each in (1, 5, 2, 25) if gcd(count, each) == 1):
        step = float(unit * count / divisor)
        for near in (step + units * ulp(step) for units in (0, 1, -1, 2, -2)):
            schema = {"allOf": [{"multipleOf": float(unit)}, {"multipleOf": near}]}
            if objection_to(json_part(schema)) is None:
                return schema
    factor = next((it for it in range(2, isqrt(count) + 1) if count % it == 0 and gcd(it, count // it) == 1), None)
    parts = [_multiples(factor, places), _multiples(count // factor, places)] if factor else [None]
    return None if None in parts else {"allOf": parts}
