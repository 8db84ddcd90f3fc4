"""Numba's decorators as this project uses them: no GIL, no exceptions from arithmetic, and a cache that is safe."""

import ast
import contextlib
import functools
import hashlib
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def jit(function: Function) -> Function:
    """For a function that Python calls. Its code is cached on disk, if there is a folder to write to."""
    return cast(Function, _cached(numba.njit(**_OPTIONS)(function)))


def native(function: Function) -> Function:
    """For a function that only compiled code calls. It is cached as part of its callers."""
    return cast(Function, numba.njit(**_OPTIONS, no_cpython_wrapper=True)(function))


def inline(function: Function) -> Function:
    """As `native`, and always merged into its caller: for whatever takes or returns vectors."""
    return cast(Function, numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function))


@functools.cache
def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """`function` compiled behind a C pointer, its `.address`, and cached as by `jit`."""
    compiled = CFunc(
        function, (signature.args, signature.return_type), locals={}, options={"error_model": "numpy", "_nrt": False}
    )
    _cached(compiled).compile()
    return compiled


def _cached(compiled: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # Numba's way to say that no folder is writable.
        compiled._cache = _Cache(compiled.__wrapped__)
    return compiled


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba watches only a function's own file, though the code holds all that it calls. This watches its imports."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self._cache_path, self._impl.filename_base, _stamp(function.__module__))

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # Numba would also import all that it can compile, which cached code does not need.
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk costs the next start its time, and nothing else.
            super().save_overload(signature, compiled)


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Numba trusts its files, and LLVM aborts on damaged code, or runs it. These begin with a digest.

    The digest covers the key and the sources too, so a file that is stale or misplaced is compiled again as well.
    """

    def save(self, key: Any, data: Any) -> None:
        code = self._dump(data)
        with self._open_for_write(self._path(key)) as file:
            file.write(self._digest(key, code) + b"\n" + code)

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            digest, _, code = self._path(key).read_bytes().partition(b"\n")
            if digest == self._digest(key, code):
                return pickle.loads(code)
        return None

    def _path(self, key: Any) -> Path:
        return Path(self._data_path(self._data_name(zlib.crc32(repr(key).encode()))))

    def _digest(self, key: Any, code: bytes) -> bytes:
        return hashlib.sha256(repr((self._version, self._source_stamp, key)).encode() + code).hexdigest().encode()


def _stamp(module: str) -> list[tuple[str, bytes]]:
    """Digests of `module` and of all that it imports from its own top-level package, at any depth."""
    digests: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        path = getattr(sys.modules.get(name), "__file__", None)
        if path is not None and name not in digests:
            digests[name], imports = _read_module(path)
            waiting += [other for other in imports if other.split(".")[0] == module.split(".")[0]]
    return sorted(digests.items())


@functools.cache
def _read_module(path: str) -> tuple[bytes, list[str]]:
    source = Path(path).read_bytes()
    imports: list[str] = []
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            imports += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            imports += [f"{statement.module}", *(f"{statement.module}.{alias.name}" for alias in statement.names)]
    return hashlib.sha256(source).digest(), imports
