"""Opening short clips one at a time.

That work is nearly all Python, and PyAV lets go of the GIL dozens of times in it. Threads that do it at once only slow
each other, and all finish late, while the decoders wait for the first.
"""

import functools
import os
import threading


class OpenLock:
    """Held from `acquire` to the first `release`. Anything slow that needs no GIL must come after that."""

    def __init__(self) -> None:
        self._held: threading.Lock | None = None

    def acquire(self) -> None:
        lock = _lock(os.getpid())
        lock.acquire()
        self._held = lock

    def release(self) -> None:
        if self._held:
            self._held.release()
            self._held = None


@functools.cache
def _lock(process: int) -> threading.Lock:
    """Keyed by process, because a forked child lacks the thread that would release it."""
    return threading.Lock()
