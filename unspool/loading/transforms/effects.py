"""The effects that automatic augmentations choose from, with Pillow's arithmetic.

Each takes N,3,H,W uint8 images and a value for each, and gives uint8 images.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from unspool.loading.transforms.operations import LUMA, beside

WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")


def _each(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return beside(images, values).view(-1, 1, 1, 1)


def _gray(images: torch.Tensor) -> torch.Tensor:
    return (images * beside(images, np.array(LUMA)).view(3, 1, 1)).sum(1, keepdim=True).round_()


def _mean_gray(images: torch.Tensor) -> torch.Tensor:
    return _gray(images).mean((1, 2, 3), keepdim=True).round_()


def _smooth(images: torch.Tensor) -> torch.Tensor:
    smooth = images.float()
    if min(images.shape[2:]) > 2:
        inner = smooth[:, :, 1:-1, 1:-1]
        inner.copy_(((9 * functional.avg_pool2d(smooth, 3, 1) + 4 * inner) / 13).round_())
    return smooth


def _blend(
    plain: Callable[[torch.Tensor], torch.Tensor | float], images: torch.Tensor, factors: np.ndarray
) -> torch.Tensor:
    base = plain(images)
    return ((images.float() - base) * _each(images, factors) + base).clamp_(0, 255).byte()


def _posterize(images: torch.Tensor, bits: np.ndarray) -> torch.Tensor:
    return images & _each(images, (256 - 2 ** (8 - np.clip(bits, 0, 8).astype(int))).astype(np.uint8))


def _solarize(images: torch.Tensor, thresholds: np.ndarray) -> torch.Tensor:
    return torch.where(images >= _each(images, thresholds), 255 - images, images)


def _solarize_add(images: torch.Tensor, amounts: np.ndarray) -> torch.Tensor:
    return torch.where(images < 128, images + _each(images, amounts.astype(np.uint8)), images)


def _auto_contrast(images: torch.Tensor, _: np.ndarray) -> torch.Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    stretched = (images - low).int() * 255 // (high - low).clamp(min=1)
    return torch.where(high > low, stretched.byte(), images)


def _equalize(images: torch.Tensor, _: np.ndarray) -> torch.Tensor:
    levels = images.reshape(-1, images.shape[2] * images.shape[3]).long()
    counts = torch.zeros(len(levels), 256, dtype=torch.int32, device=images.device)
    counts.scatter_add_(1, levels, counts.new_ones(1, 1).expand_as(levels))
    per_level = (levels.shape[1] - counts.gather(1, levels.amax(1, keepdim=True))) // 255
    table = ((counts.cumsum(1) - counts + per_level // 2) // per_level.clamp(min=1)).clamp_(max=255)
    table = torch.where(per_level > 0, table, torch.arange(256, device=images.device))
    return table.byte().gather(1, levels).view(images.shape)


def blur(images: torch.Tensor, sigmas: np.ndarray, kernel_size: tuple[int, int], padding: str) -> torch.Tensor:
    """For any type and bands. The kernel's size is its width and height."""
    count, bands, height, width = images.shape
    planes = images.reshape(1, count * bands, height, width).float()
    planes = functional.pad(planes, [kernel_size[0] // 2] * 2 + [kernel_size[1] // 2] * 2, padding)
    for side, shape in zip(kernel_size, ((1, -1), (-1, 1)), strict=True):
        weights = np.exp(-0.5 * ((np.arange(side) - side // 2) / sigmas[:, None]) ** 2)
        weights = np.repeat(weights / weights.sum(1, keepdims=True), bands, 0).reshape(count * bands, 1, *shape)
        planes = functional.conv2d(planes, beside(images, weights), groups=count * bands)
    return (planes if images.is_floating_point() else planes.round_()).to(images.dtype).reshape(images.shape)


def warp(images: torch.Tensor, kinds: np.ndarray, values: np.ndarray, mode: str, fill: np.ndarray) -> torch.Tensor:
    """`kinds` are places in WARPS. Shears are slopes, translations pixels and rotations degrees, signed as in timm."""
    height, width = images.shape[2:]
    matrices = np.tile(np.eye(2, 3), (len(images), 1, 1))  # from a new pixel's centre, x then y, to where it was
    for kind, place in enumerate([(0, 1), (1, 0), (0, 2), (1, 2)]):
        matrices[(kinds == kind, *place)] = values[kinds == kind]
    turned = kinds == WARPS.index("Rotate")
    cos, sin, centre = (
        np.cos(np.radians(values[turned])),
        np.sin(np.radians(values[turned])),
        np.array([width, height]) / 2,
    )
    matrices[turned, :, :2] = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)
    matrices[turned, :, 2] = centre - matrices[turned, :, :2] @ centre
    matrices[:, :, 2] += 1e-4  # a place on the edge between two pixels belongs to the second
    matrices /= centre[:, None]
    matrices[:, :, 2] -= 1
    across, down, offset = beside(images, matrices)[:, None, None].unbind(-1)
    x, y = (torch.arange(side, device=images.device) + 0.5 for side in (width, height))
    grid = across * x[:, None] + (down * y[:, None, None] + offset)
    moved = functional.grid_sample(images.float(), grid, mode, "border", align_corners=False).clamp_(0, 255).round_()
    return torch.where((grid.abs() <= 1).all(-1)[:, None], moved.byte(), beside(images, fill).view(3, 1, 1))


EFFECTS: dict[str, Callable[[torch.Tensor, np.ndarray], torch.Tensor]] = {
    "Brightness": partial(_blend, lambda images: 0.0),
    "Color": partial(_blend, _gray),
    "Contrast": partial(_blend, _mean_gray),
    "Sharpness": partial(_blend, _smooth),
    "Posterize": _posterize,
    "Solarize": _solarize,
    "SolarizeAdd": _solarize_add,
    "Invert": lambda images, _: 255 - images,
    "AutoContrast": _auto_contrast,
    "Equalize": _equalize,
    "GaussianBlur": partial(blur, kernel_size=(13, 13), padding="replicate"),
}
