"""Entropy coding on the GPU: the integer networks and rANS."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import cupy
import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS
from unspool.codec.format.header import TUNES
from unspool.codec.learned.backend import Prediction, Quantized, Symbols
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.entropy.buckets import bucket_arrays
from unspool.codec.learned.entropy.model import GAINS, Layer
from unspool.codec.learned.kernels import (
    DECODE_THREADS,
    ENCODE_THREADS,
    LAYER_POSITIONS,
    LAYER_THREADS,
    launch,
)
from unspool.codec.learned.planning.plan import Plan, Tiles
from unspool.codec.learned.transfers import mapped, row_starts, small_upload
from unspool.common.devices import Array

READ_PAST = 256  # The rANS kernels read a tile's states before they check its length, and its bytes 16 at a time.
SECOND_PASS_DENSITY = 3  # A layer runs at 2^density positions of each cell.
FILLING_BLOCKS = 1024  # With fewer blocks than this, a layer's outputs are shared out among more.
SYMBOLS_A_BYTE = 10  # Few tiles have fewer, so that much is fetched before the lengths are known. It saves a wait.
NULL = np.uintp(0)


def _layer_arrays(layer: Layer) -> tuple[cupy.ndarray, ...]:
    """Weights in the order that kernels/scales.cu loads them, multipliers, and each tuning's (bias, slope) pairs."""
    outputs = len(layer.weight)
    weights = layer.weight.reshape(outputs // 64, 8, 4, 2, -1, 4, 2, 2, 4).transpose(0, 4, 6, 2, 1, 5, 7, 3, 8)
    offsets = [np.stack([layer.offsets(0, tune), layer.affine[2]], 1) for tune in range(len(TUNES))]
    arrays = (weights, layer.affine[0].astype(np.int32), np.stack(offsets))
    return tuple(cupy.asarray(np.ascontiguousarray(array)) for array in arrays)


class PlanOnGpu(NamedTuple):
    tiles: np.uintp
    pieces: np.uintp
    coded: np.uintp
    memory: object
    check: Callable[[], None]  # of the coded bytes. Only `GpuBackend.decode` is given unchecked ones, and calls it.


def upload_offsets(plan: Plan) -> list[int]:
    """Where the tiles' table, the pieces' table and the coded bytes start in an upload, and where it ends."""
    return list(itertools.accumulate([plan.tiles.table.nbytes, plan.pieces.nbytes, plan.tiles.size], initial=0))


def upload(plan: Plan, target: cupy.cuda.MemoryPointer | None = None) -> None:
    """Send the plan's tables and coded bytes in one transfer."""
    tables = [table.data.cast("B") for table in (plan.tiles.table, plan.pieces)]
    *starts, size = upload_offsets(plan)
    pinned = cupy.cuda.alloc_pinned_memory(size)
    on_gpu = cupy.cuda.alloc(size + READ_PAST) if target is None else target
    room = np.frombuffer(pinned, np.uint8, size)
    room.data[: starts[1]], room.data[starts[1] : starts[2]] = tables
    check = plan.coded.copy_into(room[starts[2] :])
    on_gpu.copy_from_host_async(pinned.ptr, size)
    plan.uploaded = PlanOnGpu._make([*(np.uintp(on_gpu.ptr + start) for start in starts), (pinned, on_gpu), check])


def uploaded(plan: Plan) -> PlanOnGpu:
    if plan.uploaded is None:
        upload(plan)
    return plan.uploaded


class _Cells(NamedTuple):
    """Some tiles on the GPU."""

    number: int
    tiles: Array  # their table
    owners: cupy.ndarray  # each cell's tile
    hyper_tables: cupy.ndarray  # each hyper-latent's probability table


def roomy(shape: tuple[int, ...], dtype: type) -> cupy.ndarray:
    """An empty array. Large ones take one of a few sizes, or the pool would gain a block for each larger batch."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    unit = 1 << size.bit_length() - 3 if 2**20 < size < 2**28 else 1
    return cupy.ndarray(shape, dtype, cupy.cuda.alloc(-(-size // unit) * unit))


def or_null(array: cupy.ndarray | None) -> Array:
    return NULL if array is None else array


class GpuEntropyCoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._entropy = checkpoint, checkpoint.entropy
        entropy = self._entropy
        self._tables = [cupy.asarray(array) for array in entropy.tables]
        self._buckets = [cupy.asarray(array) for array in bucket_arrays(entropy.tables)]
        self._reciprocals = cupy.asarray(np.uint32(2**32 - 1) // (entropy.tables.entries >> 16))
        self._layers = {id(layer): _layer_arrays(layer) for layer in (*entropy.layers, *(entropy.context or ())[:2])}
        self._activity = entropy.context and cupy.asarray(entropy.context.activity)
        self._rounding = cupy.asarray(checkpoint.rounding, order="C")
        self._hyper_affine, self._hyper_tables, self._latent_tables, self._channel_steps = map(
            cupy.asarray, (entropy.hyper_affine, entropy.hyper_tables, entropy.latent_tables, entropy.channel_steps)
        )

    def _cells(self, tiles: Tiles, table: Array) -> _Cells:
        channels = self._entropy.hyper_channels
        owners, hyper_tables = cupy.empty(tiles.cells, np.int32), cupy.empty((tiles.cells, channels), np.int16)
        choices = (self._hyper_affine, self._hyper_tables, len(self._hyper_tables))
        launch("prepare_cells", (len(tiles),), (128,), table, *choices, channels, owners, hyper_tables)
        return _Cells(tiles.cells, table, owners, hyper_tables)

    def _run_layer(self, kernel: str, layer: Layer, cells: _Cells, density: int, rows: Array, *rest: object) -> None:
        """`rows` has one for each position, which starts with its inputs."""
        outputs, side, _, inputs = layer.weight.shape
        positions = cells.number << density
        blocks = -(-positions // LAYER_POSITIONS)
        launch(
            kernel, (blocks, min(-(-outputs // 128), -(-FILLING_BLOCKS // blocks))), (LAYER_THREADS,),
            cells.tiles, cells.owners, rows, *self._layers[id(layer)], positions, density, inputs, rows.shape[1],
            outputs, side, *rest,
        )  # fmt: skip

    def _last_arguments(self, prediction: Prediction) -> tuple[object, ...]:
        tables, means, gains, _ = prediction
        return (
            tables.shape[1],
            self._latent_tables,
            len(self._latent_tables),
            tables,
            means.shape[1],
            means,
            or_null(gains),
        )

    def _predict(self, tiles: Tiles, cells: _Cells, features: cupy.ndarray) -> Prediction:
        density, (*hidden, last) = 0, self._entropy.layers
        for number, layer in enumerate(hidden):
            width, finer = len(layer.weight) // layer.upsample**2, density + 2 * (layer.upsample - 1)
            results = roomy((cells.number << finer, width), np.uint8)
            kernel = "hidden_layer" if number else "first_layer"
            self._run_layer(kernel, layer, cells, density, features, layer.upsample, results, width)
            features, density = results, finer
        tables = roomy((tiles.latents, self._entropy.latent_channels), np.int16)
        means = roomy((tiles.latents, self._entropy.mean_channels), np.float16)
        gains = self._entropy.context and roomy((tiles.latents, GAINS), np.float16)
        prediction = Prediction(tables, means, gains, (cells, features))
        self._run_layer("last_layer", last, cells, density, features, *self._last_arguments(prediction))
        return prediction

    def predict(self, tiles: Tiles, hyper: cupy.ndarray) -> Prediction:
        return self._predict(tiles, self._cells(tiles, small_upload(tiles.table)), hyper)

    def predict_second_pass(self, tiles: Tiles, prediction: Prediction, symbols: cupy.ndarray) -> None:
        assert self._entropy.context
        (hidden, head, _), (cells, features) = self._entropy.context, prediction.context
        channels, width = symbols.shape[1], head.weight.shape[3]
        rows = roomy((cells.number << SECOND_PASS_DENSITY, width), np.uint8)
        launch(
            "context_rows", (cells.number,), (channels // 16, 1 << SECOND_PASS_DENSITY), cells.tiles, cells.owners,
            len(rows), features, features.shape[1], symbols, channels, self._activity, rows, width,
        )  # fmt: skip
        ends = np.uintp(rows.data.ptr + hidden.weight.shape[3])
        self._run_layer("hidden_layer", hidden, cells, SECOND_PASS_DENSITY, rows, 1, ends, width)
        arguments = (*self._last_arguments(prediction), self._channel_steps)
        self._run_layer("last_context_layer", head, cells, SECOND_PASS_DENSITY, rows, *arguments)

    def quantize(self, tiles: Tiles, latents: cupy.ndarray, prediction: Prediction) -> Quantized:
        tables, means, gains, (cells, _) = prediction
        symbols, overflowed = cupy.empty_like(tables), mapped(1, np.uint8)
        overflowed[:] = 0
        skips = self._entropy.context and small_upload(
            np.full((len(tiles), 2), self._checkpoint.skipped_tables, np.int32)
        )
        most = max(tile.rows * tile.columns for tile in tiles)
        size = (-(-most // len(self._entropy.passes)), len(tiles)), (64,)
        arrays = (latents, means, or_null(gains), tables, tables.shape[1], means.shape[1], self._channel_steps)
        for parity in self._entropy.passes:
            shared = (cells.tiles, parity, *arrays)
            if parity == 1:
                self.predict_second_pass(tiles, prediction, symbols)
            if skips is not None:
                launch("limit_skips", *size, *shared, skips)
            rounding = (self._rounding, self._rounding.shape[1])
            launch("quantize", *size, *shared, or_null(skips), *rounding, symbols, np.uintp(overflowed.ctypes.data))
        return Quantized(symbols, skips, overflowed)

    def encode_tiles(
        self, tiles: Tiles, hyper: cupy.ndarray, quantized: Quantized, prediction: Prediction
    ) -> list[bytes]:
        cells, hyper_channels, channels = prediction.context[0], hyper.shape[1], self._entropy.latent_channels
        room = 64 + max(tile.cells[0] * tile.cells[1] for tile in tiles) * (CELL_LATENTS**2 * channels + hyper_channels)
        work, listed = cupy.empty((len(tiles), room), np.uint64), cupy.empty((len(tiles), room), np.int16)
        coded, lengths = cupy.empty((len(tiles), 4 * room), np.uint8), mapped(len(tiles), np.int32)
        launch(
            "encode_tiles", (len(tiles),), (ENCODE_THREADS,), cells.tiles, *self._tables[:2], self._reciprocals,
            hyper_channels, hyper, cells.hyper_tables, channels, quantized.symbols, prediction.tables,
            or_null(quantized.skips), room, work, listed, coded, np.uintp(lengths.ctypes.data),
        )  # fmt: skip
        heads = row_starts(coded, room // SYMBOLS_A_BYTE)
        if lengths.max() > heads.shape[1]:
            heads = row_starts(coded, int(lengths.max()))
        return [head[:length].tobytes() for head, length in zip(heads, lengths, strict=True)]

    def decode_tiles(self, plan: Plan) -> Symbols:
        faults = mapped(len(plan.tiles), np.uint8)
        return Symbols._make([*self.launch_decoding(plan, np.uintp(faults.ctypes.data)), faults])

    def launch_decoding(self, plan: Plan, faults: np.uintp) -> tuple[Array, ...]:
        """The fields of `Symbols` before its faults. The symbols take the place of the prediction's tables."""
        table, _, coded, *_ = uploaded(plan)
        entropy, cells, count = self._entropy, self._cells(plan.tiles, table), len(plan.tiles)
        hyper, resume = cupy.empty((cells.number, entropy.hyper_channels), np.int8), cupy.empty((count, 33), np.uint32)
        shared = (table, coded, *self._buckets, *self._tables, len(entropy.tables.shortcuts), resume)
        arguments = (entropy.prefix_bytes, entropy.hyper_channels, cells.hyper_tables, hyper)
        launch("decode_hyper", (count,), (DECODE_THREADS,), *shared, *arguments)
        prediction = self._predict(plan.tiles, cells, hyper)
        for parity in entropy.passes:
            if parity == 1:
                self.predict_second_pass(plan.tiles, prediction, prediction.tables)
            launch(
                "decode_latents", (count,), (DECODE_THREADS,), *shared, parity, entropy.latent_channels,
                prediction.tables, faults,
            )  # fmt: skip
        on_trellis = entropy.context and cupy.empty(count, bool)
        if entropy.context:
            values = (entropy.latent_channels // 8, prediction.tables, on_trellis)
            launch("follow_trellis", (count, 4), (256,), table, coded, *values)
        return *prediction[:3], on_trellis
