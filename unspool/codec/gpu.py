"""The codec on the GPU: the kernels in kernels/ for entropy coding and layout, and TensorRT for the networks."""

import functools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from unspool.codec.backend import ANALYSIS_WINDOW, HYPER_WINDOW, Symbols, Synthesize, check_streams
from unspool.codec.checkpoint import Checkpoint
from unspool.codec.entropy_model import Layer
from unspool.codec.layout import CANVAS_COLUMNS, Page, Plan, Tiles
from unspool.codec.runtimes import Engine, canvas_shapes, fixed_shape_engine

# TensorRT-RTX compiles kernels for each shape that it meets, so it only ever meets these.
SMALL_PAGE = 64
PAGE_ROWS = (48, 96, 144, 192)
PLANS_IN_FLIGHT = 2


@functools.cache
def _kernels(device: int) -> Any:
    folder = Path(__file__).parent / "kernels"
    source = "\n".join((folder / name).read_text() for name in ("layout.cuh", "rans.cu", "scales.cu", "canvas.cu"))
    return functools.cache(cupy.RawModule(code=source, options=("--std=c++17",)).get_function)


def _layer_arrays(layer: Layer) -> tuple[cupy.ndarray, ...]:
    """Weights in the order that kernels/scales.cu loads them, multipliers, and (bias, slope) pairs."""
    outputs = len(layer.weight)
    weights = layer.weight.reshape(outputs // 64, 4, 8, 2, -1, 4, 16).transpose(0, 4, 2, 1, 3, 5, 6)
    arrays = (weights, layer.affine[0].astype(np.int32), layer.affine[1:].T)
    return tuple(cupy.asarray(np.ascontiguousarray(array)) for array in arrays)


class GpuBackend:
    xp = cupy
    batch_latents = 110_000  # About two pages.

    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None) -> None:
        self._checkpoint, self._entropy = checkpoint, checkpoint.entropy
        self._foreign_synthesis = synthesize
        self._device = cupy.cuda.Device()
        self._kernel = _kernels(self._device.id)
        self._lock = threading.Lock()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # Entropy decoding is long but leaves the GPU nearly idle, so it runs beside the previous plan's synthesis.
        self._entropy_stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._page_rows = [rows for rows in PAGE_ROWS if 4 * rows <= checkpoint.canvas_rows] or [PAGE_ROWS[0]]
        self._encoder_engine = functools.cache(fixed_shape_engine)

        entropy = self._entropy
        starts, entries, shortcuts = entropy.tables
        summaries = np.stack([starts[:-1], starts[1:] - 1, entries[starts[:-1]] >> 16, starts[1:] * 0], 1)
        self._tables = [cupy.asarray(array) for array in (summaries.astype(np.uint32), entries, shortcuts)]
        self._layers = [_layer_arrays(layer) for layer in entropy.layers]
        self._hyper_affine, self._hyper_tables, self._latent_tables, self._channel_steps = map(
            cupy.asarray, (entropy.hyper_affine, entropy.hyper_tables, entropy.latent_tables, entropy.channel_steps)
        )
        cupy.cuda.get_current_stream().synchronize()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._lock, self._device:
            self._stream.wait_event(cupy.cuda.get_current_stream().record())
            with self._stream:
                try:
                    yield
                finally:
                    self._entropy_stream.synchronize()
                    self._stream.synchronize()

    def _launch(self, name: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any) -> None:
        self._kernel(name)(
            grid, block, tuple(np.int32(value) if isinstance(value, int) else value for value in arguments)
        )

    def _run_encoder(self, path: Path, window: int, features: cupy.ndarray, size: int, log_step: float) -> cupy.ndarray:
        """Run a graph on `features`, which have `size` rows a latent, in the corner of its fixed window."""
        rows, columns, channels = features.shape
        inputs = {
            "features": cupy.zeros((1, size * window, size * window, channels), np.float16),
            "inside": cupy.zeros((1, window, window, 1), np.float16),
            "log_step": cupy.full((1, 1, 1, 1), log_step, np.float16),
        }
        inputs["features"][0, :rows, :columns] = features
        inputs["inside"][0, : rows // size, : columns // size] = 1
        engine = self._encoder_engine(path, tuple((name, array.shape) for name, array in inputs.items()))
        [output] = engine.run(inputs).values()
        shrink = size * window // output.shape[1]
        return output[0, : rows // shrink, : columns // shrink]

    def analyse(self, blocks: cupy.ndarray, log_step: float) -> cupy.ndarray:
        return self._run_encoder(self._checkpoint.analysis_path, ANALYSIS_WINDOW, blocks, 2, log_step)

    def hyper_analyse(self, latents: cupy.ndarray, log_step: float) -> cupy.ndarray:
        return self._run_encoder(self._checkpoint.hyper_analysis_path, HYPER_WINDOW, latents, 1, log_step)

    def _prepare_cells(self, tiles: Tiles) -> tuple[cupy.ndarray, cupy.ndarray, cupy.ndarray]:
        """The tiles' table, each cell's tile, and each hyper-latent's probability table."""
        channels = self._entropy.hyper_channels
        table, cell_tiles = cupy.asarray(tiles.table), cupy.empty(tiles.cells, np.int32)
        ids = cupy.empty((tiles.cells, channels), np.int16)
        choices = (self._hyper_affine, self._hyper_tables, len(self._hyper_tables))
        self._launch("prepare_cells", (len(tiles),), (128,), table, *choices, channels, cell_tiles, ids)
        return table, cell_tiles, ids

    def _predict(
        self, tiles: Tiles, table: cupy.ndarray, cell_tiles: cupy.ndarray, features: cupy.ndarray
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        ids = cupy.empty((tiles.latents, self._entropy.latent_channels), np.int16)
        means = cupy.empty(ids.shape, np.float16)
        level = 0
        for number, (layer, arrays) in enumerate(zip(self._entropy.layers, self._layers, strict=True)):
            outputs, size, _, inputs = layer.weight.shape
            positions = tiles.cells * 4**level
            launch = ((-(-positions // 128) * (outputs // 64),), (128,))
            arguments = (table, cell_tiles, features, *arrays, positions, level, inputs, outputs, size)
            if number == len(self._layers) - 1:
                self._launch(
                    "last_layer", *launch, *arguments, self._latent_tables, len(self._latent_tables), ids, means
                )
            else:
                features = cupy.empty(positions * outputs, np.uint8)
                self._launch("hidden_layer" if number else "first_layer", *launch, *arguments, layer.upsample, features)
                level += layer.upsample - 1
        return ids, means

    def predict(self, tiles: Tiles, hyper: cupy.ndarray) -> tuple[cupy.ndarray, cupy.ndarray]:
        return self._predict(tiles, *self._prepare_cells(tiles)[:2], hyper)

    def encode_tiles(
        self, tiles: Tiles, hyper: cupy.ndarray, symbols: cupy.ndarray, tables: cupy.ndarray
    ) -> list[bytes]:
        table, _, hyper_ids = self._prepare_cells(tiles)
        hyper_channels, channels = self._entropy.hyper_channels, self._entropy.latent_channels
        room = 4 * (32 + max(tile.rows * tile.columns for tile in tiles) * (channels + hyper_channels))
        coded, starts = cupy.empty((len(tiles), room), np.uint8), cupy.empty(len(tiles), np.int32)
        runs = (hyper_channels, hyper, hyper_ids, channels, symbols, tables)
        self._launch("encode_tiles", (len(tiles),), (32,), table, *self._tables[:2], *runs, room, coded, starts)
        starts = starts.get()
        tails = coded[:, int(starts.min()) :].get()
        return [tail[start:].tobytes() for tail, start in zip(tails, starts - starts.min(), strict=True)]

    def decode_tiles(self, plan: Plan) -> Symbols:
        table, cell_tiles, hyper_ids = self._prepare_cells(plan.tiles)
        count = len(plan.tiles)
        coded = cupy.asarray(np.frombuffer(b"".join(plan.coded), np.uint8))
        hyper, resume = cupy.empty(hyper_ids.shape, np.int8), cupy.empty((count, 33), np.uint32)
        shared = ((count,), (32,), table, coded, *self._tables)
        self._launch("decode_hyper", *shared, self._entropy.hyper_channels, hyper_ids, hyper, resume)
        symbols = Symbols(*self._predict(plan.tiles, table, cell_tiles, hyper), cupy.empty(count, np.uint8))
        self._launch("decode_latents", *shared, self._entropy.latent_channels, symbols.values, resume, symbols.faults)
        return symbols

    def pages(self, plan: Plan, *, single: bool = False) -> list[Page]:
        if plan.widest <= SMALL_PAGE and plan.tiles.latents <= 2 * SMALL_PAGE**2:
            plan.pack(SMALL_PAGE)
            if plan.rows <= SMALL_PAGE:
                return list(plan.pages([SMALL_PAGE], SMALL_PAGE))
        plan.pack(CANVAS_COLUMNS)
        heights: Sequence[int] = [-(-plan.rows // 64) * 64] if single else self._page_rows
        return list(plan.pages(heights, CANVAS_COLUMNS))

    def gather(self, plan: Plan, symbols: Symbols, page: Page) -> tuple[cupy.ndarray, cupy.ndarray]:
        channels = self._entropy.latent_channels
        latents = cupy.zeros((1, page.rows, page.columns, channels), np.float16)
        inside = cupy.zeros((1, page.rows, page.columns, 1), np.float16)
        pieces = plan.pieces_on(page)
        self._launch(
            "gather", (page.rows, len(pieces)), (channels // 8, 4096 // channels),
            cupy.asarray(plan.tiles.table), cupy.asarray(pieces), symbols.values, symbols.means, self._channel_steps,
            page.top, page.columns, latents, inside,
        )  # fmt: skip
        return latents, inside

    def scatter(self, plan: Plan, page: Page, blocks: cupy.ndarray, output: cupy.ndarray) -> None:
        pieces = plan.pieces_on(page)
        launch = ((page.keep_to - page.keep_from, len(pieces)), (512,))
        self._launch("scatter", *launch, cupy.asarray(pieces), blocks, page.top, page.columns, page.keep_from, output)

    def views(self, plan: Plan, output: cupy.ndarray) -> list[cupy.ndarray]:
        return [cupy.ndarray(shape, dtype, output.data + start) for start, shape, dtype in plan.images]

    @functools.cached_property
    def _synthesis(self) -> Engine:
        pages = [(SMALL_PAGE, SMALL_PAGE), *((rows, CANVAS_COLUMNS) for rows in self._page_rows)]
        shapes = [tuple(canvas_shapes(self._checkpoint, *page).items()) for page in pages]
        return fixed_shape_engine(self._checkpoint.synthesis_path, *shapes)

    def synthesize(self, latents: cupy.ndarray, inside: cupy.ndarray) -> cupy.ndarray:
        if self._foreign_synthesis is None:
            return self._synthesis.run({"latents": latents, "inside": inside})["blocks"]
        # The other side has streams of its own, and may free its result as soon as it is dropped.
        self._stream.synchronize()
        blocks = cupy.array(self._foreign_synthesis(latents, inside), np.float16, order="C")
        self._stream.synchronize()
        return blocks

    def decode(self, plans: Iterable[Plan]) -> list[cupy.ndarray]:
        images: list[cupy.ndarray] = []
        faults = []
        # Symbols are made on one stream and read on the other, so they must be held until they have been read.
        in_flight: deque[tuple[Symbols, cupy.cuda.Event]] = deque()
        for plan in plans:
            if len(in_flight) > PLANS_IN_FLIGHT:
                in_flight[0][1].synchronize()
                in_flight.popleft()
            with self._entropy_stream:
                symbols = self.decode_tiles(plan)
            self._stream.wait_event(self._entropy_stream.record())
            output = cupy.empty(plan.output_size, np.uint8)
            for page in self.pages(plan):
                self.scatter(plan, page, self.synthesize(*self.gather(plan, symbols, page)), output)
            in_flight.append((symbols, self._stream.record()))
            faults.append((symbols.faults, plan))
            images += self.views(plan, output)
        for found, plan in faults:
            check_streams(found, plan)
        return images
