"""ColorJitter, and the scaling that ToTensor and Normalize come to."""

from dataclasses import dataclass

import numpy as np
import torch
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType

from unspool.loading.transforms.operations import (
    LUMA,
    DaliOperation,
    Draw,
    Feed,
    Interval,
    Parameters,
    TensorOperation,
    beside,
    between,
)


@dataclass
class ColorJitter(DaliOperation):
    """torchvision's formulas. DALI's color_twist pivots contrast on mid-gray and turns hue in YIQ, so it differs."""

    blends: dict[str, Interval]  # any of brightness, contrast and saturation
    hue: Interval | None

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        random, count = draw(7), len(self.blends)
        parameters = {} if self.hue is None else {"hue": between(self.hue, random[:, 6])}
        # Each blend is a weighted sum of the pixel, its gray value and the image's mean gray value.
        weights = np.zeros((len(sizes), count, 3))
        for index, (kind, interval) in enumerate(self.blends.items()):
            factor = between(interval, random[:, index])
            rest = 1 - factor
            weights[:, index] = np.stack([factor, rest * (kind == "saturation"), rest * (kind == "contrast")], 1)
        for turn, order in enumerate(np.argsort(random[:, 3 : 3 + count]).T):
            pixel, gray, mean = weights[np.arange(len(sizes)), order].T
            parameters[f"matrix{turn}"] = pixel[:, None, None] * np.eye(3) + gray[:, None, None] * np.array(LUMA)
            parameters[f"mean{turn}"] = mean
        return {name: values.astype(np.float32) for name, values in parameters.items()}, sizes

    def idle(self, sizes: np.ndarray) -> Parameters:
        zeros = np.zeros(len(sizes))
        parameters = {} if self.hue is None else {"hue": zeros}
        for turn in range(len(self.blends)):
            parameters |= {f"matrix{turn}": np.tile(np.eye(3), (len(sizes), 1, 1)), f"mean{turn}": zeros}
        return parameters

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        for turn in range(len(self.blends)):
            mean = fn.reductions.mean(fn.coord_transform(images, M=LUMA, dtype=DALIDataType.FLOAT))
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
class Rescale(DaliOperation):
    """`pixel * scale + shift`, for each band."""

    scale: np.ndarray
    shift: np.ndarray
    half_precision: bool = False
    is_last: bool = False  # in which case it also gives C,H,W

    def apply(self, images: DataNode, feed: Feed, mirror: DataNode | int = 0) -> DataNode:
        return fn.crop_mirror_normalize(
            images,
            mirror=mirror,
            mean=(-self.shift / self.scale).tolist(),
            std=(1 / self.scale).tolist(),
            dtype=DALIDataType.FLOAT16 if self.half_precision else DALIDataType.FLOAT,
            output_layout="CHW" if self.is_last else "HWC",
        )


@dataclass
class TensorRescale(TensorOperation):
    """The same for images that have left DALI."""

    scale: np.ndarray
    shift: np.ndarray

    def apply(self, images: torch.Tensor, chosen: Parameters) -> torch.Tensor:
        scale, shift = beside(images, np.stack([self.scale, self.shift]))[:, :, None, None]
        return images.float().mul_(scale).add_(shift)
