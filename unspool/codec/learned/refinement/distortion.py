"""The squared error that a window's latents leave in the pixels, and its gradient."""

from types import ModuleType

import numpy as np

from unspool.codec.format.bitstream import LATENT_PIXELS
from unspool.codec.learned.refinement.layers import Grid, Pullback
from unspool.codec.learned.refinement.synthesis import SynthesisWithGradient
from unspool.codec.learned.refinement.window import Window
from unspool.common.devices import Array

BLOCK = LATENT_PIXELS // 2
PROBES = 4


class Distortion:
    """`pixels` are a plane's, H,W,1 or H,W,3 in -0.5..0.5, and `decoded` its latents as the decoder has them so far.

    Both cover the window and a margin, whose latents stay as they are. The window is at `corner` in them.
    Results are in bits, of which a unit of squared error is worth `weight`. Of the margin's error they count only
    what the window's latents change.
    """

    def __init__(
        self,
        xp: ModuleType,
        synthesis: SynthesisWithGradient,
        window: Window,
        pixels: Array,
        decoded: Array,
        corner: list[int],
        weight: float,
    ) -> None:
        self._xp, self._synthesis, self._size, self._weight = xp, synthesis, window.size, weight
        rows, columns, channels = decoded.shape
        numbers = np.full((rows, columns), -1)
        numbers[corner[0] :, corner[1] :][: window.shape[0], : window.shape[1]] = window.numbers
        margin = np.flatnonzero(numbers < 0)
        numbers.flat[margin] = window.size + np.arange(len(margin))
        self._margin = decoded.reshape(-1, channels).take(xp.asarray(margin), 0).astype(np.float32)
        self._grid = Grid(xp, numbers, max(rows, columns))

        height, width, self._bands = pixels.shape
        padded = xp.zeros((2, rows * LATENT_PIXELS, columns * LATENT_PIXELS, self._bands), np.float32)
        padded[0, :height, :width], padded[1, :height, :width] = pixels, 1
        blocks = padded.reshape(2, 2 * rows, BLOCK, 2 * columns, -1).transpose(0, 1, 3, 2, 4)
        order = xp.asarray(np.argsort(self._grid.finer().numbers.ravel()))
        self._target, self._counted = blocks.reshape(2, 4 * rows * columns, -1).take(order, 1)
        self._is_inside_range = abs(self._target) < 0.499
        self._margin_error = 0.0
        if len(margin):
            own = decoded[corner[0] :, corner[1] :][: window.shape[0], : window.shape[1]]
            self._margin_error = self._errors(self._decode(window.listed(own))[0])[4 * window.size :].sum().item()

    def _decode(self, latents: Array) -> tuple[Array, Pullback]:
        xp = self._xp
        everything = xp.concatenate([latents, self._margin]) if len(self._margin) else latents
        blocks, pullback = self._synthesis(everything, self._grid)
        if self._bands == 3:
            return blocks, lambda gradient: pullback(gradient)[: self._size]
        gray = (blocks[:, 0::3] + blocks[:, 1::3] + blocks[:, 2::3]) / 3
        # Gray counts three times, as it does for the networks, which cancels the third in its gradient.
        return gray, lambda gradient: pullback(gradient.repeat(3, 1))[: self._size]

    def _errors(self, blocks: Array) -> Array:
        errors = (blocks.clip(-0.5, 0.5) - self._target) * self._counted
        return errors * errors * (self._weight * 3 / self._bands)

    def _total(self, blocks: Array) -> Array:
        return self._errors(blocks).sum(keepdims=True) - self._margin_error

    def total(self, latents: Array) -> float:
        return self._total(self._decode(latents)[0]).item()

    def with_gradient(self, latents: Array) -> tuple[Array, Array]:
        """The total, on the device, and its gradient."""
        blocks, pullback = self._decode(latents)
        errors = blocks - self._target
        # Going past black or white is free where the image is black or white.
        errors *= self._counted * (self._is_inside_range | (abs(blocks) < 0.5))
        return self._total(blocks), pullback(errors) * (2 * self._weight)

    def unclipped_shares(self) -> Array:
        """For each latent, the share of its samples that are neither black nor white, and so show all of its noise."""
        inside = self._is_inside_range * self._counted
        return inside[: 4 * self._size].reshape(self._size, -1).mean(1, keepdims=True)

    def response(self, latents: Array, steps: Array) -> Array:
        """How much the gradient changes, for each step, when all latents move a little in random directions."""
        signs = self._xp.asarray(np.random.default_rng(0).integers(0, 2, latents.shape, np.int8))
        move = (signs.astype(np.float32) - 0.5) * steps / 2
        return 2 * (self.with_gradient(latents + move)[1] - self.with_gradient(latents - move)[1])

    def curvature(self, latents: Array) -> Array:
        """The second derivative of the total by one latent, for each channel.

        It is the mean square of what random signs in the pixels pull back to.
        """
        xp, (blocks, pullback) = self._xp, self._decode(latents)
        random, probes = np.random.default_rng(0), max(PROBES, min(2048 // self._size, 64))
        signs = xp.asarray(random.integers(0, 2, (probes, *blocks.shape), np.int8))
        squares: Array = sum(xp.square(pullback(probe.astype(np.float32) * 2 - 1)) for probe in signs)
        return squares.mean(0) * (2 * self._weight * self._bands / 3 / probes)
