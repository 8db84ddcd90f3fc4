"""Puts a refusal from the pipeline in a dialect's own words."""

from collections.abc import Iterator, Mapping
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


@contextmanager
def renaming(renamed: Mapping[str, str]) -> Iterator[None]:
    """Puts a refusal of a chat request in the words of the dialect that it stands for."""
    try:
        yield
    except InvalidRequest as refusal:
        message = str(refusal)
        for name in renamed.keys() & {"max_tokens", "response_format"}:  # The other names are also plain words.
            message = message.replace(name, renamed[name])
        raise InvalidRequest(message, renamed.get(refusal.param or "", refusal.param), refusal.code) from refusal
