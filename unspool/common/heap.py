"""Tuning glibc's heap in Unspool's own processes. Nothing here changes a result.

By default glibc hands a request's megabytes back to the kernel, and the next request faults every page in again. The
library never tunes the heap of a program that imports it.
"""

import ctypes
import os

_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def heap_environment() -> dict[str, str]:
    """Variables that make a child process reuse blocks up to 32 MiB, and ask for huge pages. The user's own win."""
    return {name: value for name, value in _SETTINGS.items() if name not in os.environ}


def reuse_heap() -> None:
    """Make this process reuse blocks of any size."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def trim_heap() -> None:
    """Hand this process's free blocks back to the kernel now."""
    ctypes.CDLL(None).malloc_trim(0)
