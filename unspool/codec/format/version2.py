"""Reading and writing version 2.

Datasets hold millions of small files, and the GPU decodes one in a few microseconds. So whatever has its usual value is
left out, and what files have in common lies in one run of bytes, the description, which is parsed once and then looked
up by those bytes.
"""

import enum
import functools
import itertools
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from unspool.codec.format.fields import Fields, varints
from unspool.codec.format.header import (
    MAGIC,
    SEALED,
    TUNES,
    Bitstream,
    FileBytes,
    Header,
    bad_header_checksum,
    check_learned,
    crc32,
    invalid,
    long_index,
    no_header,
    wrong_length,
)
from unspool.common.band_meaning import BandMeaning

START = MAGIC + b"\2"
SAMPLE_TYPES = tuple(map(np.dtype, (np.uint8, np.uint16, np.int16)))  # A type's place here is its code in files.
EXACT_TILES = range(32, 513)

_LEARNED, _EXACT = 0, 1
_COMMON = struct.Struct("<BBBBH")  # method, sample type, axes, flags, tile
_LEARNED_FIELDS = struct.Struct("<8shHBB")  # identity, step, quality, lanes, tuning
_NEWER = "which may need a newer Unspool"


class _Flag(enum.IntEnum):
    LONG_TILES = 1
    MEANING = 2
    NODATA = 4
    BAND_TABLE = 8


class _Expected(NamedTuple):
    """What a description says, and what that makes of the index."""

    header: Header
    tiles: int
    length_bytes: int  # of a tile's length in the index
    short_index: struct.Struct | None  # None if it is long
    shortest_tile: int


def write(header: Header, tiles: Sequence[bytes | memoryview], chunks: Iterable[tuple[bytes, bytes]] = ()) -> bytes:
    long_tiles = max(map(len, tiles)) > 0xFFFF
    description = _pack_description(header, long_tiles)
    entry = struct.Struct("<II" if long_tiles else "<HI")
    rest = b"".join(
        [
            varints(len(description)),
            description,
            *(entry.pack(len(tile), crc32(tile)) for tile in tiles),
            *(tag + varints(len(contents)) + contents for tag, contents in chunks),
        ]
    )
    head = START + varints(len(rest) + 4) + rest
    return b"".join([head, struct.pack("<I", crc32(head)), *tiles])


def parse(data: FileBytes, start: bytes, name: str) -> Bitstream:
    """`start` is the file's first 128 bytes."""
    size = len(data)
    if size > 6 and start[6] < start[5] < 122:  # The whole header is at hand, and its two lengths are a byte each.
        header_length, first, index = 6 + start[5], 7, 7 + start[6]
        head: bytes | memoryview = start[:header_length]
    else:
        fields = Fields(start, len(START))
        try:
            header_length = fields.varint() + fields.position
            index = fields.varint() + fields.position
        except ValueError:
            raise no_header(name, size) from None
        head, first = data[: header_length if header_length <= size else 0], fields.position
    if header_length > size:
        raise no_header(name, size)
    if zlib.crc32(head) != SEALED:
        raise bad_header_checksum(name)

    try:
        header, tiles, length_bytes, short_index, shortest_tile = _describe(bytes(head[first:index]))
        chunks_start, end = index + (length_bytes + 4) * tiles, header_length - 4
        if chunks_start > end:
            raise ValueError(f"an index too short for {tiles:,} tiles")
        chunks = _chunks(Fields(head[:end], chunks_start)) if chunks_start < end else {}
    except ValueError as error:
        raise invalid(name, error) from None
    offsets: Sequence[int]
    checksums: Sequence[int]
    if short_index is None:
        shortest, offsets, checksums = long_index(memoryview(head), index, tiles, length_bytes)
    elif tiles == 1:
        shortest, checksum = short_index.unpack_from(head, index)
        offsets, checksums = (header_length, header_length + shortest), (checksum,)
    else:
        numbers = short_index.unpack_from(head, index)
        shortest, checksums = min(numbers[::2]), numbers[1::2]
        offsets = list(itertools.accumulate(numbers[::2], initial=header_length))
    if offsets[-1] != size:
        raise wrong_length(name, size, offsets[-1])
    if shortest < shortest_tile:
        raise invalid(name, "a tile too short for its lanes")
    return Bitstream(name, header, data, offsets, checksums, chunks)


def _chunks(fields: Fields) -> dict[bytes, memoryview]:
    chunks = {}
    while fields.left:
        tag = bytes(fields.take(4))
        chunks[tag] = fields.take(fields.varint())
    return chunks


def _usual_band_table(bands: int, dtype: np.dtype) -> tuple[bytes, tuple[int, ...]]:
    groups = b"\3" + b"\1" * (bands - 3) if bands in (3, 4) else b"\1" * bands
    return groups, (0, 256**dtype.itemsize - 1) * bands


