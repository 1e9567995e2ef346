"""The integer half of a checkpoint: probability tables and the networks that choose among them.

The scale network turns a tile's hyper-latents into a table, a mean and a gain for every latent. With a context network,
the latents are then coded in two passes, like the squares of a chequerboard: first the anchors, and then the others,
with tables chosen anew from the four anchors around each. Most symbols are all but certain to be zero, so each pass
says which is its first table to be coded at all. Version 1 has no context network, gains or skipped tables.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from unspool.codec.format.bitstream import STEP_OCTAVE

PROBABILITY_BITS = 16
FIXED_POINT_BITS = 30
CHANNEL_MULTIPLE = 64  # The CUDA kernels work on this many channels at a time.
EXACT_SUM = 2**24  # Below it float32 adds integers exactly, in any order.
LATENT_BOUND = 1024.0
CHANNELS_A_GAIN, GAINS, GAIN_BOUND = 8, 64, 4.0  # A gain is log2 of a factor on the step of a few channels.
SIGNED_CHANNELS, SIGNED_FACTOR = 64, 4  # The context network sees the last channels' symbols, and the others' sizes.
ALL_LATENTS = -1  # The one pass of a checkpoint with no context network. Otherwise a pass is a parity: 0, then 1.
PREFIX_BYTES = 3  # With two passes, a tile starts with each one's first coded table, and its number of lanes.
# In steps. The encoder skips no table that holds a larger value. Coding a table for less would cost more than it mends.
LARGEST_SKIPPED = 4.5


class Layer(NamedTuple):
    """An integer convolution. An output is sum * multiplier + bias + slope * step + vision * tune, in fixed point."""

    weight: np.ndarray  # int8 [outputs, size, size, inputs]
    affine: np.ndarray  # int64 [4, outputs]: multiplier, bias, slope, vision
    upsample: int  # 2 if the outputs are (row, column, channel) of a 2x2 square

    def offsets(self, step: int, tune: int) -> np.ndarray:
        return self.affine[1] + self.affine[2] * step + self.affine[3] * tune


class Context(NamedTuple):
    """Its input is a latent's features, activity and signed neighbours. `head` takes `hidden`'s result after those."""

    hidden: Layer
    head: Layer
    activity: np.ndarray  # uint8 [256], by the sum of four magnitudes


class Tables(NamedTuple):
    """Probability tables laid end to end. A table lists 0, 1, -1, 2, -2, ... and ends with its escape."""

    starts: np.ndarray  # int32 [tables + 1]
    entries: np.ndarray  # uint32: cumulative frequency | frequency << 16
    shortcuts: np.ndarray  # uint16 [tables, 256]: where to start searching, by a slot's high byte


class EntropyModel:
    """Checks everything that the kernels rely on to stay exact and within bounds. Raises ValueError."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.tables = _tables(_array(arrays, "frequencies", np.uint16, 1), _array(arrays, "table_sizes", np.int32, 1))
        self.latent_tables = _array(arrays, "latent_tables", np.int16, 1)
        self.hyper_tables = _array(arrays, "hyper_tables", np.int16, 1)
        self.hyper_affine = _tuned(arrays, "hyper_affine", np.int64, 3)  # bias, slope, vision
        self.channel_steps = _tuned(arrays, "channel_steps", np.float32, 3)  # log2 of the step: base, slope, vision
        self.hyper_channels, self.latent_channels = self.hyper_affine.shape[1], self.channel_steps.shape[1]
        # Added to the latents for tune="vision", which is how the synthesis network knows the tuning.
        self.vision_marks = np.zeros(self.latent_channels, np.float32)
        if "vision_marks" in arrays:
            self.vision_marks += _array(arrays, "vision_marks", np.float32, 1)
        _require(bool(np.isfinite(self.channel_steps + self.vision_marks).all()), "a channel's step is not finite")
        for choices in (self.latent_tables, self.hyper_tables):
            _require(0 <= choices.min() <= choices.max() < len(self.tables.shortcuts), "a table is missing")

        count, has_context = sum(key.startswith("weight") for key in arrays), "activity" in arrays
        weights = [_array(arrays, f"weight{number}", np.int8, 4) for number in range(count)]
        _require(bool(weights) and weights[0].shape[3] == self.hyper_channels, "the first layer does not fit")
        _require(self.latent_channels % CHANNEL_MULTIPLE == 0, f"channels must be multiples of {CHANNEL_MULTIPLE}")
        widths = [weight.shape[3] for weight in weights[1:]] + [len(weights[-1])]
        self.mean_channels = widths[-1] - self.latent_channels - GAINS * has_context  # Only the last ones have a mean.
        _require(
            self.mean_channels in range(CHANNEL_MULTIPLE, self.latent_channels + 1, CHANNEL_MULTIPLE),
            "the last layer does not fit",
        )
        self.layers = [
            _layer(weight, _tuned(arrays, f"affine{number}", np.int64, 4), width)
            for number, (weight, width) in enumerate(zip(weights, widths, strict=True))
        ]
        upsamples = [layer.upsample for layer in self.layers]
        _require(upsamples.count(2) == 2 and upsamples[-1] == 1, "two hidden layers must upsample")
        self.context = _context(arrays, self.latent_channels, weights[-1].shape[3]) if has_context else None
        self.passes = (0, 1) if has_context else (ALL_LATENTS,)
        self.prefix_bytes = PREFIX_BYTES * has_context

    def hyper_table_ids(self, step: int, tune: int) -> np.ndarray:
        choice = (np.array([1, step, tune]) @ self.hyper_affine) >> FIXED_POINT_BITS
        return self.hyper_tables[choice.clip(0, len(self.hyper_tables) - 1)]

    def steps(self, step: int, tune: int, gains: np.ndarray | None) -> np.ndarray:
        """The quantizer's steps, which broadcast over [..., channels]. `gains` are [..., GAINS]."""
        steps = np.exp2(np.array([1, step / STEP_OCTAVE, tune], np.float32) @ self.channel_steps)
        if gains is None:
            return steps
        used = gains[..., : self.latent_channels // CHANNELS_A_GAIN]
        return np.exp2(used.astype(np.float32)).repeat(CHANNELS_A_GAIN, -1) * steps


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _array(arrays: Mapping[str, np.ndarray], key: str, dtype: type, axes: int) -> np.ndarray:
    array = arrays[key]
    _require(array.dtype == dtype and array.ndim == axes and array.size > 0, f"{key} has the wrong type or shape")
    return np.ascontiguousarray(array)


def _tuned(arrays: Mapping[str, np.ndarray], key: str, dtype: type, rows: int) -> np.ndarray:
    """An array whose last row is added for tune="vision". A checkpoint with one tuning may leave that row out."""
    array = _array(arrays, key, dtype, 2)
    _require(len(array) in (rows - 1, rows), f"{key} has the wrong number of rows")
    return np.pad(array, [(0, rows - len(array)), (0, 0)])


def _context(arrays: Mapping[str, np.ndarray], channels: int, features: int) -> Context:
    weights = [_array(arrays, f"context_weight{number}", np.int8, 4) for number in range(2)]
    inputs, activity = features + channels + 4 * SIGNED_CHANNELS, _array(arrays, "activity", np.uint8, 1)
    width, outputs = len(weights[0]), channels + SIGNED_CHANNELS
    shapes = [(width, 1, 1, inputs), (outputs, 1, 1, inputs + width)]
    _require([weight.shape for weight in weights] == shapes and len(activity) == 256, "the context does not fit")
    _require(channels <= CHANNELS_A_GAIN * GAINS, "there are too many channels for the gains")
    affines = [_tuned(arrays, f"context_affine{number}", np.int64, 4) for number in range(2)]
    return Context(_layer(weights[0], affines[0], width), _layer(weights[1], affines[1], outputs), activity)


def _layer(weight: np.ndarray, affine: np.ndarray, next_inputs: int) -> Layer:
    outputs, rows, columns, inputs = weight.shape
    _require(rows == columns and rows in (1, 3), "a layer is neither 1x1 nor 3x3")
    _require(inputs % CHANNEL_MULTIPLE == 0, f"channels must be multiples of {CHANNEL_MULTIPLE}")
    _require(outputs in (next_inputs, 4 * next_inputs) and affine.shape == (4, outputs), "two layers do not fit")
    _require(255 * int(np.abs(weight.astype(np.int32)).sum((1, 2, 3)).max()) < EXACT_SUM, "a layer's sums are inexact")
    _require(bool((np.abs(affine.astype(float)).max(1) < [2**31, 2**56, 2**44, 2**56]).all()), "a layer would overflow")
    return Layer(weight, affine, 1 if outputs == next_inputs else 2)


def _tables(frequencies: np.ndarray, sizes: np.ndarray) -> Tables:
    _require(sizes.min() >= 2 and sizes.sum(dtype=np.int64) == len(frequencies), "table sizes do not fit the tables")
    _require(frequencies.min() > 0 and len(sizes) < 2**15, "a frequency is zero, or there are too many tables")
    starts = np.concatenate([[0], sizes.cumsum()]).astype(np.int32)
    entries, shortcuts = [], []
    for table in np.split(frequencies.astype(np.uint32), starts[1:-1]):
        ends = table.cumsum()
        _require(ends[-1] == 1 << PROBABILITY_BITS, f"a table does not sum to 2^{PROBABILITY_BITS}")
        entries.append(ends - table | table << 16)
        shortcuts.append(np.searchsorted(ends, np.arange(256) << 8, "right"))
    return Tables(starts, np.concatenate(entries).astype(np.uint32), np.array(shortcuts, np.uint16))
