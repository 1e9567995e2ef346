"""The formats that Pillow reads for us: all but TIFF, PNG and JPEG."""

import io
from functools import partial

import numpy as np
from PIL import Image, UnidentifiedImageError

from unspool.common.errors import InputError
from unspool.common.memory_file import MemoryFile
from unspool.images.header import PhotoHeader

# Pillow would also hand PostScript to Ghostscript, which must not happen to a server's input.
_WITHOUT_SIGNATURE = ("TGA", "ICO", "PCX", "PSD", "QOI", "SGI", "SUN", "DDS")
_PILLOW_NAMES = {"pnm": "PPM"}


def read_other_header(data: np.ndarray, kind: str | None, name: str) -> PhotoHeader:
    image = _open(io.BufferedReader(MemoryFile(data)), kind)
    if image is None:
        cause = "is not an image in a known format" if data.size else "is empty"
        raise InputError(f"{name} {cause}. Pass a TIFF, PNG or JPEG file.")
    dtype: np.dtype
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        bands, dtype = 1, np.dtype(np.uint16)
    elif image.mode in ("I", "F"):
        samples = "signed" if image.mode == "I" else "floating-point"
        raise InputError(f"{name} has {samples} samples, which cannot be used here. Convert it to uint8 or uint16.")
    else:
        bands = (1 if image.mode in ("1", "L", "LA", "La") else 3) + image.has_transparency_data
        dtype = np.dtype(np.uint8)
    header = PhotoHeader(image.height, image.width, bands, dtype, partial(_decode, image, bands, dtype))
    header.exif, header.xmp, header.icc_profile = (image.info.get(key) or b"" for key in ("exif", "xmp", "icc_profile"))
    header.dots_an_inch = image.info.get("dpi")
    if getattr(image, "is_animated", False):
        header.dropped.append("the animation's other frames")
    return header


def _open(file: io.BufferedReader, kind: str | None) -> Image.Image | None:
    if kind is None:
        try:
            return Image.open(file, formats=_WITHOUT_SIGNATURE)
        except UnidentifiedImageError:
            return None
    # Image.open would apply Pillow's own pixel limit, which is a global setting and lower than ours.
    pillow_format = _PILLOW_NAMES.get(kind, kind.upper())
    Image.preinit()
    if pillow_format not in Image.OPEN:
        Image.init()
    return Image.OPEN[pillow_format][0](file, "")


def _decode(image: Image.Image, bands: int, dtype: np.dtype) -> np.ndarray:
    if dtype == np.uint16:
        return np.array(image).astype(np.uint16)
    mode = ("L", "LA", "RGB", "RGBA")[bands - 1]
    return np.array(image if image.mode == mode else image.convert(mode))
