"""Colour conversion, turning and resizing on the GPU. Everything runs on the current stream."""

from pathlib import Path
from typing import Any

import numpy as np

from unspool.common.devices import Array
from unspool.common.kernels import Kernels

BLOCK_WIDTH, BLOCK_HEIGHT = 32, 8
_KERNELS = Kernels(Path(__file__).parent, "kernels.cu")


def yuv_to_rgb(surface: int, sample_bytes: int, subsampled: bool, matrix: Array, rgb: Array) -> None:
    """Convert the decoder surface at a device address into `rgb`, which has its size."""
    layout = map(np.int32, (sample_bytes, subsampled, *rgb.shape[:2]))
    _launch("yuv_to_rgb", rgb, np.uint64(surface), *layout, matrix)


def resample(source: Array, rgb: Array) -> None:
    """Fill `rgb` from an H,W,3 view of any size, which may be transposed or reversed."""
    source_size, size = map(np.int32, source.shape[:2]), map(np.int32, rgb.shape[:2])
    _launch("resample", rgb, np.uint64(source.data.ptr), *source_size, *map(np.int64, source.strides[:2]), *size)


def _launch(name: str, rgb: Array, *arguments: Any) -> None:
    grid = -(-rgb.shape[1] // BLOCK_WIDTH), -(-rgb.shape[0] // BLOCK_HEIGHT)
    _KERNELS.launch(name, grid, (BLOCK_WIDTH, BLOCK_HEIGHT), *arguments, rgb)


def compile_kernels() -> None:
    """For the current device. Done once up front, so that a batch's threads do not all compile at once."""
    for name in ("yuv_to_rgb", "resample"):
        _KERNELS.load(name)
