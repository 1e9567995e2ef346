"""Files on their way to the server: reading them, grouping them into requests, and laying them out in rows."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from unspool_client.copying import copy, in_threads, thread_count
from unspool_client.errors import InputError

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray

MAX_FILES = 1024  # in one request
READ_AT_ONCE_BYTES = 2**20
FREE_PADDING_BYTES = 2**24


@dataclass(frozen=True)
class UnreadFile:
    """A large file, read only into its request. It holds no descriptor meanwhile, since a call may have thousands.

    It is not mapped, because touching a mapped file that has shrunk kills the process.
    """

    name: str
    status: os.stat_result

    @property
    def size(self) -> int:
        return self.status.st_size

    def read_into(self, row: np.ndarray) -> None:
        parts = np.array_split(row, thread_count(self.size))
        starts = np.cumsum([0, *map(len, parts[:-1])]).tolist()
        with reading(self.name), Path(self.name).open("rb", buffering=0) as file:
            filled = in_threads(len(parts), functools.partial(fill, file.fileno()), parts, starts)
            now = os.fstat(file.fileno())
        if not all(filled) or any(getattr(now, key) != getattr(self.status, key) for key in FILE_VERSION):
            raise InputError(f"{self.name} changed while it was being sent. Try again when it is complete.")


FILE_VERSION = ("st_ino", "st_size", "st_mtime_ns")


class File(NamedTuple):
    position: int  # in the user's call
    name: str
    data: np.ndarray | UnreadFile


def fill(descriptor: int, part: np.ndarray, start: int) -> bool:
    while part.size and (count := os.preadv(descriptor, [part.data], start)):
        part, start = part[count:], start + count
    return not part.size


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from error


def open_file(source: Source, position: int = 0, name: str = "the input") -> File:
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        with reading(name), Path(name).open("rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_size > READ_AT_ONCE_BYTES:
                return File(position, name, UnreadFile(name, status))
            source = file.read()
    try:
        data = np.frombuffer(source, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"{name} is a {type(source).__name__}; pass a path or contiguous bytes.") from error
    if not data.size:
        raise InputError(f"{name} is empty. Send the bytes of a whole file.")
    return File(position, name, data)


def open_files(sources: Iterable[Source]) -> list[File]:
    if isinstance(sources, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError("This call takes a list of files. Put a single one in a list.")
    return [open_file(source, position, f"input {position}") for position, source in enumerate(sources)]


def some_files(sources: Iterable[Source]) -> list[File]:
    if not (files := open_files(sources)):
        raise InputError("There are no files to read. Give at least one.")
    return files


def groups(files: Sequence[File], max_bytes: int, max_files: int = MAX_FILES) -> Iterator[list[File]]:
    """Runs of files that fit in one request, without so much padding that two requests would be cheaper."""
    group: list[File] = []
    width = real = 0
    for file in files:
        size = file.data.size
        padded = (len(group) + 1) * max(width, size)
        if group and (len(group) == max_files or padded > min(max_bytes, 4 * (real + size) + FREE_PADDING_BYTES)):
            yield group
            group, width, real = [], 0, 0
        group.append(file)
        width, real = max(width, size), real + size
    if group:
        yield group


def rows_shape(files: Sequence[File]) -> tuple[int, int]:
    return len(files), max(file.data.size for file in files)


def as_rows(files: Sequence[File], rows: np.ndarray | None = None) -> np.ndarray:
    """The files as `encoded`, in `rows` if that is given."""
    if rows is None:
        if len(files) == 1 and isinstance(files[0].data, np.ndarray):
            return files[0].data[None]
        rows = np.empty(rows_shape(files), np.uint8)
    for row, (_, _, data) in zip(rows, files, strict=True):
        if isinstance(data, UnreadFile):
            data.read_into(row[: data.size])
        else:
            copy(row[: data.size], data)
        row[data.size :] = 0
    return rows
