"""What latents cost in bits, and its gradient, through float copies of the integer networks.

For whole numbers these agree with the entropy coder. Between them, in symbols and in tables alike, they interpolate.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from unspool.codec.learned.backend import Setting
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.model import (
    CHANNELS_A_GAIN,
    FIXED_POINT_BITS,
    GAIN_BOUND,
    LARGEST_SKIPPED,
    PROBABILITY_BITS,
    SIGNED_CHANNELS,
    SIGNED_FACTOR,
    Layer,
    Tables,
)
from unspool.codec.learned.entropy.trellis import ROUNDING, TRELLIS
from unspool.codec.learned.refinement.layers import Convolution, Grid, Pullback
from unspool.codec.learned.refinement.window import Window
from unspool.common.devices import Array

MAGNITUDES = 512  # Larger ones all cost as much as the last.
ESCAPE_BITS = 16
SKIPPED_BITS = 12.0  # What each unit of a symbol is charged in a table that is not coded, and so should be zero.
RULED_OUT = 1e4  # bits, for a small symbol there. Coding its table for it would cost more than it mends.


class Prices:
    """The bits of a magnitude in a table. A `level` is what the networks give: its floor chooses among `choices`."""

    def __init__(self, xp: ModuleType, tables: Tables, choices: np.ndarray, skipped: int) -> None:
        self._xp, self._last = xp, len(choices) - 1
        bits = np.stack([_bits(tables, table, skipped) for table in (*choices.tolist(), int(choices[-1]))])
        self.whole_bits = bits[:-1].copy()  # on the host
        self.whole_bits[choices < skipped, 1 : math.ceil(LARGEST_SKIPPED)] = RULED_OUT
        self._by_magnitude = xp.asarray(np.diff(bits, axis=1, append=bits[:, -1:]).astype(np.float32).ravel())
        self._by_level = xp.asarray(np.gradient(bits, axis=0).astype(np.float32).ravel())

    def rows(self, levels: Array) -> Array:
        # fmin and fmax keep even a NaN inside the tables.
        return self._xp.fmin(self._xp.fmax(levels, 0), self._last).astype(np.int32) * MAGNITUDES

    def places(self, rows: Array, magnitudes: Array) -> Array:
        return rows + self._xp.fmin(magnitudes, MAGNITUDES - 2).astype(np.int32)

    def by_magnitude(self, places: Array) -> Array:
        """What the next magnitude costs more."""
        return self._by_magnitude.take(places)

    def by_level(self, places: Array, fractions: Array) -> Array:
        low = self._by_level.take(places)
        return low + fractions * (self._by_level[1:].take(places) - low)

    def slopes(self, rows: Array, symbols: Array) -> tuple[Array, Array]:
        """The gradients of the symbols' bits for themselves and for their levels."""
        magnitudes = abs(symbols)
        places, fractions = self.places(rows, magnitudes), magnitudes - self._xp.floor(magnitudes)
        return self.by_magnitude(places) * self._xp.sign(symbols), self.by_level(places, fractions)


def _bits(tables: Tables, table: int, skipped: int) -> np.ndarray:
    if table < skipped:
        return SKIPPED_BITS * np.minimum(np.arange(MAGNITUDES), LARGEST_SKIPPED)
    listed = PROBABILITY_BITS - np.log2(tables.entries[tables.starts[table] : tables.starts[table + 1]] >> 16)
    bits = np.full(MAGNITUDES, listed[-1] + ESCAPE_BITS)
    negative = listed[:-1:2][:MAGNITUDES]
    bits[: len(negative)] = negative
    return bits


class _FloatLayer:
    def __init__(self, xp: ModuleType, layer: Layer, setting: Setting) -> None:
        self._xp, self.upsample, unit = xp, layer.upsample, 2.0**-FIXED_POINT_BITS
        self.convolution = Convolution(xp, layer.weight * (layer.affine[0] * unit).reshape(-1, 1, 1, 1))
        self._offsets = xp.asarray((layer.offsets(*setting) * unit).astype(np.float32))

    def linear(self, features: Array, grid: Grid | None = None) -> Array:
        return self.convolution.forward(features, grid) + self._offsets

    def activated(self, features: Array, grid: Grid | None = None) -> tuple[Array, Array]:
        """The 8-bit activations, and which of them pass a gradient."""
        sums = self.linear(features, grid)
        bounded = sums.clip(0.5, 255.5)
        return self._xp.floor(bounded), bounded == sums


class Forecast(NamedTuple):
    """What the hyper-latents say about each of a window's latents."""

    features: Array
    levels: Array
    means: Array
    steps: Array


