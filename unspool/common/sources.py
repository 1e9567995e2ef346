"""What the public functions accept as a file and as a region."""

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from unspool.common.errors import InputError

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray
Region: TypeAlias = tuple[int, int, int, int]  # top, left, height, width


def source_name(source: Source, index: int | None = None) -> str:
    """How error messages refer to a source: by its path, or by its place in the call."""
    if type(source) is not bytes and isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return "the input" if index is None else f"input {index}"


def source_bytes(source: Source, name: str) -> np.ndarray:
    """Return the source as a flat uint8 array without copying it. A path is mapped, so only what is used is read."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            if path.is_file() and path.stat().st_size:
                return np.asarray(np.memmap(path, np.uint8, "r"))
            return np.frombuffer(path.read_bytes(), np.uint8)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from error
    try:
        return np.frombuffer(source, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"{name} is a {type(source).__name__}; pass a path or contiguous bytes.") from error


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
