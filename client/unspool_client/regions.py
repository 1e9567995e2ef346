"""Shared memory, through which large tensors reach a server on the same machine.

Triton keeps a region until it is told to let go, which a killed client cannot do. So each region has a lease: an empty
file beside it, locked by the process that uses the region. `unspool serve` releases a region whose lease is gone or
unlocked. A lock ends with its process, is not inherited by a fork, and can be seen from another container.
"""

import fcntl
import math
import mmap
import os
import secrets
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

FOLDER = Path("/dev/shm")
NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL


class Region:
    def __init__(self, size: int) -> None:
        self.name = f"unspool_client_leased_{secrets.token_hex(16)}"
        self.key = f"/{self.name}"
        self.size = size
        lease = FOLDER / f"{self.name}.lease"
        lock = os.open(lease, NEW_FILE, 0o600)
        self.end_lease = weakref.finalize(self, end_lease, lease, lock, os.getpid())
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            with os.fdopen(os.open(FOLDER / self.name, NEW_FILE, 0o600), "r+b") as file:
                # Reserved now, because touching a page that /dev/shm has no room for would kill us or the server.
                os.posix_fallocate(file.fileno(), 0, size)
                self.memory = mmap.mmap(file.fileno(), size)
        except BaseException:
            self.unlink()
            self.end_lease()
            raise

    def unlink(self) -> None:
        """Remove the name. The memory lives on while we or the server have it mapped."""
        (FOLDER / self.name).unlink(missing_ok=True)

    def view(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self.memory, dtype, math.prod(shape)).reshape(shape)


def end_lease(lease: Path, lock: int, holder: int) -> None:
    if os.getpid() == holder:
        lease.unlink(missing_ok=True)
    os.close(lock)
