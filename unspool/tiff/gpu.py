"""The engine's GPU workers. Each has a stream, a pinned buffer and a slice of one scratch allocation.

DALI can return wrong pixels for a damaged strip with no error, and checking a strip first costs about as much as
decoding it. So checksummed codecs run on the host's cores, and LZW, which is too slow there, runs in a kernel that
checks every code. benchmarks/tiff.py measures the same bands through DALI beside this.
"""

import threading
from collections.abc import Sequence
from importlib.resources import files

import cupy
import cupyx
import numpy as np
from tifffile import COMPRESSION

from unspool.devices import Array
from unspool.tiff.bands import Band, decode_band, fill, holds_plain_bytes
from unspool.tiff.engine import WORKING_BYTES, Task, share_out, worker_count
from unspool.tiff.values import coloured

THREADS = 512  # as in kernels.cu
LARGEST_LZW_SEGMENT = 64 * 2**20  # keeps the kernel's bit positions within 31 bits
GAP_BYTES = 16  # writers align segments or frame them, and one copy with the gaps beats many without
COLOURING_GROWTH = 6  # a one-byte index becomes three 16-bit colours

_COMPILING = threading.Lock()  # CuPy compiles on first use, and would do so once in every thread
_KERNELS = cupy.RawModule(code=files(__package__).joinpath("kernels.cu").read_text())
_normalize = cupy.ElementwiseKernel(
    "S sample, float32 origin, float32 sign, float32 white, float32 mean, float32 deviation",
    "D value",
    "value = D(((origin + sign * static_cast<float>(sample)) / white - mean) / deviation)",
    "unspool_tiff_normalize",
)


def run_on_gpu(tasks: Sequence[Task]) -> None:
    band_bytes = _aligned(max(_band_bytes(task) for task in tasks))
    packed_bytes = _aligned(max(_packed_bytes(task) for task in tasks))
    count = worker_count(tasks, band_bytes + packed_bytes)
    needed = count * (band_bytes + packed_bytes)
    # Large calls all ask for the same size, so that CuPy's pool keeps one scratch block rather than one of each size.
    scratch = cupy.empty(max(needed, WORKING_BYTES) if needed > WORKING_BYTES // 8 else needed, np.uint8)
    slices = scratch[:needed].reshape(count, -1)
    pinned = cupyx.empty_pinned((count, max(band_bytes, packed_bytes)), np.uint8)
    # The pool may have handed out memory that work queued on the caller's stream still uses.
    cupy.cuda.get_current_stream().synchronize()
    workers = [_Worker(pinned[index], slices[index, :band_bytes], slices[index, band_bytes:]) for index in range(count)]
    share_out(tasks, workers)


def _kernel(name: str) -> cupy.RawKernel:
    with _COMPILING:
        return _KERNELS.get_function(name)


def _aligned(size: int) -> int:
    return -(-size // 256) * 256


def _band_bytes(task: Task) -> int:
    return max(task.band.buffer_bytes, task.needs_colouring * COLOURING_GROWTH * task.band.row_bytes)


def _packed_bytes(task: Task) -> int:
    """Room for the band's segment table and LZW data, or 0 if the host decodes it."""
    band = task.band
    if band.plane.directory.compression != COMPRESSION.LZW or not holds_plain_bytes(band.plane) or task.needs_colouring:
        return 0
    counts = band.counts
    size = int(counts.sum()) + len(counts) * (8 + GAP_BYTES)
    largest = max(counts.max(), band.plane.segment_height * band.row_bytes)
    return size if counts.all() and largest <= LARGEST_LZW_SEGMENT and size <= 2 * band.buffer_bytes + 2**16 else 0


class _Worker:
    def __init__(self, pinned: np.ndarray, samples: Array, packed: Array) -> None:
        self._pinned, self._samples, self._packed = pinned, samples, packed
        self._device_id = cupy.cuda.runtime.getDevice()
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def __call__(self, task: Task) -> None:
        with cupy.cuda.Device(self._device_id), self._stream:
            try:
                if task.needs_colouring:
                    self._colour_on_host(task)
                else:
                    _convert(self._decode(task)[task.crop], task.terms, task.target)
            finally:
                self._stream.synchronize()

    def _decode(self, task: Task) -> Array:
        band = task.band
        size, dtype = band.rows * band.row_bytes, band.layout.stored_dtype
        # The host has the last word on LZW that the kernel finds irregular, so both devices accept the same files.
        if not (_packed_bytes(task) and self._decode_lzw(band)):
            fill(band, self._pinned)
            self._samples[:size].set(self._pinned[:size], self._stream)
        if band.swapped or band.differenced:
            rows, width, bands = band.shape
            options = map(np.int32, (width, bands, dtype.itemsize, band.swapped, band.differenced))
            _kernel("restore_rows")((rows, bands), (THREADS,), (self._samples, *options))
        return self._samples[:size].view(dtype).reshape(band.shape)

    def _decode_lzw(self, band: Band) -> bool:
        """Return whether every segment decoded to exactly its size."""
        counts = band.counts
        table_bytes, whole = 8 * len(counts), band.plane.segment_height * band.row_bytes
        starts = table_bytes + band.layout.storage.gather(
            band.offsets, counts, self._pinned[table_bytes:], gap=GAP_BYTES
        )
        self._pinned[:table_bytes].view(np.int32)[:] = np.column_stack([starts, counts]).ravel()
        size = int(starts[-1] + counts[-1])
        self._packed[:size].set(self._pinned[:size], self._stream)
        table = self._packed[:table_bytes].view(np.int32)
        arguments = (self._packed, table, self._samples, np.int32(whole))
        _kernel("decode_lzw")((len(counts),), (THREADS,), arguments)
        # Into pinned memory: a pageable copy would hold up the other workers' calls while it waits.
        answers = table.get(self._stream, out=self._pinned[:table_bytes].view(np.int32))
        self._stream.synchronize()
        written = answers[1::2]
        last = band.rows * band.row_bytes - (len(counts) - 1) * whole
        return bool((written[:-1] == whole).all()) and int(written[-1]) in (last, whole)

    def _colour_on_host(self, task: Task) -> None:
        samples = decode_band(task.band, self._pinned)[task.crop]
        step = self._samples.size // (COLOURING_GROWTH * task.band.row_bytes)
        for row in range(0, len(samples), step):
            colours = np.ascontiguousarray(coloured(task.band.layout, samples[row : row + step]))
            uploaded = self._samples[: colours.nbytes].view(colours.dtype).reshape(colours.shape)
            uploaded.set(colours, self._stream)
            _convert(uploaded, task.terms, task.target[:, row : row + step])
            self._stream.synchronize()


def _convert(samples: Array, terms: Array | None, target: Array) -> None:
    channels = samples.transpose(2, 0, 1)
    with _COMPILING:
        if terms is None:
            target[...] = channels
        else:
            _normalize(channels, *terms, target)
