"""The two ways in which loading goes wrong: one path cannot serve the model, or none can."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from trueodds.engine.errors import StartupError


class Unsupported(Exception):
    """This path cannot serve the model; the next, if any, should try. The message is a clause that says why."""


def one_line(error: BaseException) -> str:
    return textwrap.shorten(str(error), 400, placeholder=" ...") or type(error).__name__


def damaged(file: Path) -> str:
    # In the hub's cache the file is a link, and a new download would only link to the same bytes.
    stored = file.resolve() if file.is_symlink() else "it"
    return f"{file} is truncated or damaged; delete {stored} and download it again"


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns whatever a library raises over a user's files into one line. Its type may be plain Exception."""
    try:
        yield
    except (StartupError, MemoryError, torch.OutOfMemoryError):  # The engine explains these itself.
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError(
                f"{what}: it needs its own code. Read that, then pass EngineConfig.trust_remote_code."
            ) from error
        raise StartupError(f"{what}: {one_line(error)}") from error


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Ends a refusal with this sentence."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{str(error).rstrip('.')}. {advice}") from error
