"""The engine's GPU workers. Each has a stream, a pinned buffer and a slice of one scratch allocation.

While one worker's round is copied into pinned memory by the host's threads, the others' are uploaded and decoded.
docs/tiff.md says why DALI is not the decoder here.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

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
MAX_STREAMS = 4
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


def run_on_gpu(tasks: Sequence[Task]) -> None:
    rounds = group_rounds(tasks)
    sample_bytes = max(each.sample_bytes for each in rounds)
    packed_bytes = max(each.packed_bytes for each in rounds)
    # A worker colours on its own thread.
    most = MAX_WORKERS if any(each.tasks[0].needs_colouring for each in rounds) else MAX_STREAMS
    count = max(1, min(most, len(rounds), SCRATCH_BYTES // (sample_bytes + packed_bytes)))
    needed = count * (sample_bytes + packed_bytes)
    # Large calls all ask for the same size, so that CuPy's pool keeps one scratch block rather than one of each size.
    scratch = cupy.empty(max(needed, SCRATCH_BYTES) if needed > SCRATCH_BYTES // 8 else needed, np.uint8)
    slices = scratch[:needed].reshape(count, -1)
    # The pool may have handed out memory that work queued on the caller's stream still uses.
    cupy.cuda.get_current_stream().synchronize()
    share_out(_WORKER_THREADS, rounds, [_Worker(part[:sample_bytes], part[sample_bytes:]) for part in slices])


def _kernel(name: str) -> cupy.RawKernel:
    with _COMPILING:
        return _KERNELS.get_function(name)


class _Worker:
    def __init__(self, samples: Array, packed: Array) -> None:
        self._samples, self._packed = samples, packed
        self._pinned = cupyx.empty_pinned(max(samples.size, packed.size), np.uint8)
        self._device_id = cupy.cuda.runtime.getDevice()
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def __call__(self, work: Round) -> None:
        with cupy.cuda.Device(self._device_id), self._stream:
            try:
                if work.tasks[0].needs_colouring:
                    self._colour_on_host(work.tasks[0])
                # The host has the last word on what a kernel finds irregular, so both devices accept the same files.
                elif not (work.codec and self._decode_on_gpu(work.codec, work.tasks)):
                    self._decode_on_host(work)
            finally:
                self._stream.synchronize()

    def _decode_on_host(self, work: Round) -> None:
        if len(work.tasks) == 1:
            fill(work.tasks[0].band, self._pinned, _HOST_THREADS)
        else:
            places = [(task.band, self._pinned[start:]) for task, start in zip(work.tasks, work.starts, strict=True)]
            run_all(_HOST_THREADS, fill, places)
        self._samples[: work.sample_bytes].set(self._pinned[: work.sample_bytes], self._stream)
        for task, start in zip(work.tasks, work.starts, strict=True):
            _restore(task.band, self._samples[start:], task.band.rows)
            self._place(task, start)

    def _decode_on_gpu(self, codec: str, tasks: Sequence[Task]) -> bool:
        """Return whether every segment decoded to exactly its size. If not, the tasks' targets hold rubbish."""
        bands = [task.band for task in tasks]
        height, row_bytes = bands[0].plane.segment_height, bands[0].row_bytes
        whole = height * row_bytes
        ends = np.cumsum([len(band.segments) for band in bands])
        sizes = np.full(ends[-1], whole)
        sizes[ends - 1] = [((band.rows - 1) % height + 1) * row_bytes for band in bands]
        written = self._decompress(codec, bands, whole)
        _restore(bands[0], self._samples, len(sizes) * height)
        for task, first in zip(tasks, [0, *ends[:-1].tolist()], strict=True):
            self._place(task, first * whole)
        self._stream.synchronize()
        return bool(((written == sizes) | (written == whole)).all())

    def _decompress(self, codec: str, bands: Sequence[Band], whole: int) -> np.ndarray:
        """Queue decoding to places `whole` bytes apart. The answer will hold each size, or -1 if irregular."""
        offsets = np.concatenate([band.offsets for band in bands])
        counts = np.concatenate([band.counts for band in bands])
        order, table_bytes = np.argsort(offsets), TABLE_BYTES * len(counts)
        starts = table_bytes + bands[0].layout.storage.gather(
            offsets[order], counts[order], self._pinned[table_bytes:], gap=GAP_BYTES, pool=_HOST_THREADS
        )
        host_table = self._pinned[:table_bytes].view(np.int32)
        host_table[2 * order], host_table[1::2] = starts, counts
        size = int(starts[-1] + counts[order[-1]])
        self._packed[:size].set(self._pinned[:size], self._stream)
        table = self._packed[:table_bytes].view(np.int32)
        for name in LAUNCHES[codec]:
            _kernel(name)((len(counts),), (THREADS,), (self._packed, table, self._samples, np.int32(whole)))
        # Into pinned memory: a pageable copy would hold up the other workers' calls while it waits.
        table.get(self._stream, out=host_table, blocking=False)
        return host_table[1::2]

    def _place(self, task: Task, start: int) -> None:
        band = task.band
        samples = cupy.ndarray(band.shape, band.layout.stored_dtype, self._samples.data + start)
        _convert(samples[task.crop], task.terms, task.target)

    def _colour_on_host(self, task: Task) -> None:
        samples = decode_band(task.band, self._pinned)[task.crop]
        step = self._samples.size // (COLOURING_GROWTH * task.band.row_bytes)
        for row in range(0, len(samples), step):
            colours = np.ascontiguousarray(coloured(task.band.layout, samples[row : row + step]))
            uploaded = self._samples[: colours.nbytes].view(colours.dtype).reshape(colours.shape)
            uploaded.set(colours, self._stream)
            _convert(uploaded, task.terms, task.target[:, row : row + step])
            self._stream.synchronize()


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