class Rate:
    """The entropy model at one setting."""

    def __init__(self, xp: ModuleType, checkpoint: Checkpoint, setting: Setting) -> None:
        self._xp, self._entropy = xp, checkpoint.entropy
        entropy = checkpoint.entropy
        self._layers = [_FloatLayer(xp, layer, setting) for layer in entropy.layers]
        self.channel_steps = xp.asarray(entropy.steps(*setting, None))
        self.trellis = TRELLIS if entropy.context else ROUNDING  # With one pass, a tile has no prefix to say so.
        self.prices = Prices(xp, entropy.tables, entropy.latent_tables, checkpoint.skipped_tables)
        self.hyper_prices = Prices(xp, entropy.tables, entropy.hyper_table_ids(*setting), 0)
        self.hyper_rows = self.hyper_prices.rows(xp.asarray(np.arange(entropy.hyper_channels, dtype=np.float32)))
        if entropy.context:
            self._hidden, self._head = (_FloatLayer(xp, layer, setting) for layer in entropy.context[:2])
            activity = entropy.context.activity.astype(np.float32)
            self._activity = xp.asarray(activity)
            self._activity_slopes = xp.asarray(np.diff(activity, append=activity[-1:]))

    def steps(self, gains: Array) -> Array:
        factors = self._xp.exp2(gains[:, : self._entropy.latent_channels // CHANNELS_A_GAIN, None].astype(np.float32))
        return (factors * self.channel_steps.reshape(-1, CHANNELS_A_GAIN)).reshape(len(gains), -1)

    def expect(self, window: Window, hyper: Array) -> tuple[Forecast, Pullback]:
        """The pullback takes the gradient for the steps' natural logarithms."""
        xp, channels, (*hidden, last) = self._xp, self._entropy.latent_channels, self._layers
        features, grid, tape = hyper, window.cells, []
        for layer in hidden:
            features, passing = layer.activated(features, grid)
            tape.append((layer, grid, passing))
            if layer.upsample > 1:
                features, grid = features.reshape(4 * len(features), -1), grid.finer()
        everywhere = last.linear(features, grid)
        outputs, gains = everywhere.take(window.in_cells, 0), channels + self._entropy.mean_channels
        means, steps = xp.zeros((window.size, channels), np.float32), xp.tile(self.channel_steps, (window.size, 1))
        means[:, channels - gains :] = outputs[:, channels:gains]
        if self._entropy.context:
            steps = self.steps(outputs[:, gains:].clip(-GAIN_BOUND, GAIN_BOUND))

        def backward(by_features: Array | None, by_levels: Array, by_means: Array, by_log_steps: Array) -> Array:
            by_outputs, gradient = xp.zeros_like(outputs), xp.zeros_like(everywhere)
            by_outputs[:, :channels], by_outputs[:, channels:gains] = by_levels, by_means[:, channels - gains :]
            if self._entropy.context:
                by_gains = by_log_steps.reshape(window.size, -1, CHANNELS_A_GAIN).sum(2) * float(np.log(2))
                by_outputs[:, gains : gains + by_gains.shape[1]] = by_gains
            gradient[window.in_cells] = by_outputs
            gradient = last.convolution.backward(gradient, grid)
            if by_features is not None:
                gradient[window.in_cells[window.anchors :]] += by_features
            for layer, own_grid, passing in tape[::-1]:
                gradient = layer.convolution.backward(gradient.reshape(passing.shape) * passing, own_grid)
            return gradient

        later_features = features.take(window.in_cells[window.anchors :], 0)
        return Forecast(later_features, outputs[:, :channels], means, steps), backward

    def correct(self, window: Window, features: Array, anchors: Array) -> tuple[Array, Array, Pullback]:
        """The second pass's levels, and the shifts of its last channels' means in steps, from the first's symbols.

        The pullback gives the gradients for the features, the anchors' magnitudes and their last channels' values.
        """
        xp, (count, width), channels = self._xp, features.shape, anchors.shape[1]
        around = xp.concatenate([anchors, xp.zeros((1, channels), np.float32)]).take(window.around, 0)
        totals = xp.fmin(abs(around).sum(1), 255)
        whole = totals.astype(np.int32)
        slopes = self._activity_slopes.take(whole)
        activity = self._activity.take(whole) + slopes * (totals - xp.floor(totals))
        signed = (128 + SIGNED_FACTOR * around[:, :, -SIGNED_CHANNELS:]).reshape(count, -1)
        bounded = signed.clip(0, 255)
        inputs = xp.concatenate([features, activity, bounded], 1)
        hidden, passing = self._hidden.activated(inputs)
        outputs = self._head.linear(xp.concatenate([inputs, hidden], 1))

        def backward(by_levels: Array, by_shifts: Array) -> tuple[Array, Array, Array]:
            gradient, split = (
                self._head.convolution.backward(xp.concatenate([by_levels, by_shifts], 1)),
                inputs.shape[1],
            )
            gradient = gradient[:, :split] + self._hidden.convolution.backward(gradient[:, split:] * passing)
            by_side = xp.zeros((count + 1, 4, channels + SIGNED_CHANNELS), np.float32)
            by_side[:count, :, :channels] = (gradient[:, width : width + channels] * slopes)[:, None]
            by_signed = gradient[:, width + channels :] * (bounded == signed) * SIGNED_FACTOR
            by_side[:count, :, channels:] = by_signed.reshape(count, 4, -1)
            by_anchor = by_side.reshape(4 * count + 4, -1).take(window.seen_from, 0).sum(1)
            return gradient[:, :width], by_anchor[:, :channels], by_anchor[:, channels:]

        return outputs[:, :channels], outputs[:, channels:], backward
