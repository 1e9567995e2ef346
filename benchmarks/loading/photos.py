"""ImageNet-sized pictures for the loading and agreement benchmarks."""

import argparse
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


def add_photo_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=Path, nargs="+", default=[], help="folders (default: scikit-image's photos)")
    parser.add_argument("--crops", type=int, default=500, help="how many distinct pictures to cut from them")
    parser.add_argument("--quality", type=float, default=3, help="of the .nic files")


def find_photos(folders: list[Path]) -> list[Path]:
    paths = [path for folder in folders for path in sorted(folder.rglob("*")) if has_image_extension(path.name)]
    if folders and not paths:
        raise SystemExit(f"There are no photographs in {', '.join(map(str, folders))}.")
    return paths or [Path(skimage.data.data_dir, name) for name in ("astronaut.png", "coffee.png", "chelsea.png")]


def imagenet_sized(folders: list[Path], count: int) -> list[np.ndarray]:
    return [picture for _, picture in crops_by_photo(folders, count)]


def crops_by_photo(folders: list[Path], count: int) -> list[tuple[int, np.ndarray]]:
    """Each picture with its photograph's number. It shows most of it, and is enlarged only if that is too small."""
    paths = find_photos(folders)[:count]

    def cut(first: int) -> list[np.ndarray]:
        picture = read_picture(paths[first])
        photo = Image.fromarray(to_rgb8(picture.pixels, picture.meaning))
        photo.thumbnail((1500, 1500))
        return [_view(photo, number) for number in range(first, count, len(paths))]

    with ThreadPoolExecutor(core_count()) as pool:
        return [(photo, view) for photo, views in enumerate(pool.map(cut, range(len(paths)))) for view in views]


def _view(photo: Image.Image, number: int) -> np.ndarray:
    random = np.random.default_rng(number)
    size = np.array(SIZES[random.integers(len(SIZES))])
    largest = min(photo.size / size)
    extent = np.floor(size * random.uniform(min(largest, max(1, 0.7 * largest)), largest))
    corner = np.floor(random.random(2) * (photo.size - extent))
    return np.array(photo.resize(size.tolist(), Image.Resampling.LANCZOS, (*corner, *(corner + extent))))


def as_jpeg(picture: np.ndarray, quality: int = SOURCE_JPEG_QUALITY, *, optimize: bool = False) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=quality, optimize=optimize)
    return file.getvalue()
