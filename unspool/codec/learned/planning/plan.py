"""Planning a batch: which tiles to decode, and which pieces of them make which pixels.

The work for each image is compiled, because the GPU decodes an image in the time that Python takes to describe it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS, LATENT_PIXELS, Bitstream, Header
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


class Coded(Protocol):
    """The bytes of a plan's tiles."""

    lengths: np.ndarray

    def copy_into(self, room: np.ndarray) -> Callable[[], None]:
        """Write them end to end. The result checks that copy, and raises InputError for a tile that is damaged."""


class CheckedTiles:
    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self.lengths = parts, np.fromiter(map(len, parts), np.int64)

    def copy_into(self, room: np.ndarray) -> Callable[[], None]:
        target, position = room.data, 0
        for part in self._parts:
            target[position : position + len(part)] = part
            position += len(part)
        return lambda: None


class Plan:
    """Files that are entropy-decoded together, into one output buffer."""

    def __init__(
        self,
        kinds: Sequence[Header],
        files: np.ndarray,
        names: Sequence[str],
        fetch: Callable[[np.ndarray], Coded],
        halo: int,
        *,
        ends_batch: bool,
    ) -> None:
        """`files` has each one's kind, height, width and region. `fetch` takes rows of a file and a tile's number."""
        self.halo, self.ends_batch, self._names, self._files = halo, ends_batch, names, files
        self._forms = [(kind.shape[2:], kind.dtype) for kind in kinds]
        planes, self._starts, self.output_size = _plane_table(files, *_plane_settings(kinds))
        self._wanted, shapes, self.pieces = _cut(planes, halo)
        self.coded = fetch(self._wanted)
        self.tiles = Tiles(shapes, self.coded.lengths)
        self.canvas_rows = range(0)  # Where a canvas has put the pieces.
        self.uploaded: Any = None  # For the GPU's copy.

    @classmethod
    def of_streams(
        cls, streams: Sequence[Bitstream], regions: Sequence[Region], halo: int, *, ends_batch: bool
    ) -> Self:
        kinds, files = [streams[0].header], []
        for stream, region in zip(streams, regions, strict=True):
            if stream.header is not kinds[-1]:
                kinds.append(stream.header)
            files.append((len(kinds) - 1, *stream.header.shape[:2], *region))

        def fetch(wanted: np.ndarray) -> Coded:
            return CheckedTiles([streams[file].tile(number) for file, number in wanted.tolist()])

        return cls(kinds, as_table(files), [stream.name for stream in streams], fetch, halo, ends_batch=ends_batch)

    @property
    def images(self) -> list[tuple[int, tuple[int, ...], np.dtype]]:
        """Each one's start in the output, shape and type."""
        rows, forms = zip(self._starts.tolist(), self._files[:, [0, 5, 6]].tolist(), strict=True), self._forms
        return [(start, (height, width) + forms[kind][0], forms[kind][1]) for start, (kind, height, width) in rows]

    def joined(self) -> np.ndarray:
        """The tiles' bytes, end to end."""
        check = self.coded.copy_into(joined := np.empty(self.tiles.size, np.uint8))
        check()
        return joined

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"coded": CheckedTiles([self.joined()])}

    @property
    def widest(self) -> int:
        return int(self.pieces[:, 3].max())

    def owner(self, tile: int) -> str:
        return self._names[self._wanted[tile, 0]]


def _plane_settings(kinds: Sequence[Header]) -> tuple[np.ndarray, np.ndarray]:
    """A row for each plane of each kind, and each kind's first row."""
    rows, firsts = [], [0]
    for kind in kinds:
        shared, band = (kind.tile, kind.step, TUNES.index(kind.tune), kind.lanes), 0
        for group in kind.groups:
            ranges = kind.ranges[2 * band : 2 * (band + group)] * (3 // group)
            rows.append((*shared, band, len(kind.ranges) // 2, kind.dtype.itemsize, group, *ranges))
            band += group
        firsts.append(len(rows))
    return as_table(rows), np.array(firsts)


@jit(nogil=False)
def _plane_table(files: np.ndarray, settings: np.ndarray, firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """What `_cut` takes, where each image starts in the output, and the output's size."""
    count = 0
    for file in files:
        count += firsts[file[0] + 1] - firsts[file[0]]
    planes, starts, row, start = np.empty((count, 22), np.int64), np.empty(len(files), np.int64), 0, 0
    for file in range(len(files)):
        kind, all_height, all_width, top, left, height, width = files[file]
        starts[file] = start
        for plane, own in enumerate(settings[firsts[kind] : firsts[kind + 1]]):
            tile, step, tune, lanes, band, bands, sample_bytes = own[:7]
            fields = (file, plane, all_height, all_width, tile, step, tune, lanes, top, left, height, width)
            for field in range(12):
                planes[row, field] = fields[field]
            planes[row, 12] = start + band * sample_bytes
            for field in range(13, 22):
                planes[row, field] = own[field - 8]
            row += 1
        start += -(-height * width * bands * sample_bytes // IMAGE_ALIGNMENT) * IMAGE_ALIGNMENT
    return planes, starts, start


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
