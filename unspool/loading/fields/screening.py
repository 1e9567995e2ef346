"""Checking an image before DALI sees it, because one failure there ends the whole pipeline."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from unspool.codec import MAGIC, Checkpoint, load_checkpoint
from unspool.codec.batches import verify_file
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.images import read_photo
from unspool.loading.data.catalog import Location


@dataclass(slots=True)
class Screened:
    kind: Literal["nic", "jpeg", "pixels"]
    content: Any  # the file's bytes, or an array for "pixels"
    height: int
    width: int


class Screen:
    def __init__(self, checkpoint: Location | None) -> None:
        self._checkpoint_path = checkpoint
        if checkpoint is not None:
            _ = self.checkpoint  # a wrong path should fail now, not be taken for a bad sample

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return load_checkpoint(self._checkpoint_path)

    def __getstate__(self) -> dict[str, Any]:
        return {"_checkpoint_path": self._checkpoint_path}

    def __call__(self, image: Any, name: str, *, decode_jpeg: bool = False) -> Screened:
        """Leave what the GPU decodes well as it is, and decode the rest here."""
        if is_nic(image):
            header = verify_file(self.checkpoint, image, name)
            return Screened("nic", image, header.height, header.width)
        if isinstance(image, bytes) and not decode_jpeg and (size := _plain_jpeg_size(image)):
            check_limit("pixels", size[0] * size[1], name)
            return Screened("jpeg", image, *size)
        pixels = read_pixels(image, name)
        return Screened("pixels", pixels, *pixels.shape[:2])


def is_nic(image: Any) -> bool:
    return isinstance(image, bytes) and image.startswith(MAGIC)


def read_pixels(image: Any, name: str) -> np.ndarray:
    """An image field holds a file, or in a Squirrel store an array."""
    if isinstance(image, bytes):
        return read_photo(image, name)
    if not isinstance(image, np.ndarray):
        raise InputError(f"{name}: its image is a {type(image).__name__}. Store a file's bytes or an array.")
    if image.ndim not in (2, 3) or image.dtype not in (np.uint8, np.uint16) or not image.size:
        raise InputError(f"{name}: its image is {image.dtype} {image.shape}. Store H,W or H,W,C uint8 or uint16.")
    return image


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Height and width of a complete, upright, gray or YCbCr JPEG."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    try:
        image: Image.Image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # whatever is wrong, the full decoder will put it into words
        return None
    ycbcr = image.mode == "RGB" and "jfif" in image.info and image.info.get("adobe_transform") != 0
    return (image.height, image.width) if upright and (ycbcr or image.mode == "L") else None
