"""Bringing a batch's images to the GPU. Threads copy the next ones to pinned memory while one is being analysed."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import cupy
import numpy as np

from unspool.common.devices import Array
from unspool.common.prefetch import ahead
from unspool.common.threads import host_threads

STAGED_BYTES = range(2**18, 2**24)  # Smaller images are copied sooner than a thread wakes.
IMAGES_AHEAD = 2


def _pinned_copy(image: np.ndarray, memory: cupy.cuda.PinnedMemoryPointer) -> np.ndarray:
    copy = np.frombuffer(memory, image.dtype.newbyteorder("="), image.size).reshape(image.shape)
    np.copyto(copy, image)
    return copy


def _stage(image: np.ndarray) -> Future[np.ndarray]:
    return host_threads().submit(_pinned_copy, image, cupy.cuda.alloc_pinned_memory(image.nbytes))


def uploads(images: Sequence[Array]) -> Iterator[cupy.ndarray]:
    """Contiguous, and in this machine's byte order."""
    chosen = [
        n > 0 and isinstance(image, np.ndarray) and image.nbytes in STAGED_BYTES for n, image in enumerate(images)
    ]
    staged = ahead(itertools.compress(images, chosen), _stage, IMAGES_AHEAD)
    stream = cupy.cuda.get_current_stream()
    sent: deque[tuple[cupy.cuda.Event, np.ndarray]] = deque()
    try:
        for image, is_staged in zip(images, chosen, strict=True):
            if not is_staged:
                yield cupy.asarray(image.astype(image.dtype.newbyteorder("="), copy=False), order="C")
                continue
            pinned = next(staged)[1].result()
            on_gpu = cupy.empty(pinned.shape, pinned.dtype)
            on_gpu.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes)
            sent.append((stream.record(), pinned))
            if len(sent) > 2 * IMAGES_AHEAD:
                sent[0][0].synchronize()
                sent.popleft()
            yield on_gpu
    finally:
        if sent:
            sent[-1][0].synchronize()
