"""Entropy coding on the GPU: the integer scale network and rANS."""

import itertools
from typing import NamedTuple

import cupy
import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS
from unspool.codec.learned.backend import Symbols
from unspool.codec.learned.entropy.model import EntropyModel, Layer, Tables
from unspool.codec.learned.kernels import launch
from unspool.codec.learned.planning.plan import Plan, Tiles
from unspool.common.devices import Array

READ_PAST = 4096  # The rANS kernels check their cursor only once a run.


def _layer_arrays(layer: Layer) -> tuple[cupy.ndarray, ...]:
    """Weights in the order that kernels/scales.cu loads them, multipliers, and (bias, slope) pairs."""
    outputs = len(layer.weight)
    weights = layer.weight.reshape(outputs // 64, 4, 8, 2, -1, 4, 16).transpose(0, 4, 2, 1, 3, 5, 6)
    arrays = (weights, layer.affine[0].astype(np.int32), layer.affine[1:].T)
    return tuple(cupy.asarray(np.ascontiguousarray(array)) for array in arrays)


def _summaries(tables: Tables) -> np.ndarray:
    """What kernels/rans_decode.cu loads ahead for each table."""
    first, escape = tables.starts[:-1], tables.starts[1:] - 1
    zero, one, minus_one = (tables.entries.take(first + place, mode="clip") >> 16 for place in range(3))
    return np.stack([first, escape, zero, np.where(escape > first + 2, one | minus_one << 16, 0)], 1).astype(np.uint32)


class Upload(NamedTuple):
    tiles: np.uintp
    pieces: np.uintp
    coded: np.uintp
    memory: object


def uploaded(plan: Plan) -> Upload:
    """Where the plan's tables and coded bytes are on the GPU, after one transfer."""
    if plan.uploaded is None:
        tables = [table.data.cast("B") for table in (plan.tiles.table, plan.pieces)]
        *starts, size = itertools.accumulate([*map(len, tables), plan.tiles.size], initial=0)
        pinned, on_gpu = cupy.cuda.alloc_pinned_memory(size), cupy.cuda.alloc(size + READ_PAST)
        room, position = np.frombuffer(pinned, np.uint8, size).data, 0
        for part in (*tables, *plan.coded):
            room[position : position + len(part)] = part
            position += len(part)
        on_gpu.copy_from_host_async(pinned.ptr, size)
        plan.uploaded = Upload._make([*(np.uintp(on_gpu.ptr + start) for start in starts), (pinned, on_gpu)])
    return plan.uploaded


class GpuEntropyCoder:
    def __init__(self, entropy: EntropyModel) -> None:
        self._entropy = entropy
        self._tables = [cupy.asarray(array) for array in (_summaries(entropy.tables), *entropy.tables[1:])]
        self._reciprocals = cupy.asarray(np.uint32(2**32 - 1) // (entropy.tables.entries >> 16))
        self._layers = [_layer_arrays(layer) for layer in entropy.layers]
        self._hyper_affine, self._hyper_tables, self._latent_tables = map(
            cupy.asarray, (entropy.hyper_affine, entropy.hyper_tables, entropy.latent_tables)
        )

    def _prepare_cells(self, tiles: Tiles, table: Array) -> tuple[cupy.ndarray, cupy.ndarray]:
        """Each cell's tile, and each hyper-latent's probability table."""
        channels, cell_tiles = self._entropy.hyper_channels, cupy.empty(tiles.cells, np.int32)
        ids = cupy.empty((tiles.cells, channels), np.int16)
        choices = (self._hyper_affine, self._hyper_tables, len(self._hyper_tables))
        launch("prepare_cells", (len(tiles),), (128,), table, *choices, channels, cell_tiles, ids)
        return cell_tiles, ids

    def _predict(
        self, tiles: Tiles, table: Array, cell_tiles: cupy.ndarray, features: cupy.ndarray
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        ids = cupy.empty((tiles.latents, self._entropy.latent_channels), np.int16)
        means = cupy.empty(ids.shape, np.float16)
        level = 0
        for number, (layer, arrays) in enumerate(zip(self._entropy.layers, self._layers, strict=True)):
            outputs, side, _, inputs = layer.weight.shape
            positions = tiles.cells * 4**level
            size = ((-(-positions // 128) * (outputs // 64),), (128,))
            arguments = (table, cell_tiles, features, *arrays, positions, level, inputs, outputs, side)
            if number == len(self._layers) - 1:
                launch("last_layer", *size, *arguments, self._latent_tables, len(self._latent_tables), ids, means)
            else:
                features = cupy.empty(positions * outputs, np.uint8)
                launch("hidden_layer" if number else "first_layer", *size, *arguments, layer.upsample, features)
                level += layer.upsample - 1
        return ids, means

    def predict(self, tiles: Tiles, hyper: cupy.ndarray) -> tuple[cupy.ndarray, cupy.ndarray]:
        table = cupy.asarray(tiles.table)
        return self._predict(tiles, table, self._prepare_cells(tiles, table)[0], hyper)

    def encode_tiles(
        self, tiles: Tiles, hyper: cupy.ndarray, symbols: cupy.ndarray, tables: cupy.ndarray
    ) -> list[bytes]:
        table = cupy.asarray(tiles.table)
        _, hyper_ids = self._prepare_cells(tiles, table)
        hyper_channels, channels = self._entropy.hyper_channels, self._entropy.latent_channels
        cells = max(tile.cells[0] * tile.cells[1] for tile in tiles)
        room = 32 + cells * (CELL_LATENTS**2 * channels + hyper_channels)
        work, coded = cupy.empty((len(tiles), room), np.uint64), cupy.empty((len(tiles), 4 * room), np.uint8)
        lengths = cupy.empty(len(tiles), np.int32)
        launch(
            "encode_tiles", (len(tiles),), (512,), table, *self._tables[:2], self._reciprocals,
            hyper_channels, hyper, hyper_ids, channels, symbols, tables, room, work, coded, lengths,
        )  # fmt: skip
        lengths = lengths.get()
        heads = coded[:, : int(lengths.max())].get()
        return [head[:length].tobytes() for head, length in zip(heads, lengths, strict=True)]

    def decode_tiles(self, plan: Plan) -> Symbols:
        table, _, coded, _ = uploaded(plan)
        cell_tiles, hyper_ids = self._prepare_cells(plan.tiles, table)
        count = len(plan.tiles)
        hyper, resume = cupy.empty(hyper_ids.shape, np.int8), cupy.empty((count, 33), np.uint32)
        shared = (table, coded, *self._tables)
        launch("decode_hyper", (count,), (32,), *shared, self._entropy.hyper_channels, hyper_ids, hyper, resume)
        values, means = self._predict(plan.tiles, table, cell_tiles, hyper)
        faults = cupy.cuda.alloc_pinned_memory(count)  # The kernel writes to the host directly, which saves a wait.
        launch(
            "decode_latents",
            (count,),
            (32,),
            *shared,
            self._entropy.latent_channels,
            values,
            resume,
            np.uintp(faults.ptr),
        )
        return Symbols(values, means, np.frombuffer(faults, np.uint8, count))
