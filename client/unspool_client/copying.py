"""Copying on several cores, because one cannot fill the memory bus or take a new array's page faults fast enough."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

BYTES_A_THREAD = 2**24


def thread_count(size: int) -> int:
    return max(1, min(size // BYTES_A_THREAD, os.cpu_count() or 1, 16))


def in_threads(threads: int, work: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    if threads == 1:
        return list(map(work, *arguments))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, *arguments))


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


def copies(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    threads = thread_count(sum(array.nbytes for array in arrays))
    if len(arrays) < threads:
        return [copy(np.empty(array.shape, array.dtype), array) for array in arrays]
    return in_threads(threads, np.ndarray.copy, arrays)
