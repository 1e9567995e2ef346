"""JPEG files. Any header that libjpeg accepts is read, and any file that lacks some of its pixels is refused."""

import re
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from unspool.common.jpeg_ends import decoded_if_whole, decoded_without_end
from unspool.images.header import PhotoHeader

END, SCAN, JFIF, EXIF, ICC, ADOBE, COMMENT = 0xD9, 0xDA, 0xE0, 0xE1, 0xE2, 0xEE, 0xFE
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
PROGRESSIVE_FRAMES = {0xC2, 0xC6, 0xCA, 0xCE}
FIRST_ARITHMETIC_FRAME = 0xC9
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # but not those that have no length and end nothing
_XMP_NAME = b"http://ns.adobe.com/xap/1.0/\0"


class Segment(NamedTuple):
    marker: int
    body: memoryview
    start: int


def read_jpeg_header(data: np.ndarray) -> PhotoHeader:
    return _header(data.data, _head(data.data))


def plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Height and width of a complete, upright, 8-bit, gray or YCbCr JPEG, about which all decoders agree."""
    if not (data.startswith(b"\xff\xd8\xff") and data.endswith(b"\xff\xd9")):
        return None
    try:
        header = _header(view := memoryview(data), head := _head(view))
    except (ValueError, struct.error):  # The full decoder will put it into words.
        return None
    frames = [body for marker, body, _ in head if marker in FRAMES]
    is_jfif = any(marker == JFIF and body[:4] == b"JFIF" for marker, body, _ in head)
    is_rgb = any(marker == ADOBE and body[:5] == b"Adobe" and body[11:12] == b"\0" for marker, body, _ in head)
    bits, components = frames[0][0], frames[0][5]
    is_plain = len(frames) == 1 and bits == 8 and (components == 1 or (components == 3 and is_jfif and not is_rgb))
    return (header.height, header.width) if is_plain and header.orientation() == 1 else None


def _head(data: memoryview) -> list[Segment]:
    head: list[Segment] = []
    for segment in _segments(data):
        if segment.marker == SCAN:
            return head
        head.append(segment)
    raise ValueError("the file ends early")


def _header(data: memoryview, head: list[Segment]) -> PhotoHeader:
    frame = next((segment for segment in head if segment.marker in FRAMES), None)
    if frame is None:
        raise ValueError("it has no frame header")
    bits, height, width, components = struct.unpack_from(">BHHB", frame.body)
    if not (height and width and components in (1, 3, 4)):
        raise ValueError(f"it claims {height}x{width} pixels of {components} components")
    dtype = np.dtype(np.uint16 if bits > 8 else np.uint8)
    header = PhotoHeader(height, width, min(components, 3), dtype, partial(_decode, data, frame))
    _note_metadata(header, [(segment.marker, bytes(segment.body)) for segment in head if segment.marker >= JFIF])
    if components == 4:
        header.icc_profile = b""
        header.dropped.append("the CMYK inks and their profile (converted to RGB)")
    return header


def _segments(data: memoryview) -> Iterator[Segment]:
    """Like libjpeg, skip whatever lies between segments. Stop at the end marker or at one that is cut short."""
    position = 2
    while found := _MARKER.search(data, position):
        marker, start = found[0][1], found.end()
        if marker == END:
            yield Segment(END, data[:0], found.start())
            return
        position = start + max(2, int.from_bytes(data[start : start + 2]))
        if position > len(data):
            return
        yield Segment(marker, data[start + 2 : position], found.start())


def _note_metadata(header: PhotoHeader, segments: list[tuple[int, bytes]]) -> None:
    profile_parts = []
    for marker, body in segments:
        if marker == JFIF and body.startswith(b"JFIF\0") and len(body) >= 12 and body[7] in (1, 2):
            across, down = (dots * (1, 2.54)[body[7] - 1] for dots in struct.unpack_from(">HH", body, 8))
            header.dots_an_inch = across, down
        elif marker == EXIF and body.startswith(b"Exif\0\0"):
            header.exif += body[6:]
        elif marker == EXIF and body.startswith(_XMP_NAME):
            header.xmp = body.removeprefix(_XMP_NAME)
        elif marker == ICC and body.startswith(b"ICC_PROFILE\0"):
            profile_parts.append(body[12:])  # its number, the number of parts, and the part
        elif marker == COMMENT:
            header.dropped.append("comments")
    header.icc_profile = b"".join(part[2:] for part in sorted(profile_parts))


def _decode(data: memoryview, frame: Segment) -> np.ndarray:
    bits, components = frame.body[0], frame.body[5]
    decode: Any = partial(imagecodecs.jpeg8_decode, outcolorspace={1: "GRAYSCALE", 3: "RGB", 4: "CMYK"}[components])
    segments = list(_segments(data))
    if segments[-1].marker == END:
        body = data[: segments[-1].start]
        pixels = decode(data)
        # Arithmetic coding leaves out its last zero bytes, so there the test would fail sound files.
        ends_in_gray = (pixels[-1, -1] == 2 ** (bits - 1)).all() and frame.marker < FIRST_ARITHMETIC_FRAME
        if ends_in_gray and decoded_if_whole(bytes(body), decode) is None:
            raise ValueError("its pixels end early")
    else:
        scans = [segment.body for segment in segments if segment.marker == SCAN]
        pixels = decoded_without_end(bytes(data), decode) if _has_every_scan(frame, scans) else None
        if pixels is None:
            raise ValueError("the file ends early")
    if bits not in (8, 16):
        pixels = np.rint(pixels * (np.iinfo(pixels.dtype).max / (2**bits - 1))).astype(pixels.dtype)
    if components == 4:  # Adobe's files, and so nearly all, store the inks inverted
        return np.array(Image.frombytes("CMYK", (pixels.shape[1], len(pixels)), (~pixels).tobytes()).convert("RGB"))
    return pixels


def _has_every_scan(frame: Segment, scans: list[memoryview]) -> bool:
    """Whether the scans give the last bit of every coefficient of every component."""
    missing = {(component, index) for component in frame.body[6::3] for index in range(64)}
    for scan in scans:
        first, last, bit_positions = scan[-3:] if frame.marker in PROGRESSIVE_FRAMES else (0, 63, 0)
        if bit_positions & 15 == 0:
            missing -= {(component, index) for component in scan[1:-3:2] for index in range(first, last + 1)}
    return not missing
