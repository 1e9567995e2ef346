"""Decoding slabs in parallel into their places in the result, within a fixed amount of working memory.

A task pairs a slab with the view of the result that it fills. Planning the tasks is the same for both devices. On the
CPU each thread then decodes one slab after another into a buffer of its own, and converts it from there.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from unspool.common.cores import core_count
from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.common.limits import check_limit, limit
from unspool.common.sources import Region
from unspool.common.threads import MAX_WORKERS, share_out
from unspool.tiff.layout import Layout
from unspool.tiff.segments import decode_slab
from unspool.tiff.slabs import Slab, cut_slabs, is_sliceable
from unspool.tiff.values import coloured, needs_colouring

WORKING_BYTES = 256 * 2**20
BYTES_WORTH_A_THREAD = 2**19
CACHED_SAMPLES = 2**18  # converted at a time, so that the temporaries stay in the CPU's cache
SAMPLES_PER_PIXEL_ALLOWED = 8


@dataclass(frozen=True)
class Task:
    """One slab, and the part of the result that it fills."""

    slab: Slab
    crop: tuple[slice, slice, slice]  # of the slab's files, rows and columns
    target: Array  # N,C,H,W view of the result
    terms: Array | None  # values.coefficients for these bands; None copies the stored samples

    @property
    def needs_colouring(self) -> bool:
        return self.terms is not None and needs_colouring(self.slab.layout)


def check_size(layout: Layout, height: int, width: int) -> None:
    """Apply the limits to what will be decoded: the region, and any one compressed segment."""
    sizes = [(layout.name, height * width, layout.stored_bands)]
    for plane in layout.planes:
        rows = 1 if is_sliceable(plane) else plane.segment_height
        sizes.append((f"One {plane.segment_kind} of {layout.name}", rows * plane.segment_width, plane.samples))
    for name, pixels, bands in sizes:
        check_limit("pixels", pixels, name)
        if pixels * bands > SAMPLES_PER_PIXEL_ALLOWED * limit("pixels"):
            raise InputError(
                f"{name} has {pixels * bands:,} samples, over the limit of {SAMPLES_PER_PIXEL_ALLOWED} times "
                f"{limit('pixels'):,}. Ask for a region, or raise UNSPOOL_MAX_PIXELS."
            )


def plan_tasks(layout: Layout, window: Region, target: Array, terms: Array | None, slab_scale: int = 1) -> list[Task]:
    """The tasks that fill an N,C,H,W `target` from a window of each of the layout's stored images."""
    top, left, height, width = window
    # Slabs that are only copied are the larger the better. Those that the host decodes must keep its cores busy.
    most_files = len(layout.files) if slab_scale > 1 else -(-len(layout.files) // (2 * core_count(MAX_WORKERS)))
    tasks = []
    for slab in cut_slabs(layout, window, slab_scale, 1 if needs_colouring(layout) else most_files):
        rows, target_rows = _overlap(slab.top, slab.rows, top, height)
        columns, target_columns = _overlap(slab.left, slab.width, left, width)
        first = slab.plane.first_band
        bands = slice(first, first + slab.plane.samples) if len(layout.planes) > 1 else slice(None)
        part = target[slab.files.start : slab.files.stop, bands, target_rows, target_columns]
        tasks.append(Task(slab, (slice(None), rows, columns), part, None if terms is None else terms[:, bands]))
    return tasks


def _overlap(start: int, length: int, other_start: int, other_length: int) -> tuple[slice, slice]:
    low, high = max(start, other_start), min(start + length, other_start + other_length)
    return slice(low - start, high - start), slice(low - other_start, high - other_start)


def _worker_count(tasks: Sequence[Task], bytes_each: int) -> int:
    worthwhile = sum(task.slab.buffer_bytes for task in tasks) // BYTES_WORTH_A_THREAD
    return max(1, min(core_count(), MAX_WORKERS, len(tasks), worthwhile, WORKING_BYTES // bytes_each))


def run_on_cpu(tasks: Sequence[Task]) -> None:
    size = max(task.slab.buffer_bytes for task in tasks)
    # A codec may hold its input and its own copy of the output beside the buffer.
    workers = [_CpuWorker(size) for _ in range(_worker_count(tasks, 2 * size))]
    with ThreadPoolExecutor(len(workers), "unspool-tiff") as pool:
        share_out(pool, tasks, workers)


class _CpuWorker:
    def __init__(self, size: int) -> None:
        self._buffer = np.empty(size, np.uint8)

    def __call__(self, task: Task) -> None:
        samples = decode_slab(task.slab, self._buffer)[task.crop]
        for files, rows, columns in _cached_parts(samples.shape):
            part = samples[files, rows, columns]
            if task.needs_colouring:
                part = coloured(task.slab.layout, part[0])[None]
            convert_on_cpu(part.transpose(0, 3, 1, 2), task.terms, task.target[files, :, rows, columns])


def _cached_parts(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Slices of files, rows and columns that cut an array into parts of about CACHED_SAMPLES."""
    cuts = []
    for axis in range(3):
        each = max(1, CACHED_SAMPLES // math.prod(shape[axis + 1 :]))
        cuts.append([slice(start, start + each) for start in range(0, shape[axis], each)])
    return itertools.product(*cuts)


def convert_on_cpu(samples: np.ndarray, terms: np.ndarray | None, target: np.ndarray) -> None:
    if terms is None:
        target[...] = samples
        return
    origin, sign, white, mean, std = terms
    with np.errstate(over="ignore", invalid="ignore"):
        values = target if target.dtype == np.float32 else np.empty(target.shape, np.float32)
        values[...] = samples
        if (sign < 0).any():
            values *= sign
            values += origin
        values /= white
        if mean.any() or (std != 1).any():
            values -= mean
            values /= std
        if target.dtype.kind == "u":
            values = np.rint(values.clip(0, 1) * np.iinfo(target.dtype).max)
        if values is not target:
            target[...] = values
