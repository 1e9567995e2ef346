"""Preparing short clips one after another, on one thread.

That work is nearly all Python, and PyAV lets go of the GIL dozens of times in it. Threads that do it at once only slow
each other, and all finish late, while the decoders wait for the first. A lock would lose time at each change of hands.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_this_thread = threading.local()


class _TooSlow(Exception):
    pass


def in_turn(work: Callable[[], T]) -> T:
    """Run `work` on the shared thread. If it calls `leave_turn`, it starts again on the caller's own."""
    with contextlib.suppress(_TooSlow):
        return _shared_thread(os.getpid()).submit(work).result()
    return work()


def leave_turn() -> None:
    """Call before anything slow that needs no GIL, so that other clips do not queue behind it."""
    if getattr(_this_thread, "is_shared", False):
        raise _TooSlow


@functools.cache
def _shared_thread(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, "unspool-video-turns", lambda: setattr(_this_thread, "is_shared", True))
