"""Writing a picture in the format that its path names."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unspool.common.band_meaning import BandMeaning
from unspool.common.errors import InputError
from unspool.common.outputs import atomic_output
from unspool.images.colours import shown_colours
from unspool.images.picture import Picture
from unspool.images.png import encode_png
from unspool.images.tiff_writing import encode_tiff
from unspool.tiff import metadata

_WITH_ALPHA = ("PNG", "WEBP", "AVIF", "JPEG2000", "TGA")
_WITH_PROFILE = ("PNG", "JPEG", "WEBP", "AVIF")
_WITH_RESOLUTION = ("PNG", "JPEG", "BMP")


def write_image(path: str | os.PathLike[str], array: np.ndarray) -> None:
    """Write H,W or H,W,C pixels that have no tags."""
    pixels = np.atleast_3d(array)
    write_picture(path, Picture(pixels, BandMeaning.assumed(pixels.shape[-1], pixels.dtype)))


def write_picture(path: str | os.PathLike[str], picture: Picture, *, origin: tuple[int, int] = (0, 0)) -> list[str]:
    """Write a picture, and return the names of what the file does not hold of it.

    The format must be able to hold the samples. If they are a region of their source, `origin` is its (top, left).
    """
    path = Path(path)
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in Image.SAVE:
        raise InputError(f"{path} does not end in the extension of an image format. Use .png or .tif.")
    if picture.pixels.ndim == 2:
        picture = Picture(picture.pixels[..., None], picture.meaning, picture.nodata, picture.tags)
    encoded, dropped = encode_tiff(picture, origin) if kind == "TIFF" else _encode_photo(picture, kind, path)
    with atomic_output(path) as temporary:
        temporary.write_bytes(encoded)
    return dropped


def _encode_photo(picture: Picture, kind: str, path: Path) -> tuple[bytes, list[str]]:
    if picture.pixels.ndim == 4:
        raise InputError(f"{path}: a {path.suffix} file cannot hold {len(picture.pixels)} pages. Use .tif.")
    pixels, dropped = _photo_pixels(picture)
    bands = pixels.shape[2]
    fits_bands = bands in (1, 3) or (bands <= 4 and kind in _WITH_ALPHA)
    if not (fits_bands and (pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and kind == "PNG"))):
        raise InputError(f"{path}: a {path.suffix} file cannot hold {bands} bands of {pixels.dtype}. Use .tif.")
    tags = dict(picture.tags)
    if picture.nodata is not None:
        tags.setdefault(metadata.NODATA, (metadata.ASCII, b""))
    if metadata.is_only_a_shape(tags):
        del tags[metadata.DESCRIPTION]
    profile, resolution = b"", None
    if kind in _WITH_PROFILE and picture.meaning.colour not in ("cmyk", "lab"):
        profile = tags.pop(metadata.ICC_PROFILE, (0, b""))[1]
    if kind in _WITH_RESOLUTION and (resolution := metadata.dots_an_inch(tags)):
        resolution = resolution[::-1] if metadata.number(tags, metadata.ORIENTATION, 1) > 4 else resolution
        tags = metadata.without(tags, metadata.RESOLUTION_TAGS)
    dropped += metadata.names_of(tags)
    pixels = np.ascontiguousarray(pixels[..., 0] if bands == 1 else pixels)
    if kind == "PNG":
        return encode_png(pixels, profile, resolution), dropped
    options: dict[str, Any] = {key: value for key, value in (("icc_profile", profile), ("dpi", resolution)) if value}
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=95, lossless=True, exact=True, **options)
    return file.getvalue(), dropped


def _photo_pixels(picture: Picture) -> tuple[np.ndarray, list[str]]:
    """Outside TIFF the bands are gray or RGB, and a second or a fourth is straight alpha."""
    pixels, meaning = picture.pixels, picture.meaning
    if pixels.dtype.kind != "u" or pixels.shape[2] > max(4, meaning.colour_bands + (meaning.alpha is not None)):
        return pixels, []
    white, dropped = np.iinfo(pixels.dtype).max, []
    alpha = pixels[..., :0] if meaning.alpha is None else pixels[..., meaning.alpha, None]
    if meaning.premultiplied:
        straight = np.rint(pixels[..., :-1] * (np.float32(white) / np.maximum(alpha, 1))).clip(0, white)
        pixels = np.dstack([straight.astype(pixels.dtype), pixels[..., -1:]])
    if meaning.colour in ("cmyk", "lab"):
        pixels = np.dstack([shown_colours(pixels, BandMeaning(meaning.colour), pixels.dtype, 1 / white), alpha])
        dropped.append(f"{BandMeaning(meaning.colour)} (converted to RGB)")
    elif meaning.alpha != (None if pixels.shape[2] % 2 else pixels.shape[2] - 1):
        dropped.append("what the bands mean (viewers take a second or fourth, and no other, for alpha)")
    return pixels, dropped
