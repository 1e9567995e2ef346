"""Reading version 1, which holds the learned method only. Nothing writes it any more."""

import functools
import itertools
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unspool.codec.format.header import (
    SEALED,
    Bitstream,
    FileBytes,
    Header,
    bad_header_checksum,
    check_learned,
    invalid,
    long_index,
    no_header,
    wrong_length,
)
from unspool.common.band_meaning import BandMeaning

_FIXED = struct.Struct("<5xBBB8sIIQIHHhHH")
_CHUNK = struct.Struct("<4sI")


class _Fixed(NamedTuple):
    bits: int
    axes: int
    lanes: int
    identity: bytes
    height: int
    width: int
    length: int
    header_length: int
    bands: int
    planes: int
    step: int
    quality: int
    tile: int


def parse(data: FileBytes, name: str) -> Bitstream:
    size = len(data)
    if size < _FIXED.size:
        raise no_header(name, size)
    fixed = _Fixed._make(_FIXED.unpack(data[: _FIXED.size]))
    if size < fixed.header_length <= fixed.length:
        raise wrong_length(name, size, fixed.length)
    head, end = data[: fixed.header_length], fixed.header_length - 4
    if not _FIXED.size <= end <= size - 4 or zlib.crc32(head) != SEALED:
        raise bad_header_checksum(name)
    if size != fixed.length:
        raise wrong_length(name, size, fixed.length)

    index = _FIXED.size + fixed.planes + 4 * fixed.bands
    if index > end or not (fixed.height and fixed.width):
        raise invalid(name, f"{fixed.height}x{fixed.width} pixels of {fixed.bands} bands, in {len(head)} bytes")
    try:
        # Without the two lengths, these bytes are the same for a dataset's files of one size.
        header, tiles = _describe(b"".join([head[:24], bytes(12), head[36:index]]))
    except ValueError as error:
        raise invalid(name, error) from None
    position = index + 8 * tiles
    if position > end:
        raise invalid(name, f"an index too short for {tiles:,} tiles")
    offsets: Sequence[int]
    checksums: Sequence[int]
    if tiles < 64:
        numbers = struct.unpack_from(f"<{2 * tiles}I", head, index)
        shortest, checksums = min(numbers[::2]), numbers[1::2]
        offsets = list(itertools.accumulate(numbers[::2], initial=len(head)))
    else:
        shortest, offsets, checksums = long_index(head, index, tiles, 4)
    if shortest < 4 * fixed.lanes:
        raise invalid(name, "a tile too short for its lanes")
    if offsets[-1] != size:
        raise invalid(name, "tiles that do not fill the file")
    while position + _CHUNK.size <= end:
        position += _CHUNK.size + _CHUNK.unpack_from(head, position)[1]
    if position != end:
        raise invalid(name, "a chunk that overruns the header")
    return Bitstream(name, header, data, offsets, checksums, {})


@functools.lru_cache(maxsize=1024)
def _describe(stored: bytes) -> tuple[Header, int]:
    """The header, and the number of tiles."""
    fixed = _Fixed._make(_FIXED.unpack_from(stored))
    if fixed.bits not in (8, 16) or not fixed.bands or not (fixed.axes == 3 or (fixed.axes, fixed.bands) == (2, 1)):
        raise ValueError(f"{fixed.bands} {fixed.bits}-bit bands on {fixed.axes} axes")
    dtype = np.dtype(f"u{fixed.bits // 8}")
    header = Header(
        shape=(fixed.height, fixed.width, fixed.bands)[: fixed.axes],
        dtype=dtype,
        quality=fixed.quality / 1000,
        identity=fixed.identity.hex(),
        step=fixed.step,
        tile=fixed.tile,
        lanes=fixed.lanes,
        groups=stored[_FIXED.size : _FIXED.size + fixed.planes],
        ranges=struct.unpack_from(f"<{2 * fixed.bands}H", stored, _FIXED.size + fixed.planes),
        version=1,
        meaning=BandMeaning.assumed(fixed.bands, dtype),
    )
    check_learned(header)
    return header, fixed.planes * header.plane_tiles
