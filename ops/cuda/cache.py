"""Triton's cache of compiled kernels, with a digest beside each file, so that a damaged one is compiled again."""

import hashlib
import json
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager


def check_cached_kernels() -> None:
    """Holds for the whole process. A manager that TRITON_CACHE_MANAGER names is left in place."""
    knobs.cache.manager_class = knobs.cache.manager_class or _CheckedFiles


class _CheckedFiles(FileCacheManager):  # type: ignore[misc]
    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path: str = super().put(data, filename, binary)
        super().put(_digest(path), f"{filename}.sha256")
        return path

    def has_file(self, filename: str) -> bool:
        return _intact(self._make_path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """A kernel's files by name, or None unless all of them are whole."""
        if (listing := self.get_file(f"__grp__{filename}")) is None:
            return None
        group: dict[str, str] = json.loads(Path(listing).read_bytes())["child_paths"]
        return group if all(map(_intact, group.values())) else None


def _intact(path: str) -> bool:
    try:
        return Path(f"{path}.sha256").read_bytes() == _digest(path)
    except OSError:
        return False


def _digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest().encode()
