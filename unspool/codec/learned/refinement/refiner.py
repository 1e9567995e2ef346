"""Refining a plane window by window, and keeping only what the real coder shows to be better.

The analysis network guesses an image's latents in one go, and each is then rounded by itself. A search for this one
image finds symbols that cost fewer bits for the same error. The decoder cannot tell the difference.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unspool.codec.format.bitstream import LATENT_PIXELS, STEP_OCTAVE
from unspool.codec.learned.backend import Backend, Setting
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.planning.plan import Tiles, as_table
from unspool.codec.learned.refinement.descent import Budget, Descent
from unspool.codec.learned.refinement.distortion import Distortion
from unspool.codec.learned.refinement.rate import Rate
from unspool.codec.learned.refinement.synthesis import SynthesisWithGradient
from unspool.codec.learned.refinement.window import Window
from unspool.common.devices import Array

BUDGETS = {2: Budget(12, 6, 2, 0.15), 3: Budget(75, 20, 5, 0.1)}
WINDOW = 64  # The most latents a side that are refined at once, which bounds the memory.
# What a unit of squared error is worth at a step of 1: a little less than in training, as refining lowers the error.
ERROR_BITS = 0.95 * 16 * 6 / math.log(2)


class Plane(NamedTuple):
    samples: Array  # H,W,1 or H,W,3
    ranges: np.ndarray  # each band's (low, high)
    latents: Array  # float16 [rows, columns, channels]
    cells: dict[tuple[int, int], Array]  # each tile's hyper-latents, by the row and column of its first latent
    tile: int  # in latents
    lanes: int


class Refiner:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, synthesis: SynthesisWithGradient, setting: Setting
    ) -> None:
        self._checkpoint, self._backend, self._xp = checkpoint, backend, backend.xp
        self._synthesis, self._setting, self._rate = synthesis, setting, Rate(backend.xp, checkpoint, setting)

    def refine(self, plane: Plane, effort: int) -> None:
        """Change the plane's latents and cells in place, wherever that makes its tiles smaller for their error."""
        xp, decoded, first_bits = self._xp, self._xp.empty_like(plane.latents), []
        with np.errstate(all="ignore"):  # A search that overflows has no finite cost, and is dropped.
            for window in self._windows(plane):
                bits, values = self._code(window, plane, window.read(plane.latents), self._hyper(window, plane))
                if not math.isfinite(bits):
                    return
                window.write(decoded, values)
                first_bits.append(bits)
            for window, bits in zip(self._windows(plane), first_bits, strict=True):
                distortion, start = self._distortion(window, plane, decoded), self._hyper(window, plane)
                error = distortion.total(window.read(decoded))
                descent = Descent(xp, window, self._rate, distortion, bits, error)
                latents, hyper = descent.run(window.read(plane.latents), start, BUDGETS[effort])
                new_bits, values = self._code(window, plane, latents, hyper)
                # Each percent of added error must save a percent of the bits. The 1 is for a window with no error.
                if new_bits * max((distortion.total(values) + 1) / (error + 1), 1) < bits:
                    window.write(plane.latents, latents)
                    window.write(decoded, values)
                    ends = np.cumsum([len(plane.cells[corner]) for corner in window.tiles])[:-1].tolist()
                    plane.cells.update(zip(window.tiles, xp.split(hyper.astype(np.float16), ends), strict=True))

    def _windows(self, plane: Plane) -> Iterator[Window]:
        side = WINDOW // plane.tile * plane.tile
        spans = ([slice(at, min(at + side, size)) for at in range(0, size, side)] for size in plane.latents.shape[:2])
        for rows, columns in itertools.product(*spans):
            yield Window(self._xp, rows, columns, plane.tile, len(self._checkpoint.entropy.passes))

    def _hyper(self, window: Window, plane: Plane) -> Array:
        return self._xp.concatenate([plane.cells[corner] for corner in window.tiles]).astype(np.float32).clip(-127, 127)

    def _code(self, window: Window, plane: Plane, latents: Array, hyper: Array) -> tuple[float, Array]:
        """The bits that the window's tiles really take, and the latents that the decoder gets from them."""
        shapes = [(*shape, *self._setting, plane.lanes) for shape in window.tiles.values()]
        backend, tiles = self._backend, Tiles(as_table(shapes), np.zeros(len(shapes), np.int64))
        hyper = self._xp.rint(hyper).astype(np.int8)
        prediction = backend.predict(tiles, hyper)
        quantized = backend.quantize(tiles, latents.take(window.by_tiles, 0).astype(np.float16), prediction)
        bits = 8 * sum(map(len, backend.encode_tiles(tiles, hyper, quantized, prediction)))
        steps = self._rate.channel_steps if prediction.gains is None else self._rate.steps(prediction.gains)
        values = quantized.symbols.astype(np.float32) * steps
        values[:, -prediction.means.shape[1] :] += prediction.means
        return math.inf if quantized.overflowed else bits, values.take(window.in_tiles, 0)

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
