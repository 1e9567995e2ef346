"""PNG and TIFF files of the command's results. They are written here because the client needs no image library."""

import struct
import zlib
from pathlib import Path

import numpy as np

from unspool_client.errors import InputError
from unspool_client.results import FileInfo

PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by number of bands
# For each colour, TIFF's number for it and how many bands it has.
TIFF_COLOURS = {"data": (1, 1), "gray": (1, 1), "rgb": (2, 3), "cmyk": (5, 4), "lab": (8, 3)}
TIFF_TYPES = {"B": 2, "H": 3, "I": 4}  # text, and whole numbers of 16 and 32 bits
STRIP_BYTES = 2**18


def bands_of(info: FileInfo) -> int:
    return info.shape[-1] if len(info.shape) > 2 else 1


def beyond_png(info: FileInfo) -> str | None:
    """What a PNG could not hold, or would show in the wrong colours."""
    reasons = {
        f"{info.shape[0]} pages": len(info.shape) == 4,
        f"{bands_of(info)} bands": bands_of(info) > 4,
        "signed samples": info.dtype.kind == "i",
        "CMYK": info.colour == "cmyk",
        "Lab": info.colour == "lab",
        "premultiplied alpha": info.premultiplied,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def lost_in_png(info: FileInfo) -> list[str]:
    viewers_alpha = None if bands_of(info) % 2 else bands_of(info) - 1
    losses = {
        "what the bands mean (viewers take a second or fourth, and no other, for alpha)": (
            info.colour is not None and info.alpha != viewers_alpha
        ),
        "the nodata value": info.nodata is not None,
    }
    return [loss for loss, holds in losses.items() if holds]


def whole_samples(image: np.ndarray) -> np.ndarray:
    """Floats in 0..1 become 16-bit samples."""
    return np.atleast_3d(np.rint(image * 65535).astype(np.uint16) if image.dtype.kind == "f" else image)


def png(image: np.ndarray) -> bytes:
    image = whole_samples(image)
    height, width, bands = image.shape
    rows = np.ascontiguousarray(image, image.dtype.newbyteorder(">")).view(np.uint8).reshape(height, -1)
    filtered = np.full((height, 1 + rows.shape[1]), 2, np.uint8)  # Filter 2 stores each row less the one above.
    filtered[:, 1:] = rows
    filtered[1:, 1:] -= rows[:-1]
    header = struct.pack(">IIBBBBB", width, height, 8 * image.itemsize, PNG_COLOUR_TYPES[bands], 0, 0, 0)
    data = zlib.compress(filtered.data, 3)
    pieces = [b"IDAT" + data[start : start + 2**24] for start in range(0, len(data), 2**24)]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, *pieces, b"IEND")
    )


def tiff(image: np.ndarray, info: FileInfo, path: Path) -> bytearray:
    """Uncompressed, with what the bands mean and the nodata value."""
    image = whole_samples(image)
    if image.nbytes > 4e9:
        raise InputError(f"{path} would be over 4 GB, too large for this command's TIFFs. Write a .npy file.")
    height, width, bands = image.shape[-3:]
    colour = info.colour or ("rgb" if bands >= 3 else "gray")
    photometric, colour_bands = TIFF_COLOURS[colour]
    if colour == "lab" and image.dtype.kind == "u":  # TIFF's a and b are signed.
        image = image.copy()
        image[..., 1:3] ^= 1 << (8 * image.itemsize - 1)
    alpha, row_bytes = 1 if info.premultiplied else 2, width * bands * image.itemsize
    strip_rows = max(1, STRIP_BYTES // row_bytes)
    starts = range(0, height * row_bytes, strip_rows * row_bytes)
    file, link = bytearray(b"II*\0" + bytes(4)), 4
    for page in image.reshape(-1, height, width, bands):
        tags = {
            256: ("I", [width]),
            257: ("I", [height]),
            258: ("H", [8 * image.itemsize] * bands),
            259: ("H", [1]),  # no compression
            262: ("H", [photometric]),
            273: ("I", [len(file) + start for start in starts]),
            277: ("H", [bands]),
            278: ("I", [strip_rows]),
            279: ("I", [min(starts.step, starts.stop - start) for start in starts]),
            338: ("H", [alpha * (band == info.alpha) for band in range(colour_bands, bands)]),
            339: ("H", [1 + (image.dtype.kind == "i")] * bands),
            42113: ("B", [] if info.nodata is None else list(b"%d\0" % info.nodata)),  # GDAL's
        }
        file += page.astype(page.dtype.newbyteorder("<"), copy=False).tobytes()
        link = add_directory(file, link, {code: tag for code, tag in tags.items() if tag[1]})
    return file


def add_directory(file: bytearray, link: int, tags: dict[int, tuple[str, list[int]]]) -> int:
    """`link` is where the previous directory points to this one. Returns where this one points to the next."""
    entries = []
    for code, (letter, values) in tags.items():
        file += bytes(len(file) % 2)
        packed = struct.pack(f"<{len(values)}{letter}", *values)
        field = packed if len(packed) <= 4 else struct.pack("<I", len(file))
        file += packed if len(packed) > 4 else b""
        entries.append(struct.pack("<HHI4s", code, TIFF_TYPES[letter], len(values), field))
    file += bytes(len(file) % 2)
    struct.pack_into("<I", file, link, len(file))
    file += struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return len(file) - 4
