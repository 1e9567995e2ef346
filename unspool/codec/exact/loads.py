"""The host's half of decoding on the GPU: cutting a plan into loads, and laying each one out in a pinned buffer.

A tile takes one warp milliseconds, so a load has hundreds, and several loads decode at once. Laying one out is a single
compiled call, which a thread makes without Python's lock. Threads that take that lock between steps spend their time
waking each other.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unspool.codec.exact.layout import BAND_WORDS, CONTEXTS, LANES, TOKENS, ExactTile, wavefront_steps
from unspool.codec.exact.model import as_numbers, model_words, value_range
from unspool.codec.exact.plan import ExactPlan, PagePlan
from unspool.common.addresses import bytes_at
from unspool.common.jit import jit
from unspool.common.streaming_copy import streaming_copy

LOAD_SAMPLES = 16_000_000  # counting those of idle lanes
ALIGNMENT = 128
COLUMN = ExactTile(*range(len(ExactTile._fields)))
_SAMPLES_A_MODEL = 2**16  # what each band's model counts for in a load
_START, _MODEL, _TERMS, _CARRIED, _IMAGE = COLUMN.start, COLUMN.model, COLUMN.terms, COLUMN.carried, COLUMN.image


class OutputPlace(NamedTuple):
    """Where an image goes: as its own samples, or with `terms` as float32 C,H,W of sample * gain + offset."""

    address: int
    terms: bytes = b""  # float32 gain and offset for each band


class _TileRun(NamedTuple):
    """Tiles that follow each other in a page's plan, as a row of numbers."""

    tiles: int
    coded: int  # their bytes' address
    coded_bytes: int
    model_bytes: int  # inflated
    terms_bytes: int
    bands: int
    lowest: int
    highest: int
    carried_bytes: int  # for each tile
    image: int  # the page's address


class Load:
    """On the GPU a load has `carried_bytes` of scratch memory, and then what `lay_out` wrote."""

    def __init__(self, parts: Sequence[tuple[PagePlan, np.ndarray]], destinations: Sequence[OutputPlace]) -> None:
        self._parts, self.table = parts, np.concatenate([tiles for _, tiles in parts])
        runs, small_parts = [], []
        self.carried_bytes, self.most_bytes = 0, self.table.nbytes + ALIGNMENT
        for page, tiles in parts:
            first, last = ExactTile._make(tiles[0].tolist()), ExactTile._make(tiles[-1].tolist())
            model, (address, terms) = page.inflated_model(), destinations[page.image]
            run = _TileRun(
                len(tiles), page.coded.ctypes.data + first.start, last.start + last.length - first.start,
                len(model), len(terms), page.bands, *value_range(page.dtype), 4 * _places(page) * (page.bands > 1),
                address + page.place * first.height * first.width * first.bands * first.sample_bytes,
            )  # fmt: skip
            runs.append(run)
            small_parts += [model, terms]
            self.carried_bytes += run.tiles * run.carried_bytes
            model_words_at_most = page.bands * (BAND_WORDS + 2 * TOKENS * CONTEXTS) + len(model)
            self.most_bytes += run.coded_bytes + 4 * model_words_at_most + len(terms) + 3 * ALIGNMENT
        self._runs, self._small_parts = np.array(runs), np.frombuffer(b"".join(small_parts), np.uint8)

    def lay_out(self, pinned: np.ndarray, address: int) -> int:
        """Fill up to `most_bytes` for a GPU buffer at `address`, and return how many."""
        try:
            return _lay_out(pinned, address, address + self.carried_bytes, self.table, self._runs, self._small_parts)
        except ValueError:
            for page, _ in self._parts:
                page.unpacked_model()  # names the file
            raise

    def report(self, faults: np.ndarray) -> None:
        if faults.any():
            place = int(np.flatnonzero(faults)[0])
            owners = [page for page, tiles in self._parts for _ in tiles]
            owners[place].report(int(faults[place]), int(self.table[place, COLUMN.number]))


def cut_into_loads(plan: ExactPlan, destinations: Sequence[OutputPlace]) -> Iterator[Load]:
    parts, left = [], LOAD_SAMPLES
    for page in plan.pages:
        places, done = _places(page), 0
        while done < len(page.tiles):
            tiles = page.tiles[done : done + -(-left // (places * page.bands))]
            parts.append((page, tiles))
            done, left = done + len(tiles), left - (len(tiles) * places + _SAMPLES_A_MODEL) * page.bands
            if left <= 0:
                yield Load(parts, destinations)
                parts, left = [], LOAD_SAMPLES
    if parts:
        yield Load(parts, destinations)


def _places(page: PagePlan) -> int:
    """Steps times lanes for a band of the page's first tile, which is its largest."""
    return wavefront_steps(int(page.tiles[0, COLUMN.rows]), int(page.tiles[0, COLUMN.columns])) * LANES


@jit
def _append(pinned: np.ndarray, size: int, address: int, count: int) -> int:
    streaming_copy(pinned[size : size + count], bytes_at(address, count))
    return -(-(size + count) // ALIGNMENT) * ALIGNMENT


@jit
def _lay_out(
    pinned: np.ndarray, carried: int, address: int, table: np.ndarray, runs: np.ndarray, small_parts: np.ndarray
) -> int:
    """The table, and then each run's model, terms and bytes. The table gets their addresses on the GPU."""
    size, row, read = -(-8 * table.size // ALIGNMENT) * ALIGNMENT, 0, 0
    for run in runs:
        tiles, coded, coded_bytes, model_bytes, terms_bytes, bands, lowest, highest, carried_bytes, image = run
        model = address + size if model_bytes else 0
        if model_bytes:
            words = model_words(as_numbers(small_parts[read : read + model_bytes]), bands, lowest, highest)
            streaming_copy(pinned[size : size + 4 * len(words)], words.view(np.uint8))
            size += -(-4 * len(words) // ALIGNMENT) * ALIGNMENT
        terms = address + size if terms_bytes else 0
        size = _append(pinned, size, np.int64(small_parts.ctypes.data) + read + model_bytes, terms_bytes)
        moved = size - table[row, _START]
        for tile in table[row : row + tiles]:
            tile[_START] += moved
            tile[_MODEL], tile[_TERMS], tile[_CARRIED], tile[_IMAGE] = model, terms, carried, image
            carried += carried_bytes
        size, row, read = _append(pinned, size, coded, coded_bytes), row + tiles, read + model_bytes + terms_bytes
    _append(pinned, np.int64(0), np.int64(table.ctypes.data), 8 * table.size)
    return size
