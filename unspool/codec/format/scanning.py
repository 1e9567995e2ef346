"""Parsing a batch of usual files at once: learned ones of version 2, in memory, of any sizes but few settings.

Python takes longer to parse a small file than the GPU takes to decode it. Here one file of each kind is parsed, and
compiled code makes the same checks of the rest. It never explains itself. At anything unusual or wrong it gives up, and
the files go through `parse`, which does.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unspool.codec.format.bitstream import Header, parse
from unspool.codec.format.header import SEALED, crc32
from unspool.codec.format.version2 import START
from unspool.common.addresses import bytes_at
from unspool.common.cores import core_count
from unspool.common.errors import InputError
from unspool.common.jit import jit
from unspool.common.sources import changed
from unspool.common.streaming_copy import streaming_join
from unspool.common.threads import host_threads, run_together

MOST_KINDS = 32
COPYING_THREADS, BYTES_A_THREAD = 4, 2**20  # The GPU waits for a batch's first copy.
KIND, HEIGHT, WIDTH, _ADDRESS, _SIZE, _SETTINGS, _INDEX, _END, _FIRST_TILE, _COLUMNS = range(10)
_LONGEST_HEADER, _LONGEST_SIDE = 2**14, 2**20
_FLAGS_IN_SETTINGS, _POLYNOMIAL = 3, 0xEDB88320
_START = np.frombuffer(START, np.uint8)


class Scan(NamedTuple):
    kinds: list[Header]  # of the first file with each set of settings. The others differ only in height and width.
    files: np.ndarray  # a row for each, with its KIND, HEIGHT and WIDTH
    tiles: np.ndarray  # each one's address, length and checksum
    buffers: Sequence[Any]


class ScannedTiles:
    """Some tiles of a scan, still in their files and not yet checked."""

    def __init__(self, scan: Scan, first: int, names: Sequence[str], wanted: np.ndarray) -> None:
        """`wanted` has each tile's file, counted from `first`, and its number there."""
        self._buffers, self._names, self._wanted = scan.buffers[first : first + len(names)], names, wanted
        self._tiles = scan.tiles[scan.files[first + wanted[:, 0], _FIRST_TILE] + wanted[:, 1]]
        self.lengths = np.ascontiguousarray(self._tiles[:, 1])

    def copy_into(self, room: np.ndarray) -> Callable[[], None]:
        parts = min(core_count(COPYING_THREADS), 1 + len(room) // BYTES_A_THREAD)
        cuts, ends = [len(self._tiles) * part // parts for part in range(parts + 1)], np.r_[0, self.lengths.cumsum()]
        runs = itertools.pairwise(cuts)
        jobs = [functools.partial(streaming_join, self._tiles[a:b], room[ends[a] :]) for a, b in runs]
        run_together(host_threads(), jobs)
        return functools.partial(self._check, room)

    def _check(self, room: np.ndarray) -> None:
        """One checksum of the whole copy, made of the tiles' own, checks them all."""
        if _joint_checksum(self._tiles) != crc32(room):
            for file, number in self._wanted.tolist():
                parse(self._buffers[file], self._names[file]).tile(number)
            raise changed(f"A file from {self._names[0]} to {self._names[-1]}")


def scan_files(sources: Sequence[Any]) -> Scan | None:
    types, count = set(map(type, sources)), len(sources)
    files = np.empty((count, _COLUMNS), np.int64)
    if types == {bytes}:
        buffers: Sequence[Any] = tuple(sources)
        files[:, _ADDRESS] = np.frombuffer(bytes((ctypes.c_char_p * count)(*buffers)), np.int64)
    elif types <= {bytes, bytearray, memoryview, np.ndarray}:
        try:
            buffers = [np.frombuffer(source, np.uint8) for source in sources]
        except (TypeError, ValueError, BufferError):
            return None
        files[:, _ADDRESS] = [buffer.ctypes.data for buffer in buffers]
    else:
        return None
    files[:, _SIZE] = np.fromiter(map(len, buffers), np.int64, count)
    try:
        kinds = [parse(buffers[file], "").header for file in _read_headers(files).tolist()]
    except InputError:
        return None
    if not kinds or any(kind.method != "learned" for kind in kinds):
        return None
    tiles = _read_indices(files, np.array([(kind.tile, len(kind.groups), 3 * kind.lanes) for kind in kinds]))
    return Scan(kinds, files, tiles, buffers) if len(tiles) else None


def _times_x(polynomial: int, power: int) -> int:
    for _ in range(power):
        polynomial = polynomial >> 1 ^ _POLYNOMIAL * (polynomial & 1)
    return polynomial


_CRC_TABLE = np.array([_times_x(byte, 8) for byte in range(256)])


@jit
def _product(first: int, second: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        product ^= second & -(first >> bit & 1)
        second = second >> 1 ^ _POLYNOMIAL & -(second & 1)
    return product


@jit
def _joint_checksum(tiles: np.ndarray) -> int:
    """Appending n bytes multiplies a CRC by x to the 8n, and adds their own."""
    powers = np.empty(32, np.int64)
    powers[0] = 1 << 23  # x to the 8
    for bit in range(1, 32):
        powers[bit] = _product(powers[bit - 1], powers[bit - 1])
    crc = np.int64(0)
    for _, length, checksum in tiles:
        for bit in range(32):
            if length >> bit & 1:
                crc = _product(crc, powers[bit])
        crc ^= checksum
    return int(crc)


@jit
def _varint(data: np.ndarray, at: int) -> tuple[int, int]:
    """The number and where it ends, which is past the data's end if it does not."""
    number = 0
    for place in range(at, min(at + 5, len(data))):
        number |= (int(np.int64(data[place])) & 127) << 7 * (place - at)
        if data[place] < 128:
            return number, place + 1
    return 0, len(data) + 1


@jit
def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    differences = len(first) ^ len(second)
    for place in range(min(len(first), len(second))):
        differences |= first[place] != second[place]
    return not differences


@jit
def _read_headers(files: np.ndarray) -> np.ndarray:
    """Fill in the table, and return the first file of each kind, or none to give up."""
    firsts, kinds = np.empty(MOST_KINDS, np.int64), 0
    for number, file in enumerate(files):
        data = bytes_at(file[_ADDRESS], file[_SIZE])
        rest, at = _varint(data, np.int64(len(_START)))
        if not _are_equal(data[: len(_START)], _START) or rest < 4 or at + rest > min(len(data), _LONGEST_HEADER):
            return firsts[:0]
        crc, head = 0xFFFFFFFF, data[: at + rest - 4]
        for byte in data[: at + rest]:
            crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 255]
        described, at = _varint(head, at)
        index = at + described
        height, at = _varint(head, at)
        width, at = _varint(head, at)
        is_sound = crc ^ 0xFFFFFFFF == SEALED and at < index <= len(head)
        if not is_sound or not 0 < min(height, width) <= max(height, width) < _LONGEST_SIDE:
            return firsts[:0]
        kind = 0
        while kind < kinds:
            other = files[firsts[kind]]
            if _are_equal(head[at:index], bytes_at(other[_ADDRESS], other[_INDEX])[other[_SETTINGS] :]):
                break
            kind += 1
        if kind == MOST_KINDS:
            return firsts[:0]
        if kind == kinds:
            firsts[kind], kinds = number, kinds + 1
        file[KIND], file[HEIGHT], file[WIDTH] = kind, height, width
        file[_SETTINGS], file[_INDEX], file[_END] = at, index, len(head)
    return firsts[:kinds]


@jit
def _number(data: np.ndarray, at: int, size: int) -> int:
    number = 0
    for place in range(size):
        number |= int(np.int64(data[at + place])) << 8 * place
    return number


@jit
def _read_indices(files: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Every tile, or none to give up. `kinds` has each one's tile size, planes and shortest tile."""
    tiles, count = np.empty(((files[:, _END] - files[:, _INDEX]).sum() // 6, 3), np.int64), 0
    for file in files:
        head, (side, planes, shortest) = bytes_at(file[_ADDRESS], file[_END]), kinds[file[KIND]]
        length_bytes = 4 if head[file[_SETTINGS] + _FLAGS_IN_SETTINGS] & 1 else 2
        own, at, start = planes * -(-file[HEIGHT] // side) * -(-file[WIDTH] // side), file[_INDEX], len(head) + 4
        if at + own * (length_bytes + 4) > len(head):
            return tiles[:0]
        file[_FIRST_TILE] = count
        for _ in range(own):
            length, checksum = _number(head, at, length_bytes), _number(head, at + length_bytes, np.int64(4))
            if length < shortest:
                return tiles[:0]
            tiles[count, 0], tiles[count, 1], tiles[count, 2] = file[_ADDRESS] + start, length, checksum
            count, at, start = count + 1, at + length_bytes + 4, start + length
        while at < len(head):  # chunks
            length, at = _varint(head, at + 4)
            at += length
        if at != len(head) or start != file[_SIZE]:
            return tiles[:0]
    return tiles[:count]
