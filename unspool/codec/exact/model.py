"""A page's model as a file stores it, a deflated list of small numbers, and as the kernels read it.

The kernels follow a model's offsets and counts without checking them, so unpacking checks every one. Only the weights
may be anything: the sums that they enter wrap around, and are then clamped.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unspool.codec.exact.layout import (
    AT_BUCKETS,
    AT_COUNT,
    AT_FIRST,
    AT_LEVELS,
    AT_SEED,
    AT_STRIDE,
    AT_TABLES,
    AT_WEIGHTS,
    BAND_WORDS,
    CLASS_WORDS,
    CLASSES,
    CONTEXTS,
    TOKENS,
    WEIGHTS,
)
from unspool.codec.exact.tables import LARGEST_ROOT, fill_buckets
from unspool.common.jit import jit

_SETTINGS = AT_BUCKETS - AT_SEED
_NUMBER_BYTES = 5
_MOST_BYTES_A_BAND = 2**17  # inflated


class BandModel(NamedTuple):
    levels: np.ndarray  # the values that the band's samples decode to, ascending
    settings: np.ndarray  # the words from AT_SEED to AT_BUCKETS
    weights: np.ndarray  # [CLASSES, WEIGHTS - 1], without the weight that makes the neighbours' add up to one
    context_tables: np.ndarray = np.zeros(CONTEXTS, np.int64)
    roots: np.ndarray = np.ones((1, TOKENS), np.int64)


def pack_model(bands: Sequence[BandModel]) -> bytes:
    """Each part gets its own deflate block if that is shorter, since their numbers have little in common."""
    whole, blocks = (zlib.compressobj(9, wbits=-15) for _ in range(2))
    parts = [_as_bytes(np.concatenate(part).astype(np.int64)).tobytes() for band in bands for part in _parts(band)]
    apart = b"".join(blocks.compress(part) + blocks.flush(zlib.Z_BLOCK) for part in parts) + blocks.flush()
    return min(whole.compress(b"".join(parts)) + whole.flush(), apart, key=len)


def _parts(band: BandModel) -> list[list[Sequence[int] | np.ndarray]]:
    gaps = np.diff(band.levels)
    is_even = not len(gaps) or (gaps == gaps[0]).all()
    levels: list[Sequence[int] | np.ndarray] = [[len(band.levels), band.levels[0]]]
    levels += [[gaps.max(initial=1)]] if is_even else [[0], gaps]
    tables: list[Sequence[int] | np.ndarray] = [[len(band.roots)], np.diff(band.context_tables, prepend=0)]
    for roots in band.roots:
        used = np.trim_zeros(roots, "b")
        tables += [[len(used)], np.diff(used, prepend=0)]
    return [levels, [band.settings, band.weights.ravel()], tables]


def unpack_model(stored: bytes | memoryview, bands: int, dtype: np.dtype) -> np.ndarray:
    """The model's words. Raises ValueError unless they are safe for the kernels to follow."""
    return model_words(as_numbers(np.frombuffer(inflate_model(stored, bands), np.uint8)), bands, *value_range(dtype))


def value_range(dtype: np.dtype) -> tuple[int, int]:
    lowest = -(2**15) if dtype.kind == "i" else 0
    return lowest, lowest + 256**dtype.itemsize - 1


def inflate_model(stored: bytes | memoryview, bands: int) -> bytes:
    inflater = zlib.decompressobj(-15)
    try:
        inflated = inflater.decompress(stored, bands * _MOST_BYTES_A_BAND)
    except zlib.error:
        raise ValueError("it does not inflate") from None
    if not inflated or not inflater.eof or inflater.unused_data:
        raise ValueError("it does not end where it should")
    return inflated


@jit
def _as_bytes(numbers: np.ndarray) -> np.ndarray:
    data, size = np.empty(_NUMBER_BYTES * len(numbers), np.uint8), 0
    for number in numbers:
        folded = number << 1 ^ number >> 63
        while folded > 127:
            data[size] = folded & 127 | 128
            folded >>= 7
            size += 1
        data[size] = folded
        size += 1
    return data[:size]


@jit
def as_numbers(data: np.ndarray) -> np.ndarray:
    numbers, count, folded, shift = np.empty(len(data), np.int32), 0, 0, 0
    for byte in data:
        folded |= (int(np.int64(byte)) & 127) << shift
        shift += 7
        if folded >> 32 or shift > 7 * _NUMBER_BYTES:
            raise ValueError("a number is too large")
        if byte < 128:
            numbers[count] = folded >> 1 ^ -(folded & 1)
            count, folded, shift = count + 1, 0, 0
    if shift:
        raise ValueError("it ends inside a number")
    return numbers[:count]


