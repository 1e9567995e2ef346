"""The `.nic` container. docs/format.md is its specification."""

import functools
import itertools
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from unspool.common.errors import InputError
from unspool.common.sources import Source, source_bytes, source_name

MAGIC = b"\x89NIC"
VERSION = 1
LATENT_PIXELS = 16  # A latent stands for a square of this many pixels a side,
CELL_LATENTS = 4  # and a hyper-latent's cell for a square of this many latents.
STEP_OCTAVE = 256  # The header holds log2 of the quantizer step in these units.
MAX_TILE = 2048

_START = MAGIC + bytes([VERSION])
_FIXED = struct.Struct("<4sBBBB8sIIQIHHhHH")
_CHUNK = struct.Struct("<4sI")
_DTYPES: dict[int, np.dtype] = {8: np.dtype(np.uint8), 16: np.dtype(np.uint16)}
_REMEDY = "Fetch or encode it again."

crc32: Callable[..., int] = imagecodecs.deflate_crc32  # zlib's CRC-32, several times as fast


class Header(NamedTuple):
    """What a `.nic` file says about itself."""

    shape: tuple[int, ...]  # (height, width) or (height, width, bands)
    dtype: np.dtype
    quality: float
    identity: str  # of the weights that decode it
    step: int
    tile: int  # in pixels
    lanes: int
    groups: bytes  # how many bands each plane holds: 1 or 3
    ranges: tuple[int, ...]  # low and high for each band in turn

    @property
    def height(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return self.shape[1]

    @property
    def bands(self) -> int:
        return len(self.ranges) // 2


class Bitstream(NamedTuple):
    """A file whose header and index have been checked. Its tiles are checked as they are read."""

    name: str
    header: Header
    data: memoryview
    offsets: Sequence[int]  # where each tile starts, and where the last one ends
    checksums: Sequence[int]

    def tile(self, number: int) -> memoryview:
        coded = self.data[self.offsets[number] : self.offsets[number + 1]]
        if crc32(coded) != self.checksums[number]:
            raise InputError(f"{self.name} is damaged: tile {number} fails its checksum. {_REMEDY}")
        return coded

    def check_tiles(self) -> None:
        for number in range(len(self.checksums)):
            self.tile(number)


def write(header: Header, tiles: Sequence[bytes], chunks: Iterable[tuple[bytes, bytes]] = ()) -> bytes:
    index = [number for tile in tiles for number in (len(tile), crc32(tile))]
    rest = header.groups + struct.pack(f"<{len(header.ranges)}H{len(index)}I", *header.ranges, *index)
    rest += b"".join(_CHUNK.pack(tag, len(contents)) + contents for tag, contents in chunks)
    header_length = _FIXED.size + len(rest) + 4
    fixed = _FIXED.pack(
        MAGIC,
        VERSION,
        8 * header.dtype.itemsize,
        len(header.shape),
        header.lanes,
        bytes.fromhex(header.identity),
        header.height,
        header.width,
        header_length + sum(map(len, tiles)),
        header_length,
        header.bands,
        len(header.groups),
        header.step,
        round(1000 * header.quality),
        header.tile,
    )
    return b"".join([fixed, rest, struct.pack("<I", crc32(fixed + rest)), *tiles])


def parse(source: Source, name: str) -> Bitstream:
    data = memoryview(source) if type(source) is bytes else source_bytes(source, name).data
    size = len(data)
    if size < _FIXED.size or data[:5] != _START:
        raise _foreign(bytes(data[:5]), size, name)
    _, _, bits, axes, lanes, identity, height, width, length, header_length, bands, planes, step, quality, tile = (
        _FIXED.unpack_from(data)
    )

    if size < header_length <= length:
        raise InputError(f"{name} is truncated: it has {size:,} of {length:,} bytes. {_REMEDY}")
    end = header_length - 4
    if not _FIXED.size <= end <= size - 4 or zlib.crc32(data[:end]) != int.from_bytes(
        data[end:header_length], "little"
    ):
        raise InputError(f"{name} is damaged: its header fails its checksum. {_REMEDY}")
    if size != length:
        fault = "is truncated" if size < length else "has trailing bytes"
        raise InputError(f"{name} {fault}: it has {size:,} bytes and should have {length:,}. {_REMEDY}")

    index = _FIXED.size + planes + 4 * bands
    if index > end or not (height and width):
        raise _invalid(name, f"{height}x{width} pixels of {bands} bands, in {header_length} bytes")
    try:
        groups, ranges = _settings(bits, axes, lanes, planes, step, tile, data[_FIXED.size : index].tobytes())
    except ValueError as error:
        raise _invalid(name, str(error)) from None
    tiles = planes * -(-height // tile) * -(-width // tile)
    position = index + 8 * tiles
    if position > end:
        raise _invalid(name, f"an index too short for {tiles:,} tiles")
    shortest, offsets, checksums = _index(data, index, tiles, header_length)
    if shortest < 4 * lanes:
        raise _invalid(name, "a tile too short for its lanes")
    if offsets[-1] != length:
        raise _invalid(name, "tiles that do not fill the file")
    while position + _CHUNK.size <= end:
        position += _CHUNK.size + _CHUNK.unpack_from(data, position)[1]
    if position != end:
        raise _invalid(name, "a chunk that overruns the header")

    shape = (height, width, bands)[:axes]
    header = Header(shape, _DTYPES[bits], quality / 1000, identity.hex(), step, tile, lanes, groups, ranges)
    return Bitstream(name, header, data, offsets, checksums)


def _index(data: memoryview, index: int, tiles: int, start: int) -> tuple[int, Any, Any]:
    """The shortest tile's length, and the tiles' offsets and checksums. NumPy pays off only for a long index."""
    if tiles < 64:
        numbers = struct.unpack_from(f"<{2 * tiles}I", data, index)
        return min(numbers[::2]), list(itertools.accumulate(numbers[::2], initial=start)), numbers[1::2]
    lengths, checksums = np.frombuffer(data, "<u4", 2 * tiles, index).reshape(-1, 2).T.astype(np.int64, order="C")
    return lengths.min(), np.concatenate([[start], lengths]).cumsum().data, checksums.data


@functools.lru_cache(maxsize=64)
def _settings(
    bits: int, axes: int, lanes: int, planes: int, step: int, tile: int, band_table: bytes
) -> tuple[bytes, tuple[int, ...]]:
    """Check what a dataset's files have in common, and return the band groups and ranges."""
    groups, bands = band_table[:planes], (len(band_table) - planes) // 4
    if bits not in _DTYPES or not bands or not (axes == 3 or (axes == 2 and bands == 1)):
        raise ValueError(f"{bands} {bits}-bit bands on {axes} axes")
    if lanes not in (1, 2, 4, 8, 16, 32) or tile % 64 or not 0 < tile <= MAX_TILE or abs(step) > 8 * STEP_OCTAVE:
        raise ValueError(f"{lanes} lanes, tile size {tile} and step {step}")
    if groups.strip(b"\1\3") or sum(groups) != bands:
        raise ValueError(f"band groups that do not make {bands} bands")
    ranges = struct.unpack_from(f"<{2 * bands}H", band_table, planes)
    for low, high in zip(ranges[::2], ranges[1::2], strict=True):
        if not low <= high < 1 << bits:
            raise ValueError(f"the value range {low} to {high}")
    return groups, ranges


def read_header(source: Source, name: str | None = None) -> Header:
    """Check a `.nic` file's header and length, and return what it says. No tile is read."""
    return parse(source, name or source_name(source)).header


def _foreign(start: bytes, size: int, name: str) -> InputError:
    if not size or start[:4] != MAGIC[:size]:
        found = f"it starts with {start[:4]!r}" if size else "it is empty"
        return InputError(f"{name} is not a .nic file: {found}. Encode images with `unspool encode` first.")
    if size > 4 and start[4] != VERSION:
        return InputError(f"{name} has .nic version {start[4]}, not {VERSION}. Upgrade Unspool, unless it is damaged.")
    return InputError(f"{name} is truncated: its {size} bytes do not hold a header. {_REMEDY}")


def _invalid(name: str, found: str) -> InputError:
    return InputError(f"{name} has an invalid header, with {found}. {_REMEDY}")
