"""The exact method on the GPU.

Copying bytes to pinned memory takes the host's cores longer than the GPU needs to decode them. So threads fill pinned
buffers, and the calling thread sends each on the next of a few streams. Only that thread calls CUDA, since every call
hands over Python's lock. Beside the images, decoding holds only a buffer for each stream.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import cupy
import numpy as np

from unspool.codec.exact.kernels import KERNELS
from unspool.codec.exact.layout import CONTEXTS, COUNTING_WARPS, LANES, TOKENS, ExactTile, wavefront_steps
from unspool.codec.exact.loads import ALIGNMENT, COLUMN, Load, OutputPlace, cut_into_loads
from unspool.codec.exact.plan import ExactPlan
from unspool.codec.exact.tables import encoder_tables
from unspool.common.cores import core_count
from unspool.common.devices import Array, to_host
from unspool.common.streaming_copy import streaming_copy

STREAMS, PINNED_BUFFERS = 8, 16
UPLOAD_BYTES = 2**24
ENCODING_BYTES = 2**30  # of working memory
_USUAL_LOAD_BYTES = 3 * 2**24  # Large loads all ask for this, so that CuPy's pool does not keep a block of each size.


class _Transfer(NamedTuple):
    stream: cupy.cuda.Stream
    pinned: np.ndarray
    fill: Callable[[], Any]  # on any thread
    send: Callable[[Any], None]  # given what `fill` returned
    finish: Callable[[], None] = lambda: None


class GpuCoder:
    xp: ModuleType = cupy
    fewest_samples = 2**21  # A warp takes as long for a lone tile as for one among thousands.

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(core_count(PINNED_BUFFERS), "unspool-exact")
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]

    def _pump(self, transfers: Iterator[_Transfer]) -> None:
        """Nothing is still reading or writing when this returns or raises."""
        filling: deque[tuple[_Transfer, Future[Any]]] = deque()
        sent: deque[tuple[_Transfer, cupy.cuda.Event]] = deque()
        try:
            while True:
                is_filled = filling and filling[0][1].done()
                if not is_filled and len(filling) + len(sent) < PINNED_BUFFERS and (transfer := next(transfers, None)):
                    filling.append((transfer, self._threads.submit(transfer.fill)))
                elif sent and (not filling or (not is_filled and sent[0][1].done)):
                    sent[0][1].synchronize()
                    sent.popleft()[0].finish()
                elif filling:
                    transfer, filled = filling[0][0], filling[0][1].result()
                    # Memory that the pool has just handed out may still be in use by what the caller has queued.
                    transfer.stream.wait_event(cupy.cuda.get_current_stream().record())
                    with transfer.stream:
                        transfer.send(filled)
                    sent.append((filling.popleft()[0], transfer.stream.record()))
                else:
                    return
        except BaseException:
            for _, future in filling:
                future.exception()
            for stream in self._streams:
                stream.synchronize()
            raise

    def decode(self, plan: ExactPlan) -> list[cupy.ndarray]:
        images = [cupy.empty(shape, dtype) for shape, dtype in plan.images]
        self._pump(self._decodings(cut_into_loads(plan, [OutputPlace(_address(image)) for image in images])))
        return images

    def decode_into(self, plan: ExactPlan, targets: Sequence[cupy.ndarray], terms: Sequence[np.ndarray]) -> None:
        """Write each image to a contiguous float32 C,H,W target, with `terms` of [bands, (white, mean, std)]."""
        destinations = []
        for target, own in zip(targets, terms, strict=True):
            white, mean, std = own.astype(np.float32).T
            destinations.append(
                OutputPlace(_address(target), np.stack([white, 1 / white, mean, std, 1 / std], 1).tobytes())
            )
        self._pump(self._decodings(cut_into_loads(plan, destinations)))

    def _decodings(self, loads: Iterator[Load]) -> Iterator[_Transfer]:
        """A stream's loads share its buffer, since each starts only when the last has ended."""
        buffers: dict[int, cupy.ndarray] = {}
        for number, load in zip(itertools.cycle(range(STREAMS)), loads):
            needed = load.carried_bytes + load.most_bytes
            if number not in buffers or buffers[number].size < needed:
                is_large = needed > _USUAL_LOAD_BYTES // 4
                buffers[number] = cupy.empty(max(needed, _USUAL_LOAD_BYTES * is_large), np.uint8)
            pinned = _pinned(load.most_bytes + len(load.table))
            faults = pinned[load.most_bytes :]  # The kernel writes to the host directly, which saves a wait.
            fill = partial(load.lay_out, pinned, _address(buffers[number]))
            send = partial(_start_decoding, load, buffers[number], pinned, faults)
            yield _Transfer(self._streams[number], pinned, fill, send, partial(load.report, faults))

    def upload(self, page: Array) -> cupy.ndarray:
        if not isinstance(page, np.ndarray):
            return cupy.ascontiguousarray(page)
        source, target = np.ascontiguousarray(page).reshape(-1).view(np.uint8), cupy.empty(page.shape, page.dtype)

        def transfer(start: int) -> _Transfer:
            part = source[start : start + UPLOAD_BYTES]
            pinned = _pinned(len(part))
            fill = partial(streaming_copy, pinned, part)
            return _Transfer(self._streams[0], pinned, fill, lambda _: _send(pinned, _address(target) + start))

        self._pump(map(transfer, range(0, len(source), UPLOAD_BYTES)))
        return target

    def count_values(self, samples: Array) -> np.ndarray:
        counts = cupy.zeros((samples.shape[2], 256**samples.itemsize), np.uint32)
        arguments = samples, np.int64(samples.size), len(counts), samples.itemsize, counts
        KERNELS.launch("count_values", (min(COUNTING_WARPS, -(-samples.size // LANES)),), (LANES,), *arguments)
        return to_host(counts).astype(np.int64)

    def count_tokens(self, samples: Array, side: int, rank_of: Array, model: np.ndarray) -> np.ndarray:
        bands = samples.shape[2]
        counts = cupy.zeros((-(-32 // bands), bands, CONTEXTS, TOKENS), np.uint32)
        for tiles, count in _tile_tables(samples, side, model, scratch_planes=1, room=0):
            KERNELS.launch("count_tokens", (count,), (LANES,), tiles, rank_of, counts, len(counts))
        return to_host(counts).sum(0, np.int64)

    def encode_tiles(self, samples: Array, side: int, rank_of: Array, model: np.ndarray) -> list[memoryview | None]:
        spans, slots = map(cupy.asarray, encoder_tables(model))
        room = -(-samples[:side, :side].nbytes // ALIGNMENT) * ALIGNMENT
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


def _pinned(size: int) -> np.ndarray:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def _download(array: cupy.ndarray) -> np.ndarray:
    host, runtime, stream = _pinned(array.size), cupy.cuda.runtime, cupy.cuda.get_current_stream()
    runtime.memcpyAsync(host.ctypes.data, _address(array), array.size, runtime.memcpyDeviceToHost, stream.ptr)
    stream.synchronize()
    return host.reshape(array.shape)


def _send(pinned: np.ndarray, address: int) -> None:
    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream()
    runtime.memcpyAsync(address, pinned.ctypes.data, len(pinned), runtime.memcpyHostToDevice, stream.ptr)


def _start_decoding(load: Load, buffer: cupy.ndarray, pinned: np.ndarray, faults: np.ndarray, size: int) -> None:
    table = _address(buffer) + load.carried_bytes
    _send(pinned[:size], table)
    KERNELS.launch("decode_tiles", (len(faults),), (LANES,), np.uintp(table), np.uintp(faults.ctypes.data))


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
        table[:, getattr(COLUMN, name)] = values
    for first in range(0, len(table), at_once):
        part = table[first : first + at_once]
        yield cupy.asarray(part), len(part)
