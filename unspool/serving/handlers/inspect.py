"""`inspect`: what each file holds, from its headers."""

import math
from typing import NamedTuple

import numpy as np

from unspool.codec import MAGIC
from unspool.codec.format.bitstream import parse
from unspool.codec.format.metadata import TAGS_CHUNK
from unspool.common.band_meaning import BandMeaning
from unspool.common.errors import InputError
from unspool.images import describe_image, sniff
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request
from unspool.tiff.alike import layout_of

NAME_BYTES = 16


class Description(NamedTuple):
    shape: tuple[int, ...]  # H,W or H,W,C, or those after the frames of a clip or the pages of a stack
    dtype: np.dtype
    meaning: BandMeaning
    nodata: int | None = None
    has_metadata: bool = False


class Inspect(Handler):
    def answer(self, request: Request) -> Outputs:
        choices = map(request.numbers, ("page", "level", "stream"))
        found = [describe(*each) for each in zip(request.files, request.names, *choices, strict=True)]
        shapes, meanings = [each.shape for each in found], [each.meaning for each in found]
        return {
            "shape": np.array([(*shape, 1) if len(shape) == 2 else shape[-3:] for shape in shapes], np.int64),
            "frames": np.array([shape[:1] if len(shape) == 4 else [1] for shape in shapes], np.int64),
            "rank": np.array([[len(shape)] for shape in shapes], np.int64),
            "dtype": text_rows([np.dtype(each.dtype).name for each in found]),
            "colour": text_rows([meaning.colour for meaning in meanings]),
            "alpha": np.array([[-1 if meaning.alpha is None else meaning.alpha] for meaning in meanings], np.int64),
            "premultiplied": np.array([[meaning.premultiplied] for meaning in meanings], np.uint8),
            "nodata": np.array([[math.nan if each.nodata is None else each.nodata] for each in found], np.float64),
            "has_metadata": np.array([[each.has_metadata] for each in found], np.uint8),
        }


def text_rows(words: list[str]) -> np.ndarray:
    return np.array(words, f"S{NAME_BYTES}").view(np.uint8).reshape(len(words), NAME_BYTES)


def describe(data: np.ndarray, name: str, page: int | None, level: int | None, stream: int | None) -> Description:
    kind = "nic" if data[: len(MAGIC)].tobytes() == MAGIC else sniff(data)
    if kind == "tiff":
        tiff = layout_of(data, name=name, page=page, level=level or 0)
        return Description(tiff.shape, tiff.stored_dtype, tiff.meaning)
    if level:
        raise InputError(f"{name} has no level {level}. Only a TIFF has levels after level 0.")
    if kind == "nic":
        file = parse(data, name)
        header = file.header
        if page is not None and not 0 <= page < header.pages:
            raise InputError(f"{name} has no page {page}; give a page from 0 to {header.pages - 1}.")
        shape = header.shape[1:] if header.is_stack and page is not None else header.shape
        return Description(shape, header.dtype, header.meaning, header.nodata, TAGS_CHUNK in file.chunks)
    if kind is not None:
        image = describe_image(data, name)
        return Description(image.shape, image.dtype, image.meaning)
    from unspool.video import describe_clip

    try:
        clip = describe_clip(data, name, stream=stream)
    except InputError as error:
        raise InputError(f"{name} is not a .nic file or an image, and it cannot be read as a clip: {error}") from error
    return Description((clip.frames, clip.height, clip.width, 3), np.dtype(np.uint8), BandMeaning("rgb"))
