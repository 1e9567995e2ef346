"""`--max-side`."""

import numpy as np
from PIL import Image

from unspool.images import Picture


def shrunk_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(size) <= max_side:
        return size
    height, width = (max(1, round(side * max_side / max(size))) for side in size)
    return height, width


def shrink(picture: Picture, size: tuple[int, int]) -> Picture:
    # Blending would turn nodata into measurements.
    method = Image.Resampling.LANCZOS if picture.nodata is None else Image.Resampling.NEAREST
    dtype, held = picture.pixels.dtype, np.iinfo(picture.pixels.dtype)
    bands = [
        np.array(Image.fromarray(band if dtype == np.uint8 else band.astype(np.float32)).resize(size[::-1], method))
        for band in np.moveaxis(picture.pixels, 2, 0)
    ]
    pixels = np.dstack(bands) if dtype == np.uint8 else np.rint(np.dstack(bands)).clip(held.min, held.max).astype(dtype)
    dropped = (*picture.dropped, *["its tags, which describe the full size"] * bool(picture.tags))
    return Picture(pixels, picture.meaning, picture.nodata, dropped=dropped)
