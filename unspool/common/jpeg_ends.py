"""Telling whether JPEG data holds all its pixels.

libjpeg paints what is missing gray and only warns, and the end marker proves nothing either way. So data in doubt is
decoded again with noise after it. The pixels stay the same only if the decoder needed no more.
"""

from collections.abc import Callable

import numpy as np

END_MARKER = b"\xff\xd9"
# The restart markers let the decoder reach some of the noise wherever the data broke off.
_NOISES = [
    b"".join(bytes(first * index % 255 for index in range(1, 200)) + bytes([0xFF, 0xD0 + n % 8]) for n in range(16))
    for first in (0x4D, 0x92, 0xD6)
]


def decoded_if_whole(body: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray | None:
    """`body` is all that comes before the end marker. This cannot notice that whole scans are missing."""
    plain = decode(body + END_MARKER)
    return plain if all(np.array_equal(plain, decode(body + noise + END_MARKER)) for noise in _NOISES) else None


def decoded_without_end(data: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray | None:
    """For data that has no end marker, and may have padding in its place."""
    # A download that broke off can leave zeros, which decode as pixels. Real data seldom ends in more than one.
    body = data.rstrip(b"\0")
    for zeros in range(min(len(data) - len(body), 1) + 1):
        pixels = decoded_if_whole((body + bytes(zeros)).rstrip(b"\xff"), decode)
        if pixels is not None:
            return pixels
    return None
