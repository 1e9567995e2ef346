"""The arguments and the result that `read_tiffs` and `read_images` have in common."""

import math
import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from unspool.common.devices import Array, Device, array_module
from unspool.common.errors import InputError
from unspool.common.host_memory import HostBudget
from unspool.common.limits import check_limit
from unspool.common.sources import Source, source_name


def check_sources(sources: Any, names: Sequence[str] | None, function: str) -> tuple[list[Source], Sequence[str]]:
    single = isinstance(sources, str | bytes | bytearray | memoryview) or getattr(sources, "ndim", 2) < 2
    if not hasattr(sources, "__iter__") or (single and getattr(sources, "dtype", np.uint8) == np.uint8):
        raise InputError(f"{function} takes a list of files. For one file, pass [source].")
    sources = list(sources)
    if not sources:
        raise InputError(f"{function} was given no files. Pass at least one.")
    check_limit("batch", len(sources), "The call")
    if names is None:
        names = [source_name(source, index) for index, source in enumerate(sources)]
    if len(names) != len(sources):
        raise InputError(f"There are {len(names)} names for {len(sources)} files. Give one for each.")
    return sources, names


def check_white_level(white_level: Any) -> None:
    if white_level is not None and not (isinstance(white_level, numbers.Real) and 0 < float(white_level) < math.inf):
        raise InputError(f"white_level is {white_level!r}; give one positive number.")


def check_normalization(mean: Any, std: Any, bands: int) -> tuple[np.ndarray, np.ndarray]:
    means, stds = _per_band("mean", mean, 0, bands), _per_band("std", std, 1, bands)
    if not stds.all():
        raise InputError(f"std is {std!r}; it divides, so no value may be 0.")
    return means, stds


def empty_result(shape: tuple[int, ...], dtype: DTypeLike, device: Device) -> Array:
    if device == "cpu":
        HostBudget().take(math.prod(shape) * np.dtype(dtype).itemsize)
    return array_module(device).empty(shape, dtype)


@contextmanager
def memory_reported(name: str, dtype: str, shape: tuple[int, ...], device: Device) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise InputError(
            f"{name}: a {dtype} result of shape {shape} does not fit in the {device.upper()}'s free memory. "
            "Read fewer files at a time, or a region."
        ) from error


def _per_band(option: str, value: Any, default: float, bands: int) -> np.ndarray:
    try:
        values = np.ravel(np.asarray(default if value is None else value, np.float32))
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if len(values) not in (1, bands) or not np.isfinite(values).all():
        raise InputError(f"{option} is {value!r}; give one finite number, or one for each of the {bands} bands.")
    return values
