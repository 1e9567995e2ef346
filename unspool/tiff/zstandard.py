"""Decompressing a slab's Zstandard segments in one call to the libzstd that imagecodecs has loaded.

A small segment takes less time than handing over Python's lock, so threads gain little from a call for each. This never
explains itself: at anything irregular, `segments` decodes the slab again, and does.
"""

import ctypes
import functools
import importlib

import numpy as np

from unspool.common.addresses import call_at
from unspool.common.jit import jit
from unspool.tiff.file_bytes import copy_jobs
from unspool.tiff.slabs import Slab

FUNCTIONS = ("ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx")


@functools.cache
def _addresses() -> list[int | None]:
    """None are found where imagecodecs was linked with them hidden."""
    library = ctypes.CDLL(importlib.import_module("imagecodecs._zstd").__file__)
    return [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value for name in FUNCTIONS]


def decompress_slab(slab: Slab, buffer: np.ndarray) -> bool:
    """Whether every segment held its rows, which are then in `buffer`."""
    files, offsets, counts = [slab.layout.files[number] for number in slab.files], slab.offsets, slab.counts
    are_inside = (offsets >= 0) & (counts > 0) & (counts <= [[file.size] for file in files] - offsets)
    if not (all(_addresses()) and are_inside.all() and counts.sum() <= 2 * slab.buffer_bytes):
        return False
    in_memory = [[file.data.ctypes.data] for file in files if file.data is not None]
    if len(in_memory) == len(files):
        sources = offsets + in_memory
    else:
        packed, owners = np.empty(counts.sum(), np.uint8), np.arange(len(files)).repeat(counts.shape[1])
        starts, jobs = copy_jobs(files, owners, offsets.ravel(), counts.ravel(), packed)
        for job in jobs:
            job()
        sources = packed.ctypes.data + starts
    height = slab.plane.segment_height
    whole, last = height * slab.row_bytes, ((slab.rows - 1) % height + 1) * slab.row_bytes
    targets = buffer[: counts.size * whole].reshape(-1, whole)
    written = _decompress(*_addresses(), sources.ravel(), counts.ravel(), targets).reshape(counts.shape)
    written[written[:, -1] == last, -1] = whole
    return bool((written == whole).all())


@jit
def _decompress(
    create: int, decompress: int, free: int, sources: np.ndarray, counts: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """The bytes written to each target. An error is a negative number."""
    written, context = np.zeros(len(sources), np.int64), call_at(create, ())
    if context:
        for number, target in enumerate(targets):
            written[number] = call_at(
                decompress, (context, np.int64(target.ctypes.data), len(target), sources[number], counts[number])
            )
        call_at(free, (context,))
    return written
