"""Two requests to the allocators, for a process that holds large requests for a while."""

import ctypes


def uncollected(token_ids: list[int]) -> list[int]:
    """Takes the list from the garbage collector, whose walk over millions of ids would stall every stream.

    It holds only ints, so it is in no cycle, and is freed as ever with its last reference.
    """
    ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(token_ids))
    return token_ids


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread alone. Other C libraries have no such call."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
