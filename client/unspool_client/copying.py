"""Copying on several cores, because one cannot fill the memory bus or take a new array's page faults fast enough."""

import contextlib
import functools
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

BYTES_A_THREAD = 2**24


def thread_count(size: int) -> int:
    return max(1, min(size // BYTES_A_THREAD, os.cpu_count() or 1, 16))


def in_threads(threads: int, work: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    if threads == 1:
        return list(map(work, *arguments))
    calls = list(zip(*arguments, strict=True))
    each = -(-len(calls) // threads)  # A task for each call would cost a small copy's time in waking threads.
    with ThreadPoolExecutor(threads) as pool:
        runs = pool.map(lambda first: [work(*call) for call in calls[first : first + each]], range(0, len(calls), each))
        return [result for run in runs for result in run]


def copy(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """`target[...] = source`"""
    threads = thread_count(target.nbytes)
    if threads == 1:
        target[...] = source
    else:
        is_flat = target.flags.c_contiguous and source.flags.c_contiguous
        arrays = [array.reshape(-1) if is_flat else array for array in (target, source)]
        in_threads(threads, np.copyto, *(np.array_split(array, threads) for array in arrays))
    return target


def copies(arrays: Sequence[np.ndarray], spares: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
    """New arrays with the same values. The `spares` are used for them if they have the right shapes and types."""
    fit = [(each.shape, each.dtype) for each in spares] == [(each.shape, each.dtype) for each in arrays]
    targets = spares if fit else [np.empty(array.shape, array.dtype) for array in arrays]
    threads = thread_count(sum(array.nbytes for array in arrays))
    if len(arrays) < threads:
        return list(map(copy, targets, arrays))
    in_threads(threads, np.copyto, targets, arrays)
    return list(targets)


@contextlib.contextmanager
def preparing(
    shapes: Sequence[Sequence[int]], dtype: np.dtype, most_bytes: int
) -> Iterator[Callable[[], list[np.ndarray]]]:
    """Take the page faults of large results while the server works. Yields a function that gives the `spares`."""
    size = sum(map(math.prod, shapes)) * dtype.itemsize
    if (threads := thread_count(size)) == 1 or size > most_bytes:
        yield list
        return

    def prepare() -> list[np.ndarray]:
        arrays = [np.empty(shape, dtype) for shape in shapes]
        firsts = [array.reshape(-1)[:: mmap.PAGESIZE // dtype.itemsize] for array in arrays]
        in_threads(threads, lambda part: np.copyto(part, 0), firsts)
        return arrays

    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(prepare).result


def bands_last(planes: np.ndarray) -> np.ndarray:
    """C,H,W as a new H,W,C array. A copy would run its inner loop over the few bands, but a ufunc takes an order."""
    image = np.empty((*planes.shape[1:], len(planes)), planes.dtype)
    threads = thread_count(image.nbytes)
    sources, targets = (np.array_split(rows, threads) for rows in (planes.swapaxes(0, 1), image.swapaxes(1, 2)))
    in_threads(threads, functools.partial(np.positive, order="C"), sources, targets)
    return image
