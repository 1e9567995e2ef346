"""Reading an image file of any format, whatever its name says."""

import numpy as np

from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.sources import Source, source_bytes, source_name
from unspool.images.formats import sniff
from unspool.images.header import PhotoHeader
from unspool.images.jpeg import read_jpeg_header
from unspool.images.other_formats import read_other_header
from unspool.images.picture import ImageDescription, PageChoice, Picture
from unspool.images.png import read_png_header
from unspool.images.tiff_reading import describe_tiff_picture, read_tiff_picture
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.opening import damage_reported
from unspool.tiff.values import as_shown


def describe_image(
    source: Source, name: str | None = None, page: PageChoice = None, *, metadata: bool = False
) -> ImageDescription:
    """What `read_picture` would give, from the headers alone. Only a palette's metadata takes decoding."""
    name = name or source_name(source)
    source, kind = identify(source, name)
    if kind == "tiff":
        return describe_tiff_picture(source, name, page, metadata)
    header = _photo_header(source, kind, name, page)
    size = (header.width, header.height) if header.orientation() > 4 else (header.height, header.width)
    tags, dropped = header.metadata() if metadata else ({}, ())
    return ImageDescription((*size, header.bands), header.dtype, header.meaning, tags=tags, dropped=dropped)


def read_picture(
    source: Source, name: str | None = None, *, page: PageChoice = None, metadata: bool = False
) -> Picture:
    """Decode an image with every band, and with what the bands mean.

    Args:
        source: A path or bytes.
        name: What error messages call it.
        page: Which page of a TIFF that has several, or "all" for a stack.
        metadata: Whether to fill in `tags` and `dropped`.
    """
    return _read(source, name, page, metadata, signed=True)


def read_image(source: Source, name: str | None = None, *, page: int | None = None) -> np.ndarray:
    """The pixels alone, as H,W or H,W,C, for callers that take only uint8 and uint16."""
    pixels = _read(source, name, page, metadata=False, signed=False).pixels
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def identify(source: Source, name: str) -> tuple[Source, str | None]:
    """The source in a form that can be read again, which a pipe is not, and its format."""
    file = FileBytes(source, name)
    return source if file.data is None else file.data, sniff(file.head())


def _read(source: Source, name: str | None, page: PageChoice, metadata: bool, signed: bool) -> Picture:
    name = name or source_name(source)
    source, kind = identify(source, name)
    if kind == "tiff":
        return read_tiff_picture(source, name, page, metadata, signed)
    header = _photo_header(source, kind, name, page)
    with damage_reported(name, f"its {(kind or 'image').upper()} data"):
        stored = header.decode().reshape(header.height, header.width, header.bands)
    pixels = np.ascontiguousarray(as_shown(stored.transpose(2, 0, 1), header.orientation()).transpose(1, 2, 0))
    tags, dropped = header.metadata() if metadata else ({}, ())
    return Picture(pixels, header.meaning, None, tags, dropped)


def _photo_header(source: Source, kind: str | None, name: str, page: PageChoice) -> PhotoHeader:
    if page not in (None, 0, "all"):
        raise InputError(f"{name} has no page {page!r}. Only a TIFF has pages after page 0.")
    data = source_bytes(source, name)
    with damage_reported(name, f"its {(kind or 'image').upper()} data"):
        if kind in ("png", "jpeg"):
            header = read_png_header(data) if kind == "png" else read_jpeg_header(data)
        else:
            header = read_other_header(data, kind, name)
    check_limit("pixels", header.height * header.width, name)
    return header
