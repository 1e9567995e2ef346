"""ImageNet-sized pictures for the loading benchmarks."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from unspool.common.cores import core_count
from unspool.images import read_picture, to_rgb8
from unspool.loading.data.samples import has_image_extension

SIZES = ((500, 375), (500, 333), (375, 500), (500, 375))  # ImageNet's commonest widths and heights
SOURCE_JPEG_QUALITY = 95


def find_photos(folders: list[Path]) -> list[Path]:
    paths = [path for folder in folders for path in sorted(folder.rglob("*")) if has_image_extension(path.name)]
    if folders and not paths:
        raise SystemExit(f"There are no photographs in {', '.join(map(str, folders))}.")
    return paths or [Path(skimage.data.data_dir, name) for name in ("astronaut.png", "coffee.png", "chelsea.png")]


def imagenet_sized(folders: list[Path], count: int) -> list[np.ndarray]:
    """Each shows most of its photograph, and is enlarged only if that is too small."""
    paths = find_photos(folders)[:count]

    def cut(first: int) -> list[np.ndarray]:
        picture = read_picture(paths[first])
        photo = Image.fromarray(to_rgb8(picture.pixels, picture.meaning))
        photo.thumbnail((1500, 1500))
        return [_view(photo, number) for number in range(first, count, len(paths))]

    with ThreadPoolExecutor(core_count()) as pool:
        return [view for views in pool.map(cut, range(len(paths))) for view in views]


def _view(photo: Image.Image, number: int) -> np.ndarray:
    random = np.random.default_rng(number)
    size = np.array(SIZES[random.integers(len(SIZES))])
    largest = min(photo.size / size)
    extent = np.floor(size * random.uniform(min(largest, max(1, 0.7 * largest)), largest))
    corner = np.floor(random.random(2) * (photo.size - extent))
    return np.array(photo.resize(size.tolist(), Image.Resampling.LANCZOS, (*corner, *(corner + extent))))


def as_jpeg(picture: np.ndarray) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=SOURCE_JPEG_QUALITY)
    return file.getvalue()
