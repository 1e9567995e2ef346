"""Refusing a result that the host cannot hold.

Linux grants nearly any allocation, and kills the process later when the pages are written. So `MemoryError` alone
cannot be relied on.
"""

import contextlib
import threading
from pathlib import Path

import psutil

UNCHECKED_BYTES = 256 * 2**20  # Asking costs more than reading a small result does.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class HostBudget:
    """The memory that one call's results take together. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken = 0
        self._free: int | None = None

    def take(self, size: int) -> None:
        """Call before allocating. Raises MemoryError if that would be more than is free."""
        with self._lock:
            self._taken += size
            if self._taken > UNCHECKED_BYTES:
                self._free = self._free or free_host_bytes()
                if self._taken > self._free:
                    raise MemoryError(f"{self._taken:,} bytes are needed, and {self._free:,} are free")


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is no limit, or no such file.
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return free
