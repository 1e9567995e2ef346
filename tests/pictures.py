"""Real photographs at any size, and ways to compare pictures."""

import functools

import numpy as np
import skimage.data

from unspool.common.devices import to_host


@functools.cache
def _photograph(number):
    return (skimage.data.astronaut, skimage.data.coffee, skimage.data.chelsea)[number % 3]()


def photograph(height, width, number=0):
    """An RGB photograph, cropped or mirrored to the size."""
    source = _photograph(number)[100:, 100:]
    missing = [(0, max(0, want - have)) for want, have in zip((height, width, 3), source.shape, strict=True)]
    return np.ascontiguousarray(np.pad(source, missing, "symmetric")[:height, :width])


def largest_difference(first, second):
    first, second = to_host(first), to_host(second)
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    return np.abs(first.astype(np.int32) - second).max()


def psnr(original, decoded, peak=255):
    error = np.mean((to_host(original).astype(np.float32) - to_host(decoded)) ** 2, dtype=float)
    return 10 * np.log10(peak**2 / max(error, 1e-6))
