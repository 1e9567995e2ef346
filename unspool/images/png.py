"""PNG files. Unlike Pillow, libpng keeps 16-bit colour and refuses missing rows.

It is given only the chunks that decide the pixels, so no size or fault of the metadata can make it refuse a file.
"""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from functools import partial

import imagecodecs
import numpy as np

from unspool.images.header import PhotoHeader

SIGNATURE = b"\x89PNG\r\n\x1a\n"
HEADER_END = 33  # the signature and IHDR
LARGEST_METADATA = 64 * 2**20  # once inflated
METRES_AN_INCH = 0.0254
_BANDS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # by colour type
_NOT_KEPT = {b"acTL": "the animation's other frames", b"gAMA": "the gamma", b"cHRM": "the primaries"}


def read_png_header(data: np.ndarray) -> PhotoHeader:
    chunks = list(_chunks(data.data))
    if chunks[0][0] != b"IHDR":
        raise ValueError("it does not start with IHDR")
    width, height, depth, colour_type = struct.unpack_from(">IIBB", chunks[0][1], 8)
    if not (height and width and colour_type in _BANDS):
        raise ValueError("its IHDR is impossible")
    has_clear_colour = colour_type < 4 and any(kind == b"tRNS" for kind, _ in chunks)
    bands, dtype = _BANDS[colour_type] + has_clear_colour, np.dtype(np.uint16 if depth == 16 else np.uint8)
    header = PhotoHeader(height, width, bands, dtype, partial(_decode, chunks, bands))
    for kind, chunk in chunks:
        if kind[:1].islower():
            with contextlib.suppress(ValueError, IndexError, struct.error, zlib.error):  # as viewers do
                _note_metadata(header, kind, bytes(chunk[8:-4]))
    return header


def encode_png(pixels: np.ndarray, icc_profile: bytes, dots_an_inch: tuple[float, float] | None) -> bytes:
    encoded, added = bytes(imagecodecs.png_encode(pixels)), b""
    if icc_profile:
        added += _chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(icc_profile))
    if dots_an_inch:
        dots_a_metre = (min(round(dots / METRES_AN_INCH), 2**31 - 1) for dots in dots_an_inch)
        added += _chunk(b"pHYs", struct.pack(">IIB", *dots_a_metre, 1))
    return encoded[:HEADER_END] + added + encoded[HEADER_END:]


def _chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Each whole chunk and its type. The file may end anywhere after its pixels; libpng notices missing rows."""
    position, has_pixels = len(SIGNATURE), False
    while position + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IDAT" and position + 12 + length > len(data):
            raise ValueError("the file ends early")
        if kind == b"IEND" or not kind.isalpha() or position + 12 + length > len(data):
            break
        yield kind, data[position : position + 12 + length]
        position, has_pixels = position + 12 + length, has_pixels or kind == b"IDAT"
    if not has_pixels:
        raise ValueError("the file ends early")


def _chunk(kind: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def _decode(chunks: list[tuple[bytes, memoryview]], bands: int) -> np.ndarray:
    needed = [(kind, chunk) for kind, chunk in chunks if kind[:1].isupper() or kind == b"tRNS"]
    for kind, chunk in needed:
        if kind != b"tRNS" and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise ValueError(f"the checksum of chunk {kind.decode()} is wrong")
    encoded = b"".join([SIGNATURE, *(chunk for _, chunk in needed), _chunk(b"IEND", b"")])
    pixels = np.atleast_3d(imagecodecs.png_decode(encoded))
    if pixels.shape[2] < bands:  # libpng ignores a tRNS that is invalid or out of place
        return np.dstack([pixels, np.full_like(pixels[..., 0], np.iinfo(pixels.dtype).max)])
    return pixels


def _note_metadata(header: PhotoHeader, kind: bytes, body: bytes) -> None:
    keyword, _, rest = body.partition(b"\0")
    if kind == b"eXIf":
        header.exif = body
    elif kind == b"iCCP":
        header.icc_profile = _inflated(rest[1:])
    elif kind == b"pHYs" and body[8] == 1:
        across, down = struct.unpack_from(">II", body)
        header.dots_an_inch = across * METRES_AN_INCH, down * METRES_AN_INCH
    elif kind in (b"tEXt", b"zTXt", b"iTXt"):
        if keyword == b"XML:com.adobe.xmp" and not header.xmp:
            header.xmp = _text(kind, rest)
        elif keyword == b"Raw profile type exif" and not header.exif:  # ImageMagick's: a name, a length, then hex
            header.exif = bytes.fromhex(b"".join(_text(kind, rest).split()[2:]).decode())
        else:
            header.dropped.append("text chunks")
    elif kind in _NOT_KEPT:
        header.dropped.append(_NOT_KEPT[kind])


def _text(kind: bytes, rest: bytes) -> bytes:
    if kind == b"iTXt":
        text = rest[2:].split(b"\0", 2)[2]  # past the language and the translated keyword
        return _inflated(text) if rest[0] else text
    return _inflated(rest[1:]) if kind == b"zTXt" else rest


def _inflated(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    inflated = inflater.decompress(data, LARGEST_METADATA)
    if not inflater.eof:
        raise ValueError("the metadata is cut short or too large")
    return inflated
