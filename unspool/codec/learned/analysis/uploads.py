"""Bringing a batch's images to the GPU. The next ones are pinned and sent while one is being analysed."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import cupy
import numpy as np

from unspool.common.devices import Array
from unspool.common.prefetch import ahead
from unspool.common.streaming_copy import streaming_copy
from unspool.common.threads import host_threads

STAGED_BYTES = range(2**18, 2**24)  # Smaller images are copied sooner than a thread wakes.
IMAGES_AHEAD, IMAGES_HELD = 3, 4
PIECE_BYTES, PIECES_AHEAD = 2**22, 6  # of a larger image, which one thread would take long to copy


def _plain_bytes(image: Array) -> int:
    """Its size if it is on the host and can be sent as it lies, or else 0."""
    return image.nbytes if isinstance(image, np.ndarray) and image.flags.c_contiguous and image.dtype.isnative else 0


def _pinned_copy(image: np.ndarray, memory: cupy.cuda.PinnedMemoryPointer) -> cupy.cuda.PinnedMemoryPointer:
    streaming_copy(np.frombuffer(memory, np.uint8, image.nbytes), np.frombuffer(image, np.uint8))
    return memory


def _stage(image: np.ndarray) -> Future[cupy.cuda.PinnedMemoryPointer]:
    return host_threads().submit(_pinned_copy, image, cupy.cuda.alloc_pinned_memory(image.nbytes))


def _upload(image: Array) -> cupy.ndarray:
    if _plain_bytes(image) < STAGED_BYTES.stop:
        return cupy.asarray(image.astype(image.dtype.newbyteorder("="), copy=False), order="C")
    on_gpu, flat = cupy.empty(image.shape, image.dtype), np.frombuffer(image, np.uint8)
    starts = range(0, len(flat), PIECE_BYTES)
    for start, staged in ahead(starts, lambda start: _stage(flat[start : start + PIECE_BYTES]), PIECES_AHEAD):
        (on_gpu.data + start).copy_from_host_async(staged.result().ptr, min(PIECE_BYTES, len(flat) - start))
        cupy.cuda.get_current_stream().synchronize()  # before the pinned piece is used again
    return on_gpu


def uploads(images: Sequence[Array], beside: cupy.cuda.Stream) -> Iterator[cupy.ndarray]:
    """Contiguous, and in this machine's byte order. All work on one must be queued before the next is asked for."""
    chosen = [len(images) > 1 and _plain_bytes(image) in STAGED_BYTES for image in images]
    staged = ahead(itertools.compress(images, chosen), _stage, IMAGES_AHEAD)
    stream = cupy.cuda.get_current_stream()
    held: deque[tuple[cupy.cuda.Event, object]] = deque()  # memory, until the work that reads it is done
    try:
        for image, is_staged in zip(images, chosen, strict=True):
            if not is_staged:
                yield _upload(image)
                continue
            pinned = next(staged)[1].result()
            with beside:
                on_gpu = cupy.empty(image.shape, image.dtype)
                on_gpu.data.copy_from_host_async(pinned.ptr, image.nbytes)
            stream.wait_event(beside.record())
            yield on_gpu
            held.append((stream.record(), (pinned, on_gpu)))
            if len(held) > IMAGES_HELD:
                held[0][0].synchronize()
                held.popleft()
    finally:
        if any(chosen):
            stream.synchronize()
