"""Finding the images in a folder."""

import sys
from pathlib import Path

import numpy as np

from unspool.common.errors import InputError
from unspool.images import read_image


def image_files(folder: Path) -> list[Path]:
    """Every visible file below the folder: contents decide what is an image, not names."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a folder of images.")
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file())


def readable_image(path: Path) -> np.ndarray | None:
    try:
        return read_image(path)
    except InputError as error:
        print(f"Skipped: {error}", file=sys.stderr)
        return None
