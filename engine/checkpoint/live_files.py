"""Files that a trainer hands to a running engine. It may still be writing them, and its links may lead anywhere."""

import os
from collections.abc import Iterable
from pathlib import Path

from trueodds.engine.errors import StartupError


class LiveFiles:
    """Each method raises StartupError."""

    def __init__(self, within: Path | None) -> None:
        self._within = within and within.resolve()
        self._states: dict[Path, tuple[int, ...] | None] = {}

    def folder(self, path: str | Path) -> Path:
        """A relative path starts at `within`."""
        folder = self._resolved(Path(self._within or "", path))
        if not os.path.isdir(folder):  # noqa: PTH112  Path's own raises for a name that is too long.
            raise StartupError(f"There is no folder {folder}.")
        return folder

    def admit(self, files: Iterable[Path]) -> None:
        """Before they are read. They need not exist."""
        for file in files:
            self._states[file] = _state(self._resolved(file))

    def check_unchanged(self) -> None:
        for file, state in self._states.items():
            if _state(file) != state:
                raise StartupError(f"{file} changed while it was read. Finish writing it first.")

    def _resolved(self, path: Path) -> Path:
        resolved = Path(os.path.realpath(path))
        if self._within and not resolved.is_relative_to(self._within):
            raise StartupError(f"{path} is not inside {self._within}, once links are resolved.")
        return resolved


def _state(file: Path) -> tuple[int, ...] | None:
    try:
        found = file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
