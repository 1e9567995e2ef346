"""The engine on the GPU. The host's threads fill pinned buffers with uploads, and the calling thread queues each one.

Only that thread calls CUDA. Every call hands over Python's lock, so several callers spend their time waking each other.
docs/tiff.md says why DALI is not the decoder here.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cupy
import cupyx
import numpy as np

from unspool.common.devices import Array
from unspool.common.threads import MAX_WORKERS, StartedJobs, host_threads
from unspool.tiff.engine import Task
from unspool.tiff.kernels import KERNELS, THREADS
from unspool.tiff.slabs import Slab
from unspool.tiff.staging import Staging
from unspool.tiff.uploads import Upload, group_uploads

SCRATCH_BYTES = 320 * 2**20
MAX_STREAMS = 6
SPARE_BUFFERS = 5  # so that a stream has its next upload while the host's threads copy others
LAUNCHES = {"lzw": ["decode_lzw"], "deflate": ["decode_deflate", "check_adler"]}

_normalize = cupy.ElementwiseKernel(
    "S sample, float32 origin, float32 sign, float32 white, float32 mean, float32 deviation",
    "D value",
    "value = D(((origin + sign * static_cast<float>(sample)) / white - mean) / deviation)",
    "unspool_tiff_normalize",
)


class _Stream(NamedTuple):
    """A stream, and its share of the scratch memory."""

    cuda: cupy.cuda.Stream
    samples: Array
    packed: Array


def run_on_gpu(tasks: Sequence[Task]) -> None:
    uploads = group_uploads(tasks)
    sample_bytes = max(each.sample_bytes for each in uploads)
    packed_bytes = max(each.packed_bytes for each in uploads)
    # An upload that needs colouring is one thread's work.
    most = MAX_WORKERS if any(each.tasks[0].needs_colouring for each in uploads) else MAX_STREAMS
    count = max(1, min(most, len(uploads), SCRATCH_BYTES // (sample_bytes + packed_bytes)))
    needed = count * (sample_bytes + packed_bytes)
    # Large calls ask for one of two sizes, so that CuPy's pool does not keep a scratch block of each size.
    usual = SCRATCH_BYTES * 5 // 8 if needed <= SCRATCH_BYTES * 5 // 8 else SCRATCH_BYTES
    scratch = cupy.empty(max(needed, usual) if needed > SCRATCH_BYTES // 8 else needed, np.uint8)
    streams = [
        _Stream(cupy.cuda.Stream(non_blocking=True), part[:sample_bytes], part[sample_bytes:])
        for part in scratch[:needed].reshape(count, -1)
    ]
    # An upload too large to share the scratch memory should not be pinned several times over either.
    buffers = min(len(uploads), count + min(count - 1, SPARE_BUFFERS))
    # The pool may have handed out memory that work queued on the caller's stream still uses.
    cupy.cuda.get_current_stream().synchronize()
    _pump(
        deque(uploads), streams, [cupyx.empty_pinned(max(sample_bytes, packed_bytes), np.uint8) for _ in range(buffers)]
    )


def _pump(waiting: deque[Upload], streams: list[_Stream], free: list[np.ndarray]) -> None:
    filling: deque[tuple[Staging, StartedJobs]] = deque()
    queued: deque[tuple[Staging, cupy.cuda.Event]] = deque()
    turns = itertools.cycle(streams)
    try:
        while waiting or filling or queued:
            if waiting and free:
                staging = Staging(waiting.popleft(), free.pop())
                filling.append((staging, StartedJobs(host_threads(), staging.jobs())))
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
        for stream in streams:
            stream.cuda.synchronize()


def _queue(staging: Staging, stream: _Stream) -> cupy.cuda.Event:
    work = staging.work
    with stream.cuda:
        if work.tasks[0].needs_colouring:
            _upload_colours(staging, stream)
        elif work.codec:
            _decompress(staging, work.codec, stream)
        else:
            stream.samples[: work.sample_bytes].set(staging.pinned[: work.sample_bytes], stream.cuda)
            for task, start in zip(work.tasks, work.starts, strict=True):
                _restore(task.slab, stream.samples[start:], math.prod(task.slab.shape[:2]))
                _place(task, stream.samples, start)
    return stream.cuda.record(cupy.cuda.Event(disable_timing=True))


def _decompress(staging: Staging, codec: str, stream: _Stream) -> None:
    tasks, segments = staging.work.tasks, len(staging.table) // 2
    height = tasks[0].slab.plane.segment_height
    whole = height * tasks[0].slab.row_bytes
    stream.packed[: staging.packed_bytes].set(staging.pinned[: staging.packed_bytes], stream.cuda)
    table = stream.packed[: staging.table.nbytes].view(np.int32)
    for name in LAUNCHES[codec]:
        KERNELS.launch(name, (segments,), (THREADS,), stream.packed, table, stream.samples, np.int32(whole))
    table.get(stream.cuda, out=staging.table, blocking=False)
    _restore(tasks[0].slab, stream.samples, segments * height)
    start = 0
    for task in tasks:
        _place(task, stream.samples, start)
        start += task.slab.counts.size * whole


def _upload_colours(staging: Staging, stream: _Stream) -> None:
    [task], row = staging.work.tasks, 0
    for colours in staging.colours:
        uploaded = stream.samples[: colours.nbytes].view(colours.dtype).reshape(colours.shape)
        uploaded.set(colours, stream.cuda)
        _convert(uploaded[None], task.terms, task.target[:, :, row : row + len(colours)])
        row += len(colours)


def _place(task: Task, samples: Array, start: int) -> None:
    stored = cupy.ndarray(task.slab.shape, task.slab.layout.stored_dtype, samples.data + start)
    _convert(stored[task.crop], task.terms, task.target)


def _restore(slab: Slab, samples: Array, rows: int) -> None:
    if slab.swapped or slab.differenced:
        width, bands = slab.shape[2:]
        options = map(np.int32, (width, bands, slab.layout.stored_dtype.itemsize, slab.swapped, slab.differenced))
        KERNELS.launch("restore_rows", (rows, bands), (THREADS,), samples, *options)


def _convert(samples: Array, terms: Array | None, target: Array) -> None:
    bands = samples.transpose(0, 3, 1, 2)
    if terms is None:
        target[...] = bands
    else:
        _normalize(bands, *terms, target)
