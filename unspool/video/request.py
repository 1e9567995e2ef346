"""Checking the arguments of `read_frames`, before any clip is opened."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.sources import Source, source_name


@dataclass(frozen=True)
class ClipRequest:
    source: Source
    name: str
    indices: list[int]
    seconds: list[float]
    stream: int | None


def check_requests(
    clips: Any, indices: Any, seconds: Any, stream: Any, names: Sequence[str] | None
) -> list[ClipRequest]:
    if not _is_list(clips) or (isinstance(clips, np.ndarray) and clips.ndim == 1 and clips.dtype == np.uint8):
        raise InputError("clips must be a list of paths or bytes. For one clip, call read_frames([clip], [indices]).")
    if (indices is None) == (seconds is None):
        raise InputError("Give either indices or seconds, with one list for each clip.")
    sources = list(clips)
    check_limit("batch", len(sources), "The call")
    if names is None:
        names = [source_name(source, place) for place, source in enumerate(sources)]
    argument = "indices" if seconds is None else "seconds"
    rows = _one_each(indices if seconds is None else seconds, argument, len(sources))
    requests = []
    streams = _one_each(stream, "stream", len(sources)) if _is_list(stream) else [stream] * len(sources)
    for source, name, row, chosen in zip(sources, _one_each(names, "names", len(sources)), rows, streams, strict=True):
        if not _is_list(row):
            raise InputError(f"{name}: its {argument} are {row!r}; give one list for each clip, as in [[0, 7], [3]].")
        if isinstance(row, Sequence | np.ndarray):
            check_limit("frames", len(row), f"The request for {name}")
        values = [_plain(value) for value in _plain(row)]
        check_limit("frames", len(values), f"The request for {name}")
        chosen = check_stream(chosen, name)
        if seconds is None:
            requests.append(ClipRequest(source, name, [_index(value, name) for value in values], [], chosen))
        else:
            requests.append(ClipRequest(source, name, [], [_time(value, name) for value in values], chosen))
    return requests


def check_stream(stream: Any, name: str) -> int | None:
    stream = _plain(stream)
    if stream is not None and (isinstance(stream, bool) or not isinstance(stream, int) or stream < 0):
        raise InputError(f"{name}: stream is {stream!r}; give a whole number from 0, or None for the default stream.")
    return stream


def _is_list(value: Any) -> bool:
    scalar = isinstance(value, str | bytes | bytearray | memoryview) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not scalar


def _plain(value: Any) -> Any:
    """OpenLock an array or a scalar from NumPy, CuPy or PyTorch into Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _one_each(values: Any, argument: str, count: int) -> list[Any]:
    rows = list(values) if _is_list(values) else None
    if rows is None or len(rows) != count:
        given = repr(values) if rows is None else f"of length {len(rows)}"
        raise InputError(f"{argument} is {given}, but there are {count} clips. Give one entry for each clip.")
    return rows


def _index(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name}: index {value!r} is not an integer. To choose frames by time, use seconds.")
    return int(value)


def _time(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name}: {value!r} is not a time. Give a finite number of seconds.")
    return float(value)
