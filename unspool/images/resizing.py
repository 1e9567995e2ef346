"""Resizing, cropping and normalizing decoded images into their rows of a tensor.

The filter is the antialiased bilinear one of Pillow and torchvision: a triangle that widens with the factor by which
the image shrinks. It reads the samples in their own type and sums them as floats, so 16 bits keep their precision, and
the large image is never held as floats. Scaling and normalizing are linear, and so can come after it.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unspool.common.devices import Array, array_module
from unspool.common.jit import jit
from unspool.common.kernels import Kernels, c_constants, c_struct
from unspool.common.threads import Job, StartedJobs, host_threads
from unspool.tiff.engine import convert_on_cpu

SAMPLE_TYPES = {np.dtype(name): code for code, name in enumerate(["uint8", "uint16", "int16", "float32"])}
THREADS = 256
SAMPLES_A_JOB = 2**20  # of the source or of the result, whichever has more


class Resizing(NamedTuple):
    """One image, and what is to become of it."""

    pixels: Array  # H,W,C, with any strides
    bands: Sequence[int]  # which of its bands each of the result's is
    terms: np.ndarray  # [5, bands], as `tiff.values.coefficients` defines them
    size: tuple[int, int]  # once resized
    corner: tuple[int, int]  # of the crop, in the resized image
    slot: int  # its row of the result


class Resampled(NamedTuple):
    """A `Resizing` as the kernel reads it. Strides are in bytes."""

    address: int
    sample_type: int
    row_stride: int
    column_stride: int
    height: int
    width: int
    resized_height: int
    resized_width: int
    top: int
    left: int
    slot: int


_TYPE_CODES = c_constants(**{dtype.name.upper(): code for dtype, code in SAMPLE_TYPES.items()})
KERNELS = Kernels(Path(__file__).parent, "resizing.cu", preamble=c_struct(Resampled) + _TYPE_CODES)


def resize_into(result: Array, images: Sequence[Resizing]) -> None:
    """Fill the images' rows of a contiguous N,C,H,W array on their own device. It is finished on return."""
    images = [
        image if image.pixels.dtype in SAMPLE_TYPES else image._replace(pixels=image.pixels.astype(np.float32))
        for image in images
    ]
    if isinstance(result, np.ndarray):
        StartedJobs(host_threads(), [job for image in images for job in _cpu_jobs(image, result[image.slot])]).finish()
        return
    cupy, (_, bands, height, width) = array_module("gpu"), result.shape
    tables = [cupy.asarray(table) for table in kernel_tables(images, [image.pixels.data.ptr for image in images])]
    grid = -(-height * width // THREADS), bands, len(images)
    KERNELS.launch("resample", grid, (THREADS, 1, 1), *tables, height, width, int(result.dtype == np.float16), result)
    cupy.cuda.get_current_stream().synchronize()


def kernel_tables(images: Sequence[Resizing], addresses: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, band_offsets = [], []
    for (pixels, bands, _, size, corner, slot), address in zip(images, addresses, strict=True):
        *strides, band_stride = pixels.strides
        rows.append((address, SAMPLE_TYPES[pixels.dtype], *strides, *pixels.shape[:2], *size, *corner, slot))
        band_offsets.append([band * band_stride for band in bands])
    terms = np.array([image.terms for image in images], np.float32, order="C")
    return np.array(rows, np.int64), np.array(band_offsets, np.int64), terms


def _cpu_jobs(image: Resizing, target: np.ndarray) -> list[Job]:
    bands, height, width = target.shape
    samples_a_row = bands * max(width, image.pixels.shape[0] * image.pixels.shape[1] // image.size[0])
    rows = max(1, SAMPLES_A_JOB // samples_a_row)
    return [partial(_resize_rows, image, top, target[:, top : top + rows]) for top in range(0, height, rows)]


def _resize_rows(image: Resizing, top: int, target: np.ndarray) -> None:
    (height, width, _), (_, rows, columns) = image.pixels.shape, target.shape
    top, left = image.corner[0] + top, image.corner[1]
    if (height, width) == image.size:
        samples = image.pixels[top : top + rows, left : left + columns].transpose(2, 0, 1)[list(image.bands)]
    else:
        samples = np.empty(target.shape, np.float32)
        taps = *_taps(top, rows, height, image.size[0]), *_taps(left, columns, width, image.size[1])
        for band, filtered in zip(image.bands, samples, strict=True):
            _filter(image.pixels[..., band], *taps, filtered)
    convert_on_cpu(samples, image.terms[..., None, None], target)


@jit
def _taps(start: int, count: int, source_size: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the result's positions along one axis: the span of the source that it takes, and the weights."""
    scale = source_size / size
    reach = max(scale, 1.0) if source_size != size else 0.5
    spans, weights = np.empty((count, 2), np.uint64), np.zeros((count, int(2 * reach) + 2), np.float32)
    for index in range(count):
        centre = (start + index + 0.5) * scale
        first, stop = int(max(centre - reach + 0.5, 0.0)), int(min(centre + reach + 0.5, source_size))
        spans[index, 0], spans[index, 1] = first, stop
        total = 0.0
        for tap in range(first, stop):
            total += max(reach - abs(tap + 0.5 - centre), 0.0)
        for tap in range(first, stop):
            weights[index, tap - first] = max(reach - abs(tap + 0.5 - centre), 0.0) / total
    return spans, weights


@jit
def _filter(
    band: np.ndarray,
    row_spans: np.ndarray,
    row_weights: np.ndarray,
    column_spans: np.ndarray,
    column_weights: np.ndarray,
    filtered: np.ndarray,
) -> None:
    """Down the columns into one row of floats, and then along that row. Unsigned indices spare Numba its checks."""
    line, left, right = np.empty(band.shape[1], np.float32), column_spans[0, 0], column_spans[-1, 1]
    for row in range(filtered.shape[0]):
        line[left:right] = 0
        for source_row in range(row_spans[row, 0], row_spans[row, 1]):
            weight = row_weights[row, source_row - row_spans[row, 0]]
            for column in range(left, right):
                line[column] += weight * np.float32(band[source_row, column])
        for column in range(filtered.shape[1]):
            total, first = np.float32(0), column_spans[column, 0]
            for source_column in range(first, column_spans[column, 1]):
                total += column_weights[column, source_column - first] * line[source_column]
            filtered[row, column] = total
