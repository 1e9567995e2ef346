"""Refining a plane window by window, and keeping only what the real coder shows to be better.

The analysis network guesses an image's latents in one go, and each is then rounded by itself. A search for this one
image finds symbols that cost fewer bits for the same error.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unspool.codec.format.bitstream import LATENT_PIXELS, STEP_OCTAVE
from unspool.codec.learned.backend import Backend, Corner, Prediction, Quantized, Setting, check_finite
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.model import LATENT_BOUND
from unspool.codec.learned.entropy.trellis import PARTS, TRELLIS, follow, marked_as_on_trellis
from unspool.codec.learned.planning.plan import Tiles, as_table, pass_places
from unspool.codec.learned.refinement.descent import Budget, Descent
from unspool.codec.learned.refinement.distortion import Distortion
from unspool.codec.learned.refinement.rate import Rate
from unspool.codec.learned.refinement.synthesis import SynthesisWithGradient
from unspool.codec.learned.refinement.window import Window
from unspool.common.devices import Array, to_host

BUDGETS = {2: Budget(12, 0.15, 1), 3: Budget(88, 0.1, 2)}
WINDOW = 64  # The most latents a side that are refined at once, which bounds the memory.
# What a unit of squared error is worth at a step of 1: a little less than in training, as refining lowers the error.
ERROR_BITS = 0.95 * 16 * 6 / math.log(2)


class Plane(NamedTuple):
    samples: Array  # H,W,1 or H,W,3
    ranges: np.ndarray  # each band's (low, high)
    latents: Array  # float16 [rows, columns, channels]
    cells: dict[Corner, Array]  # each tile's hyper-latents
    tile: int  # in latents
    lanes: int


class _Coded(NamedTuple):
    """A window, through the real coder."""

    tiles: list[bytes]
    latents: Array  # as the decoder gets them


class Refiner:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, synthesis: SynthesisWithGradient, setting: Setting
    ) -> None:
        self._checkpoint, self._backend, self._xp = checkpoint, backend, backend.xp
        self._synthesis, self._setting, self._rate = synthesis, setting, Rate(backend.xp, checkpoint, setting)

    def encode(self, plane: Plane, effort: int) -> list[bytes]:
        """The plane's tiles: the search's where they are smaller for their error, and otherwise those of effort 1."""
        decoded = self._xp.empty_like(plane.latents)
        tiles: dict[Corner, bytes] = {}

        def keep(window: Window, coded: _Coded) -> None:
            window.write(decoded, coded.latents)
            tiles.update(zip(window.tiles, coded.tiles, strict=True))

        with np.errstate(all="ignore"):  # A search that overflows has no finite cost, and is dropped.
            for window in self._windows(plane):
                keep(window, self._round(window, plane))
            for window in self._windows(plane):
                distortion, size = self._distortion(window, plane, decoded), sum(len(tiles[at]) for at in window.tiles)
                error = distortion.total(window.read(decoded))
                descent = Descent(self._xp, window, self._rate, distortion, 8 * size, error)
                found = descent.run(window.read(plane.latents), self._hyper(window, plane), BUDGETS[effort])
                coded = self._code_symbols(window, plane, *found)
                # Each percent of added error must save a percent of the bytes. The 1 is for a window with no error.
                if sum(map(len, coded.tiles)) * max((distortion.total(coded.latents) + 1) / (error + 1), 1) < size:
                    keep(window, coded)
        return [tiles[corner] for corner in sorted(tiles)]

    def _windows(self, plane: Plane) -> Iterator[Window]:
        side = WINDOW // plane.tile * plane.tile
        spans = ([slice(at, min(at + side, size)) for at in range(0, size, side)] for size in plane.latents.shape[:2])
        for rows, columns in itertools.product(*spans):
            yield Window(self._xp, rows, columns, plane.tile, len(self._checkpoint.entropy.passes))

    def _hyper(self, window: Window, plane: Plane) -> Array:
        return self._xp.concatenate([plane.cells[corner] for corner in window.tiles]).astype(np.float32).clip(-127, 127)

    def _predict(self, window: Window, plane: Plane, hyper: Array) -> tuple[Tiles, Array, Prediction]:
        shapes = [(*shape, *self._setting, plane.lanes) for shape in window.tiles.values()]
        tiles, hyper = Tiles(as_table(shapes), np.zeros(len(shapes), np.int64)), self._xp.rint(hyper).astype(np.int8)
        return tiles, hyper, self._backend.predict(tiles, hyper)

    def _round(self, window: Window, plane: Plane) -> _Coded:
        tiles, hyper, prediction = self._predict(window, plane, self._hyper(window, plane))
        latents = window.read(plane.latents).take(window.by_tiles, 0).astype(np.float16)
        quantized = self._backend.quantize(tiles, latents, prediction)
        coded = self._backend.encode_tiles(tiles, hyper, quantized, prediction)
        check_finite(quantized, self._checkpoint)
        return _Coded(coded, self._dequantize(window, quantized.symbols.astype(np.float32), prediction))

    def _code_symbols(self, window: Window, plane: Plane, symbols: Array, hyper: Array) -> _Coded:
        xp, trellis = self._xp, self._rate.trellis
        (tiles, hyper, prediction), symbols = self._predict(window, plane, hyper), symbols.take(window.by_tiles, 0)
        skips = None
        if self._checkpoint.entropy.context:
            self._backend.predict_second_pass(tiles, prediction, symbols)
            # No symbol may be lost, as the later levels of its latent depend on it.
            usual = self._checkpoint.skipped_tables
            lowest = to_host(xp.where(symbols != 0, prediction.tables, usual).min(1)).astype(np.int32)
            passes = [[lowest[pass_places(tile, parity)].min(initial=usual) for parity in (0, 1)] for tile in tiles]
            skips = xp.asarray(np.array(passes, np.int32))
        coded = self._backend.encode_tiles(tiles, hyper, Quantized(symbols, skips, False), prediction)
        levels = xp.asarray(follow(trellis, to_host(symbols))).astype(np.float32) / PARTS
        marked = list(map(marked_as_on_trellis, coded)) if trellis == TRELLIS else coded
        return _Coded(marked, self._dequantize(window, levels, prediction))

    def _dequantize(self, window: Window, levels: Array, prediction: Prediction) -> Array:
        values = levels * (self._rate.channel_steps if prediction.gains is None else self._rate.steps(prediction.gains))
        values[:, -prediction.means.shape[1] :] += prediction.means
        return values.clip(-LATENT_BOUND, LATENT_BOUND).take(window.in_tiles, 0)

    def _distortion(self, window: Window, plane: Plane, decoded: Array) -> Distortion:
        # The window's latents reach pixels a halo away, and those depend on latents a halo further.
        xp, margin = self._xp, 2 * self._checkpoint.halo
        spans = tuple(slice(max(0, own.start - margin), own.stop + margin) for own in (window.rows, window.columns))
        corner = [window.rows.start - spans[0].start, window.columns.start - spans[1].start]
        samples = plane.samples[tuple(slice(span.start * LATENT_PIXELS, span.stop * LATENT_PIXELS) for span in spans)]
        low, high = plane.ranges.T.astype(np.float32)
        pixels = (samples.astype(np.float32) - xp.asarray(low.copy())) / xp.asarray(np.maximum(high - low, 1)) - 0.5
        weight = ERROR_BITS / 4 ** (self._setting.step / STEP_OCTAVE)
        return Distortion(xp, self._synthesis, window, pixels, decoded[spans], corner, weight)
