"""Puts a refusal from the pipeline in a dialect's own words."""

from collections.abc import Iterator
from contextlib import contextmanager

from trueodds.engine import InvalidRequest


@contextmanager
def blaming(param: str | None, place: str = "") -> Iterator[None]:
    """Makes it name the field `param`, if one is given, and begin with a `place`."""
    try:
        yield
    except InvalidRequest as refusal:
        message = f"{place}: {refusal}" if place else str(refusal)
        raise InvalidRequest(message, param or refusal.param, refusal.code) from None
