"""Checking an image before DALI sees it, because one failure there ends the whole pipeline."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from unspool.codec import MAGIC, Checkpoint, Header, WeightsError, load_checkpoint
from unspool.codec.batches import verify_file
from unspool.common.band_meaning import BandMeaning
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.images import Picture, read_picture
from unspool.images.jpeg import plain_jpeg_size
from unspool.loading.data.catalog import Location
from unspool.loading.data.samples import DatasetError
from unspool.loading.fields.values import is_npy, read_npy
from unspool.tiff import SeveralPagesError

ONE_PAGE_EACH = "A sample is one image, so save each page as a file of its own."


class PixelType(NamedTuple):
    bands: int
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.bands} band(s) of {self.dtype}"


RGB8 = PixelType(3, np.dtype(np.uint8))


@dataclass(slots=True)
class Screened:
    kind: Literal["nic", "jpeg", "pixels"]
    content: Any  # the file's bytes, or an H,W,C array for "pixels"
    height: int
    width: int
    pixel_type: PixelType
    meaning: BandMeaning


_PLAIN_RGB = BandMeaning("rgb")


class Screen:
    def __init__(self, checkpoint: Location | None) -> None:
        self.checkpoint_path = checkpoint
        # A wrong path should fail now, not be taken for a bad sample.
        self._checkpoint = None if checkpoint is None else load_checkpoint(checkpoint)

    @property
    def checkpoint(self) -> Checkpoint:
        self._checkpoint = self._checkpoint or load_checkpoint(self.checkpoint_path)
        return self._checkpoint

    def __getstate__(self) -> dict[str, Any]:
        return {"checkpoint_path": self.checkpoint_path, "_checkpoint": None}

    def __call__(self, image: Any, name: str, *, decode_jpeg: bool = False) -> Screened:
        """Leave what the GPU decodes well as it is, and decode the rest here."""
        if is_nic(image):
            header = self.verify(image, name)
            pixel_type = PixelType(header.bands, np.dtype(header.dtype))
            return Screened("nic", image, header.height, header.width, pixel_type, header.meaning)
        if isinstance(image, bytes) and not decode_jpeg and (size := plain_jpeg_size(image)):
            check_limit("pixels", size[0] * size[1], name)
            return Screened("jpeg", image, *size, RGB8, _PLAIN_RGB)
        picture = read_stored(image, name)
        height, width, bands = picture.pixels.shape
        return Screened(
            "pixels", picture.pixels, height, width, PixelType(bands, picture.pixels.dtype), picture.meaning
        )

    def verify(self, file: bytes, name: str) -> Header:
        try:
            header = verify_file(self.checkpoint, file, name)
        except WeightsError as error:
            raise DatasetError(str(error)) from error
        refuse_stack(header, name)
        return header


def refuse_stack(header: Header, name: str) -> None:
    if header.is_stack:
        raise InputError(f"{name} is a stack of {header.pages} page(s). {ONE_PAGE_EACH}")


def is_nic(image: Any) -> bool:
    return isinstance(image, bytes) and image.startswith(MAGIC)


def read_stored(image: Any, name: str, *, metadata: bool = False) -> Picture:
    """An image field holds an ordinary image file or an array."""
    if is_npy(image):
        image = read_npy(image, name)
    if isinstance(image, bytes):
        try:
            return read_picture(image, name, metadata=metadata)
        except SeveralPagesError as error:
            raise error.advising(ONE_PAGE_EACH) from None
    if not isinstance(image, np.ndarray):
        raise InputError(f"{name}: its image is a {type(image).__name__}. Store a file's bytes or an array.")
    if image.ndim not in (2, 3) or image.dtype not in (np.uint8, np.uint16, np.int16) or not image.size:
        raise InputError(
            f"{name}: its image is {image.dtype} {image.shape}. Store H,W or H,W,C uint8, uint16 or int16."
        )
    pixels = np.atleast_3d(image)
    return Picture(pixels, BandMeaning.assumed(pixels.shape[2], pixels.dtype))
