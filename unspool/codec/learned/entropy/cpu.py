"""Entropy coding on the CPU: BLAS for the integer networks, whose sums float32 holds exactly, and Numba."""

import itertools

import numpy as np

from unspool.codec.learned.backend import Prediction, Quantized, Symbols
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy import rans
from unspool.codec.learned.entropy.model import (
    ALL_LATENTS,
    FIXED_POINT_BITS,
    GAIN_BOUND,
    LARGEST_SKIPPED,
    LATENT_BOUND,
    SIGNED_CHANNELS,
    SIGNED_FACTOR,
    Layer,
    Tables,
)
from unspool.codec.learned.entropy.trellis import ON_TRELLIS, TRELLIS, follow
from unspool.codec.learned.planning.plan import Plan, Tile, Tiles, pass_places
from unspool.common.blas import matmul
from unspool.common.jit import jit


def _matrix(layer: Layer) -> np.ndarray:
    return np.ascontiguousarray(layer.weight.reshape(len(layer.weight), -1).T, np.float32)


def _halves(values: np.ndarray, bound: float) -> np.ndarray:
    return values.clip(-bound, bound).astype(np.float16)


class CpuEntropyCoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._entropy = checkpoint, checkpoint.entropy
        self._matrices = [_matrix(layer) for layer in self._entropy.layers]
        self._context_matrices = [_matrix(layer) for layer in (self._entropy.context or ())[:2]]

    def _last_layer(self, layer: Layer, sums: np.ndarray, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        offsets, entropy = layer.offsets(tile.step, tile.tune), self._entropy
        return _tables_and_floats(sums, layer.affine[0], offsets, entropy.latent_channels, entropy.latent_tables)

    def _predict_tile(self, tile: Tile, hyper: np.ndarray) -> Prediction:
        """Its `context` is each latent's features."""
        features, (*hidden, last) = hyper.reshape(*tile.cells, -1).astype(np.float32), self._entropy.layers
        for layer, matrix in zip(hidden, self._matrices, strict=False):
            inputs = _neighbourhoods(features, layer.weight.shape[1])
            sums = matmul(inputs.reshape(-1, inputs.shape[2]), matrix).reshape(*inputs.shape[:2], -1)
            features = _activations(sums, layer.affine[0], layer.offsets(tile.step, tile.tune), layer.upsample)
        inputs = _neighbourhoods(features, last.weight.shape[1])[: tile.rows, : tile.columns]
        tables, floats = self._last_layer(last, matmul(inputs.reshape(-1, inputs.shape[2]), self._matrices[-1]), tile)
        means, gains = np.split(floats, [self._entropy.mean_channels], 1)
        features = features[: tile.rows, : tile.columns].reshape(len(tables), -1).astype(np.uint8)
        return Prediction(tables, _halves(means, LATENT_BOUND), _halves(gains, GAIN_BOUND), features)

    def predict(self, tiles: Tiles, hyper: np.ndarray) -> Prediction:
        parts = zip(*(self._predict_tile(tile, hyper[tile.cell_span]) for tile in tiles), strict=True)
        prediction = Prediction._make(map(np.concatenate, parts))
        return prediction if self._entropy.context else prediction._replace(gains=None, context=None)

    def _steps(self, tile: Tile, prediction: Prediction, places: np.ndarray) -> np.ndarray:
        gains = None if prediction.gains is None else prediction.gains[places]
        return self._entropy.steps(tile.step, tile.tune, gains)

    def predict_second_pass(self, tiles: Tiles, prediction: Prediction, symbols: np.ndarray) -> None:
        assert self._entropy.context
        hidden, head, activity = self._entropy.context
        for tile in tiles:
            places = pass_places(tile, 1)
            rows = _context_rows(prediction.context, symbols, tile, places, activity, head.weight.shape[3])
            inputs, offsets = hidden.weight.shape[3], hidden.offsets(tile.step, tile.tune)
            sums = matmul(rows[:, :inputs], self._context_matrices[0])
            rows[:, inputs:] = _activations(sums[None], hidden.affine[0], offsets, 1)[0]
            prediction.tables[places], shifts = self._last_layer(head, matmul(rows, self._context_matrices[1]), tile)
            shifts *= self._steps(tile, prediction, places)[:, -SIGNED_CHANNELS:]
            signed = np.s_[places, -SIGNED_CHANNELS:]
            prediction.means[signed] = _halves(prediction.means[signed] + shifts, LATENT_BOUND)

    @np.errstate(invalid="ignore")
    def quantize(self, tiles: Tiles, latents: np.ndarray, prediction: Prediction) -> Quantized:
        symbols, skips, overflowed = np.zeros_like(prediction.tables), np.zeros((len(tiles), 2), np.int32), False
        rounding = self._checkpoint.rounding
        for parity in self._entropy.passes:
            if parity == 1:
                self.predict_second_pass(tiles, prediction, symbols)
            for number, tile in enumerate(tiles):
                places = pass_places(tile, parity)
                tables, residual = prediction.tables[places], latents[places].astype(np.float32)
                residual[:, -self._entropy.mean_channels :] -= prediction.means[places]
                residual /= self._steps(tile, prediction, places)
                distance = np.minimum(np.abs(residual), 32766)
                skips[number, parity] = tables[distance > LARGEST_SKIPPED].min(initial=self._checkpoint.skipped_tables)
                threshold = rounding[tables, distance.astype(np.int32).clip(0, rounding.shape[1] - 1)]
                magnitudes = np.floor(distance + (1 - threshold)) * (tables >= skips[number, parity])
                symbols[places] = np.copysign(magnitudes, residual).astype(np.int16)
                overflowed |= not np.isfinite(residual).all()
        return Quantized(symbols, skips if self._entropy.context else None, overflowed)

    def _hyper_tables(self, tile: Tile) -> np.ndarray:
        return np.tile(self._entropy.hyper_table_ids(tile.step, tile.tune), tile.cells[0] * tile.cells[1])

    def encode_tiles(
        self, tiles: Tiles, hyper: np.ndarray, quantized: Quantized, prediction: Prediction
    ) -> list[bytes]:
        encoded = []
        for number, tile in enumerate(tiles):
            skips = [] if quantized.skips is None else quantized.skips[number].tolist()
            runs = [(hyper[tile.cell_span].astype(np.int16).ravel(), self._hyper_tables(tile))]
            for parity, skip in zip(self._entropy.passes, skips or [0], strict=True):
                places = pass_places(tile, parity)
                choices = prediction.tables[places]
                runs.append((quantized.symbols[places][choices >= skip], choices[choices >= skip]))
            values, choices = map(np.concatenate, zip(*runs, strict=True))
            lanes = max(tile.lanes, min(-(-len(values) // rans.LANE_SYMBOLS), rans.MOST_LANES) if skips else 0)
            prefix = bytes([*skips, lanes] if skips else [])
            coded, states = np.empty(4 * len(values), np.uint8), np.full(lanes, rans.LOWEST_STATE, np.int64)
            cursor = rans.encode(coded, len(coded), states, values, choices, *self._entropy.tables[:2])
            encoded.append(prefix + states.astype("<u4").tobytes() + coded[cursor:].tobytes())
        return encoded

    def decode_tiles(self, plan: Plan) -> Symbols:
        entropy, joined = self._entropy, plan.joined()
        hyper, readers = np.empty((plan.tiles.cells, entropy.hyper_channels), np.int16), []
        for tile in plan.tiles:
            readers.append(_Reader(joined[tile.start : tile.start + tile.length], entropy.prefix_bytes, tile.lanes))
            hyper[tile.cell_span].flat[:] = readers[-1].read(self._hyper_tables(tile), entropy.tables)
        prediction = self.predict(plan.tiles, hyper.clip(-127, 127))
        values = prediction.tables
        for parity in entropy.passes:
            if parity == 1:
                self.predict_second_pass(plan.tiles, prediction, values)
            for tile, reader in zip(plan.tiles, readers, strict=True):
                places = pass_places(tile, parity)
                symbols = values[places]
                coded = symbols >= (0 if parity == ALL_LATENTS else reader.coded[parity])
                symbols[coded] = reader.read(symbols[coded], entropy.tables)
                values[places] = symbols * coded
        on_trellis, faults = np.array([(reader.on_trellis, reader.faulty) for reader in readers]).T
        for tile in itertools.compress(plan.tiles, on_trellis):
            own = values[tile.first_latent : tile.first_latent + tile.rows * tile.columns]
            own[:] = follow(TRELLIS, own)
        return Symbols(values, prediction.means, prediction.gains, on_trellis if entropy.context else None, faults)


class _Reader:
    """One tile's lanes, and its place in its bytes."""

    def __init__(self, coded: np.ndarray, start: int, lanes: int) -> None:
        """`start` is the length of its prefix, which ends with its own number of lanes."""
        self.coded = np.pad(coded, (0, start + 4 * rans.MOST_LANES))
        mark, stated = divmod(int(self.coded[start - 1]), ON_TRELLIS) if start else (0, lanes)
        self.on_trellis = bool(mark)
        lanes = min(max(stated, 1), rans.MOST_LANES)
        self._states, self._cursor = np.frombuffer(self.coded, "<u4", lanes, start).astype(np.int64), start + 4 * lanes
        self._length = len(coded) if lanes == stated and self._states.min() >= rans.LOWEST_STATE else -1

    def read(self, choices: np.ndarray, tables: Tables) -> np.ndarray:
        self._cursor = rans.decode(self.coded, self._cursor, self._states, choices, *tables)
        return choices

    @property
    def faulty(self) -> bool:
        return self._cursor != self._length or bool((self._states != rans.LOWEST_STATE).any())


def _neighbourhoods(features: np.ndarray, size: int) -> np.ndarray:
    if size > 1:
        padded = np.pad(features, [(1, 1), (1, 1), (0, 0)])
        features = np.lib.stride_tricks.sliding_window_view(padded, (size, size, padded.shape[2]))
    return features.reshape(*features.shape[:2], -1)


@jit
def _activations(sums: np.ndarray, multipliers: np.ndarray, offsets: np.ndarray, upsample: int) -> np.ndarray:
    rows, columns, outputs = sums.shape
    channels = outputs // upsample**2
    result = np.empty((rows * upsample, columns * upsample, channels), np.float32)
    for row in range(rows * upsample):
        for column in range(columns * upsample):
            first = (row % upsample * upsample + column % upsample) * channels
            source = sums[row // upsample, column // upsample]
            for channel in range(channels):
                value = np.int64(source[first + channel]) * multipliers[first + channel] + offsets[first + channel]
                result[row, column, channel] = min(max(value >> FIXED_POINT_BITS, 0), 255)
    return result


@jit
def _tables_and_floats(
    sums: np.ndarray, multipliers: np.ndarray, offsets: np.ndarray, channels: int, choices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    tables = np.empty((len(sums), channels), np.int16)
    floats = np.empty((len(sums), sums.shape[1] - channels), np.float32)
    for place in range(len(sums)):
        for channel in range(channels):
            choice = np.int64(sums[place, channel]) * multipliers[channel] + offsets[channel] >> FIXED_POINT_BITS
            tables[place, channel] = choices[min(max(choice, 0), len(choices) - 1)]
        for output in range(channels, sums.shape[1]):
            value = np.int64(sums[place, output]) * multipliers[output] + offsets[output]
            floats[place, output - channels] = np.float32(value) * np.float32(2.0**-FIXED_POINT_BITS)
    return tables, floats


@jit
def _context_rows(
    features: np.ndarray, symbols: np.ndarray, tile: Tile, places: np.ndarray, activity: np.ndarray, width: int
) -> np.ndarray:
    """A neighbour past the tile's edge is replaced by the opposite one, if there is one."""
    count, channels = features.shape[1], symbols.shape[1]
    rows = np.empty((len(places), width), np.float32)
    totals, nothing = np.empty(channels, np.int32), np.zeros(channels, np.int16)
    for number, place in enumerate(places):
        row, column = divmod(place - tile.first_latent, tile.columns)
        for feature in range(count):
            rows[number, feature] = features[place, feature]
        totals[:] = 0
        for side in range(4):
            along, length, stride = (row, tile.rows, tile.columns) if side < 2 else (column, tile.columns, 1)
            forward = along + 1 < length if side % 2 else along == 0
            neighbour = nothing if length == 1 else symbols[place + stride if forward else place - stride]
            for channel in range(channels):
                totals[channel] += abs(np.int32(neighbour[channel]))
            for channel in range(SIGNED_CHANNELS):
                level = 128 + SIGNED_FACTOR * neighbour[channels - SIGNED_CHANNELS + channel]
                rows[number, count + channels + side * SIGNED_CHANNELS + channel] = min(max(level, 0), 255)
        for channel in range(channels):
            rows[number, count + channel] = activity[min(totals[channel], 255)]
    return rows
