"""A rectangle of whole tiles that are refined together, and the order of its latents."""

import itertools
from types import ModuleType

import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS
from unspool.codec.learned.refinement.layers import Grid
from unspool.common.devices import Array


class Window:
    """Its latents are listed so that each pass, and its even and odd rows, are slices. Cells go tile by tile."""

    def __init__(self, xp: ModuleType, rows: slice, columns: slice, tile: int, passes: int) -> None:
        self.rows, self.columns = rows, columns
        self.shape = height, width = rows.stop - rows.start, columns.stop - columns.start
        self.size = height * width
        down, across = np.indices(self.shape)
        parities = (down + across) % passes
        self.anchors = self.size - int(parities.sum())
        quarters = 2 * parities + down % 2 if passes > 1 else 2 * (across % 2) + down % 2
        self.numbers, ends = _ranks(quarters), np.bincount(quarters.ravel(), minlength=4).cumsum().tolist()
        self.quarters = [slice(start, end) for start, end in itertools.pairwise([0, *ends]) if end > start]
        order = np.argsort(self.numbers.ravel())
        self.tiles = {  # each one's shape, by its corner in the plane
            (rows.start + top, columns.start + left): (min(tile, height - top), min(tile, width - left))
            for top in range(0, height, tile)
            for left in range(0, width, tile)
        }
        # Where each latent is, and which is at each place, in the rectangle and in the tiles' shared buffers.
        self._places, self._by_place = xp.asarray(order), xp.asarray(self.numbers.ravel())
        in_tiles = _tile_by_tile(self.shape, tile).ravel()[order]
        self.in_tiles, self.by_tiles = xp.asarray(in_tiles), xp.asarray(np.argsort(in_tiles))

        cells = -(-height // CELL_LATENTS), -(-width // CELL_LATENTS)
        self.cells = Grid(xp, _tile_by_tile(cells, tile // CELL_LATENTS), tile // CELL_LATENTS)
        self.in_cells = xp.asarray(self.cells.finer().finer().numbers[:height, :width].ravel()[order])

        # Each later latent's four anchors, and the reverse. The number past the last stands for none.
        sides = [self._neighbours(axis, direction, tile) for axis in (0, 1) for direction in (-1, 1)]
        around = np.stack(sides, -1).reshape(-1, 4)[order[self.anchors :]]
        self.around, self.seen_from = xp.asarray(around), xp.asarray(_uses(around.ravel(), self.anchors))

    def read(self, plane: Array) -> Array:
        return self.listed(plane[self.rows, self.columns])

    def listed(self, rectangle: Array) -> Array:
        return rectangle.reshape(self.size, -1).take(self._places, 0).astype(np.float32)

    def write(self, plane: Array, latents: Array) -> None:
        plane[self.rows, self.columns] = latents.take(self._by_place, 0).reshape(*self.shape, -1).astype(plane.dtype)

    def _neighbours(self, axis: int, direction: int, tile: int) -> np.ndarray:
        """A neighbour past the tile's edge is replaced by the opposite one, if there is one."""
        here = np.arange(self.shape[axis])
        first = here // tile * tile
        last = np.minimum(first + tile, len(here)) - 1
        there = np.where(here == (first if direction < 0 else last), here - direction, here + direction)
        found = self.numbers.take(there.clip(first, last), axis)
        return np.where(found == self.numbers, self.anchors, found)


def _ranks(keys: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(keys.ravel(), kind="stable")).reshape(keys.shape)


def _tile_by_tile(shape: tuple[int, int], tile: int) -> np.ndarray:
    down, across = np.indices(shape) // tile
    return _ranks(down * shape[1] + across)


def _uses(indices: np.ndarray, count: int) -> np.ndarray:
    """For each number under `count`, where it is in `indices`, padded with their length.

    Summing through this table gives the same result every time, which a GPU's atomic additions do not.
    """
    places = np.argsort(indices, kind="stable")
    places = places[indices[places] < count]
    numbers = indices[places]
    turns = np.arange(len(numbers)) - np.searchsorted(numbers, numbers)
    table = np.full((count, turns.max(initial=0) + 1), len(indices))
    table[numbers, turns] = places
    return table
