"""Planning a batch: which tiles to decode, and which pieces of them make which pixels.

The work for each image is compiled, because the GPU decodes an image in the time that Python takes to describe it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS, LATENT_PIXELS, Bitstream
from unspool.codec.format.header import TUNES
from unspool.codec.learned.entropy.model import ALL_LATENTS
from unspool.common.jit import jit
from unspool.common.sources import Region

CANVAS_COLUMNS = 400
MAX_CANVAS = (1024, CANVAS_COLUMNS)
IMAGE_ALIGNMENT = 256


class Tile(NamedTuple):
    """A square of latents that is entropy-coded alone."""

    start: int  # of its bytes, among those of all the plan's tiles
    length: int
    rows: int  # in latents
    columns: int
    first_latent: int  # its place in the buffers that hold all tiles
    first_cell: int
    step: int
    tune: int  # its place in TUNES
    lanes: int  # the header's, which a tile with a prefix replaces with its own

    @property
    def cells(self) -> tuple[int, int]:
        return -(-self.rows // CELL_LATENTS), -(-self.columns // CELL_LATENTS)

    @property
    def latent_span(self) -> slice:
        return slice(self.first_latent, self.first_latent + self.rows * self.columns)

    @property
    def cell_span(self) -> slice:
        return slice(self.first_cell, self.first_cell + self.cells[0] * self.cells[1])


class Piece(NamedTuple):
    """A rectangle of one plane's latents, and the pixels to keep from it."""

    canvas_top: int
    canvas_left: int
    rows: int
    columns: int
    top: int  # from the corner of the plane's first decoded tile
    left: int
    first_tile: int
    tiles_across: int
    tile_side: int
    keep_top: int  # in pixels, from the piece's corner
    keep_left: int
    keep_height: int
    keep_width: int
    output_start: int  # of the first kept sample, in bytes
    output_width: int
    output_bands: int
    sample_bytes: int
    bands: int
    low0: int
    high0: int
    low1: int
    high1: int
    low2: int
    high2: int


_TILE_FIELDS = len(Tile._fields)


def pass_places(tile: Tile, parity: int) -> np.ndarray:
    """Where the latents of one of a tile's passes are in the buffers, in the order of the stream."""
    places = np.arange(tile.rows * tile.columns)
    if parity != ALL_LATENTS:
        places = places[np.add(*np.divmod(places, tile.columns)) % 2 == parity]
    return tile.first_latent + places


