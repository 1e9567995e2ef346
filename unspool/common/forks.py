"""Working in a forked child, or refusing at once.

A child inherits its parent's objects but not its threads. So an inherited pool never runs a job, a lock may be held
forever, and a connection or a shared-memory region carries both processes' messages. Whatever has such a part does one
of two things. It keeps the part in a `ProcessLocal` or behind `per_process`, and the child gets a new one. Or it
remembers its `HomeProcess`, and refuses to work anywhere else.
"""

import ctypes
import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from unspool.common.errors import SetupError

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

_locals: "weakref.WeakSet[ProcessLocal[Any]]" = weakref.WeakSet()
_first_process = _this_process = object()  # Unlike a process id, it is never reused.


class ProcessLocal(Generic[Value]):
    """What `make()` returns, made once in each process that asks for it. A pickled copy makes its own too."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._empty()
        _locals.add(self)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._made: list[Value] = []

    def get(self) -> Value:
        if not self._made:
            with self._lock:
                if not self._made:
                    self._made.append(self._make())
        return self._made[0]

    def peek(self) -> Value | None:
        """This process's value if it has made one, for closing it."""
        return self._made[0] if self._made else None

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._make,)


def per_process(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Like `functools.cache`, but a forked child starts afresh, and threads that ask together share one call."""
    state = ProcessLocal(lambda: (threading.RLock(), functools.cache(function)))

    @functools.wraps(function)
    def once(*arguments: Any, **options: Any) -> Value:
        lock, cached = state.get()
        with lock:
            return cached(*arguments, **options)

    return once


class HomeProcess:
    """The process in which an object was made."""

    def __init__(self) -> None:
        self._process = _this_process

    @property
    def is_current(self) -> bool:
        """False in a child, which must not close or delete what its parent still uses."""
        return self._process is _this_process

    def check(self, subject: str, remedy: str = "Make a new one in this process.") -> None:
        if not self.is_current:
            raise SetupError(f"{subject} belongs to the process that this one was forked from. {remedy}")


def is_forked() -> bool:
    """Whether this process was forked from one that had imported Unspool."""
    return _this_process is not _first_process


def _start_afresh() -> None:
    global _this_process
    _this_process = object()
    gc.freeze()  # The parent's uncollected garbage may hold a thread pool, whose destructor would wait here forever.
    for local in list(_locals):
        # Never freed, even at exit: a destructor would wait for the parent's threads, or close its connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(local._made))
        local._empty()


os.register_at_fork(after_in_child=_start_afresh)
