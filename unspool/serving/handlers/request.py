"""The conventions that the public models share: files in rows, per-file options, and padded results."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.serving.models.base import Model, Request, host_input, optional_input

DEFAULT_QUALITY = 3.0
# Requests that Triton merged are decoded together until their results come to this.
MAX_MERGED_BYTES = 2**30


def files(request: Request) -> tuple[list[np.ndarray], list[str]]:
    """Each file's bytes without its padding, and the names that errors use for them."""
    encoded = host_input(request, "encoded")
    count, width = encoded.shape
    check_limit("batch", count, "The request")
    length = optional_input(request, "length")
    if length is None and count > 1:
        raise InputError(
            f"The request has {count} files but no `length`, so padding cannot be told from data. "
            "Send each file's size in bytes as `length`, INT64 [batch, 1]."
        )
    sizes = [width] if length is None else length[:, 0].tolist()
    names = [f"input {index}" for index in range(count)]
    for size, name in zip(sizes, names, strict=True):
        if not 0 <= size <= width:
            raise InputError(f"{name} has `length` {size}, but its row holds {width} bytes. Send the file's true size.")
        if size == 0:
            raise InputError(f"{name} is empty. Send the bytes of a whole file.")
        check_limit("bytes", size, name)
    return [row[:size] for row, size in zip(encoded, sizes, strict=True)], names


def per_file(request: Request, name: str, count: int) -> list[Any]:
    """An optional input as one Python list for each file, or None for each if it was left out."""
    rows = optional_input(request, name)
    return [None] * count if rows is None else rows.tolist()


def quality(request: Request) -> float:
    given = optional_input(request, "quality")
    value = DEFAULT_QUALITY if given is None else round(given.item(), 6)  # FP32 3.3 must mean what Python's 3.3 does
    if not 1 <= value <= 6:
        raise InputError(f"quality is {value:g}; give a number from 1 to 6.")
    return value


def check_result_size(model: Model, request: Request, size: int) -> None:
    """Refuse, before any decoding, a result that is larger than the server allows or than the caller has room for."""
    allowed = int(model.parameter("max_result_bytes") or size)
    room = json.loads(request.parameters() or "{}").get("max_result_bytes", size)
    if type(room) is not int:
        raise InputError(f"The request parameter max_result_bytes is {room!r}; give a whole number.")
    # The client reads the first two figures of these messages.
    if size > allowed:
        raise InputError(
            f"The result needs {size} bytes, over the server's limit of {allowed}. "
            "Ask for fewer files or a smaller region, or raise --max-result."
        )
    if size > room:
        raise InputError(f"The result needs {size} bytes, over the request's limit of {room}. Ask for less at a time.")


def affordable_groups(jobs: Sequence[Any]) -> Iterator[list[Any]]:
    """Runs of jobs whose `result_bytes` may be held at once."""
    group: list[Any] = []
    size = 0
    for job in jobs:
        if group and size + job.result_bytes > MAX_MERGED_BYTES:
            yield group
            group, size = [], 0
        group.append(job)
        size += job.result_bytes
    if group:
        yield group


def padded_size(shapes: Sequence[Sequence[int]]) -> int:
    """How many elements `pad` makes of arrays of these shapes."""
    return len(shapes) * math.prod(max(axis) for axis in zip(*shapes, strict=True))


def pad(model: Model, arrays: Sequence[Array]) -> Array:
    """Stack arrays of one type and rank, filling the end of each axis with zeros."""
    if len(arrays) == 1:
        return arrays[0][None]
    shape = [max(axis) for axis in zip(*(array.shape for array in arrays), strict=True)]
    batch = model.arrays.zeros((len(arrays), *shape), arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch
