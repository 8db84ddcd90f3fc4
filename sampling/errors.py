"""Refusals that name their cause."""

from collections.abc import Iterable


class InvalidRequest(ValueError):
    """A request that cannot be served as asked. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class SteeringFault(Exception):
    """A sequence's grammar, processor or logits failed. It ends that sequence alone."""


def check_ids(token_ids: Iterable[int], vocab_size: int, param: str, advice: str = "") -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            message = f"{param} has token id {token_id}; ids run from 0 to {vocab_size - 1}. {advice}"
            raise InvalidRequest(message.rstrip(), param)
