"""The start of nearly every training recipe as one GPU kernel: a random crop's resizing, its flip and its scaling.

DALI makes four passes over the pixels for these, in buffers of its own, and the model waits for the GPU meanwhile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from unspool.common.devices import array_module
from unspool.images.resizing import KERNELS, THREADS, Resampled
from unspool.loading.transforms.colour import Rescale
from unspool.loading.transforms.geometry import Flip, ResizeTo
from unspool.loading.transforms.views import Decisions, View

BANDS = 3
FILTERS = {"bilinear", "bicubic"}


def areas_in(addresses: Sequence[int], sizes: np.ndarray, starts: np.ndarray, crops: np.ndarray) -> np.ndarray:
    """For a crop of each contiguous image: its address, the bytes from row to row, its height and its width."""
    row_strides = BANDS * sizes[:, 1].astype(np.int64)
    return np.column_stack([addresses + starts[:, 0] * row_strides + starts[:, 1] * BANDS, row_strides, crops])


@dataclass(frozen=True)
class FusedResize:
    """For uint8 RGB images."""

    resize: ResizeTo
    size: tuple[int, int]
    flip: int | None  # its number among the view's operations
    rescale: Rescale | None

    @classmethod
    def of(cls, view: View) -> Self | None:
        """None unless this is all that DALI would do before the view's first PyTorch operation."""
        if not view.begins_with_area:
            return None
        rest = [view.operations[number] for number in view.segments()[0][1:]]
        resize = rest.pop(0) if rest else None
        if not (isinstance(resize, ResizeTo) and isinstance(resize.size, tuple)) or view.chances[1]:
            return None
        if not resize.antialias or len(resize.filters) > 1 or resize.filters[0] not in FILTERS:
            return None
        flip = rescale = None
        if rest and isinstance(rest[0], Flip) and rest[0].horizontal:
            flip, rest = 2, rest[1:]
        if rest and isinstance(rest[0], Rescale) and rest[0].is_last:
            rescale, rest = rest[0], rest[1:]
        return None if rest else cls(resize, resize.size, flip, rescale)

    def empty(self, count: int, device: str) -> torch.Tensor:
        floats = torch.float16 if self.rescale and self.rescale.half_precision else torch.float32
        return torch.empty((count, BANDS, *self.size), dtype=floats if self.rescale else torch.uint8, device=device)

    def table(self, areas: np.ndarray, decisions: Decisions, rows: np.ndarray) -> np.ndarray:
        """What the kernel reads about the areas that make these rows of the batch. A flipped one is read backwards."""
        address, row_stride, height, width = areas.T
        flips = 0 if self.flip is None else decisions.parameters[self.flip]["flip"][rows]
        first, step = address + flips * BANDS * (width - 1), BANDS * (1 - 2 * flips)
        columns = Resampled(first, 0, row_stride, step, height, width, *self.size, 0, 0, rows)  # type: ignore[arg-type]
        return np.stack(np.broadcast_arrays(*columns), 1).astype(np.int64)

    def settings(self, result: torch.Tensor) -> list[float]:
        scaling = np.ravel([self.rescale.scale, self.rescale.shift]).tolist() if self.rescale else [1.0] * 2 * BANDS
        return [int(self.resize.filters[0] == "bicubic"), result.element_size(), *scaling]

    def fill(self, result: torch.Tensor, table: np.ndarray) -> None:
        """On CuPy's current stream. It is finished on return."""
        cupy, grid = array_module("gpu"), (-(-self.size[0] * self.size[1] // THREADS), len(table))
        arguments: Sequence[object] = (cupy.asarray(table), *self.settings(result), np.uintp(result.data_ptr()))
        KERNELS.launch("resample_rgb8", grid, (THREADS,), *arguments)
        cupy.cuda.get_current_stream().synchronize()
