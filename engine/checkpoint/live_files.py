"""Files that a trainer hands to a running engine. It may still be writing them, and its links may lead anywhere."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from trueodds.engine.errors import StartupError

_State = tuple[int, int, int] | None  # None if there is no such file.


class LiveFiles:
    """Each method raises StartupError."""

    def __init__(self, within: Path | None) -> None:
        self._within = within and within.resolve()
        self._states: dict[Path, _State] = {}
        self._descriptors: dict[Path, int] = {}

    def folder(self, path: str | Path) -> Path:
        """A relative path starts at `within`."""
        folder = self._resolved(Path(self._within or "", path))
        if not os.path.isdir(folder):  # noqa: PTH112  Path's own raises for a name that is too long.
            raise StartupError(f"There is no folder {folder}.")
        return folder

    def admit(self, files: Iterable[Path]) -> None:
        """Before they are read. They need not exist."""
        for file in files:
            self._states[file] = _state(resolved := self._resolved(file))
            if resolved.is_file():
                self._descriptors[file] = descriptor = os.open(resolved, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)

    def check_unchanged(self, *, opened: bool = False) -> None:
        """Once readers have `opened` them, they may be renamed, replaced or deleted: only writing to one counts."""
        for file in self._descriptors if opened else self._states:
            if _state(self._descriptors[file] if opened else file) != self._states[file]:
                raise StartupError(f"{file} changed while it was read.")

    def _resolved(self, path: Path) -> Path:
        resolved = Path(os.path.realpath(path))
        if self._within and not resolved.is_relative_to(self._within):
            raise StartupError(f"{path} is not inside {self._within}, once links are resolved.")
        return resolved


def _state(file: Path | int) -> _State:
    try:
        found = os.fstat(file) if isinstance(file, int) else file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
