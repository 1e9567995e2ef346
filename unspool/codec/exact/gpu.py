"""The exact method on the GPU.

A tile takes one warp about a millisecond, and copying its bytes to pinned memory takes one core about as long as the
GPU needs for its share. So a batch is cut into loads of about a hundred tiles, and several threads each take a load
through a channel: fill, send, decode and wait. Beside the images, decoding holds only the channels' buffers.
"""

import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple

import cupy
import numpy as np

from unspool.codec.exact.kernels import KERNELS
from unspool.codec.exact.layout import CONTEXTS, LANES, TOKENS, ExactTile, wavefront_steps
from unspool.codec.exact.plan import ExactPlan, PagePlan
from unspool.codec.exact.tables import encoder_tables
from unspool.common.devices import Array, to_host

CHANNELS = 12
LOAD_SAMPLES = 5_000_000  # counting those of idle lanes
UPLOAD_BYTES = 2**23
ENCODING_BYTES = 2**29  # of working memory
_SAMPLES_A_MODEL = 2**14  # what each band's model counts for in a load
_ALIGNMENT, _GROWTH = 128, 2**20
_COLUMN = ExactTile(*range(len(ExactTile._fields)))


class _TileRun(NamedTuple):
    """Tiles that follow each other in a page's plan."""

    page: PagePlan
    tiles: np.ndarray
    carried_bytes: int  # for each


class _Channel:
    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.pinned = np.empty(0, np.uint8)
        self._memory: Any = None

    def reserve(self, pinned_bytes: int, gpu_bytes: int = 0) -> int:
        """Return the GPU buffer's address. It is not from CuPy's pool, which would keep each smaller one."""
        if pinned_bytes > len(self.pinned):
            self.pinned = _pinned(_rounded(pinned_bytes, _GROWTH))
        if self._memory is None or gpu_bytes > self._memory.size:
            self._memory = None
            self._memory = cupy.cuda.Memory(_rounded(gpu_bytes + 1, _GROWTH))
        return self._memory.ptr

    def send(self, address: int, size: int) -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(address, self.pinned.ctypes.data, size, runtime.memcpyHostToDevice, self.stream.ptr)


