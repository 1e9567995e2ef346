"""The integer half of a checkpoint: probability tables and the network that chooses among them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

PROBABILITY_BITS = 16
FIXED_POINT_BITS = 30
CHANNEL_MULTIPLE = 64  # The CUDA kernels work on this many channels at a time.
EXACT_SUM = 2**24  # Below it float32 adds integers exactly, in any order.


class Layer(NamedTuple):
    """An integer convolution. Output n is sum * multiplier[n] + bias[n] + slope[n] * step, in fixed point."""

    weight: np.ndarray  # int8 [outputs, size, size, inputs]
    affine: np.ndarray  # int64 [3, outputs]: multiplier, bias, slope
    upsample: int  # 2 if the outputs are (row, column, channel) of a 2x2 square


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
        self.hyper_affine = _array(arrays, "hyper_affine", np.int64, 2)  # bias, slope
        self.channel_steps = _array(arrays, "channel_steps", np.float32, 2)  # log2 of the step: base, slope
        self.hyper_channels, self.latent_channels = self.hyper_affine.shape[1], self.channel_steps.shape[1]
        _require(len(self.hyper_affine) == len(self.channel_steps) == 2, "a per-channel array lacks its two rows")
        _require(bool(np.isfinite(self.channel_steps).all()), "a channel's step is not finite")
        for choices in (self.latent_tables, self.hyper_tables):
            _require(0 <= choices.min() <= choices.max() < len(self.tables.shortcuts), "a table is missing")

        weights = [_array(arrays, f"weight{n}", np.int8, 4) for n in range(sum("weight" in key for key in arrays))]
        _require(bool(weights) and weights[0].shape[3] == self.hyper_channels, "the first layer does not fit")
        _require(self.latent_channels % CHANNEL_MULTIPLE == 0, f"channels must be multiples of {CHANNEL_MULTIPLE}")
        widths = [weight.shape[3] for weight in weights[1:]] + [2 * self.latent_channels]
        self.layers = [
            _layer(weight, _array(arrays, f"affine{number}", np.int64, 2), width)
            for number, (weight, width) in enumerate(zip(weights, widths, strict=True))
        ]
        upsamples = [layer.upsample for layer in self.layers]
        _require(upsamples.count(2) == 2 and upsamples[-1] == 1, "two hidden layers must upsample")

    def hyper_table_ids(self, step: int) -> np.ndarray:
        choice = (self.hyper_affine[0] + self.hyper_affine[1] * step) >> FIXED_POINT_BITS
        return self.hyper_tables[choice.clip(0, len(self.hyper_tables) - 1)]

    def steps(self, log_step: float) -> np.ndarray:
        return np.exp2(self.channel_steps[0] + self.channel_steps[1] * np.float32(log_step))


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _array(arrays: Mapping[str, np.ndarray], key: str, dtype: type, axes: int) -> np.ndarray:
    array = arrays[key]
    _require(array.dtype == dtype and array.ndim == axes and array.size > 0, f"{key} has the wrong type or shape")
    return np.ascontiguousarray(array)


def _layer(weight: np.ndarray, affine: np.ndarray, next_inputs: int) -> Layer:
    outputs, rows, columns, inputs = weight.shape
    _require(rows == columns and rows in (1, 3), "a layer is neither 1x1 nor 3x3")
    _require(inputs % CHANNEL_MULTIPLE == 0, f"channels must be multiples of {CHANNEL_MULTIPLE}")
    _require(outputs in (next_inputs, 4 * next_inputs) and affine.shape == (3, outputs), "two layers do not fit")
    _require(255 * int(np.abs(weight.astype(np.int32)).sum((1, 2, 3)).max()) < EXACT_SUM, "a layer's sums are inexact")
    _require(bool((np.abs(affine.astype(float)).max(1) < [2**31, 2**56, 2**44]).all()), "a layer would overflow")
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
