"""Where a clip's bytes are: in memory, or in a file that is too big to read whole."""

import contextlib
import io
import os
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from unspool.sources import Source, source_bytes

SMALL_FILE_BYTES = 2 << 20


class ClipFile:
    def __init__(self, source: Source, name: str) -> None:
        self.name = name
        self.path = Path(source) if isinstance(source, str | os.PathLike) and Path(source).is_file() else None
        self._source: Source = _small_file(self.path) if self.path else source
        if not self.path and not isinstance(source, bytes):  # BytesIO reads those without running any Python.
            self._source = source_bytes(source, name)
        self.in_memory = not isinstance(self._source, Path)
        contents = source_bytes(self._source, name).data if self.in_memory else b""
        self.bytes_in_memory = len(contents)
        self.is_mp4_in_memory = contents[4:8] == b"ftyp"
        self.is_small_mp4 = self.is_mp4_in_memory and len(contents) <= SMALL_FILE_BYTES

    def open(self) -> BinaryIO:
        if isinstance(self._source, Path):
            return self._source.open("rb")
        if isinstance(self._source, bytes):
            return io.BytesIO(self._source)
        return cast(BinaryIO, _MemoryFile(source_bytes(self._source, self.name)))


def _small_file(path: Path) -> Source:
    """The contents of a small file, for one read in place of many. Any other stays a path."""
    with contextlib.suppress(OSError):  # Opening it again reports the error.
        if path.stat().st_size <= SMALL_FILE_BYTES:
            return path.read_bytes()
    return path


class _MemoryFile(io.RawIOBase):
    """Unlike BytesIO, it does not copy an array."""

    def __init__(self, data: np.ndarray) -> None:
        self._data, self._offset = data.data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._data[self._offset : None if size < 0 else self._offset + size])
        self._offset += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, len(self._data))[whence])
        return self._offset
