"""Shared memory, through which large tensors reach a server on the same machine."""

import math
import mmap
import os
import secrets
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

FOLDER = Path("/dev/shm")


class Region:
    def __init__(self, size: int) -> None:
        self.name = f"unspool_client_{secrets.token_hex(16)}"
        self.key = f"/{self.name}"
        self.size = size
        descriptor = os.open(FOLDER / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Reserved now, because touching a page that /dev/shm has no room for would kill us or the server.
            os.posix_fallocate(descriptor, 0, size)
            self.memory = mmap.mmap(descriptor, size)
        except BaseException:
            self.unlink()
            raise
        finally:
            os.close(descriptor)

    def unlink(self) -> None:
        """Remove the name. The memory lives on while we or the server have it mapped."""
        (FOLDER / self.name).unlink(missing_ok=True)

    def view(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self.memory, dtype, math.prod(shape)).reshape(shape)
