"""Reading and writing ordinary image files, as a viewer shows them."""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageFile, UnidentifiedImageError

from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.memory_file import MemoryFile
from unspool.common.outputs import atomic_output
from unspool.common.sources import Source, source_bytes, source_name
from unspool.tiff.layout import SIGNATURES, damage_reported, describe_tiff
from unspool.tiff.reading import picture_dtype, read_picture

_SIGNATURES = {
    "tiff": SIGNATURES,
    "png": (b"\x89PNG\r\n\x1a\n",),
    "jpeg": (b"\xff\xd8\xff",),
    "gif": (b"GIF87a", b"GIF89a"),
    "bmp": (b"BM",),
    "jpeg2000": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
    "pnm": tuple(b"P%d%c" % (kind, space) for kind in range(1, 7) for space in b" \t\r\n"),
}
_BRANDS = {(0, b"RIFF", b"WEBP"): "webp", (4, b"ftyp", b"avif"): "avif", (4, b"ftyp", b"avis"): "avif"}

# Pillow would also hand PostScript to Ghostscript, which must not happen to a server's input.
_OTHER_FORMATS = ("TGA", "ICO", "PCX", "PSD", "QOI", "SGI", "SUN", "DDS")
_PILLOW_NAMES = {"pnm": "PPM"}

_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type
_EXIF_ORIENTATION = 274


@dataclass(frozen=True)
class ImageDescription:
    shape: tuple[int, int, int]  # height, width, bands
    dtype: np.dtype


def sniff(data: bytes | bytearray | memoryview | np.ndarray) -> str | None:
    """Name the image format from the leading bytes, or return None."""
    head = bytes(memoryview(data).cast("B")[:16]) if len(data) else b""  # type: ignore[arg-type]
    for kind, signatures in _SIGNATURES.items():
        if head.startswith(signatures):
            return kind
    for (start, container, brand), kind in _BRANDS.items():
        if head[start : start + 4] == container and head[8:12] == brand:
            return kind
    return None


def describe_image(source: Source, name: str | None = None) -> ImageDescription:
    """The shape (H, W, C) and type that `read_image` would give, from the headers alone."""
    name = name or source_name(source)
    data = source_bytes(source, name)
    if sniff(data) == "tiff":
        layout = describe_tiff(data, name=name)
        return ImageDescription(layout.shape, picture_dtype(layout))
    with _opened(data, name) as image:
        bands, dtype = _sample_format(image, data, name)
        width, height = image.size
        return ImageDescription(
            (width, height, bands) if _orientation(image, data) > 4 else (height, width, bands), dtype
        )


