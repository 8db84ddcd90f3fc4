"""A short name for everything that decides a request's bits, so that a change in any of it can be seen."""

import hashlib
import platform
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from trueodds import ops, sampling
from trueodds.engine.events import WeightVersion
from trueodds.engine.models.protocol import Model

if TYPE_CHECKING:  # It imports transformers, and the server needs this module before it defers that.
    from trueodds.engine.backend import Backend

# Their releases can change a config's defaults, a prompt's tokens, a grammar's masks or the compiled code.
_LIBRARIES = ("jinja2", "llguidance", "llvmlite", "numba", "numpy", "tokenizers", "torch", "transformers")
_READ_BYTES = 2**23  # After each read a thread must win the GIL back, so they should be few.


def engine_fingerprint(
    file_digests: list[str], backend: "Backend", model: Model, dtype: torch.dtype, quantization: str | None, task: str
) -> str:
    """Where all processors give the same bits, they get the same fingerprint."""
    kernels = backend.kernels
    portable = backend.portable_numbers if model.kernels_only else ""
    return fingerprint(
        [source_digest(file) for file in (__file__, ops.__file__, sampling.__file__)],
        [version(name).partition("+")[0] for name in _LIBRARIES],  # After a + comes the build, such as cpu.
        file_digests,
        (task, dtype, quantization, kernels.kv_dtype, kernels.batch_invariant, model.kernels_only, model.paged),
        portable or (backend.name, backend.arithmetic, torch.__version__, _processor(kernels.device)),
    )


def fingerprint(*causes: object) -> str:
    """Of values whose `repr` is the same in every process."""
    return f"fp_{hashlib.sha256(repr(causes).encode()).hexdigest()[:16]}"


@lru_cache(256)  # Each chunk of a stream asks.
def followed(first: str, version: WeightVersion) -> str:
    """The fingerprint `first`, as it is under other weights or an adapter."""
    return fingerprint(first, version.digest) if version.digest else first


def source_digest(module_file: str | None) -> list[str]:
    """Of the package whose folder holds `module_file`."""
    return files_digest(sorted(Path(str(module_file)).parent.rglob("*.py")))


def files_digest(files: Iterable[Path]) -> list[str]:
    """By content alone, so that a copy elsewhere is the same. xxHash keeps up with memory; SHA-256 would not."""
    from xxhash import xxh3_128  # Here, so that an engine also runs on a bare GPU machine that lacks it.

    digests = []
    for path in files:
        with path.open("rb") as file:
            content = xxh3_128()
            while piece := file.read(_READ_BYTES):
                content.update(piece)
        digests.append(content.hexdigest())
    return digests


def start_digest(files: list[Path]) -> Future[list[str]]:
    """`files_digest` on a thread that never holds up an exit. It also fetches the files from disk for the loader."""
    future: Future[list[str]] = Future()

    def read() -> None:
        try:
            future.set_result(files_digest(files))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, name="trueodds-digest", daemon=True).start()
    return future


def _processor(device: torch.device) -> tuple[str, ...]:
    if device.type == "cuda":
        return (torch.cuda.get_device_name(device),)
    return platform.machine(), torch.cpu.get_capabilities()["cpu_name"]
