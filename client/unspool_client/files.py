"""Files on their way to the server: reading them, grouping them into requests, and laying them out in rows."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from unspool_client.errors import InputError

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray

MAX_FILES = 1024  # in one request
LARGE_BYTES = 2**24


class File(NamedTuple):
    position: int  # in the user's call
    name: str
    data: np.ndarray


def open_file(source: Source, position: int = 0, name: str = "the input") -> File:
    if isinstance(source, str | os.PathLike):
        path, name = Path(source), os.fspath(source)
        try:
            large = path.stat().st_size > LARGE_BYTES
            data = np.asarray(np.memmap(path, np.uint8, "r")) if large else np.frombuffer(path.read_bytes(), np.uint8)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from error
    else:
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


def groups(files: Sequence[File], max_bytes: int) -> Iterator[list[File]]:
    """Runs of files that fit in one request, without so much padding that two requests would be cheaper."""
    group: list[File] = []
    width = real = 0
    for file in files:
        size = file.data.size
        padded = (len(group) + 1) * max(width, size)
        if group and (len(group) == MAX_FILES or padded > min(max_bytes, 4 * (real + size) + LARGE_BYTES)):
            yield group
            group, width, real = [], 0, 0
        group.append(file)
        width, real = max(width, size), real + size
    if group:
        yield group


def rows_shape(files: Sequence[File]) -> tuple[int, int]:
    return len(files), max(file.data.size for file in files)


def fill_rows(rows: np.ndarray, files: Sequence[File]) -> np.ndarray:
    for row, file in zip(rows, files, strict=True):
        copy(row[: file.data.size], file.data)
        row[file.data.size :] = 0
    return rows


def copy(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """`target[...] = source`, on several cores when it is large: one core cannot fill the memory bus."""
    threads = min(target.nbytes // LARGE_BYTES, os.cpu_count() or 1, 16)
    if threads < 2 or not (target.flags.c_contiguous and source.flags.c_contiguous):
        target[...] = source
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.copyto, *(np.array_split(array.reshape(-1), threads) for array in (target, source))))
    return target
