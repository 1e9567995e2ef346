"""Locks on files and folders, between processes."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, wait: bool = True, create: bool = False) -> Iterator[bool]:
    """The kernel drops this lock when its holder dies, so nobody waits for a dead worker."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)  # NFS locks only for writers
    try:
        held = False
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held and is_at(descriptor, path)
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread forked meanwhile
        os.close(descriptor)


def is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def lock_file(path: Path, on_wait: Callable[[], object]) -> Iterator[None]:
    """A lock whose file exists only while it is held, or if its holder was killed."""
    wait = False
    while True:
        with locked(path, wait=wait, create=True) as held:
            if held:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        if not wait:
            on_wait()
        wait = True
