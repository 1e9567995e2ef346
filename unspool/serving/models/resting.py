"""Giving memory back when a model has been idle for a while."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

IDLE_SECONDS = 5.0


class RestTimer:
    """Calls `rest` once after each spell of work, on a thread of its own, and never while the model is working."""

    def __init__(self, rest: Callable[[], None], seconds: float = IDLE_SECONDS) -> None:
        self.rest, self.seconds = rest, seconds
        self.lock, self.stopped = threading.Lock(), threading.Event()
        self.worked_at: float | None = time.monotonic()  # Loading leaves free memory behind too.
        self.thread = threading.Thread(target=self.watch, daemon=True)
        self.thread.start()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            finally:
                self.worked_at = time.monotonic()

    def watch(self) -> None:
        while not self.stopped.wait(self.seconds / 5):
            with self.lock:
                if self.worked_at is not None and time.monotonic() - self.worked_at > self.seconds:
                    self.worked_at = None
                    self.rest()

    def stop(self) -> None:
        self.stopped.set()
        self.thread.join()
