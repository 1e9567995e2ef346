"""Crops, resizing and flips: the operations that masks and boxes follow."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode
from nvidia.dali.types import DALIDataType, DALIInterpType

from unspool.loading.transforms.operations import (
    DaliOperation,
    Draw,
    Feed,
    Interval,
    Parameters,
    TensorOperation,
    beside,
    between,
    rows_of,
)

Lines: TypeAlias = list[np.ndarray]  # the old row that each new one shows, then the same for columns; -1 is padding
DALI_FILTERS = {
    "bilinear": DALIInterpType.INTERP_LINEAR,
    "bicubic": DALIInterpType.INTERP_CUBIC,
    "lanczos": DALIInterpType.INTERP_LANCZOS3,
}


class Geometry(DaliOperation):
    """`size` and `chosen` are one sample's in these methods."""

    @abstractmethod
    def lines(self, size: np.ndarray, chosen: Parameters) -> Lines: ...

    @abstractmethod
    def move_boxes(self, boxes: np.ndarray, size: np.ndarray, chosen: Parameters) -> np.ndarray:
        """They are n,4: left, top, right, bottom."""

    def move_mask(self, mask: np.ndarray, chosen: Parameters) -> np.ndarray:
        """Its last two axes are H,W."""
        return _take(mask, self.lines(np.array(mask.shape[-2:]), chosen))


def _take(mask: np.ndarray, lines: Lines) -> np.ndarray:
    return mask.take(lines[0], -2).take(lines[1], -1)


@dataclass(frozen=True)
class Padding:
    """What a crop shows outside the image."""

    mode: str = "constant"  # or another of np.pad's
    fill: tuple[float, ...] = (0.0,)
    mask_fill: int = 0


@dataclass
class Crop(Geometry):
    padding: Padding

    @abstractmethod
    def boxes(self, sizes: np.ndarray, draw: Draw) -> np.ndarray:
        """N,4: top, left, height, width. A height or width below 1 says that the image is too small."""

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        boxes = self.boxes(sizes, draw).astype(np.int32)
        return {"start": boxes[:, :2], "shape": boxes[:, 2:]}, boxes[:, 2:].astype(np.int64)

    def idle(self, sizes: np.ndarray) -> Parameters:
        return {"start": np.zeros_like(sizes), "shape": sizes}

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        start, shape, fill = feed("start"), feed("shape"), list(self.padding.fill)
        return fn.slice(images, start=start, shape=shape, axes=(0, 1), out_of_bounds_policy="pad", fill_values=fill)

    def lines(self, size: np.ndarray, chosen: Parameters) -> Lines:
        options: dict[str, Any] = {"constant_values": -1} if self.padding.mode == "constant" else {}
        lines = []
        for side, start, length in zip(size.tolist(), chosen["start"].tolist(), chosen["shape"].tolist(), strict=True):
            before, after = max(-start, 0), max(start + length - side, 0)
            padded = np.pad(np.arange(side), (before, after), cast(Any, self.padding.mode), **options)
            lines.append(padded[start + before :][:length])
        return lines

    def move_mask(self, mask: np.ndarray, chosen: Parameters) -> np.ndarray:
        rows, columns = lines = self.lines(np.array(mask.shape[-2:]), chosen)
        moved = _take(mask, lines)
        if rows.min() < 0 or columns.min() < 0:
            moved = moved.astype(np.promote_types(moved.dtype, np.min_scalar_type(self.padding.mask_fill)))
            moved[..., rows < 0, :] = moved[..., columns < 0] = self.padding.mask_fill
        return moved

    def move_boxes(self, boxes: np.ndarray, size: np.ndarray, chosen: Parameters) -> np.ndarray:
        return np.clip(boxes - _for_boxes(chosen["start"]), 0, _for_boxes(chosen["shape"]))


