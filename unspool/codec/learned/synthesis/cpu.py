"""Moving between images and the canvas on the CPU."""

import numpy as np

from unspool.codec.format.bitstream import LATENT_PIXELS
from unspool.codec.learned.backend import Symbols
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.model import LATENT_BOUND
from unspool.codec.learned.entropy.trellis import PARTS
from unspool.codec.learned.planning.canvas import Sheet
from unspool.codec.learned.planning.plan import Piece, Plan, Tile
from unspool.common.jit import jit


class CpuSheets:
    _checkpoint: Checkpoint

    def gather(self, plan: Plan, symbols: Symbols, sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
        entropy = self._checkpoint.entropy
        latents = np.zeros((1, sheet.rows, sheet.columns, entropy.latent_channels), np.float16)
        inside = np.zeros((1, sheet.rows, sheet.columns, 1), np.float16)
        for piece in map(Piece._make, plan.pieces.tolist()):
            rows = range(max(piece.canvas_top, sheet.top), min(piece.canvas_top + piece.rows, sheet.top + sheet.rows))
            if not rows:
                continue
            numbers, places = _latent_places(plan, piece, np.array(rows) - piece.canvas_top)
            tile = Tile._make(plan.tiles.table[piece.first_tile])
            steps = entropy.steps(tile.step, tile.tune, None if symbols.gains is None else symbols.gains[places])
            if symbols.on_trellis is not None:
                steps[symbols.on_trellis[numbers]] /= PARTS
            target = np.s_[0, rows[0] - sheet.top : rows.stop - sheet.top, piece.canvas_left :]
            values = symbols.values[places] * steps + entropy.vision_marks * np.float32(tile.tune)
            values[..., -entropy.mean_channels :] += symbols.means[places]
            latents[target][:, : piece.columns] = values.clip(-LATENT_BOUND, LATENT_BOUND, out=values)
            inside[target][:, : piece.columns] = 1
        return latents, inside

    def scatter(self, plan: Plan, sheet: Sheet, blocks: np.ndarray, output: np.ndarray) -> None:
        values = blocks[0].astype(np.float32)
        for piece in map(Piece._make, plan.pieces.tolist()):
            _write_pixels(values, piece, sheet, output.view(f"u{piece.sample_bytes}"))


def _latent_places(plan: Plan, piece: Piece, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the latents in these rows of a piece: their tiles, and where they are in the buffers of decoded tiles."""
    tile_row, row = np.divmod(piece.top + rows[:, None], piece.tile_side)
    tile_column, column = np.divmod(piece.left + np.arange(piece.columns), piece.tile_side)
    numbers = piece.first_tile + tile_row * piece.tiles_across + tile_column
    tiles = Tile._make(plan.tiles.table.T)
    return numbers, tiles.first_latent[numbers] + row * tiles.columns[numbers] + column  # type: ignore[index]


@jit
def _write_pixels(blocks: np.ndarray, piece: Piece, sheet: Sheet, samples: np.ndarray) -> None:
    lows, highs = (piece.low0, piece.low1, piece.low2), (piece.high0, piece.high1, piece.high2)
    top = piece.canvas_top * LATENT_PIXELS + piece.keep_top
    left = piece.canvas_left * LATENT_PIXELS + piece.keep_left
    first_row = max(0, sheet.keep_from * LATENT_PIXELS - top)
    for row in range(first_row, min(piece.keep_height, sheet.keep_to * LATENT_PIXELS - top)):
        y = top + row - sheet.top * LATENT_PIXELS
        line = blocks[y >> 3]
        for column in range(piece.keep_width):
            x = left + column
            first = ((y & 7) * 8 + (x & 7)) * 3
            place = piece.output_start // piece.sample_bytes + (row * piece.output_width + column) * piece.output_bands
            for band in range(piece.bands):
                value = line[x >> 3, first + band]
                if piece.bands == 1:
                    value = (value + line[x >> 3, first + 1] + line[x >> 3, first + 2]) / 3
                unit = min(value + 0.5, 1.0) if value > -0.5 else 0.0
                samples[place + band] = lows[band] + int(unit * (highs[band] - lows[band]) + 0.5)
