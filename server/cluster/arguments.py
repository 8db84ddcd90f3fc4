"""The `args` of a Ray Serve config file, read exactly as the command line that they stand for."""

from collections.abc import Iterator, Mapping
from typing import Any, get_type_hints

import typer

from trueodds.engine import StartupError
from trueodds.server.config import flag_of
from trueodds.server.errors import did_you_mean
from trueodds.server.flags import ClusterFlags

_TYPES = get_type_hints(ClusterFlags)


def flags_from(args: Mapping[str, Any]) -> ClusterFlags:
    words = [word for name, value in args.items() if value is not None for word in _words(name, value)]
    reader = typer.Typer(add_completion=False)
    reader.command()(ClusterFlags)
    try:
        flags: ClusterFlags = reader(words, standalone_mode=False, auto_envvar_prefix="TRUEODDS")
    except typer.BadParameter as error:
        raise StartupError(error.format_message()) from None
    return flags


def _words(name: str, value: Any) -> Iterator[str]:
    if name not in _TYPES:
        raise StartupError(f"There is no setting {name!r}.{did_you_mean(name, _TYPES)}")
    if _TYPES[name] is bool:
        if not isinstance(value, bool):
            raise StartupError(f"{name} must be true or false, without quotes.")
        yield from [flag_of(name)] * value
        return
    for item in value if isinstance(value, list) and _TYPES[name] == list[str] | None else [value]:
        if type(item) not in (str, int, float):
            raise StartupError(f"{name} must be a string or a number; put it in quotes.")
        yield str(item) if name == "model" else f"{flag_of(name)}={item}"
