"""Failures of the engine as a whole. A bad request raises `InvalidRequest`."""


class StartupError(Exception):
    """The model cannot be served as configured. One line says what to do, and spells a setting `EngineConfig.name`."""


class Overloaded(Exception):
    """Too many sequences are waiting; the request may be sent again later."""


class EngineStopped(Exception):
    """The engine was closed or has died, and takes no more work."""
