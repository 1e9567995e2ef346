"""Clients in forked processes.

A child that used its parent's connection or regions would get other processes' answers, so it opens its own. For gRPC
that depends on the library resetting itself at the fork, which it does only in newer versions and between calls.
Otherwise the child's calls would hang, so they are refused.
"""

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import grpc

Value = TypeVar("Value")

FIRST_GRPC_THAT_FORKS = (1, 81)
_transports: "weakref.WeakSet[object]" = weakref.WeakSet()


class ForkError(RuntimeError):
    """gRPC cannot be used in this forked process."""


class PerProcess(Generic[Value]):
    """What `make()` returns, made once in each process that asks for it."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self.make = make
        self.made: dict[object, Value] = {}

    def get(self) -> Value:
        if _process not in self.made:
            with _process.making:
                if _process not in self.made:
                    self.made = {_process: self.make()}
        return self.made[_process]

    def peek(self) -> Value | None:
        return self.made.get(_process)


class Process:
    def __init__(self, grpc_works: bool) -> None:
        self.grpc_works = grpc_works
        self.making, self.counting = threading.Lock(), threading.RLock()
        self.grpc_calls, self.grpc_started = 0, False


_process = Process(grpc_works=True)


def leave_open_in_children(transport: object) -> None:
    """Its destructors would wait for the parent's threads, or close the parent's connection."""
    _transports.add(transport)


@contextlib.contextmanager
def using_grpc() -> Iterator[None]:
    process = _process
    if not process.grpc_works:
        raise ForkError(
            "gRPC cannot be used here, because this process was forked while its parent was using it. Give the "
            'server\'s HTTP address ("http://host:8000"), or start workers with the "spawn" method.'
        )
    with process.counting:
        process.grpc_calls, process.grpc_started = process.grpc_calls + 1, True
    try:
        yield
    finally:
        with process.counting:
            process.grpc_calls -= 1


def _start_in_child() -> None:
    global _process
    for transport in _transports:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(transport))
    is_new = tuple(map(int, grpc.__version__.split(".")[:2])) >= FIRST_GRPC_THAT_FORKS
    resets = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", str(is_new)).lower() in ("1", "true", "yes")
    survives = not _process.grpc_started or (resets and not _process.grpc_calls)
    _process = Process(_process.grpc_works and survives)


# No call starts during a fork.
os.register_at_fork(
    before=lambda: _process.counting.acquire(),
    after_in_parent=lambda: _process.counting.release(),
    after_in_child=_start_in_child,
)
