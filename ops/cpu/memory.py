"""Memory for weights and KV, whose pages are untouched until used."""

import contextlib
import mmap
import threading

import torch
from torch import Tensor

from trueodds.ops.cpu.target import CACHE_LINE

_SLAB_BYTES = 64 * 2**20


def reserve(size: int, *, huge_pages: bool = False) -> Tensor:
    """`size` zero bytes. Huge pages read faster, but on a virtual machine their first touch can take milliseconds."""
    try:
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"The system refused {size:,} bytes.") from error
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)[:size]


class Arena:
    """Puts small matrices side by side, so that they share huge pages. A slab is freed with the last of them."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    def take(self, size: int) -> Tensor:
        with self._lock:
            if size > len(self._free):
                self._free = reserve(max(size, _SLAB_BYTES), huge_pages=True)
            taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken
