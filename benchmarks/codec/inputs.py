"""Distinct images for the codec's benchmarks, cut from a few real photographs."""

import argparse
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from unspool.images import read_image

KODAK = Path(os.environ.get("UNSPOOL_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "kodak"


def add_photos_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=Path, help="folder of RGB photographs; default: Kodak, or scikit-image's")


def photographs(folder: Path | None) -> tuple[str, list[np.ndarray]]:
    folder = folder or (KODAK if KODAK.is_dir() else None)
    if folder:
        return folder.name, [read_image(path) for path in sorted(folder.iterdir())]
    import skimage.data

    return "scikit-image", [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]


def distinct(photos: Sequence[np.ndarray], sizes: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    """An image of each size: the photographs in turn, mirrored at their edges and shifted further each round."""

    def make(number: int) -> np.ndarray:
        (height, width), photo, shift = sizes[number], photos[number % len(photos)], number // len(photos)
        photo = np.rot90(photo) if (photo.shape[0] > photo.shape[1]) != (height > width) else photo
        missing = [(shift, max(0, want - have)) for want, have in zip((height, width), photo.shape, strict=False)]
        return np.ascontiguousarray(
            np.pad(np.ascontiguousarray(photo), [*missing, (0, 0)], "symmetric")[:height, :width]
        )

    with ThreadPoolExecutor() as pool:
        return list(pool.map(make, range(len(sizes))))


def megapixels(images: Sequence[np.ndarray]) -> float:
    return sum(image.shape[0] * image.shape[1] for image in images) / 1e6
