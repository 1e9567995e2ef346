"""A cache in memory that threads may share, and that a forked child can use."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import cachetools

from unspool.common.forks import ProcessLocal

Value = TypeVar("Value")


class SharedCache(Generic[Value]):
    """Keeps the values that were used last, up to a total `size`, in which each counts as 1 or as `size_of` says."""

    def __init__(self, size: int, size_of: Callable[[Value], int] | None = None) -> None:
        self._local = ProcessLocal(lambda: (threading.Lock(), cachetools.LRUCache[Hashable, Value](size, size_of)))

    def get(self, key: Hashable) -> Value | None:
        lock, values = self._local.get()
        with lock:
            return values.get(key)

    def put(self, key: Hashable, value: Value) -> Value:
        lock, values = self._local.get()
        with lock, contextlib.suppress(ValueError):  # The value is larger than the whole cache.
            values[key] = value
        return value
