"""Refusals that name their cause."""


class InvalidRequest(ValueError):
    """A request that cannot be served as asked. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class SteeringFault(Exception):
    """A sequence's grammar, processor or logits failed. It ends that sequence alone."""
