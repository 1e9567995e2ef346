"""A call's options as tensors with one row for each file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from unspool_client.errors import InputError


def row(name: str, value: Any, dtype: DTypeLike, length: int | None = None) -> np.ndarray:
    """A number or a flat list of numbers. Nothing is rounded to make it an integer."""
    whole = np.issubdtype(dtype, np.integer)
    try:
        array = np.atleast_1d(value)
        fits = array.ndim == 1 and length in (None, array.size)
        if fits and (not array.size or array.dtype.kind in ("iu" if whole else "iuf")):
            converted = array.astype(dtype)
            if not whole or (converted == array).all():
                return converted
    except (TypeError, ValueError):
        pass
    kind = "whole number" if whole else "number"
    expected = {None: f"a flat list of {kind}s", 1: f"a {kind}"}.get(length, f"{length} {kind}s")
    raise InputError(f"{name} is {value!r}; give {expected}.")


def given(**options: tuple[Any, DTypeLike, int | None]) -> dict[str, np.ndarray]:
    """The rows of the options that are not None. Each is (value, dtype, length)."""
    return {name: row(name, *option) for name, option in options.items() if option[0] is not None}


def repeated(rows: dict[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
    return {name: np.tile(values, (count, 1)) for name, values in rows.items()}


def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    table = np.zeros((len(rows), max(1, *map(len, rows))), rows[0].dtype)
    for line, values in zip(table, rows, strict=True):
        line[: len(values)] = values
    return table


def whole_numbers(**options: Any) -> dict[str, np.ndarray]:
    return given(**{name: (value, np.int64, 1) for name, value in options.items()})


def word(name: str, value: Any) -> np.ndarray:
    if not (isinstance(value, str) and value and value.isascii()):
        raise InputError(f"{name} is {value!r}; give a word.")
    return np.frombuffer(value.encode(), np.uint8)


def normalization(mean: Any, std: Any, white_level: Any) -> dict[str, np.ndarray]:
    return given(mean=(mean, np.float32, None), std=(std, np.float32, None), white_level=(white_level, np.float32, 1))


def tensor_output(dtype: Any, out: Any) -> str:
    """The output of `tiff_to_tensor` and `image_to_tensor` that has this type."""
    if dtype not in ("float32", "float16", np.float32, np.float16):
        raise InputError(f'dtype is {dtype!r}; the server gives "float32" or "float16".')
    if out is not None and not (isinstance(out, np.ndarray) and out.dtype == dtype and out.flags.writeable):
        raise InputError(f"out must be a writable NumPy array of {np.dtype(dtype)}, as `dtype` says.")
    return "image" if np.dtype(dtype) == np.float32 else "image_f16"
