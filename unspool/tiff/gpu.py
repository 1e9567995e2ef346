"""The engine's GPU workers. Each copies a round into its own pinned buffer, and queues it on the next lane.

There are more workers than lanes, so that a lane has its next round while the host's threads copy others.
docs/tiff.md says why DALI is not the decoder here.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.resources import files
from queue import SimpleQueue
from typing import NamedTuple

import cupy
import cupyx
import numpy as np

from unspool.devices import Array
from unspool.tiff.bands import Band, decode_band, fill
from unspool.tiff.engine import MAX_WORKERS, Task
from unspool.tiff.rounds import COLOURING_GROWTH, GAP_BYTES, TABLE_BYTES, Round, group_rounds
from unspool.tiff.threads import run_all, share_out
from unspool.tiff.values import coloured

SCRATCH_BYTES = 320 * 2**20
MAX_LANES = 4
SPARE_WORKERS = 2
THREADS = 512  # as in kernels.cu
LAUNCHES = {"lzw": ["decode_lzw"], "deflate": ["decode_deflate", "check_adler"]}

# Kept between calls, because starting threads can take a fifth of one. Workers wait on the host's threads, so one
# pool for both could deadlock.
_WORKER_THREADS = ThreadPoolExecutor(4 * MAX_WORKERS, "unspool-tiff-gpu")
_HOST_THREADS = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_WORKERS), "unspool-tiff")
_COMPILING = threading.Lock()  # CuPy compiles on first use, and would do so once in every thread
_KERNELS = cupy.RawModule(
    code="".join(files(__package__).joinpath(name).read_text() for name in ("kernels.cu", "inflate.cu"))
)
_normalize = cupy.ElementwiseKernel(
    "S sample, float32 origin, float32 sign, float32 white, float32 mean, float32 deviation",
    "D value",
    "value = D(((origin + sign * static_cast<float>(sample)) / white - mean) / deviation)",
    "unspool_tiff_normalize",
)


class _Lane(NamedTuple):
    """A stream, and its share of the scratch memory."""

    stream: cupy.cuda.Stream
    samples: Array
    packed: Array


def run_on_gpu(tasks: Sequence[Task]) -> None:
    rounds = group_rounds(tasks)
    sample_bytes = max(each.sample_bytes for each in rounds)
    packed_bytes = max(each.packed_bytes for each in rounds)
    # A worker colours on its own thread.
    most = MAX_WORKERS if any(each.tasks[0].needs_colouring for each in rounds) else MAX_LANES
    count = max(1, min(most, len(rounds), SCRATCH_BYTES // (sample_bytes + packed_bytes)))
    needed = count * (sample_bytes + packed_bytes)
    # Large calls all ask for the same size, so that CuPy's pool keeps one scratch block rather than one of each size.
    scratch = cupy.empty(max(needed, SCRATCH_BYTES) if needed > SCRATCH_BYTES // 8 else needed, np.uint8)
    lanes: SimpleQueue[_Lane] = SimpleQueue()
    for part in scratch[:needed].reshape(count, -1):
        lanes.put(_Lane(cupy.cuda.Stream(non_blocking=True), part[:sample_bytes], part[sample_bytes:]))
    # A round too large to share the scratch memory should not be pinned several times over either.
    workers = min(len(rounds), count + min(count - 1, SPARE_WORKERS))
    # The pool may have handed out memory that work queued on the caller's stream still uses.
    cupy.cuda.get_current_stream().synchronize()
    share_out(_WORKER_THREADS, rounds, [_Worker(lanes, sample_bytes, packed_bytes) for _ in range(workers)])


def _kernel(name: str) -> cupy.RawKernel:
    with _COMPILING:
        return _KERNELS.get_function(name)


class _Worker:
    def __init__(self, lanes: SimpleQueue[_Lane], sample_bytes: int, packed_bytes: int) -> None:
        self._lanes, self._sample_bytes = lanes, sample_bytes
        self._pinned = cupyx.empty_pinned(max(sample_bytes, packed_bytes), np.uint8)
        self._device_id = cupy.cuda.runtime.getDevice()

    def __call__(self, work: Round) -> None:
        with cupy.cuda.Device(self._device_id):
            if work.tasks[0].needs_colouring:
                self._colour_on_host(work.tasks[0])
            # The host has the last word on what a kernel finds irregular, so both devices accept the same files.
            elif not (work.codec and self._decode_on_gpu(work.codec, work.tasks)):
                self._decode_on_host(work)

    @contextmanager
    def _next_lane(self) -> Iterator[_Lane]:
        """Queue work and wait for it. A stream keeps its order, so the lane is passed on before the wait."""
        done = cupy.cuda.Event(disable_timing=True)
        lane = self._lanes.get()
        try:
            with lane.stream:
                try:
                    yield lane
                finally:
                    lane.stream.record(done)
        finally:
            self._lanes.put(lane)
            done.synchronize()

    def _decode_on_host(self, work: Round) -> None:
        if len(work.tasks) == 1:
            fill(work.tasks[0].band, self._pinned, _HOST_THREADS)
        else:
            places = [(task.band, self._pinned[start:]) for task, start in zip(work.tasks, work.starts, strict=True)]
            run_all(_HOST_THREADS, fill, places)
        with self._next_lane() as lane:
            lane.samples[: work.sample_bytes].set(self._pinned[: work.sample_bytes], lane.stream)
            for task, start in zip(work.tasks, work.starts, strict=True):
                _restore(task.band, lane.samples[start:], task.band.rows)
                _place(task, lane.samples, start)

    def _decode_on_gpu(self, codec: str, tasks: Sequence[Task]) -> bool:
        """Return whether every segment decoded to exactly its size. If not, the tasks' targets hold rubbish."""
        bands = [task.band for task in tasks]
        height, row_bytes = bands[0].plane.segment_height, bands[0].row_bytes
        whole = height * row_bytes
        ends = np.cumsum([len(band.segments) for band in bands])
        sizes = np.full(ends[-1], whole)
        sizes[ends - 1] = [((band.rows - 1) % height + 1) * row_bytes for band in bands]
        host_table, size = self._stage(bands)
        with self._next_lane() as lane:
            lane.packed[:size].set(self._pinned[:size], lane.stream)
            table = lane.packed[: host_table.nbytes].view(np.int32)
            for name in LAUNCHES[codec]:
                _kernel(name)((len(sizes),), (THREADS,), (lane.packed, table, lane.samples, np.int32(whole)))
            # Into pinned memory: a pageable copy would hold up the other workers' calls while it waits.
            table.get(lane.stream, out=host_table, blocking=False)
            _restore(bands[0], lane.samples, len(sizes) * height)
            for task, first in zip(tasks, [0, *ends[:-1].tolist()], strict=True):
                _place(task, lane.samples, first * whole)
        written = host_table[1::2]  # The kernels replace each size with the decoded one, or with -1 if irregular.
        return bool(((written == sizes) | (written == whole)).all())

    def _stage(self, bands: Sequence[Band]) -> tuple[np.ndarray, int]:
        """Pin a table of each segment's start and size, then the segments. Return the table and the bytes used."""
        offsets = np.concatenate([band.offsets for band in bands])
        counts = np.concatenate([band.counts for band in bands])
        order, table_bytes = np.argsort(offsets), TABLE_BYTES * len(counts)
        starts = table_bytes + bands[0].layout.storage.gather(
            offsets[order], counts[order], self._pinned[table_bytes:], gap=GAP_BYTES, pool=_HOST_THREADS
        )
        table = self._pinned[:table_bytes].view(np.int32)
        table[2 * order], table[1::2] = starts, counts
        return table, int(starts[-1] + counts[order[-1]])

    def _colour_on_host(self, task: Task) -> None:
        samples = decode_band(task.band, self._pinned)[task.crop]
        step = self._sample_bytes // (COLOURING_GROWTH * task.band.row_bytes)
        for row in range(0, len(samples), step):
            colours = np.ascontiguousarray(coloured(task.band.layout, samples[row : row + step]))
            with self._next_lane() as lane:
                uploaded = lane.samples[: colours.nbytes].view(colours.dtype).reshape(colours.shape)
                uploaded.set(colours, lane.stream)
                _convert(uploaded, task.terms, task.target[:, row : row + step])


def _place(task: Task, samples: Array, start: int) -> None:
    stored = cupy.ndarray(task.band.shape, task.band.layout.stored_dtype, samples.data + start)
    _convert(stored[task.crop], task.terms, task.target)


def _restore(band: Band, samples: Array, rows: int) -> None:
    if band.swapped or band.differenced:
        _, width, bands = band.shape
        options = map(np.int32, (width, bands, band.layout.stored_dtype.itemsize, band.swapped, band.differenced))
        _kernel("restore_rows")((rows, bands), (THREADS,), (samples, *options))


def _convert(samples: Array, terms: Array | None, target: Array) -> None:
    channels = samples.transpose(2, 0, 1)
    with _COMPILING:
        if terms is None:
            target[...] = channels
        else:
            _normalize(channels, *terms, target)