def _for_boxes(vertical_and_horizontal: np.ndarray) -> np.ndarray:
    return np.tile(vertical_and_horizontal[::-1], 2).astype(np.float32)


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
        start = np.floor(draw(2) * (abs(spare) + 1)) + np.minimum(spare, 0) - self.pad_before
        return np.hstack([start, np.where((spare >= 0) | self.pad_if_needed, self.size, 0)])


@dataclass
class RandomArea(Crop):
    """The first half of RandomResizedCrop: the first of ten tries that fits, or else the middle of the image."""

    scale: Interval
    ratio: Interval

    def boxes(self, sizes: np.ndarray, draw: Draw) -> np.ndarray:
        tries = 10
        random = draw(2 * tries + 2)
        area = sizes.prod(1, keepdims=True) * between(self.scale, random[:, :tries])
        aspect = np.exp(between(np.log(self.ratio), random[:, tries : 2 * tries]))
        shapes = np.rint(np.stack([np.sqrt(area / aspect), np.sqrt(area * aspect)], 2))
        fits = ((shapes > 0) & (shapes <= sizes[:, None])).all(2)
        found = fits.any(1, keepdims=True)
        largest = np.rint(np.stack([sizes[:, 1] / min(self.ratio), sizes[:, 0] * max(self.ratio)], 1))
        shape = np.where(found, shapes[np.arange(len(sizes)), fits.argmax(1)], np.clip(largest, 1, sizes))
        start = np.where(found, np.floor(random[:, -2:] * (sizes - shape + 1)), (sizes - shape) // 2)
        return np.hstack([start, shape])


@dataclass
class Border(Crop):
    """Adds a border, or with negative widths trims one."""

    before: tuple[int, int]
    after: tuple[int, int]

    def boxes(self, sizes: np.ndarray, draw: Draw) -> np.ndarray:
        return np.hstack([np.zeros_like(sizes) - self.before, sizes + self.before + self.after])


@dataclass
class Resize(Geometry):
    filters: tuple[str, ...]  # each sample gets one. DALI's, or a rule for the nearest pixel
    antialias: bool

    @abstractmethod
    def targets(self, sizes: np.ndarray, random: np.ndarray) -> np.ndarray:
        """The new sizes. `random` is N,4."""

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        random = draw(5)
        targets = np.maximum(self.targets(sizes, random[:, 1:]), 1).astype(np.int64)
        chosen = {"shape": targets.astype(np.float32)}
        if len(self.filters) > 1:
            codes = np.array([DALI_FILTERS[name].value for name in self.filters], np.int32)
            chosen["filter"] = codes[(random[:, :1] * len(codes)).astype(int)]
        return chosen, targets

    def idle(self, sizes: np.ndarray) -> Parameters:
        return {"shape": sizes}

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        kind: Any = DALI_FILTERS[self.filters[0]]
        if len(self.filters) > 1:
            kind = fn.reinterpret(feed("filter"), dtype=DALIDataType.INTERP_TYPE)
        return cast(DataNode, fn.resize(images, size=feed("shape"), interp_type=kind, antialias=self.antialias))

    def lines(self, size: np.ndarray, chosen: Parameters) -> Lines:
        return _nearest_lines(size, chosen["shape"], self.filters[0])

    def move_mask(self, mask: np.ndarray, chosen: Parameters) -> np.ndarray:
        rule = "nearest-exact" if self.filters[0].endswith("nearest-exact") else "nearest"
        return _take(mask, _nearest_lines(np.array(mask.shape[-2:]), chosen["shape"], rule))

    def move_boxes(self, boxes: np.ndarray, size: np.ndarray, chosen: Parameters) -> np.ndarray:
        return boxes * _for_boxes(chosen["shape"] / size)


def _nearest_lines(size: np.ndarray, target: np.ndarray, rule: str) -> Lines:
    """With each library's own arithmetic, since a rounding error picks another pixel."""
    lines = []
    for old, new in zip(size.tolist(), target.astype(int).tolist(), strict=True):
        if rule.startswith("pillow"):
            places = np.cumsum([old / new / 2] + [old / new] * (new - 1))
        else:
            centres = np.arange(new, dtype=np.float32) + np.float32(0.5 if rule == "nearest-exact" else 0)
            places = centres * (np.float32(old) / np.float32(new))
        lines.append(np.minimum(places.astype(np.int64), old - 1))
    return lines


@dataclass
class ResizeTo(Resize):
    size: tuple[int, int] | int | None  # exact, or of the shorter side
    max_size: int | None = None

    def targets(self, sizes: np.ndarray, random: np.ndarray) -> np.ndarray:
        if isinstance(self.size, tuple):
            return np.broadcast_to(self.size, sizes.shape)
        target = sizes if self.size is None else self.size * sizes // sizes.min(1, keepdims=True)
        if not self.max_size:
            return target
        longer = target.max(1, keepdims=True)
        return np.where((longer > self.max_size) | (self.size is None), self.max_size * target // longer, target)


@dataclass
class ResizeKeepingRatio(Resize):
    """timm's: `longest` runs from covering `size` at 0 to fitting inside it at 1."""

    size: tuple[int, int]
    longest: float
    zoom: tuple[float, Interval]  # probability and range
    zooms_area: bool
    aspect: tuple[float, Interval]

    def targets(self, sizes: np.ndarray, random: np.ndarray) -> np.ndarray:
        ratios = sizes / self.size
        ratio = ratios.max(1) * self.longest + ratios.min(1) * (1 - self.longest)
        zoom = np.where(random[:, 0] < self.zoom[0], between(self.zoom[1], random[:, 1]), 1)
        zoom = zoom**-0.5 if self.zooms_area else zoom
        aspect = np.where(random[:, 2] < self.aspect[0], np.exp(between(np.log(self.aspect[1]), random[:, 3]) / 2), 1)
        return np.rint(sizes * np.stack([zoom / aspect, zoom * aspect], 1) / ratio[:, None])


@dataclass
class Flip(Geometry):
    horizontal: bool
    probability: float

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        return {"flip": (draw(1)[:, 0] < self.probability).astype(np.int32)}, sizes

    def idle(self, sizes: np.ndarray) -> Parameters:
        return {"flip": np.zeros(len(sizes))}

    def apply(self, images: DataNode, feed: Feed) -> DataNode:
        flip = feed("flip")
        return fn.flip(images, horizontal=flip) if self.horizontal else fn.flip(images, horizontal=0, vertical=flip)

    def lines(self, size: np.ndarray, chosen: Parameters) -> Lines:
        return [
            np.arange(side)[:: -1 if chosen["flip"] and axis == self.horizontal else 1]
            for axis, side in enumerate(size)
        ]

    def move_boxes(self, boxes: np.ndarray, size: np.ndarray, chosen: Parameters) -> np.ndarray:
        moved, edges = boxes.copy(), [0, 2] if self.horizontal else [1, 3]
        if chosen["flip"]:
            moved[:, edges] = size[int(self.horizontal)] - boxes[:, edges[::-1]]
        return moved


@dataclass
class Gather(TensorOperation):
    """Carries out by indexing what DALI would do differently: nearest resizing, and padding that is not constant."""

    geometry: Geometry

    def choose(self, sizes: np.ndarray, draw: Draw) -> tuple[Parameters, np.ndarray]:
        return self.geometry.choose(sizes, draw)

    def idle(self, sizes: np.ndarray) -> Parameters:
        return self.geometry.idle(sizes)

    def apply(self, images: torch.Tensor, chosen: Parameters) -> torch.Tensor:
        size = np.array(images.shape[2:])
        lines = [self.geometry.lines(size, rows_of(chosen, row)) for row in range(len(images))]
        rows, columns = (beside(images, np.stack(axis)) for axis in zip(*lines, strict=True))
        values = images.view(torch.int16) if images.dtype == torch.uint16 else images  # which PyTorch cannot index
        values = values.gather(2, rows[:, None, :, None].expand(-1, images.shape[1], -1, images.shape[3]))
        return values.gather(3, columns[:, None, None, :].expand(*values.shape[:3], -1)).view(images.dtype)
