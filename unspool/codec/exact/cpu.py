"""The exact method on the CPU, a tile at a time on each core.

Encoding goes through a page twice: once to count the tokens, from which the tables are made, and once to write them.
Keeping every token between the two would take twice the image's memory.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np

from unspool.codec.exact.layout import (
    AT_COUNT,
    AT_FIRST,
    AT_LEVELS,
    AT_STRIDE,
    AT_TABLES,
    BAD_CHECKSUM,
    BAD_STREAM,
    BAND_WORDS,
    CONTEXTS,
    LANES,
    LOWEST_STATE,
    NO_SAMPLE,
    PLAIN_TOKENS,
    SLOT_BITS,
    TOKENS,
    ExactTile,
)
from unspool.codec.exact.plan import ExactPlan, PagePlan
from unspool.codec.exact.tables import encoder_tables
from unspool.codec.exact.wavefront import READ_AHEAD, walk, wavefront_steps
from unspool.codec.format.header import crc32
from unspool.common.cores import cpu_threads
from unspool.common.forks import per_process
from unspool.common.jit import jit

_RUNS_A_CORE = 2  # Each run of tiles unpacks its page's model.
# The plain bits that follow a folded residual's token, by the residual over 16.
_PLAIN_BITS = np.array([0] + [high.bit_length() + 1 for high in range(1, 4096)], np.int64)


class CpuCoder:
    xp: ModuleType = np
    fewest_samples = 0

    def upload(self, page: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(page)

    def count_values(self, samples: np.ndarray) -> np.ndarray:
        counts = np.zeros((samples.shape[2], 256**samples.itemsize), np.int64)
        _count_values(samples.reshape(-1, samples.shape[2]), counts)
        return counts

    def count_tokens(self, samples: np.ndarray, side: int, rank_of: np.ndarray, model: np.ndarray) -> np.ndarray:
        tiles = _cut(samples, side)

        def count(first: int) -> np.ndarray:
            counts = np.zeros((samples.shape[2], CONTEXTS, TOKENS), np.int64)
            for tile in tiles[first::threads]:
                _count(_record_tile(model, rank_of, tile.copy()), counts)
            return counts

        threads = min(cpu_threads(), len(tiles))
        return np.sum(_on_cores(count, range(threads)), 0)

    def encode_tiles(
        self, samples: np.ndarray, side: int, rank_of: np.ndarray, model: np.ndarray
    ) -> list[memoryview | None]:
        spans, slots = encoder_tables(model)

        def encode(tile: np.ndarray) -> memoryview | None:
            records = _record_tile(model, rank_of, tile.copy())
            stream = _write_stream(records, model, spans, slots, min(len(tile), LANES))
            return memoryview(stream.tobytes()) if stream.nbytes < tile.nbytes else None

        return _on_cores(encode, _cut(samples, side))

    def decode(self, plan: ExactPlan) -> list[np.ndarray]:
        images = [np.empty(shape, dtype) for shape, dtype in plan.images]

        def decode_run(run: tuple[PagePlan, np.ndarray]) -> None:
            page, tiles = run
            model = page.unpacked_model()
            for tile in map(ExactTile._make, tiles.tolist()):
                pages = (
                    images[page.image].view(f"u{tile.sample_bytes}").reshape(-1, tile.height, tile.width, tile.bands)
                )
                page.report(
                    _decode(model, page.coded[tile.start : tile.start + tile.length], tile, pages[page.place]),
                    tile.number,
                )

        runs = -(-_RUNS_A_CORE * cpu_threads() // len(plan.pages))
        _on_cores(
            decode_run,
            [(page, page.tiles[first::runs]) for page in plan.pages for first in range(min(runs, len(page.tiles)))],
        )
        return images


@per_process
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cpu_threads(), "unspool-exact")


def _on_cores(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return list(map(work, items) if len(items) == 1 else _pool().map(work, items))


def _cut(samples: np.ndarray, side: int) -> list[np.ndarray]:
    height, width, _ = samples.shape
    return [
        samples[top : top + side, left : left + side]
        for top in range(0, height, side)
        for left in range(0, width, side)
    ]


def _decode(model: np.ndarray, coded: np.ndarray, tile: ExactTile, image: np.ndarray) -> int:
    """Write the tile's part of the image, and return its fault or 0."""
    if crc32(coded) != tile.checksum:
        return BAD_CHECKSUM
    if tile.length != tile.rows * tile.columns * tile.bands * tile.sample_bytes:
        if not len(model) or tile.length % 2 or tile.length < 4 * min(tile.rows, LANES):
            return BAD_STREAM
        stream = np.zeros(tile.length // 2 + READ_AHEAD, np.uint16)
        stream.view(np.uint8)[: tile.length] = coded
        return 0 if _decode_tile(model, stream, tile, image) else BAD_STREAM
    samples = coded.view(image.dtype).reshape(tile.rows, tile.columns, tile.bands)
    kept = samples[max(0, -tile.top) : tile.height - tile.top, max(0, -tile.left) : tile.width - tile.left]
    image[max(0, tile.top) :, max(0, tile.left) :][: kept.shape[0], : kept.shape[1]] = kept
    return 0


@jit
def _decode_tile(model: np.ndarray, stream: np.ndarray, tile: ExactTile, image: np.ndarray) -> bool:
    """Write the tile's part of the image, and tell whether its stream was valid."""
    lanes, words = min(tile.rows, LANES), tile.length // 2
    states, cursor = np.full(LANES, LOWEST_STATE, np.uint32), 2 * lanes
    for lane in range(lanes):
        states[lane] = stream[2 * lane] | np.int64(stream[2 * lane + 1]) << 16
        if states[lane] < LOWEST_STATE:
            return False
    ranks = np.empty(tile.rows * tile.columns + 1, np.uint16)
    carried = np.empty(wavefront_steps(tile.rows, tile.columns) * LANES, np.int32)
    first, end = max(0, -tile.left), min(tile.columns, tile.width - tile.left)
    for band in range(tile.bands):
        cursor = walk(model, band, tile.rows, tile.columns, ranks, carried, carried, states, stream, cursor)
        record = model[band * BAND_WORDS :]
        lowest, stride, levels = record[AT_FIRST], record[AT_STRIDE], model[record[AT_LEVELS] :]
        largest = np.uint16(0)
        for place in range(len(ranks) - 1):
            largest = max(largest, ranks[place])
        if cursor > words or largest >= record[AT_COUNT]:
            return False
        for row in range(max(0, -tile.top), min(tile.rows, tile.height - tile.top)):
            source, target = ranks[row * tile.columns :][first:end], image[tile.top + row, tile.left + first :, band]
            for column in range(len(source)):
                target[column] = lowest + stride * source[column] if stride else levels[source[column]]
    return cursor == words and (states == LOWEST_STATE).all()


@jit
def _count_values(pixels: np.ndarray, counts: np.ndarray) -> None:
    for pixel in range(len(pixels)):
        for band in range(len(counts)):
            counts[band, pixels[pixel, band]] += 1


@jit
def _record_tile(model: np.ndarray, rank_of: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """[bands, steps * LANES] of what `walk` records."""
    rows, columns, bands = samples.shape
    records = np.empty((bands, wavefront_steps(rows, columns) * LANES), np.int32)
    ranks, carried = np.zeros(rows * columns + 1, np.uint16), np.empty(records.shape[1], np.int32)
    for band in range(bands):
        for row in range(rows):
            for column in range(columns):
                ranks[row * columns + column] = rank_of[band, samples[row, column, band]]
        walk(
            model,
            band,
            rows,
            columns,
            ranks,
            carried,
            records[band],
            np.empty(LANES, np.uint32),
            np.empty(0, np.uint16),
            np.int64(0),
        )
    return records


@jit(inline="always")
def _split(folded: int) -> tuple[int, int]:
    """The token, and how many plain bits follow it."""
    bits = _PLAIN_BITS[folded >> 4]
    return (folded if folded < PLAIN_TOKENS else 4 * bits + 4 + (folded >> bits)), bits


@jit
def _count(records: np.ndarray, counts: np.ndarray) -> None:
    for band in range(len(records)):
        for record in records[band]:
            if record != NO_SAMPLE:
                counts[band, record >> 16, _split(record & 0xFFFF)[0]] += 1


@jit
def _write_stream(
    records: np.ndarray, model: np.ndarray, spans: np.ndarray, slots: np.ndarray, lanes: int
) -> np.ndarray:
    """rANS writes backwards what the decoder reads forwards."""
    stream, states = np.empty(2 * records.size + 2 * LANES, np.uint16), np.full(LANES, LOWEST_STATE, np.int64)
    cursor = len(stream)
    for band in range(len(records) - 1, -1, -1):
        for first in range(records.shape[1] - LANES, -1, -LANES):
            for lane in range(LANES - 1, -1, -1):
                record, state = records[band, first + lane], states[lane]
                if record != NO_SAMPLE and record & 0xFFFF >= PLAIN_TOKENS:
                    bits = _split(record & 0xFFFF)[1]
                    is_full = int(state >> 32 - bits != 0)
                    stream[cursor - 1] = state
                    cursor -= is_full
                    states[lane] = state >> 16 * is_full << bits | record & (1 << bits) - 1
            for lane in range(LANES - 1, -1, -1):
                record, state = records[band, first + lane], states[lane]
                if record != NO_SAMPLE:
                    table = model[band * BAND_WORDS + AT_TABLES + (record >> 16)]
                    span = spans[table, _split(record & 0xFFFF)[0]]
                    frequency = np.uint32(span >> 16)
                    is_full = int(state >> 32 - SLOT_BITS >= frequency)
                    stream[cursor - 1] = state
                    cursor -= is_full
                    kept = np.uint32(state >> 16 * is_full)
                    slot = slots[table, (span & 0xFFFF) + np.int64(kept % frequency)]
                    states[lane] = np.int64(kept // frequency) << SLOT_BITS | slot
    for lane in range(lanes - 1, -1, -1):
        cursor -= 2
        stream[cursor], stream[cursor + 1] = states[lane], states[lane] >> 16
    return stream[cursor:]