def _pack_description(header: Header, long_tiles: bool) -> bytes:
    flags, optional = _Flag.LONG_TILES * long_tiles, b""
    if header.meaning != BandMeaning.assumed(header.bands, header.dtype):
        flags, optional = flags | _Flag.MEANING, header.meaning.to_bytes()
    if header.nodata is not None:
        flags, optional = flags | _Flag.NODATA, optional + struct.pack("<i", header.nodata)
    if header.max_error is None:
        method, identity, tune = _LEARNED, bytes.fromhex(header.identity), TUNES.index(header.tune)
        own = _LEARNED_FIELDS.pack(identity, header.step, round(1000 * header.quality), header.lanes, tune)
        if (header.groups, header.ranges) != _usual_band_table(header.bands, header.dtype):
            flags |= _Flag.BAND_TABLE
            own += varints(len(header.groups)) + header.groups + struct.pack(f"<{len(header.ranges)}H", *header.ranges)
    else:
        method, own = _EXACT, varints(header.max_error)
    common = _COMMON.pack(method, SAMPLE_TYPES.index(header.dtype), len(header.shape), flags, header.tile)
    return varints(header.height, header.width) + common + varints(*header.shape[:-3], header.bands) + optional + own


@functools.lru_cache(maxsize=4096)
def _describe(stored: bytes) -> _Expected:
    fields = Fields(stored)
    size = fields.varint(), fields.varint()
    if not 0 < min(size) <= max(size) < 2**32:
        raise ValueError(f"{size[0]}x{size[1]} pixels")
    settings, length_bytes = _settings(stored[fields.position :])
    shape = settings.shape
    header = settings._replace(shape=(*shape[:-3], *size, *shape[2:][-1:]))
    exact = header.max_error is not None
    tiles = header.pages * (1 + header.plane_tiles) if exact else len(header.groups) * header.plane_tiles
    return _Expected(header, tiles, length_bytes, _short_index(tiles, length_bytes), 3 * header.lanes)


@functools.lru_cache(maxsize=128)
def _short_index(tiles: int, length_bytes: int) -> struct.Struct | None:
    return struct.Struct("<" + ("II" if length_bytes == 4 else "HI") * tiles) if tiles < 64 else None


@functools.lru_cache(maxsize=64)
def _settings(stored: bytes) -> tuple[Header, int]:
    """What files of any size share: the header of one pixel, and the bytes of a tile's length."""
    fields = Fields(stored)
    method, sample_type, axes, flags, tile = _COMMON.unpack(fields.take(_COMMON.size))
    if method > _EXACT or sample_type >= len(SAMPLE_TYPES) or flags > sum(_Flag):
        raise ValueError(f"method {method}, sample type {sample_type} and flags {flags}, {_NEWER}")
    dtype, pages, bands = SAMPLE_TYPES[sample_type], fields.varint() if axes == 4 else 1, fields.varint()
    if not (pages and 0 < bands < 2**16 and (axes in (3, 4) or (axes, bands) == (2, 1))):
        raise ValueError(f"{pages} pages of {bands} bands on {axes} axes")
    meaning, nodata = BandMeaning.assumed(bands, dtype), None
    if flags & _Flag.MEANING:
        meaning = BandMeaning.from_bytes(bytes(fields.take(4)), bands)
    if flags & _Flag.NODATA:
        nodata = int.from_bytes(fields.take(4), "little", signed=True)
        if not np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max:
            raise ValueError(f"nodata {nodata} for {dtype} samples")
    shape = (pages, 1, 1, bands) if axes == 4 else (1, 1, bands)[:axes]
    header = Header(shape, dtype, tile=tile, meaning=meaning, nodata=nodata)
    if method == _LEARNED:
        header = _with_learned_fields(header, fields, bool(flags & _Flag.BAND_TABLE))
    else:
        header = header._replace(max_error=fields.varint())
        if tile not in EXACT_TILES:
            raise ValueError(f"tile size {tile}")
    if fields.left:
        raise ValueError("a description longer than its fields")
    return header, 4 if flags & _Flag.LONG_TILES else 2


def _with_learned_fields(header: Header, fields: Fields, has_band_table: bool) -> Header:
    identity, step, quality, lanes, tune = _LEARNED_FIELDS.unpack(fields.take(_LEARNED_FIELDS.size))
    if tune >= len(TUNES) or header.is_stack or header.dtype.kind == "i":
        raise ValueError(f"tuning {tune} of {header.pages} {header.dtype} pages for the learned method, {_NEWER}")
    groups, ranges = _usual_band_table(header.bands, header.dtype)
    if has_band_table:
        groups = bytes(fields.take(fields.varint()))
        ranges = struct.unpack(f"<{2 * header.bands}H", fields.take(4 * header.bands))
    header = header._replace(
        quality=quality / 1000,
        identity=identity.hex(),
        step=step,
        lanes=lanes,
        groups=groups,
        ranges=ranges,
        tune=TUNES[tune],
    )
    check_learned(header)
    return header
