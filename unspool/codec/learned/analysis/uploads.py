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


def _is_worth_staging(image: Array) -> bool:
    return (
        isinstance(image, np.ndarray)
        and image.nbytes in STAGED_BYTES
        and image.flags.c_contiguous
        and image.dtype.isnative
    )


def _pinned_copy(image: np.ndarray, memory: cupy.cuda.PinnedMemoryPointer) -> cupy.cuda.PinnedMemoryPointer:
    streaming_copy(np.frombuffer(memory, np.uint8, image.nbytes), np.frombuffer(image, np.uint8))
    return memory


def _stage(image: np.ndarray) -> Future[cupy.cuda.PinnedMemoryPointer]:
    return host_threads().submit(_pinned_copy, image, cupy.cuda.alloc_pinned_memory(image.nbytes))


def uploads(images: Sequence[Array], beside: cupy.cuda.Stream) -> Iterator[cupy.ndarray]:
    """Contiguous, and in this machine's byte order. All work on one must be queued before the next is asked for."""
    chosen = [len(images) > 1 and _is_worth_staging(image) for image in images]
    staged = ahead(itertools.compress(images, chosen), _stage, IMAGES_AHEAD)
    stream = cupy.cuda.get_current_stream()
    held: deque[tuple[cupy.cuda.Event, object]] = deque()  # memory, until the work that reads it is done
    try:
        for image, is_staged in zip(images, chosen, strict=True):
            if not is_staged:
                yield cupy.asarray(image.astype(image.dtype.newbyteorder("="), copy=False), order="C")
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
