"""A read-only file over bytes that are already in memory."""

import errno
import io
import os
from typing import Any


class MemoryFile(io.RawIOBase):
    """Unlike `BytesIO`, it does not copy an array or a memoryview."""

    def __init__(self, data: Any) -> None:
        self._data = memoryview(data).cast("B")
        self._position = 0

    def close(self) -> None:
        self._data.release()  # tifffile's objects form cycles, which would keep the whole buffer until a collection
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self._take(len(self._data) if size is None or size < 0 else size))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        chunk = self._take(len(target))
        target[: len(chunk)] = chunk
        return len(chunk)

    def _take(self, size: int) -> memoryview:
        chunk = self._data[self._position : self._position + size]
        self._position += len(chunk)
        return chunk
