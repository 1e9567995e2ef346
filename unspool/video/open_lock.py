"""Opening short clips one at a time.

That work is nearly all Python, and PyAV lets go of the GIL dozens of times in it. Threads that do it at once only slow
each other, and all finish late, while the decoders wait for the first.
"""

import threading

from unspool.common.forks import ProcessLocal

_LOCK = ProcessLocal(threading.Lock)


class OpenLock:
    """Held from `acquire` to the first `release`. Anything slow that needs no GIL must come after that."""

    def __init__(self) -> None:
        self._held: threading.Lock | None = None

    def acquire(self) -> None:
        lock = _LOCK.get()
        lock.acquire()
        self._held = lock

    def release(self) -> None:
        if self._held:
            self._held.release()
            self._held = None
