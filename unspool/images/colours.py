"""The one conversion from an image's bands to RGB, and the notice of what it loses.

Everything here takes NumPy or CuPy arrays, and leaves the result on the same device.
"""

import sys
import warnings
from collections.abc import Iterable
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from unspool.common.band_meaning import BandMeaning
from unspool.common.devices import Array
from unspool.common.errors import InputError

PIXELS_AT_A_TIME = {"numpy": 2**16, "cupy": 2**21}  # are held as floats
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # BT.601, as in Pillow and torchvision
_D50_WHITE = (0.96422, 1.0, 0.82521)
_SRGB_FROM_D50_XYZ = (
    (3.1338561, -1.6168667, -0.4906146),
    (-0.9787684, 1.9161415, 0.0334540),
    (0.0719453, -0.2289914, 1.4052427),
)


def to_rgb8(pixels: Array, meaning: BandMeaning | None = None) -> Array:
    """Return H,W,3 uint8 for H,W or H,W,C pixels. `rgb8_losses` says what that loses.

    Alpha is laid over white, and CMYK and Lab are converted. Plain data gives its first three bands, or its first as
    gray if it has fewer. Without a meaning, `BandMeaning.assumed` applies.
    """
    if pixels.dtype not in (np.uint8, np.uint16, np.int16) or pixels.ndim not in (2, 3):
        raise InputError(
            f"The image is {pixels.dtype} with shape {pixels.shape}; give H,W or H,W,C uint8, uint16 or int16."
        )
    pixels = pixels if pixels.ndim == 3 else pixels[..., None]
    meaning = meaning or BandMeaning.assumed(pixels.shape[2], pixels.dtype)
    if pixels.dtype == np.uint8 and not needs_blending(meaning):
        colours = pixels[..., : shown_bands(meaning, pixels.shape[2])]
    else:
        colours = shown_colours(pixels, meaning, np.uint8, 1 / np.iinfo(pixels.dtype).max)
    return _module(pixels).ascontiguousarray(colours) if colours.shape[2] == 3 else colours.repeat(3, axis=2)


def rgb8_losses(meaning: BandMeaning, bands: int, dtype: DTypeLike) -> list[str]:
    """What `to_rgb8` loses of such an image, each as a clause that is the same for all such images."""
    losses = colour_losses(meaning, bands)
    if np.dtype(dtype).itemsize > 1:
        losses.append("16-bit samples become 8-bit" + ", and negative ones 0" * (np.dtype(dtype).kind == "i"))
    return losses


def colour_losses(meaning: BandMeaning, bands: int) -> list[str]:
    """What showing such an image as gray or RGB loses of its bands."""
    losses = []
    kept = meaning.colour_bands or shown_bands(meaning, bands)
    if bands > kept + (meaning.alpha is not None):
        losses.append(f"bands after the first{f' {kept}' * (kept > 1)} are dropped")
    if meaning.alpha is not None:
        losses.append("alpha is laid over white and dropped")
    if meaning.colour in ("cmyk", "lab"):
        losses.append(f"{BandMeaning(meaning.colour)} becomes RGB")
    return losses


class LossNotice:
    """Warns once of each kind of loss. `remedy` is a sentence that names the option which avoids it."""

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy
        self._told: set[str] = set()

    def tell(self, losses: Iterable[str], name: str) -> None:
        if new := [loss for loss in losses if loss not in self._told]:
            self._told.update(new)
            warnings.warn(f"In {name} and any image like it, {'; '.join(new)}. {self._remedy}", stacklevel=2)

    def to_rgb8(self, pixels: Array, meaning: BandMeaning | None, name: str) -> Array:
        colours = to_rgb8(pixels, meaning)
        bands = pixels.shape[2] if pixels.ndim == 3 else 1
        self.tell(rgb8_losses(meaning or BandMeaning.assumed(bands, pixels.dtype), bands, pixels.dtype), name)
        return colours


def shown_bands(meaning: BandMeaning, bands: int) -> int:
    """3 if the image is shown in colour, and 1 if in gray."""
    if meaning.colour == "data":
        return 3 if (bands if meaning.alpha is None else meaning.alpha) >= 3 else 1
    return 1 if meaning.colour == "gray" else 3


def needs_blending(meaning: BandMeaning) -> bool:
    """Whether the shown colours are anything but the leading bands."""
    return meaning.alpha is not None or meaning.colour in ("cmyk", "lab")


def shown_colours(
    pixels: Array, meaning: BandMeaning, dtype: DTypeLike, gain: Array, offset: Array = 0.0, *, gray: bool = False
) -> Array:
    """H,W,C pixels as opaque gray or RGB, with white at the top of an unsigned `dtype`, or at 1.0.

    `sample * gain + offset` must bring each band to 0..1. With `gray`, RGB becomes its luma.
    """
    xp, (height, width, bands) = _module(pixels), pixels.shape
    result = xp.empty((height, width, 1 if gray else shown_bands(meaning, bands)), dtype)
    rows = max(1, PIXELS_AT_A_TIME[xp.__name__] // max(width, 1))
    for top in range(0, height, rows):
        values = pixels[top : top + rows].astype(np.float32)
        values *= gain
        values += offset
        colours = _opaque_colours(values, meaning)
        if gray and colours.shape[2] == 3:
            colours = _weighted(colours, LUMA_WEIGHTS)[..., None]
        if result.dtype.kind == "u":
            colours = xp.rint(colours.clip(0, 1) * np.iinfo(result.dtype).max)
        result[top : top + rows] = colours
    return result


def _opaque_colours(values: Array, meaning: BandMeaning) -> Array:
    colours = values[..., : meaning.colour_bands or shown_bands(meaning, values.shape[2])]
    alpha = None if meaning.alpha is None else values[..., meaning.alpha, None].clip(0, 1)
    if alpha is not None and meaning.premultiplied:
        colours = (colours / alpha.clip(1e-6, 1)).clip(0, 1)
    if meaning.colour == "cmyk":
        colours = (1 - colours[..., :3]) * (1 - colours[..., 3:])
    elif meaning.colour == "lab":
        colours = _rgb_from_lab(colours)
    return colours if alpha is None else 1 - (1 - colours) * alpha


def _rgb_from_lab(lab: Array) -> Array:
    xp = _module(lab)
    middle = (lab[..., 0] * 100 + 16) / 116
    roots = xp.stack([middle + (lab[..., 1] * 255 - 128) / 500, middle, middle - (lab[..., 2] * 255 - 128) / 200], -1)
    xyz = xp.where(roots > 6 / 29, roots**3, (roots - 4 / 29) * (3 * (6 / 29) ** 2))
    light = xp.stack([_weighted(xyz, np.multiply(row, _D50_WHITE)) for row in _SRGB_FROM_D50_XYZ], -1).clip(0, 1)
    return xp.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)


def _weighted(values: Array, weights: Iterable[float]) -> Array:
    """A matrix product would load cuBLAS, which takes far more GPU memory than this work."""
    return sum(values[..., band] * float(weight) for band, weight in enumerate(weights))


def _module(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]