def as_table(rows: Sequence[tuple[int, ...]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(len(rows), -1)


class Tiles:
    """Tiles that share buffers, each placed after the last. `table` has a row of Tile's fields for each."""

    def __init__(self, shapes: np.ndarray, lengths: np.ndarray) -> None:
        """`shapes` has each tile's rows, columns, step, tune and lanes."""
        self.table, self.size, self.latents, self.cells = _tile_table(shapes, lengths)

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Tile]:
        return map(Tile._make, self.table.tolist())


class Plan:
    """Files that are entropy-decoded together, into one output buffer."""

    def __init__(self, streams: list[Bitstream], regions: list[Region], halo: int, *, ends_batch: bool) -> None:
        self.halo, self.ends_batch = halo, ends_batch
        self.images: list[tuple[int, tuple[int, ...], np.dtype]] = []  # start in the output, shape, dtype
        planes, start = [], 0
        for file, (stream, region) in enumerate(zip(streams, regions, strict=True)):
            header = stream.header
            shape, dtype, groups, ranges = header.shape, header.dtype, header.groups, header.ranges
            band, bands, size = 0, len(ranges) // 2, dtype.itemsize
            for plane, group in enumerate(groups):
                planes.append((
                    file, plane, shape[0], shape[1], header.tile, header.step, TUNES.index(header.tune), header.lanes,
                    *region,
                    start + band * size, bands, size, group, *ranges[2 * band : 2 * (band + group)] * (3 // group),
                ))  # fmt: skip
                band += group
            self.images.append((start, region[2:] + shape[2:], dtype))
            start += -(-region[2] * region[3] * bands * size // IMAGE_ALIGNMENT) * IMAGE_ALIGNMENT
        self.output_size = start

        self._names = [stream.name for stream in streams]
        self._wanted, shapes, self.pieces = _cut(as_table(planes), halo)
        self.coded: list[Any] = [streams[file].tile(number) for file, number in self._wanted.tolist()]
        self.tiles = Tiles(shapes, np.fromiter(map(len, self.coded), np.int64))
        self.canvas_rows = range(0)  # Where a canvas has put the pieces.
        self.uploaded: Any = None  # For the GPU's copy.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"coded": [np.frombuffer(b"".join(self.coded), np.uint8)]}

    @property
    def widest(self) -> int:
        return int(self.pieces[:, 3].max())

    def owner(self, tile: int) -> str:
        return self._names[self._wanted[tile, 0]]


@jit(nogil=False)
def _tile_table(shapes: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, int, int, int]:
    table, size, latents, cells = np.empty((len(shapes), _TILE_FIELDS), np.int64), 0, 0, 0
    for number in range(len(shapes)):
        rows, columns, step, tune, lanes = shapes[number]
        for field, value in enumerate((size, lengths[number], rows, columns, latents, cells, step, tune, lanes)):
            table[number, field] = value
        size += lengths[number]
        latents += rows * columns
        cells += -(-rows // CELL_LATENTS) * -(-columns // CELL_LATENTS)
    return table, size, latents, cells


@jit(nogil=False)
def _reach(start: int, span: int, latents: int, halo: int) -> tuple[int, int]:
    """The latents that a run of pixels depends on."""
    return max(0, start // LATENT_PIXELS - halo), min(latents, -(-(start + span) // LATENT_PIXELS) + halo)


@jit(nogil=False)
def _cut(planes: np.ndarray, halo: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each needed tile's file and number, its shape, and the pieces, none wider than the canvas."""
    wanted: list[tuple[int, int]] = []
    shapes, pieces = [], []
    for fields in planes:
        file, plane, all_height, all_width, tile, step, tune, lanes, top, left, height, width = fields[:12]
        output_start, bands, sample_bytes, group, low0, high0, low1, high1, low2, high2 = fields[12:]
        side = tile // LATENT_PIXELS
        all_rows, all_columns = -(-all_height // LATENT_PIXELS), -(-all_width // LATENT_PIXELS)
        down, across = -(-all_rows // side), -(-all_columns // side)
        first_row, end_row = _reach(top, height, all_rows, halo)
        first_column, end_column = _reach(left, width, all_columns, halo)
        first_tile, first_across, end_across = len(wanted), first_column // side, -(-end_column // side)
        for row in range(first_row // side, -(-end_row // side)):
            for column in range(first_across, end_across):
                wanted.append((file, (plane * down + row) * across + column))
                shapes.append(
                    (min(side, all_rows - row * side), min(side, all_columns - column * side), step, tune, lanes)
                )

        widest_span = (CANVAS_COLUMNS - 2 * halo - 1) * LATENT_PIXELS
        cuts = 1 if end_column - first_column <= CANVAS_COLUMNS else -(-width // widest_span)
        for cut in range(cuts):
            start, stop = width * cut // cuts, width * (cut + 1) // cuts
            first, end = _reach(left + start, stop - start, all_columns, halo)
            pieces.append((
                0, 0, end_row - first_row, end - first, first_row % side, first - first_across * side,
                first_tile, end_across - first_across, side,
                top - first_row * LATENT_PIXELS, left + start - first * LATENT_PIXELS, height, stop - start,
                output_start + start * bands * sample_bytes, width, bands, sample_bytes,
                group, low0, high0, low1, high1, low2, high2,
            ))  # fmt: skip
    return np.array(wanted), np.array(shapes), np.array(pieces)
