"""Telling an image's format from its first bytes."""

import re

import numpy as np

from unspool.tiff.directories import SIGNATURES

_SIGNATURES = {
    "tiff": b"|".join(map(re.escape, SIGNATURES)),
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM",
    "jpeg2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "pnm": rb"P[1-6][ \t\r\n]",
    "webp": rb"RIFF....WEBP",
    "avif": rb"....ftypavi[fs]",
}
_ANY_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (k.encode(), v) for k, v in _SIGNATURES.items()), re.DOTALL)


def sniff(data: bytes | bytearray | memoryview | np.ndarray) -> str | None:
    """Name the image format from the leading bytes, or return None."""
    head = bytes(memoryview(data).cast("B")[:16]) if len(data) else b""  # type: ignore[arg-type]
    found = _ANY_SIGNATURE.match(head)
    return found.lastgroup if found else None
