"""Image transforms, each split into random choices made on the host and DALI operators that carry them out.

DALI's own torchvision layer draws its random numbers inside the pipeline. Here they depend only on a sample's
position in the epoch, which is what makes resuming exact, and crops are known in time to decode nothing else.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, cast

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType

Draw: TypeAlias = Callable[[int], np.ndarray]  # k -> N,k numbers in [0, 1)
Parameters: TypeAlias = dict[str, np.ndarray]  # each has a row for each sample
Feed: TypeAlias = Callable[[str], DataNode]
Interval: TypeAlias = tuple[float, float]
_LUMA = [0.299, 0.587, 0.114]


class TooSmallError(Exception):
    """Its argument is the sample's place in the batch."""


class Operation(ABC):
    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        """From each image's height and width, give this operation's parameters and the sizes after it."""
        return {}, sizes

    @abstractmethod
    def apply(self, images: DataNode, feed: Feed) -> DataNode: ...


@dataclass
class Crop(Operation):
    """Whatever lies outside the image takes the fill colour."""

    fill: tuple[float, ...]

    @abstractmethod
    def boxes(self, sizes: np.ndarray, draw: Draw) -> np.ndarray:
        """N,4: top, left, height, width."""

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        boxes = self.boxes(sizes, draw).astype(np.int32)
        return {"start": boxes[:, :2], "shape": boxes[:, 2:]}, boxes[:, 2:].astype(np.int64)

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        start, shape = feed("start"), feed("shape")
        return fn.slice(
            images, start=start, shape=shape, axes=(0, 1), out_of_bounds_policy="pad", fill_values=list(self.fill)
        )


