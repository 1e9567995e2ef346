"""How an image's bands become the three-channel planes that the networks take."""

import numpy as np

from unspool.codec.format.bitstream import LATENT_PIXELS
from unspool.common.devices import Array, to_host


def band_groups(bands: int) -> list[range]:
    """RGB is coded together. Other bands may have nothing in common, so each is coded alone, as gray."""
    together = [range(3)] if bands in (3, 4) else []
    return together + [range(band, band + 1) for band in range(3 * len(together), bands)]


def value_ranges(image: Array) -> np.ndarray:
    """Each band's (low, high). 16-bit data rarely fills its type, so its real range is mapped onto the codec's."""
    bands = image.shape[2]
    if image.dtype == np.uint8:
        return np.array([(0, 255)] * bands)
    # One axis at a time, because reducing both at once to a few values is slow on both devices.
    return np.stack([to_host(image.min(0).min(0)), to_host(image.max(0).max(0))], 1).astype(int)


def unit_plane(image: np.ndarray, bands: range, ranges: np.ndarray) -> np.ndarray:
    """One band group as float32 H,W,3 in -0.5..0.5."""
    plane = np.empty((*image.shape[:2], 3), np.float32)
    for channel in range(3):
        band = bands[channel % len(bands)]
        low, high = ranges[band].tolist()
        plane[..., channel] = image[..., band] * np.float32(1 / max(high - low, 1))
        plane[..., channel] -= low / max(high - low, 1) + 0.5
    return plane


def edge_padded(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(array, [*((0, -side % multiple) for side in array.shape[:2]), (0, 0)], "edge")


def plane_blocks(image: np.ndarray, bands: range, ranges: np.ndarray) -> np.ndarray:
    """`unit_plane` in whole latents, with each 8x8 square folded into 192 channels."""
    plane = unit_plane(edge_padded(image, LATENT_PIXELS), bands, ranges)
    squares = plane.reshape(plane.shape[0] // 8, 8, -1, 24).transpose(0, 2, 1, 3)
    return squares.reshape(*squares.shape[:2], -1)
