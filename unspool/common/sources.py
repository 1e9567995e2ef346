"""What the public functions accept as a file and as a region.

Files are read, never mapped: touching a mapping of a file that has since shrunk kills the process with SIGBUS.
"""

import operator
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from unspool.common.errors import InputError

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray
Region: TypeAlias = tuple[int, int, int, int]  # top, left, height, width
SMALL_FILE_BYTES = 2**17  # One read of this many costs less than opening the file again for each part.


def source_name(source: Source, index: int | None = None) -> str:
    """How error messages refer to a source: by its path, or by its place in the call."""
    if type(source) is not bytes and isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return "the input" if index is None else f"input {index}"


def source_bytes(source: Source, name: str) -> np.ndarray:
    """The whole source as a flat uint8 array. Bytes are not copied. To read only parts of a path, use `open_source`."""
    if isinstance(source, str | os.PathLike):
        with _opened(source, name) as file:
            return np.frombuffer(_read_all(file, name), np.uint8)
    try:
        return np.frombuffer(source, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"{name} is a {type(source).__name__}; pass a path or contiguous bytes.") from error


class FileSlices:
    """A file that has `len` and slices as a memoryview does, and reads each slice when it is asked for.

    It is opened for each read, so it holds no descriptor, and threads and forked children may share it.
    """

    def __init__(self, path: Path, name: str, status: os.stat_result) -> None:
        self._path, self._name, self._size, self._version = path, name, status.st_size, file_version(status)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> memoryview:
        start, stop, _ = span.indices(self._size)
        size = max(0, stop - start)
        with _opened(self._path, self._name) as file:
            file.seek(start)
            data = file.read(size)
            if len(data) != size or file_version(os.fstat(file.fileno())) != self._version:
                raise changed(self._name)
        return memoryview(data)


def open_source(source: Source, name: str) -> memoryview | FileSlices:
    """The source's bytes, for `len` and slicing only. Of a large file, only the slices that are taken are read."""
    if type(source) is bytes:
        return memoryview(source)
    if not isinstance(source, str | os.PathLike):
        return source_bytes(source, name).data
    with _opened(source, name) as file:
        status = os.fstat(file.fileno())
        if status.st_size > SMALL_FILE_BYTES:
            return FileSlices(Path(source).absolute(), name, status)
        return memoryview(_read_all(file, name))


def file_version(status: os.stat_result) -> tuple[int, int, int]:
    """Differs once a file has been written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def changed(name: str) -> InputError:
    return InputError(f"{name} changed while it was being read. Try again once it is complete.")


@contextmanager
def _opened(path: str | os.PathLike[str], name: str) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs as much as the read)
            yield file
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from error


def _read_all(file: BinaryIO, name: str) -> bytes:
    before = os.fstat(file.fileno())
    data = file.read()
    if stat.S_ISREG(before.st_mode) and file_version(os.fstat(file.fileno())) != file_version(before):
        raise changed(name)
    return data


def check_region(region: Sequence[int] | None, height: int, width: int, name: str) -> Region:
    """Return the region as integers, or the whole image for None."""
    if region is None:
        return 0, 0, height, width
    try:
        top, left, rows, columns = map(operator.index, region)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: region is {region!r}; give four integers (top, left, height, width).") from error
    if min(top, left) < 0 or min(rows, columns) < 1 or top + rows > height or left + columns > width:
        raise InputError(
            f"{name}: region {(top, left, rows, columns)} is empty or reaches outside the image, which has height "
            f"{height} and width {width}. Give (top, left, height, width) inside it."
        )
    return top, left, rows, columns