class GpuCoder:
    xp: ModuleType = cupy

    def __init__(self) -> None:
        self._gpu = cupy.cuda.Device().id
        self._threads = ThreadPoolExecutor(CHANNELS, "unspool-exact")
        self._channels: queue.LifoQueue[_Channel] = queue.LifoQueue()  # Small jobs keep to one, so only it grows.
        for _ in range(CHANNELS):
            self._channels.put(_Channel())
        KERNELS.load("decode_tiles")

    def _through_channels(self, work: Callable[[_Channel, Any], None], items: Sequence[Any]) -> None:
        def run(item: Any) -> None:
            channel = self._channels.get()
            try:
                with cupy.cuda.Device(self._gpu), channel.stream:
                    try:
                        work(channel, item)
                    finally:
                        channel.stream.synchronize()
            finally:
                self._channels.put(channel)

        # Memory that was just allocated may still be in use by what the caller has queued.
        cupy.cuda.get_current_stream().synchronize()
        list(map(run, items) if len(items) == 1 else self._threads.map(run, items))

    def decode(self, plan: ExactPlan) -> list[cupy.ndarray]:
        images = [cupy.empty(shape, dtype) for shape, dtype in plan.images]
        self._through_channels(lambda channel, load: _decode_load(channel, load, images), list(_loads(plan)))
        return images

    def upload(self, page: Array) -> cupy.ndarray:
        if not isinstance(page, np.ndarray):
            return cupy.ascontiguousarray(page)
        source, target = np.ascontiguousarray(page).reshape(-1).view(np.uint8), cupy.empty(page.shape, page.dtype)

        def send(channel: _Channel, start: int) -> None:
            part = source[start : start + UPLOAD_BYTES]
            channel.reserve(len(part))
            channel.pinned[: len(part)] = part
            channel.send(_address(target) + start, len(part))

        self._through_channels(send, range(0, len(source), UPLOAD_BYTES))
        return target

    def count_tokens(self, samples: Array, side: int, rank_of: Array, model: np.ndarray) -> np.ndarray:
        bands = samples.shape[2]
        counts = cupy.zeros((-(-32 // bands), bands, CONTEXTS, TOKENS), np.uint32)
        for tiles, count in _tile_tables(samples, side, model, scratch_planes=1, room=0):
            KERNELS.launch("count_tokens", (count,), (LANES,), tiles, rank_of, counts, len(counts))
        return to_host(counts).sum(0, np.int64)

    def encode_tiles(self, samples: Array, side: int, rank_of: Array, model: np.ndarray) -> list[memoryview | None]:
        spans, slots = map(cupy.asarray, encoder_tables(model))
        room = _rounded(samples[:side, :side].nbytes, _ALIGNMENT)
        streams: list[memoryview | None] = []
        for tiles, count in _tile_tables(samples, side, model, scratch_planes=1 + samples.shape[2], room=room):
            coded, lengths = cupy.empty((count, room), np.uint8), cupy.empty(count, np.int32)
            KERNELS.launch("encode_tiles", (count,), (LANES,), tiles, rank_of, spans, slots, coded, lengths)
            lengths = to_host(lengths).tolist()
            ends = _download(cupy.ascontiguousarray(coded[:, room - max(1, *lengths) :]))
            streams += [end[-length:].data if length else None for end, length in zip(ends, lengths, strict=True)]
        return streams


def _address(array: cupy.ndarray) -> int:
    return array.data.ptr


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _pinned(size: int) -> np.ndarray:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def _download(array: cupy.ndarray) -> np.ndarray:
    host, runtime, stream = _pinned(array.size), cupy.cuda.runtime, cupy.cuda.get_current_stream()
    runtime.memcpyAsync(host.ctypes.data, _address(array), array.size, runtime.memcpyDeviceToHost, stream.ptr)
    stream.synchronize()
    return host.reshape(array.shape)


def _loads(plan: ExactPlan) -> Iterator[list[_TileRun]]:
    load, left = [], LOAD_SAMPLES
    for page in plan.pages:
        largest = ExactTile._make(page.tiles[0].tolist())
        places, done = wavefront_steps(largest.rows, largest.columns) * LANES, 0
        while done < len(page.tiles):
            tiles = page.tiles[done : done + -(-left // (places * page.bands))]
            load.append(_TileRun(page, tiles, 4 * places * (page.bands > 1)))
            done, left = done + len(tiles), left - (len(tiles) * places + _SAMPLES_A_MODEL) * page.bands
            if left <= 0:
                yield load
                load, left = [], LOAD_SAMPLES
    if load:
        yield load


def _decode_load(channel: _Channel, load: list[_TileRun], images: list[cupy.ndarray]) -> None:
    """Both buffers hold the table, then each run's model and bytes. Then come the faults here, and `carried` there."""
    table = np.concatenate([run.tiles for run in load])
    parts = [table.reshape(-1).view(np.uint8)]
    for page, tiles, _ in load:
        end = tiles[-1, _COLUMN.start] + tiles[-1, _COLUMN.length]
        parts += [page.unpacked_model().view(np.uint8), page.coded[tiles[0, _COLUMN.start] : end]]
    *starts, size = itertools.accumulate((_rounded(len(part), _ALIGNMENT) for part in parts), initial=0)
    address = channel.reserve(size + len(table), size + sum(len(run.tiles) * run.carried_bytes for run in load))

    done, carried = 0, address + size
    for number, (page, tiles, carried_bytes) in enumerate(load):
        rows, first = table[done : done + len(tiles)], ExactTile._make(tiles[0].tolist())
        page_bytes = first.height * first.width * first.bands * first.sample_bytes
        rows[:, _COLUMN.start] += starts[2 * number + 2] - first.start
        rows[:, _COLUMN.model] = address + starts[2 * number + 1] if page.model else 0
        rows[:, _COLUMN.carried] = carried + carried_bytes * np.arange(len(rows))
        rows[:, _COLUMN.image] = _address(images[page.image]) + page.place * page_bytes
        done, carried = done + len(rows), carried + len(rows) * carried_bytes
    for start, part in zip(starts, parts, strict=True):
        channel.pinned[start : start + len(part)] = part

    faults = channel.pinned[size : size + len(table)]  # The kernel writes to the host directly, which saves a wait.
    channel.send(address, size)
    KERNELS.launch("decode_tiles", (len(table),), (LANES,), np.uintp(address), np.uintp(faults.ctypes.data))
    channel.stream.synchronize()
    if faults.any():
        place = int(np.flatnonzero(faults)[0])
        owners = [run.page for run in load for _ in run.tiles]
        owners[place].report(int(faults[place]), int(table[place, _COLUMN.number]))


def _tile_tables(
    samples: cupy.ndarray, side: int, model: np.ndarray, *, scratch_planes: int, room: int
) -> Iterator[tuple[cupy.ndarray, int]]:
    """The page's tiles, as many at a time as ENCODING_BYTES allows. Each one's stream ends `room` after the last's."""
    height, width, bands = samples.shape
    tops, lefts = (np.ravel(grid) for grid in np.mgrid[:height:side, :width:side])
    scratch_bytes = 4 * LANES * wavefront_steps(min(side, height), min(side, width)) * scratch_planes
    at_once = min(max(1, ENCODING_BYTES // (scratch_bytes + room)), len(tops))
    on_gpu, scratch = cupy.asarray(model), cupy.empty(at_once * scratch_bytes, np.uint8)
    places = np.arange(len(tops)) % at_once
    columns = {
        "start": (places + 1) * room,
        "rows": np.minimum(side, height - tops),
        "columns": np.minimum(side, width - lefts),
        "top": tops,
        "left": lefts,
        "height": height,
        "width": width,
        "bands": bands,
        "sample_bytes": samples.itemsize,
        "model": _address(on_gpu),
        "carried": _address(scratch) + places * scratch_bytes,
        "image": _address(samples),
    }
    table = np.zeros((len(tops), len(ExactTile._fields)), np.int64)
    for name, values in columns.items():
        table[:, getattr(_COLUMN, name)] = values
    for first in range(0, len(table), at_once):
        part = table[first : first + at_once]
        yield cupy.asarray(part), len(part)