@dataclass
class CenterCrop(Crop):
    size: tuple[int, int]

    def boxes(self, sizes: np.ndarray, draw: Draw) -> np.ndarray:
        spare = sizes - self.size
        start = np.where(spare < 0, -(-spare // 2), np.rint(spare / 2))
        return np.hstack([start, np.broadcast_to(self.size, sizes.shape)])


@dataclass
class RandomCrop(Crop):
    size: tuple[int, int]
    pad_before: tuple[int, int]
    pad_after: tuple[int, int]
    pad_if_needed: bool

    def boxes(self, sizes: np.ndarray, draw: Draw) -> np.ndarray:
        spare = sizes + self.pad_before + self.pad_after - self.size
        if not self.pad_if_needed and spare.min() < 0:
            raise TooSmallError(int(spare.min(1).argmin()))
        start = np.floor(draw(2) * (abs(spare) + 1)) + np.minimum(spare, 0) - self.pad_before
        return np.hstack([start, np.broadcast_to(self.size, sizes.shape)])


@dataclass
class RandomArea(Crop):
    """The first half of RandomResizedCrop: the first of ten tries that fits, or else the middle of the image."""

    scale: Interval
    ratio: Interval

    def boxes(self, sizes: np.ndarray, draw: Draw) -> np.ndarray:
        tries = 10
        random = draw(2 * tries + 2)
        area = sizes.prod(1, keepdims=True) * _between(self.scale, random[:, :tries])
        aspect = np.exp(_between(np.log(self.ratio), random[:, tries : 2 * tries]))
        shapes = np.rint(np.stack([np.sqrt(area / aspect), np.sqrt(area * aspect)], 2))
        fits = ((shapes > 0) & (shapes <= sizes[:, None])).all(2)
        found = fits.any(1, keepdims=True)
        largest = np.rint(np.stack([sizes[:, 1] / min(self.ratio), sizes[:, 0] * max(self.ratio)], 1))
        shape = np.where(found, shapes[np.arange(len(sizes)), fits.argmax(1)], np.clip(largest, 1, sizes))
        start = np.where(found, np.floor(random[:, -2:] * (sizes - shape + 1)), (sizes - shape) // 2)
        return np.hstack([start, shape])


@dataclass
class Resize(Operation):
    size: tuple[int, int] | int | None  # exact, or of the shorter side
    max_size: int | None
    interpolation: str  # the name of a DALIInterpType
    antialias: bool

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        if isinstance(self.size, tuple):
            target = np.broadcast_to(self.size, sizes.shape)
        else:
            target = sizes if self.size is None else self.size * sizes // sizes.min(1, keepdims=True)
            if self.max_size:
                longer = target.max(1, keepdims=True)
                capped = np.maximum(self.max_size * target // longer, 1)
                target = np.where((longer > self.max_size) | (self.size is None), capped, target)
        return {"size": target.astype(np.float32)}, target

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        interpolation = getattr(types, self.interpolation)
        return cast(DataNode, fn.resize(images, size=feed("size"), interp_type=interpolation, antialias=self.antialias))


@dataclass
class Flip(Operation):
    horizontal: bool
    probability: float

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        return {"flip": (draw(1)[:, 0] < self.probability).astype(np.int32)}, sizes

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        flip = feed("flip")
        return fn.flip(images, horizontal=flip) if self.horizontal else fn.flip(images, horizontal=0, vertical=flip)


@dataclass
class ColorJitter(Operation):
    """torchvision's formulas. DALI's color_twist pivots contrast on mid-gray and turns hue in YIQ, so it differs."""

    blends: dict[str, Interval]  # any of brightness, contrast and saturation
    hue: Interval | None

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        random, count = draw(7), len(self.blends)
        parameters = {} if self.hue is None else {"hue": _between(self.hue, random[:, 6])}
        # Each blend is a weighted sum of the pixel, its gray value and the image's mean gray value.
        weights = np.zeros((len(sizes), count, 3))
        for index, (kind, interval) in enumerate(self.blends.items()):
            factor = _between(interval, random[:, index])
            rest = 1 - factor
            weights[:, index] = np.stack([factor, rest * (kind == "saturation"), rest * (kind == "contrast")], 1)
        for turn, order in enumerate(np.argsort(random[:, 3 : 3 + count]).T):
            pixel, gray, mean = weights[np.arange(len(sizes)), order].T
            parameters[f"matrix{turn}"] = pixel[:, None, None] * np.eye(3) + gray[:, None, None] * np.array(_LUMA)
            parameters[f"mean{turn}"] = mean
        return {name: values.astype(np.float32) for name, values in parameters.items()}, sizes

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        for turn in range(len(self.blends)):
            mean = fn.reductions.mean(fn.coord_transform(images, M=_LUMA, dtype=DALIDataType.FLOAT))
            mixed = fn.coord_transform(images, M=feed(f"matrix{turn}"), dtype=DALIDataType.FLOAT)
            images = math.clamp(mixed + mean * feed(f"mean{turn}"), 0.0, 255.0)
        if self.hue is not None:
            images = _turn_hue(fn.cast(images, dtype=DALIDataType.FLOAT), feed("hue"))
        return fn.reshape(fn.cast(images, dtype=DALIDataType.UINT8), layout="HWC")


def _turn_hue(images: DataNode, turns: DataNode) -> DataNode:
    red, green, blue = (images[:, :, band : band + 1] for band in range(3))
    high = math.max(math.max(red, green), blue)
    low = math.min(math.min(red, green), blue)
    chroma = high - low
    # Sixths of a turn from red, on the side of green or the side of blue.
    away = (high - red + green + blue - 2.0 * low) / math.max(chroma, 1e-6)
    hue = away * (1.0 - 2.0 * (green < blue)) + 6.0 * turns
    offset = hue - types.Constant(np.array([0, 2, 4], np.float32), device=images.device)
    distance = math.abs(offset - 6.0 * math.floor(offset / 6.0 + 0.5))
    return high - chroma * math.clamp(distance - 1.0, 0.0, 1.0)


@dataclass
class Rescale(Operation):
    """`pixel * scale + shift`, for each band."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    dtype: str = "FLOAT"  # the name of a DALIDataType
    layout: str = "HWC"

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        return fn.crop_mirror_normalize(
            images,
            mean=[-shift / scale for scale, shift in zip(self.scale, self.shift, strict=True)],
            std=[1 / scale for scale in self.scale],
            dtype=getattr(types, self.dtype),
            output_layout=self.layout,
        )


def _between(interval: Interval | np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return interval[0] + (interval[1] - interval[0]) * fractions
