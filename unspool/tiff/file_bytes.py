"""Reading byte ranges of paths and buffers, from any thread."""

import contextlib
import io
import itertools
import operator
import os
import stat
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import BinaryIO, TypeAlias

import numpy as np

from unspool.common.errors import InputError
from unspool.common.memory_file import MemoryFile
from unspool.common.sources import Source, changed, file_version, source_bytes
from unspool.common.threads import Job
from unspool.tiff.directories import Read

Join: TypeAlias = Callable[[np.ndarray, np.ndarray], None]  # as `streaming_join` is
_Part: TypeAlias = tuple["FileBytes", int, int]  # an offset and a count
PIECE_BYTES = 16 * 2**20  # copied by one thread; smaller pieces lose more to waking threads than they gain
MOST_FILES_IN_A_PIECE = 16  # because opening a path takes as long as copying a small file
HEAD_BYTES = 4096  # are read at once, since most headers lie within them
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
        if not isinstance(source, bytes | np.ndarray) and isinstance(source, str | os.PathLike):
            with contextlib.suppress(OSError, ValueError):  # Reading it whole, below, reports the error.
                status = os.stat(source)  # noqa: PTH116 (a Path costs as much as the call)
                if stat.S_ISREG(status.st_mode):
                    self._path, self._status, self.size = os.fspath(source), status, status.st_size
                    return
        self.data = source_bytes(source, name)
        self.size = self.data.size

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if self.data is not None:
            with io.BufferedReader(MemoryFile(self.data)) as file:
                yield file
        else:
            with self._descriptor() as number, io.BufferedReader(_FileWithoutDescriptor(number, closefd=False)) as file:
                yield file

    def reading(self) -> AbstractContextManager[Read]:
        """For a few small reads, for which a file object would cost more than they do."""
        if self.data is None:
            return self._reading_path()
        view = self.data.data
        return contextlib.nullcontext(lambda offset, count: view[offset : offset + count].tobytes())

    def head(self) -> bytes:
        """Enough of the first bytes to tell the format."""
        with self.reading() as read:
            return read(0, 16)

    def identity(self) -> Hashable | None:
        """A key that changes with the contents. Python computes the hash of `bytes` once, and keeps it."""
        if self.data is None:
            return self._status.st_dev, *file_version(self._status), self._status.st_ctime_ns
        is_hashed = isinstance(self.data.base, bytes) and len(self.data.base) == self.size <= LARGEST_HASHED
        return (self.size, hash(self.data.base)) if is_hashed else None

    def ranges(self, offsets: list[int], counts: list[int]) -> Iterator[np.ndarray]:
        """Yield each byte range in turn. It is valid only until the next one is asked for."""
        if self.data is not None:
            yield from (self.data[offset : offset + count] for offset, count in zip(offsets, counts, strict=True))
            return
        buffer = np.empty(max(counts), np.uint8)
        with self._descriptor() as descriptor:
            for offset, count in zip(offsets, counts, strict=True):
                self._read(descriptor, offset, buffer[:count])
                yield buffer[:count]

    def copy_into(self, parts: list[tuple[int, np.ndarray]]) -> None:
        """Fill each target with the bytes at its offset."""
        if self.data is not None:
            for offset, target in parts:
                np.copyto(target, self.data[offset : offset + target.size])
            return
        with self._descriptor() as descriptor:
            for offset, target in parts:
                self._read(descriptor, offset, target)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}. Check the path.") from error
        try:
            yield descriptor
            if file_version(os.fstat(descriptor)) != file_version(self._status):
                raise changed(self.name)
        finally:
            os.close(descriptor)

    @contextmanager
    def _reading_path(self) -> Iterator[Read]:
        with self._descriptor() as descriptor:
            head = os.pread(descriptor, HEAD_BYTES, 0)

            def read(offset: int, count: int) -> bytes:
                end = offset + count
                return head[offset:end] if end <= len(head) else os.pread(descriptor, count, offset)

            yield read

    def _read(self, descriptor: int, offset: int, target: np.ndarray) -> None:
        while target.size:
            count = os.preadv(descriptor, [target.data], offset)
            if not count:
                raise changed(self.name)
            offset, target = offset + count, target[count:]


def copy_jobs(
    files: Sequence[FileBytes],
    owners: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    target: np.ndarray,
    join: Join | None = None,
    *,
    gap: int = 0,
) -> tuple[np.ndarray, list[Job]]:
    """Where each byte range will start in `target`, and the jobs that copy them there in order.

    A range's owner is its file's index, and owners never decrease. Ranges at most `gap` bytes apart are copied as one,
    with what lies between. With `join`, a job whose files are in memory is one call, because a call for each small
    file would leave the threads waiting for Python's lock.
    """
    gaps = offsets[1:] - (offsets + counts)[:-1]
    joined = (gaps >= 0) & (gaps <= gap) & (owners[1:] == owners[:-1])
    starts = np.concatenate([[0], np.cumsum(counts[:-1] + gaps * joined)])
    firsts, lasts = np.flatnonzero(np.append(True, ~joined)), np.flatnonzero(np.append(~joined, True))
    spans = np.stack([owners[firsts], offsets[firsts], starts[firsts], (starts + counts)[lasts]], axis=1).tolist()
    pieces: dict[tuple[int, int], tuple[int, list[_Part]]] = {}
    for owner, offset, start, end in spans:
        for piece in range(start // PIECE_BYTES, -(-end // PIECE_BYTES)):
            low, high = max(start, piece * PIECE_BYTES), min(end, (piece + 1) * PIECE_BYTES)
            part = files[owner], offset + low - start, high - low
            pieces.setdefault((piece, owner // MOST_FILES_IN_A_PIECE), (low, []))[1].append(part)
    return starts, [partial(_copy_parts, parts, target[start:], join) for start, parts in pieces.values()]


def _copy_parts(parts: list[_Part], target: np.ndarray, join: Join | None) -> None:
    if join:
        held = [
            (file.data.ctypes.data + offset, count)
            for file, offset, count in parts
            if file.data is not None and 0 <= offset <= file.size - count
        ]
        if len(held) == len(parts):
            join(np.array(held, np.int64), target)
            return
    for file, own in itertools.groupby(parts, operator.itemgetter(0)):
        places = []
        for _, offset, count in own:
            places.append((offset, target[:count]))
            target = target[count:]
        file.copy_into(places)