def read_image(source: Source, name: str | None = None) -> np.ndarray:
    """Decode an image to H,W or H,W,C, uint8 or uint16, whatever its file name says.

    Orientation is applied, palettes are expanded and alpha is kept. A TIFF keeps every band, as in `read_tiffs`, the
    four of CMYK included; `read_photo` turns those into RGB. CMYK in any other format becomes RGB.
    """
    name = name or source_name(source)
    data = source_bytes(source, name)
    if sniff(data) == "tiff":
        pixels = read_picture(describe_tiff(source if _is_file(source) else data, name=name))
    else:
        with _opened(data, name) as image:
            pixels = _upright(np.atleast_3d(_decode(image, data, name)), _orientation(image, data))
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def read_photo(source: Source, name: str | None = None) -> np.ndarray:
    """Like `read_image`, for a TIFF that is a photograph, whose bands `to_rgb8` could not tell apart.

    CMYK and Lab become RGB, premultiplied alpha becomes plain alpha, and a spare band that is not alpha is dropped.
    """
    name = name or source_name(source)
    data = source_bytes(source, name)
    pixels = read_image(data, name)
    if sniff(data) != "tiff" or pixels.ndim == 2:
        return pixels
    layout = describe_tiff(data, name=name)
    white, bands = np.iinfo(pixels.dtype).max, pixels.shape[2]
    if tuple(layout.directory.extrasamples) == (tifffile.EXTRASAMPLE.ASSOCALPHA,):
        straight = pixels[..., :-1] * (np.float32(white) / np.maximum(pixels[..., -1:], 1))
        pixels[..., :-1] = np.rint(straight).clip(0, white)
    if tuple(layout.directory.extrasamples) == (tifffile.EXTRASAMPLE.UNSPECIFIED,):
        pixels = np.ascontiguousarray(pixels[..., :-1] if bands > 2 else pixels[..., 0])
    if layout.photometric == tifffile.PHOTOMETRIC.SEPARATED and bands >= 4:
        light = white - pixels[..., :4].astype(np.uint32)
        colours = (light[..., :3] * light[..., 3:] + white // 2) // white
        return np.dstack([colours.astype(pixels.dtype), pixels[..., 4:]])
    if layout.photometric == tifffile.PHOTOMETRIC.CIELAB and bands == 3:
        lab = (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8)
        return np.array(Image.frombytes("LAB", lab.shape[1::-1], lab.tobytes()).convert("RGB"))
    return pixels


def to_rgb8(image: np.ndarray) -> np.ndarray:
    """Return H,W,3 uint8. The last of two or four bands is alpha, laid over white; of more, three are kept."""
    if image.dtype not in (np.uint8, np.uint16) or image.ndim not in (2, 3):
        raise InputError(f"The image is {image.dtype} with shape {image.shape}; give H,W or H,W,C uint8 or uint16.")
    pixels = np.atleast_3d(image)
    bands, white = pixels.shape[2], np.iinfo(image.dtype).max
    colours = pixels[..., : 3 if bands >= 3 else 1]
    if bands in (2, 4):
        colours = white - ((white - colours.astype(np.uint32)) * pixels[..., -1:] + white // 2) // white
    if white > 255:
        colours = (colours.astype(np.uint32) + 128) // 257
    colours = np.ascontiguousarray(colours, np.uint8)
    return colours if bands >= 3 else colours.repeat(3, axis=2)


def write_image(path: str | os.PathLike[str], array: np.ndarray) -> None:
    """Write H,W or H,W,C uint8 or uint16 pixels in the extension's format, which must be able to hold them."""
    path = Path(path)
    suffix = path.suffix.lower()
    pixels = np.ascontiguousarray(array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array)
    bands = 1 if pixels.ndim == 2 else pixels.shape[2]
    pillow_format = Image.registered_extensions().get(suffix)
    if pillow_format not in Image.SAVE:
        raise InputError(f"{path} does not end in the extension of an image format. Use .png or .tif.")
    holds_alpha = pillow_format in ("PNG", "WEBP", "AVIF", "JPEG2000", "TGA")
    fits = (bands in (1, 3) or (bands <= 4 and holds_alpha)) and (pixels.dtype == np.uint8 or pillow_format == "PNG")
    if pillow_format != "TIFF" and not fits:
        raise InputError(f"{path}: a {suffix} file cannot hold {bands} bands of {pixels.dtype}. Use .tif.")
    with atomic_output(path) as temporary:
        if pillow_format == "TIFF":
            photometric = "rgb" if bands in (3, 4) else "minisblack"
            planar = "contig" if bands > 1 else None
            tifffile.imwrite(file := io.BytesIO(), pixels, photometric=photometric, planarconfig=planar, metadata=None)
            temporary.write_bytes(file.getbuffer())
        elif pillow_format == "PNG":
            temporary.write_bytes(imagecodecs.png_encode(pixels))
        else:
            Image.fromarray(pixels).save(temporary, pillow_format, quality=95, lossless=True, exact=True)


def _is_file(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).is_file()


@contextmanager
def _opened(data: np.ndarray, name: str) -> Iterator[ImageFile.ImageFile]:
    kind = sniff(data)
    file = io.BufferedReader(MemoryFile(data))
    with damage_reported(name, f"its {(kind or 'image').upper()} data"):
        if kind:
            # Image.open would apply Pillow's own pixel limit, which is a global setting and lower than ours.
            pillow_format = _PILLOW_NAMES.get(kind, kind.upper())
            Image.preinit()
            if pillow_format not in Image.OPEN:
                Image.init()
            image = Image.OPEN[pillow_format][0](file, "")
        else:
            try:
                image = Image.open(file, formats=_OTHER_FORMATS)
            except UnidentifiedImageError:
                cause = "is not an image in a known format" if data.size else "is empty"
                raise InputError(f"{name} {cause}. Pass a TIFF, PNG or JPEG file.") from None
        with image:
            check_limit("pixels", image.width * image.height, name)
            yield image


def _sample_format(image: Image.Image, data: np.ndarray, name: str) -> tuple[int, np.dtype]:
    if image.format == "PNG" and data[24] == 16:
        return _PNG_BANDS[int(data[25])] + ("transparency" in image.info), np.dtype(np.uint16)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return 1, np.dtype(np.uint16)
    if image.mode in ("I", "F"):
        kind = "signed" if image.mode == "I" else "floating-point"
        raise InputError(f"{name} has {kind} samples, which cannot be used here. Convert it to uint8 or uint16.")
    return (1 if image.mode in ("1", "L", "LA", "La") else 3) + image.has_transparency_data, np.dtype(np.uint8)


def _decode(image: Image.Image, data: np.ndarray, name: str) -> np.ndarray:
    bands, dtype = _sample_format(image, data, name)
    if image.format == "PNG":
        _check_png(data)
        # Unlike Pillow, libpng keeps 16-bit colour and refuses missing rows.
        pixels = np.atleast_3d(imagecodecs.png_decode(data))  # type: ignore[arg-type]
        return pixels if pixels.shape[2] >= bands else np.dstack([pixels, np.full_like(pixels[..., 0], 255)])
    if image.format in ("JPEG", "MPO"):
        _check_jpeg(data)
    if dtype == np.uint16:
        return np.array(image).astype(np.uint16)
    mode = ("L", "LA", "RGB", "RGBA")[bands - 1]
    return np.array(image if image.mode == mode else image.convert(mode))


def _png_chunks(data: np.ndarray) -> Iterator[tuple[bytes, np.ndarray]]:
    """Yield each chunk's type, and its type, body and checksum together."""
    position, kind = 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data.data, position) if position + 8 <= data.size else (0, b"")
        if position + 12 + length > data.size:
            raise ValueError("the file ends early")
        yield kind, data[position + 4 : position + 12 + length]
        position += 12 + length


def _check_png(data: np.ndarray) -> None:
    for kind, chunk in _png_chunks(data):
        if kind[:1].isupper() and zlib.crc32(chunk[:-4].data) != int.from_bytes(chunk[-4:].tobytes()):
            raise ValueError(f"the checksum of chunk {kind.decode()} is wrong")


def _check_jpeg(data: np.ndarray) -> None:
    """Training scripts often set Pillow's LOAD_TRUNCATED_IMAGES, after which it pads a short file with gray."""
    encoded, position = data.tobytes(), 2
    # Walk to the first scan, past any thumbnail with an end marker of its own.
    while (position := encoded.find(b"\xff", position)) >= 0 and encoded[position + 1 : position + 2] != b"\xda":
        has_length = encoded[position + 1 : position + 2] not in (b"\xff", b"\0")
        position += 2 + int.from_bytes(encoded[position + 2 : position + 4]) if has_length else 1
    if position < 0 or encoded.find(b"\xff\xd9", position) < 0:
        raise ValueError("the file ends early")


def _orientation(image: Image.Image, data: np.ndarray) -> int:
    if image.format == "PNG":
        # Pillow's getexif decodes a whole PNG to look behind the pixels.
        for kind, chunk in _png_chunks(data):
            if kind == b"eXIf":
                image.info["exif"] = chunk[4:-4].tobytes()
    try:
        orientation = Image.Image.getexif(image).get(_EXIF_ORIENTATION, 1)
    except (SyntaxError, ValueError, OSError, struct.error):
        return 1  # viewers show a picture whose EXIF block is broken
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels.swapaxes(0, 1) if orientation > 4 else pixels)