@jit
def _take(numbers: np.ndarray, start: int, count: int) -> tuple[np.ndarray, int]:
    if start + count > len(numbers):
        raise ValueError("it ends early")
    return numbers[start : start + count], start + count


@jit
def _read_levels(
    numbers: np.ndarray, at: int, record: np.ndarray, listed: np.ndarray, lowest: int, highest: int
) -> int:
    head, at = _take(numbers, at, 3)
    count, level, stride = np.int64(head[0]), np.int64(head[1]), np.int64(head[2])
    if count < 1 or stride < 0 or level < lowest or level + (count - 1) * stride > highest:
        raise ValueError("its levels do not fit the sample type")
    record[AT_COUNT], record[AT_FIRST], record[AT_STRIDE] = count, level, stride
    if not stride:
        gaps, at = _take(numbers, at, count - 1)
        listed[0] = level
        for rank in range(1, count):
            level += gaps[rank - 1]
            if gaps[rank - 1] < 1 or level > highest:
                raise ValueError("its levels do not fit the sample type")
            listed[rank] = level
    return at


@jit
def _read_weights(numbers: np.ndarray, at: int, record: np.ndarray) -> int:
    settings, at = _take(numbers, at, _SETTINGS)
    for place in range(_SETTINGS):
        record[AT_SEED + place] = settings[place]
    if not 0 <= record[AT_SEED] < record[AT_COUNT] or not 0 <= record[AT_SEED + 1] < 2**22:
        raise ValueError("its seed is out of range")
    for kind in range(CLASSES):
        weights, at = _take(numbers, at, WEIGHTS - 1)
        first, west = AT_WEIGHTS + kind * CLASS_WORDS, 1024
        for place in range(WEIGHTS - 1):
            record[first + 1 + place] = weights[place]
            west -= weights[place] if place < 13 else 0
        record[first] = west
    return at


@jit
def _read_tables(numbers: np.ndarray, at: int, record: np.ndarray, before: int) -> tuple[np.ndarray, int]:
    head, at = _take(numbers, at, 1 + CONTEXTS)
    tables, table = head[0], 0
    for context in range(CONTEXTS):
        table += head[1 + context]
        if not 0 <= table < tables <= CONTEXTS:
            raise ValueError("a context has no table")
        record[AT_TABLES + context] = before + table
    buckets, room = np.empty(tables * 2 * TOKENS, np.int32), np.empty((5, TOKENS), np.int64)
    roots = room[4]
    for table in range(tables):
        head, at = _take(numbers, at, 1)
        if not 0 < head[0] <= TOKENS:
            raise ValueError("a table has too few or too many tokens")
        changes, at = _take(numbers, at, head[0])
        roots[:], root = 0, 0
        for token in range(len(changes)):
            root += changes[token]
            if not 0 <= root <= LARGEST_ROOT:
                raise ValueError("a frequency is out of range")
            roots[token] = root
        if not root:
            raise ValueError("a table ends in an unused token")
        fill_buckets(roots, buckets[table * 2 * TOKENS :], room)
    return buckets, at


@jit
def model_words(numbers: np.ndarray, bands: int, lowest: int, highest: int) -> np.ndarray:
    records, listed = np.zeros((bands, BAND_WORDS), np.int32), np.empty(len(numbers) + 1, np.int32)
    parts = [records.ravel()]
    at = tables = levels = int(np.int64(0))  # Numba would compile each callee again for a literal.
    for record in records:
        at = _read_weights(numbers, _read_levels(numbers, at, record, listed[levels:], lowest, highest), record)
        record[AT_LEVELS] = levels
        levels += 0 if record[AT_STRIDE] else record[AT_COUNT]
        buckets, at = _read_tables(numbers, at, record, tables)
        parts.append(buckets)
        tables += len(buckets) // (2 * TOKENS)
    if at != len(numbers):
        raise ValueError("it has numbers left over")
    parts.append(listed[:levels])
    for record in records:
        record[AT_BUCKETS] = records.size
        record[AT_LEVELS] += records.size + tables * 2 * TOKENS
    words, at = np.empty(records.size + tables * 2 * TOKENS + levels, np.int32), 0
    for part in parts:
        for word in part:
            words[at] = word
            at += 1
    return words
