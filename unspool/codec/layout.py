"""Planning a batch: which tiles to decode, and where each image lies on the canvas.

The synthesis network never sees an image's own size. Latents are packed on one tall canvas with a gutter between
them, and a mask makes every convolution see zeros there, so a batch of mixed sizes is a few calls of fixed shape and
gives each image the pixels it has alone. Wide images are cut into pieces, and the canvas into pages, with a halo.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unspool.codec.bitstream import CELL_LATENTS, LATENT_PIXELS, Bitstream
from unspool.sources import Region

CANVAS_COLUMNS = 400
MAX_CANVAS = (1024, CANVAS_COLUMNS)
IMAGE_ALIGNMENT = 256


class Tile(NamedTuple):
    """kernels/layout.cuh has the same fields."""

    start: int  # of its bytes, among those of all the plan's tiles
    length: int
    rows: int  # in latents
    columns: int
    first_latent: int  # its place in the buffers that hold all tiles
    first_cell: int
    step: int
    lanes: int

    @property
    def cells(self) -> tuple[int, int]:
        return -(-self.rows // CELL_LATENTS), -(-self.columns // CELL_LATENTS)


class Piece(NamedTuple):
    """A rectangle of one plane's latents, and the pixels to keep from it. kernels/layout.cuh has the same fields."""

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


class Page(NamedTuple):
    """Canvas rows for one call of the synthesis network. Only those from `keep_from` to `keep_to` come out exact."""

    top: int
    rows: int
    columns: int
    keep_from: int
    keep_to: int


class Tiles(list[Tile]):
    """Tiles that share buffers, each placed after the last."""

    size = latents = cells = 0

    def add(self, length: int, rows: int, columns: int, step: int, lanes: int) -> None:
        self.append(Tile(self.size, length, rows, columns, self.latents, self.cells, step, lanes))
        self.size += length
        self.latents += rows * columns
        self.cells += -(-rows // CELL_LATENTS) * -(-columns // CELL_LATENTS)

    @functools.cached_property
    def table(self) -> np.ndarray:
        return as_table(self)


def as_table(rows: Sequence[tuple[int, ...]]) -> np.ndarray:
    """The rows' numbers end to end, as the kernels read them."""
    return np.fromiter(itertools.chain.from_iterable(rows), np.int64)


class Plan:
    """Files that are entropy-decoded together, into one output buffer."""

    def __init__(self, halo: int) -> None:
        self.halo = halo
        self.tiles = Tiles()
        self.coded: list[memoryview] = []  # each tile's bytes
        self.owners: list[str] = []  # and the name of its file
        self.images: list[tuple[int, tuple[int, ...], np.dtype]] = []  # start in the output, shape, dtype
        self.output_size = 0
        self.unplaced: list[tuple[int, ...]] = []  # pieces without their first two fields
        self.pieces: list[tuple[int, ...]] = []  # plain tuples, which are faster to make than a Piece
        self.canvas_rows = range(0)
        self.ends_batch = False
        self.uploaded: Any = None  # for the GPU's copy

    def add(self, stream: Bitstream, region: Region) -> None:
        header = stream.header
        top, left, height, width = region
        side, bands, sample_bytes = header.tile // LATENT_PIXELS, header.bands, header.dtype.itemsize
        all_rows, all_columns = -(-header.shape[0] // LATENT_PIXELS), -(-header.shape[1] // LATENT_PIXELS)
        down, across = -(-all_rows // side), -(-all_columns // side)
        first_row, end_row = self._reach(top, height, all_rows)
        first_column, end_column = self._reach(left, width, all_columns)
        tile_rows = range(first_row // side, -(-end_row // side))
        tile_columns = range(first_column // side, -(-end_column // side))

        band = 0
        for plane, group in enumerate(header.groups):
            first_tile = len(self.tiles)
            for row in tile_rows:
                for column in tile_columns:
                    coded = stream.tile((plane * down + row) * across + column)
                    rows, columns = min(side, all_rows - row * side), min(side, all_columns - column * side)
                    self.tiles.add(len(coded), rows, columns, header.step, header.lanes)
                    self.coded.append(coded)
                    self.owners.append(stream.name)
            ranges = header.ranges[2 * band : 2 * (band + group)] * (3 // group)
            for start, span in self._cuts(left, width, end_column - first_column):
                first, end = self._reach(start, span, all_columns)
                self.unplaced.append((
                    end_row - first_row, end - first,
                    first_row - tile_rows[0] * side, first - tile_columns[0] * side,
                    first_tile, len(tile_columns), side,
                    top - first_row * LATENT_PIXELS, start - first * LATENT_PIXELS, height, span,
                    self.output_size + ((start - left) * bands + band) * sample_bytes, width, bands, sample_bytes,
                    group, *ranges,
                ))  # fmt: skip
            band += group
        self.images.append((self.output_size, (height, width, *header.shape[2:]), header.dtype))
        self.output_size += -(-height * width * bands * sample_bytes // IMAGE_ALIGNMENT) * IMAGE_ALIGNMENT

    def _reach(self, start: int, span: int, latents: int) -> tuple[int, int]:
        """The latents that a run of pixels depends on."""
        return max(0, start // LATENT_PIXELS - self.halo), min(latents, -(-(start + span) // LATENT_PIXELS) + self.halo)

    def _cuts(self, left: int, width: int, columns: int) -> list[tuple[int, int]]:
        if columns <= CANVAS_COLUMNS:
            return [(left, width)]
        count = -(-width // ((CANVAS_COLUMNS - 2 * self.halo - 1) * LATENT_PIXELS))
        span = -(-width // count)
        return [(left + start, min(span, width - start)) for start in range(0, width, span)]

    @property
    def widest(self) -> int:
        return max(piece[1] for piece in self.unplaced)


class Canvas:
    """Shelves of pieces, cut into pages from the top while more are added at the bottom."""

    def __init__(self, columns: int, halo: int) -> None:
        self.columns, self.halo = columns, halo
        self.rows = -1
        self.done = 0  # rows that pages have covered
        self._last_shelf: list[list[int]] = []

    def place(self, plan: Plan) -> None:
        """Shelve the pieces, tallest first, each on the first shelf with room."""
        shelves = self._last_shelf  # top, height, columns used
        first_row, plan.pieces = shelves[0][0] if shelves else 0, []
        for piece in sorted(plan.unplaced, reverse=True):
            for shelf in shelves:
                if shelf[2] + piece[1] <= self.columns and piece[0] <= shelf[1]:
                    break
            else:
                shelf = [self.rows + 1, piece[0], 0]
                shelves.append(shelf)
                self.rows += piece[0] + 1
            plan.pieces.append((shelf[0], shelf[2], *piece))
            shelf[2] += piece[1] + 1
        self._last_shelf, plan.canvas_rows = shelves[-1:], range(first_row, self.rows)

    def pages(self, heights: Sequence[int], *, final: bool = True) -> Iterator[Page]:
        """The next pages, of the given heights in rising order. Unless `final`, only those that cannot change."""
        while self.done < self.rows:
            top = max(0, self.done - self.halo)
            if not final and top + heights[-1] > self._last_shelf[0][0]:
                return
            rows = next((height for height in heights if top + height >= self.rows), heights[-1])
            start, self.done = self.done, self.rows if top + rows >= self.rows else top + rows - self.halo
            yield Page(top, rows, self.columns, start, self.done)
