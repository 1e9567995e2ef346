"""The engine on the GPU. The host's threads fill pinned buffers with rounds, and the calling thread queues each one.

Only that thread calls CUDA. Every call hands over Python's lock, so several callers spend their time waking each other.
docs/tiff.md says why DALI is not the decoder here.
"""

import itertools
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.resources import files
from typing import NamedTuple

import cupy
import cupyx
import numpy as np

from unspool.common.devices import Array
from unspool.tiff.bands import Band
from unspool.tiff.engine import MAX_WORKERS, Task
from unspool.tiff.rounds import Round, group_rounds
from unspool.tiff.staging import Staging
from unspool.tiff.threads import Started

SCRATCH_BYTES = 320 * 2**20
MAX_LANES = 6
SPARE_BUFFERS = 5  # so that a lane has its next round while the host's threads copy others
THREADS = 512  # as in kernels.cu
LAUNCHES = {"lzw": ["decode_lzw"], "deflate": ["decode_deflate", "check_adler"]}

# Kept between calls, because starting threads can take a fifth of one.
_HOST_THREADS = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_WORKERS), "unspool-tiff")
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
    # A round that needs colouring is one thread's work.
    most = MAX_WORKERS if any(each.tasks[0].needs_colouring for each in rounds) else MAX_LANES
    count = max(1, min(most, len(rounds), SCRATCH_BYTES // (sample_bytes + packed_bytes)))
    needed = count * (sample_bytes + packed_bytes)
    # Large calls all ask for the same size, so that CuPy's pool keeps one scratch block rather than one of each size.
    scratch = cupy.empty(max(needed, SCRATCH_BYTES) if needed > SCRATCH_BYTES // 8 else needed, np.uint8)
    lanes = [
        _Lane(cupy.cuda.Stream(non_blocking=True), part[:sample_bytes], part[sample_bytes:])
        for part in scratch[:needed].reshape(count, -1)
    ]
    # A round too large to share the scratch memory should not be pinned several times over either.
    buffers = min(len(rounds), count + min(count - 1, SPARE_BUFFERS))
    # The pool may have handed out memory that work queued on the caller's stream still uses.
    cupy.cuda.get_current_stream().synchronize()
    _pump(deque(rounds), lanes, [cupyx.empty_pinned(max(sample_bytes, packed_bytes), np.uint8) for _ in range(buffers)])


def _pump(waiting: deque[Round], lanes: list[_Lane], free: list[np.ndarray]) -> None:
    filling: deque[tuple[Staging, Started]] = deque()
    queued: deque[tuple[Staging, cupy.cuda.Event]] = deque()
    turns = itertools.cycle(lanes)
    try:
        while waiting or filling or queued:
            if waiting and free:
                staging = Staging(waiting.popleft(), free.pop())
                filling.append((staging, Started(_HOST_THREADS, staging.jobs())))
            elif queued and (not filling or queued[0][1].done):
                staging, done = queued.popleft()
                done.synchronize()
                # The host has the last word on what a kernel finds irregular, so both devices accept the same files.
                if staging.work.codec and not staging.decoded_exactly():
                    waiting.appendleft(replace(staging.work, codec=None))
                free.append(staging.pinned)
            else:
                staging, started = filling[0]
                started.finish()
                filling.popleft()
                queued.append((staging, _queue(staging, next(turns))))
    finally:
        for _, started in filling:
            started.wait()
        for lane in lanes:
            lane.stream.synchronize()


def _queue(staging: Staging, lane: _Lane) -> cupy.cuda.Event:
    work = staging.work
    with lane.stream:
        if work.tasks[0].needs_colouring:
            _upload_colours(staging, lane)
        elif work.codec:
            _decompress(staging, work.codec, lane)
        else:
            lane.samples[: work.sample_bytes].set(staging.pinned[: work.sample_bytes], lane.stream)
            for task, start in zip(work.tasks, work.starts, strict=True):
                _restore(task.band, lane.samples[start:], task.band.rows)
                _place(task, lane.samples, start)
    return lane.stream.record(cupy.cuda.Event(disable_timing=True))


def _decompress(staging: Staging, codec: str, lane: _Lane) -> None:
    tasks, segments = staging.work.tasks, len(staging.table) // 2
    height = tasks[0].band.plane.segment_height
    whole = height * tasks[0].band.row_bytes
    lane.packed[: staging.packed_bytes].set(staging.pinned[: staging.packed_bytes], lane.stream)
    table = lane.packed[: staging.table.nbytes].view(np.int32)
    for name in LAUNCHES[codec]:
        _KERNELS.get_function(name)((segments,), (THREADS,), (lane.packed, table, lane.samples, np.int32(whole)))
    table.get(lane.stream, out=staging.table, blocking=False)
    _restore(tasks[0].band, lane.samples, segments * height)
    start = 0
    for task in tasks:
        _place(task, lane.samples, start)
        start += len(task.band.segments) * whole


def _upload_colours(staging: Staging, lane: _Lane) -> None:
    [task], row = staging.work.tasks, 0
    for colours in staging.colours:
        uploaded = lane.samples[: colours.nbytes].view(colours.dtype).reshape(colours.shape)
        uploaded.set(colours, lane.stream)
        _convert(uploaded, task.terms, task.target[:, row : row + len(colours)])
        row += len(colours)


def _place(task: Task, samples: Array, start: int) -> None:
    stored = cupy.ndarray(task.band.shape, task.band.layout.stored_dtype, samples.data + start)
    _convert(stored[task.crop], task.terms, task.target)


def _restore(band: Band, samples: Array, rows: int) -> None:
    if band.swapped or band.differenced:
        _, width, bands = band.shape
        options = map(np.int32, (width, bands, band.layout.stored_dtype.itemsize, band.swapped, band.differenced))
        _KERNELS.get_function("restore_rows")((rows, bands), (THREADS,), (samples, *options))


def _convert(samples: Array, terms: Array | None, target: Array) -> None:
    channels = samples.transpose(2, 0, 1)
    if terms is None:
        target[...] = channels
    else:
        _normalize(channels, *terms, target)
