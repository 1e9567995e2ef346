"""Real files for the benchmarks of the server."""

import io

import numpy as np
import skimage.data
import tifffile


def photograph(height: int, width: int, seed: int = 0) -> np.ndarray:
    """A real photograph, repeated to this size. Each seed gives another."""
    photo = (skimage.data.astronaut, skimage.data.coffee, skimage.data.chelsea)[seed % 3]()
    photo = np.roll(photo, (53 * seed, 37 * seed), (0, 1))
    return np.tile(photo, (-(-height // photo.shape[0]), -(-width // photo.shape[1]), 1))[:height, :width]


def deep_tiff(image: np.ndarray) -> bytes:
    """An 8-bit image as an uncompressed 16-bit TIFF."""
    file = io.BytesIO()
    tifffile.imwrite(file, image * np.uint16(257), photometric="rgb", rowsperstrip=16)
    return file.getvalue()
