"""The codec on the CPU: Numba for entropy coding, BLAS for the scale network and ONNX Runtime for the rest."""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS, LATENT_PIXELS, STEP_OCTAVE
from unspool.codec.learned.analysis.planes import unit_plane
from unspool.codec.learned.backend import LATENT_BOUND, Decoded, Symbols, Synthesize, check_streams
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy import rans
from unspool.codec.learned.entropy.model import FIXED_POINT_BITS
from unspool.codec.learned.planning.canvas import Canvas, Page
from unspool.codec.learned.planning.plan import Piece, Plan, Tile, Tiles
from unspool.common.jit import jit
from unspool.common.runtimes import cpu_session

PAGE_COLUMNS = 24  # With the checkpoint's canvas rows, this bounds the latents of one page.


class CpuBackend:
    xp: ModuleType = np
    tiles_at_once = 1

    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None) -> None:
        self._checkpoint, self._entropy = checkpoint, checkpoint.entropy
        self.synthesize = synthesize or self._run_synthesis
        self._session = functools.cache(cpu_session)
        self._matrices = [
            np.ascontiguousarray(layer.weight.reshape(len(layer.weight), -1).T, np.float32)
            for layer in self._entropy.layers
        ]

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _run_synthesis(self, latents: np.ndarray, inside: np.ndarray) -> np.ndarray:
        return self._session(self._checkpoint.synthesis_path).run(None, {"latents": latents, "inside": inside})[0]

    def _run_encoder(self, session: Any, features: np.ndarray, latent_size: int, step: int) -> np.ndarray:
        inputs = {
            "features": np.ascontiguousarray(features[None], np.float16),
            "inside": np.ones((1, features.shape[0] // latent_size, features.shape[1] // latent_size, 1), np.float16),
            "log_step": np.full((1, 1, 1, 1), step / STEP_OCTAVE, np.float16),
        }
        return session.run(None, {tensor.name: inputs[tensor.name] for tensor in session.get_inputs()})[0][0]

    def analyse(
        self, image: np.ndarray, window: tuple[slice, slice], bands: range, ranges: np.ndarray, step: int
    ) -> np.ndarray:
        plane = unit_plane(_padded(image[window], LATENT_PIXELS), bands, ranges)
        squares = plane.reshape(plane.shape[0] // 8, 8, -1, 24).transpose(0, 2, 1, 3)
        blocks = squares.reshape(*squares.shape[:2], -1)
        return self._run_encoder(self._session(self._checkpoint.analysis_path), blocks, 2, step)

    def hyper_analyse(self, latents: np.ndarray, step: int) -> np.ndarray:
        session = self._session(self._checkpoint.hyper_analysis_path)
        cells = self._run_encoder(session, _padded(latents, CELL_LATENTS), 1, step)
        return cells.reshape(-1, cells.shape[2])

    @np.errstate(invalid="ignore")
    def quantize(
        self, latents: np.ndarray, tables: np.ndarray, means: np.ndarray, step: int
    ) -> tuple[np.ndarray, np.bool_]:
        residual = (latents.astype(np.float32) - means) / self._entropy.steps(step / STEP_OCTAVE)
        distance, rounding = np.minimum(np.abs(residual), 32766), self._checkpoint.rounding
        threshold = rounding[tables, distance.astype(np.int32).clip(0, rounding.shape[1] - 1)]
        symbols = np.copysign(np.floor(distance + (1 - threshold)), residual).astype(np.int16)
        return symbols, ~np.isfinite(residual).all()

    def _predict_tile(self, tile: Tile, hyper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = hyper.reshape(*tile.cells, -1).astype(np.float32)
        for layer, matrix in zip(self._entropy.layers, self._matrices, strict=True):
            rows, columns, _ = features.shape
            sums = (_neighbourhoods(features, layer.weight.shape[1]) @ matrix).reshape(rows, columns, -1)
            if layer is not self._entropy.layers[-1]:
                features = _activations(sums, layer.affine, tile.step, layer.upsample)
        tables, means = _tables_and_means(sums, layer.affine, tile, self._entropy.latent_tables)
        return tables, means.clip(-LATENT_BOUND, LATENT_BOUND, out=means).astype(np.float16)

    def predict(self, tiles: Tiles, hyper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tables, means = zip(*(self._predict_tile(tile, hyper[_cells(tile)]) for tile in tiles), strict=True)
        return np.concatenate(tables), np.concatenate(means)

    def _hyper_tables(self, tile: Tile) -> np.ndarray:
        return np.tile(self._entropy.hyper_table_ids(tile.step), tile.cells[0] * tile.cells[1])

    def encode_tiles(self, tiles: Tiles, hyper: np.ndarray, symbols: np.ndarray, tables: np.ndarray) -> list[bytes]:
        encoded = []
        for tile in tiles:
            runs = [
                (symbols[_latents(tile)].ravel(), tables[_latents(tile)].ravel()),
                (hyper[_cells(tile)].astype(np.int16).ravel(), self._hyper_tables(tile)),
            ]
            coded = np.empty(4 * sum(len(values) for values, _ in runs), np.uint8)
            cursor, states = len(coded), np.full(tile.lanes, rans.LOWEST_STATE, np.int64)
            for values, choices in runs:
                cursor = rans.encode(coded, cursor, states, values, choices, *self._entropy.tables[:2])
            encoded.append(states.astype("<u4").tobytes() + coded[cursor:].tobytes())
        return encoded

    def decode_tiles(self, plan: Plan) -> Symbols:
        shape = (plan.tiles.latents, self._entropy.latent_channels)
        symbols = Symbols(np.empty(shape, np.int16), np.empty(shape, np.float16), np.zeros(len(plan.tiles), bool))
        joined = b"".join(plan.coded)
        for number, tile in enumerate(plan.tiles):
            coded = np.frombuffer(joined, np.uint8, tile.length, tile.start)
            states = np.frombuffer(coded, "<u4", tile.lanes).astype(np.int64)
            hyper, values = self._hyper_tables(tile), symbols.values[_latents(tile)]
            cursor = rans.decode(coded, 4 * tile.lanes, states, hyper, *self._entropy.tables)
            values[:], symbols.means[_latents(tile)] = self._predict_tile(tile, hyper.clip(-127, 127))
            cursor = rans.decode(coded, cursor, states, values.ravel(), *self._entropy.tables)
            symbols.faults[number] = cursor != tile.length or (states != rans.LOWEST_STATE).any()
        return symbols

    def pages(self, plan: Plan, *, single: bool = False) -> list[Page]:
        canvas = Canvas(plan.widest, plan.halo)
        canvas.place(plan)
        fitting = max(3 * plan.halo, self._checkpoint.canvas_rows * PAGE_COLUMNS // canvas.columns)
        return list(canvas.pages(range(1, (canvas.rows if single else fitting) + 1)))

    def gather(self, plan: Plan, symbols: Symbols, page: Page) -> tuple[np.ndarray, np.ndarray]:
        latents = np.zeros((1, page.rows, page.columns, self._entropy.latent_channels), np.float16)
        inside = np.zeros((1, page.rows, page.columns, 1), np.float16)
        for piece in map(Piece._make, plan.pieces.tolist()):
            rows = range(max(piece.canvas_top, page.top), min(piece.canvas_top + piece.rows, page.top + page.rows))
            if not rows:
                continue
            places = _latent_places(plan, piece, np.array(rows) - piece.canvas_top)
            steps = self._entropy.steps(Tile._make(plan.tiles.table[piece.first_tile]).step / STEP_OCTAVE)
            target = np.s_[0, rows[0] - page.top : rows.stop - page.top, piece.canvas_left :]
            values = symbols.values[places] * steps + symbols.means[places]
            latents[target][:, : piece.columns] = values.clip(-LATENT_BOUND, LATENT_BOUND, out=values)
            inside[target][:, : piece.columns] = 1
        return latents, inside

    def scatter(self, plan: Plan, page: Page, blocks: np.ndarray, output: np.ndarray) -> None:
        values = blocks[0].astype(np.float32)
        for piece in map(Piece._make, plan.pieces.tolist()):
            _write_pixels(values, piece, page, output.view(f"u{piece.sample_bytes}"))

    def views(self, plan: Plan, output: np.ndarray) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, output, start) for start, shape, dtype in plan.images]

    def decode(self, plans: Iterable[Plan]) -> Decoded:
        images = []
        for plan in plans:
            symbols, output = self.decode_tiles(plan), np.empty(plan.output_size, np.uint8)
            check_streams(symbols.faults, plan)
            for page in self.pages(plan):
                self.scatter(plan, page, self.synthesize(*self.gather(plan, symbols, page)), output)
            images += self.views(plan, output)
        return Decoded(images, [])


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(array, [*((0, -side % multiple) for side in array.shape[:2]), (0, 0)], "edge")


def _latents(tile: Tile) -> slice:
    return slice(tile.first_latent, tile.first_latent + tile.rows * tile.columns)


def _cells(tile: Tile) -> slice:
    return slice(tile.first_cell, tile.first_cell + tile.cells[0] * tile.cells[1])


def _latent_places(plan: Plan, piece: Piece, rows: np.ndarray) -> np.ndarray:
    """Where the latents in these rows of a piece are in the buffers of decoded tiles."""
    tile_row, row = np.divmod(piece.top + rows[:, None], piece.tile_side)
    tile_column, column = np.divmod(piece.left + np.arange(piece.columns), piece.tile_side)
    numbers = piece.first_tile + tile_row * piece.tiles_across + tile_column
    tiles = Tile._make(plan.tiles.table.T)
    return tiles.first_latent[numbers] + row * tiles.columns[numbers] + column  # type: ignore[index]


def _neighbourhoods(features: np.ndarray, size: int) -> np.ndarray:
    if size > 1:
        padded = np.pad(features, [(1, 1), (1, 1), (0, 0)])
        features = np.lib.stride_tricks.sliding_window_view(padded, (size, size, padded.shape[2]))
    return features.reshape(features.shape[0] * features.shape[1], -1)


@jit
def _activations(sums: np.ndarray, affine: np.ndarray, step: int, upsample: int) -> np.ndarray:
    rows, columns, outputs = sums.shape
    channels = outputs // upsample**2
    result = np.empty((rows * upsample, columns * upsample, channels), np.float32)
    offsets = affine[1] + affine[2] * step
    for row in range(rows * upsample):
        for column in range(columns * upsample):
            first = (row % upsample * upsample + column % upsample) * channels
            source = sums[row // upsample, column // upsample]
            for channel in range(channels):
                value = np.int64(source[first + channel]) * affine[0, first + channel] + offsets[first + channel]
                result[row, column, channel] = min(max(value >> FIXED_POINT_BITS, 0), 255)
    return result


@jit
def _tables_and_means(
    sums: np.ndarray, affine: np.ndarray, tile: Tile, choices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    channels = sums.shape[2] // 2
    tables = np.empty((tile.rows * tile.columns, channels), np.int16)
    means = np.empty(tables.shape, np.float32)
    offsets = affine[1] + affine[2] * tile.step
    for place in range(len(tables)):
        source = sums[place // tile.columns, place % tile.columns]
        for channel in range(channels):
            choice = np.int64(source[channel]) * affine[0, channel] + offsets[channel] >> FIXED_POINT_BITS
            tables[place, channel] = choices[min(max(choice, 0), len(choices) - 1)]
        for output in range(channels, 2 * channels):
            mean = np.int64(source[output]) * affine[0, output] + offsets[output]
            means[place, output - channels] = np.float32(mean) * np.float32(2.0**-FIXED_POINT_BITS)
    return tables, means


@jit
def _write_pixels(blocks: np.ndarray, piece: Piece, page: Page, samples: np.ndarray) -> None:
    lows, highs = (piece.low0, piece.low1, piece.low2), (piece.high0, piece.high1, piece.high2)
    top = piece.canvas_top * LATENT_PIXELS + piece.keep_top
    left = piece.canvas_left * LATENT_PIXELS + piece.keep_left
    first_row = max(0, page.keep_from * LATENT_PIXELS - top)
    for row in range(first_row, min(piece.keep_height, page.keep_to * LATENT_PIXELS - top)):
        y = top + row - page.top * LATENT_PIXELS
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
