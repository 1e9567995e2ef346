"""Reading byte ranges of a path or a buffer, from any thread."""

import io
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from unspool.common.errors import InputError
from unspool.common.memory_file import MemoryFile
from unspool.common.sources import Source, changed, file_version, source_bytes
from unspool.tiff.threads import Job

Copy: TypeAlias = Callable[[np.ndarray, np.ndarray], None]  # target, source
PIECE_BYTES = 16 * 2**20  # copied by one thread; smaller pieces lose more to waking threads than they gain
LARGEST_HASHED = 256 * 2**20


class _FileWithoutDescriptor(io.FileIO):
    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


class FileBytes:
    """One source's bytes. A path is opened for each use, so a large batch holds few descriptors.

    It is read rather than mapped: a mapped file that shrinks kills the process.
    """

    def __init__(self, source: Source, name: str) -> None:
        self.name = name
        self.data: np.ndarray | None = None
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):  # noqa: PTH113 (never raises)
            self._path = Path(source)
            status = self._path.stat()
            self._version, self._device_and_time = file_version(status), (status.st_dev, status.st_ctime_ns)
            self.size = status.st_size
        else:
            self.data = source_bytes(source, name)
            self.size = self.data.size

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if self.data is not None:
            with io.BufferedReader(MemoryFile(self.data)) as reader:
                yield reader
            return
        try:
            file = io.BufferedReader(_FileWithoutDescriptor(self._path))
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}. Check the path.") from error
        with file:
            yield file
            if file_version(os.fstat(io.FileIO.fileno(file.raw))) != self._version:
                raise changed(self.name)

    def identity(self) -> Hashable | None:
        """A key that changes with the contents. Python computes the hash of `bytes` once, and keeps it."""
        if self.data is None:
            return self._version, self._device_and_time
        is_hashed = isinstance(self.data.base, bytes) and len(self.data.base) == self.size <= LARGEST_HASHED
        return (self.size, hash(self.data.base)) if is_hashed else None

    def ranges(self, offsets: np.ndarray, counts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each byte range in turn. It is valid only until the next one is asked for."""
        pairs = zip(offsets.tolist(), counts.tolist(), strict=True)
        if self.data is not None:
            yield from (self.data[offset : offset + count] for offset, count in pairs)
            return
        buffer = np.empty(counts.max(), np.uint8)
        with self.open() as file:
            for offset, count in pairs:
                self._read(file, offset, buffer[:count])
                yield buffer[:count]

    def copy_jobs(
        self, offsets: np.ndarray, counts: np.ndarray, target: np.ndarray, copy: Copy, *, gap: int = 0
    ) -> tuple[np.ndarray, list[Job]]:
        """Where each byte range will start in `target`, and the jobs that copy them there in order.

        Ranges at most `gap` bytes apart are copied as one, with what lies between them.
        """
        gaps = offsets[1:] - (offsets + counts)[:-1]
        joined = (gaps >= 0) & (gaps <= gap)
        starts = np.concatenate([[0], np.cumsum(counts[:-1] + gaps * joined)])
        breaks = (np.flatnonzero(~joined) + 1).tolist()
        pieces: dict[int, list[tuple[int, np.ndarray]]] = {}
        for first, stop in zip([0, *breaks], [*breaks, len(offsets)], strict=True):
            start, end, offset = int(starts[first]), int(starts[stop - 1] + counts[stop - 1]), int(offsets[first])
            for piece in range(start // PIECE_BYTES, -(-end // PIECE_BYTES)):
                low, high = max(start, piece * PIECE_BYTES), min(end, (piece + 1) * PIECE_BYTES)
                pieces.setdefault(piece, []).append((offset + low - start, target[low:high]))
        return starts, [partial(self._read_parts, parts, copy) for parts in pieces.values()]

    def _read_parts(self, parts: list[tuple[int, np.ndarray]], copy: Copy) -> None:
        if self.data is not None:
            for offset, target in parts:
                copy(target, self.data[offset : offset + target.size])
            return
        with self.open() as file:
            for offset, target in parts:
                self._read(file, offset, target)

    def _read(self, file: Any, offset: int, target: np.ndarray) -> None:
        file.seek(offset)
        if file.readinto(target) != target.size:
            raise changed(self.name)
