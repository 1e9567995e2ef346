"""Images and files that several benchmarks use."""

import io
from typing import Any

import numpy as np
import skimage.data
import tifffile
from PIL import Image


def photograph(height: int, width: int, seed: int = 0) -> np.ndarray:
    """A real photograph, repeated to this size. Each seed gives another."""
    photo = (skimage.data.astronaut, skimage.data.coffee, skimage.data.chelsea)[seed % 3]()
    photo = np.roll(photo, (53 * seed, 37 * seed), (0, 1))
    return np.tile(photo, (-(-height // photo.shape[0]), -(-width // photo.shape[1]), 1))[:height, :width]


def deep_tiff(image: np.ndarray) -> bytes:
    """An 8-bit image as an uncompressed 16-bit TIFF."""
    return tiff(image * np.uint16(257), rowsperstrip=16)


def picture(height: int = 70, width: int = 100, bands: int = 3, dtype: Any = np.uint16, seed: int = 0) -> np.ndarray:
    """Smooth waves that differ for each seed and band, with every bit of the type in use."""
    rng = np.random.default_rng(seed)
    down, across = rng.uniform(0.02, 0.1, (2, bands)).astype(np.float32)
    rows, columns = (np.arange(size, dtype=np.float32)[:, None] for size in (height, width))
    waves = 0.5 + 0.45 * np.sin(rows * down + seed)[:, None] * np.cos(columns * across)[None]
    return (waves * np.iinfo(dtype).max).astype(dtype)


def tiff(image: np.ndarray, **options: Any) -> bytes:
    file = io.BytesIO()
    defaults = {"photometric": "rgb" if image.shape[2] == 3 else "minisblack", "planarconfig": "contig"}
    if options.get("planarconfig") == "separate":
        image = image.transpose(2, 0, 1)
    elif image.shape[2] == 1:
        image, defaults = image[..., 0], {}
    tifffile.imwrite(file, image, **defaults | options)
    return file.getvalue()


def pillow_file(image: np.ndarray, format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image).save(file, format)
    return file.getvalue()
