"""The codec on the GPU: the kernels in kernels/ for entropy coding and layout, and TensorRT for the networks."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from unspool.codec.backend import ANALYSIS_WINDOW, HYPER_WINDOW, Symbols, Synthesize, check_streams
from unspool.codec.bitstream import CELL_LATENTS, STEP_OCTAVE
from unspool.codec.checkpoint import Checkpoint
from unspool.codec.entropy_model import Layer, Tables
from unspool.codec.layout import CANVAS_COLUMNS, Canvas, Page, Plan, Tiles, as_table
from unspool.codec.runtimes import CapturedEngine, Engine, canvas_shapes, fixed_shape_engine

# Each shape of page has its own engine, so there are few.
SMALL_PAGE = 64
PAGE_ROWS = (48, 96, 192)
SOURCES = ("layout.cuh", "rans.cu", "scales.cu", "canvas.cu", "encoder.cu")
_URGENT = {"priority": -1} if hasattr(cupy.cuda.Stream, "priority") else {}  # CuPy 13 has no priorities.
_C_TYPES = {int: np.int32, float: np.float32}


class _Job(NamedTuple):
    """A plan on its way. Its symbols are made on one stream and read on another, so they are held until read."""

    plan: Plan
    symbols: Symbols
    decoded: cupy.cuda.Event
    output: cupy.ndarray


@functools.cache
def _kernels(device: int) -> Any:
    folder = Path(__file__).parent / "kernels"
    source = "\n".join((folder / name).read_text() for name in SOURCES)
    return functools.cache(cupy.RawModule(code=source, options=("--std=c++17",)).get_function)


def _layer_arrays(layer: Layer) -> tuple[cupy.ndarray, ...]:
    """Weights in the order that kernels/scales.cu loads them, multipliers, and (bias, slope) pairs."""
    outputs = len(layer.weight)
    weights = layer.weight.reshape(outputs // 64, 4, 8, 2, -1, 4, 16).transpose(0, 4, 2, 1, 3, 5, 6)
    arrays = (weights, layer.affine[0].astype(np.int32), layer.affine[1:].T)
    return tuple(cupy.asarray(np.ascontiguousarray(array)) for array in arrays)


def _summaries(tables: Tables) -> np.ndarray:
    """What kernels/rans.cu loads ahead for each table."""
    first, escape = tables.starts[:-1], tables.starts[1:] - 1
    zero, one, minus_one = (tables.entries.take(first + place, mode="clip") >> 16 for place in range(3))
    return np.stack([first, escape, zero, np.where(escape > first + 2, one | minus_one << 16, 0)], 1).astype(np.uint32)


def _uploaded(plan: Plan) -> list[cupy.ndarray]:
    """The plan's tile table, piece table and coded bytes, in one transfer."""
    if plan.uploaded is None:
        tables = [table.view(np.uint8).data for table in (plan.tiles.table, as_table(plan.pieces))]
        ends = [0, *itertools.accumulate([*map(len, tables), plan.tiles.size])]
        pinned, on_gpu = cupy.cuda.alloc_pinned_memory(ends[-1]), cupy.empty(ends[-1], np.uint8)
        room, position = np.frombuffer(pinned, np.uint8, ends[-1]).data, 0
        for part in (*tables, *plan.coded):
            room[position : position + len(part)] = part
            position += len(part)
        on_gpu.data.copy_from_host_async(pinned.ptr, ends[-1])
        plan.uploaded = pinned, [on_gpu[start:end] for start, end in itertools.pairwise(ends)]
    return plan.uploaded[1]


class GpuBackend:
    xp = cupy
    batch_latents = 90_000  # A little more than a page.
    tiles_at_once = 64

    def __init__(self, checkpoint: Checkpoint, synthesize: Synthesize | None) -> None:
        self._checkpoint, self._entropy = checkpoint, checkpoint.entropy
        self._foreign_synthesis = synthesize
        self._device = cupy.cuda.Device()
        self._kernel = _kernels(self._device.id)
        self._lock = threading.Lock()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # Entropy decoding is long but leaves the GPU nearly idle, so it runs beside earlier plans' synthesis.
        self._entropy_streams = [cupy.cuda.Stream(non_blocking=True, **_URGENT) for _ in range(2)]
        self._page_rows = [rows for rows in PAGE_ROWS if 4 * rows <= checkpoint.canvas_rows] or [PAGE_ROWS[0]]

        entropy = self._entropy
        self._tables = [cupy.asarray(array) for array in (_summaries(entropy.tables), *entropy.tables[1:])]
        self._reciprocals = cupy.asarray(np.uint32(2**32 - 1) // (entropy.tables.entries >> 16))
        self._rounding = cupy.asarray(checkpoint.rounding, order="C")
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
                    for stream in (*self._entropy_streams, self._stream):
                        stream.synchronize()

    def _launch(self, name: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any) -> None:
        values = [_C_TYPES[type(value)](value) if type(value) in _C_TYPES else value for value in arguments]
        self._kernel(name)(grid, block, tuple(values))

    @functools.cached_property
    def _analysis(self) -> CapturedEngine:
        return _encoder_engine(self._checkpoint.analysis_path, ANALYSIS_WINDOW, 2, 192)

    @functools.cached_property
    def _hyper_analysis(self) -> CapturedEngine:
        return _encoder_engine(self._checkpoint.hyper_analysis_path, HYPER_WINDOW, 1, self._entropy.latent_channels)

    def analyse(
        self, image: cupy.ndarray, window: tuple[slice, slice], bands: range, ranges: np.ndarray, step: int
    ) -> cupy.ndarray:
        bounds = ranges[bands.start : bands.stop].ravel().tolist() * (3 // len(bands))
        self._launch(
            "fill_blocks", (2 * ANALYSIS_WINDOW,) * 2, (192,), image, image.itemsize, *image.shape[1:],
            window[0].start, window[1].start, *image[window].shape[:2], bands.start, len(bands) // 3, *bounds,
            step / STEP_OCTAVE, *self._analysis.inputs.values(),
        )  # fmt: skip
        return self._analysis.run()[0]

    def hyper_analyse(self, latents: cupy.ndarray, step: int) -> cupy.ndarray:
        rows, columns, channels = latents.shape
        self._launch(
            "fill_latents", (HYPER_WINDOW,) * 2, (channels // 8,), latents, latents.strides[0] // (2 * channels),
            rows, columns, step / STEP_OCTAVE, *self._hyper_analysis.inputs.values(),
        )  # fmt: skip
        cells = self._hyper_analysis.run()[0, : -(-rows // CELL_LATENTS), : -(-columns // CELL_LATENTS)]
        return cells.copy().reshape(-1, cells.shape[2])

    def quantize(
        self, latents: cupy.ndarray, tables: cupy.ndarray, means: cupy.ndarray, step: int
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        symbols, overflowed = cupy.empty_like(tables), cupy.zeros((), np.uint8)
        self._launch(
            "quantize", (len(latents),), (64,), latents, means, tables, latents.shape[1], self._channel_steps,
            step / STEP_OCTAVE, self._rounding, self._rounding.shape[1], symbols, overflowed,
        )  # fmt: skip
        return symbols, overflowed

    def _prepare_cells(self, tiles: Tiles, table: cupy.ndarray) -> tuple[cupy.ndarray, cupy.ndarray]:
        """Each cell's tile, and each hyper-latent's probability table."""
        channels, cell_tiles = self._entropy.hyper_channels, cupy.empty(tiles.cells, np.int32)
        ids = cupy.empty((tiles.cells, channels), np.int16)
        choices = (self._hyper_affine, self._hyper_tables, len(self._hyper_tables))
        self._launch("prepare_cells", (len(tiles),), (128,), table, *choices, channels, cell_tiles, ids)
        return cell_tiles, ids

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
        table = cupy.asarray(tiles.table)
        return self._predict(tiles, table, self._prepare_cells(tiles, table)[0], hyper)

    def encode_tiles(
        self, tiles: Tiles, hyper: cupy.ndarray, symbols: cupy.ndarray, tables: cupy.ndarray
    ) -> list[bytes]:
        table = cupy.asarray(tiles.table)
        _, hyper_ids = self._prepare_cells(tiles, table)
        hyper_channels, channels = self._entropy.hyper_channels, self._entropy.latent_channels
        room = 4 * (32 + max(tile.rows * tile.columns for tile in tiles) * (channels + hyper_channels))
        coded, starts = cupy.empty((len(tiles), room), np.uint8), cupy.empty(len(tiles), np.int32)
        runs = (self._reciprocals, hyper_channels, hyper, hyper_ids, channels, symbols, tables)
        self._launch("encode_tiles", (len(tiles),), (32,), table, *self._tables[:2], *runs, room, coded, starts)
        starts = starts.get()
        tails = coded[:, int(starts.min()) :].get()
        return [tail[start:].tobytes() for tail, start in zip(tails, starts - starts.min(), strict=True)]

    def decode_tiles(self, plan: Plan) -> Symbols:
        table, _, coded = _uploaded(plan)
        cell_tiles, hyper_ids = self._prepare_cells(plan.tiles, table)
        count = len(plan.tiles)
        hyper, resume = cupy.empty(hyper_ids.shape, np.int8), cupy.empty((count, 33), np.uint32)
        shared = ((count,), (32,), table, coded, *self._tables)
        self._launch("decode_hyper", *shared, self._entropy.hyper_channels, hyper_ids, hyper, resume)
        symbols = Symbols(*self._predict(plan.tiles, table, cell_tiles, hyper), cupy.empty(count, np.uint8))
        self._launch("decode_latents", *shared, self._entropy.latent_channels, symbols.values, resume, symbols.faults)
        return symbols

    def _canvas(self, first: Plan) -> tuple[Canvas, list[int]]:
        """A canvas for the batch that starts with this plan, and the heights of its pages."""
        if first.ends_batch and first.widest <= SMALL_PAGE and len(first.unplaced) <= SMALL_PAGE**2 // 4:
            trial = Canvas(SMALL_PAGE, first.halo)
            trial.place(first)
            if trial.rows <= SMALL_PAGE:
                return Canvas(SMALL_PAGE, first.halo), [SMALL_PAGE]
        return Canvas(CANVAS_COLUMNS, first.halo), self._page_rows

    def pages(self, plan: Plan, *, single: bool = False) -> list[Page]:
        canvas, heights = self._canvas(plan)
        canvas.place(plan)
        return list(canvas.pages([-(-canvas.rows // SMALL_PAGE) * SMALL_PAGE] if single else heights))

    def gather(
        self, plan: Plan, symbols: Symbols, page: Page, into: tuple[cupy.ndarray, cupy.ndarray] | None = None
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        channels, size = self._entropy.latent_channels, (1, page.rows, page.columns)
        latents, inside = into or (cupy.zeros((*size, channels), np.float16), cupy.zeros((*size, 1), np.float16))
        self._launch(
            "gather", (page.rows, len(plan.pieces)), (channels // 8, 4096 // channels), *_uploaded(plan)[:2],
            symbols.values, symbols.means, self._channel_steps, page.top, page.columns, latents, inside,
        )  # fmt: skip
        return latents, inside

    def scatter(self, plan: Plan, page: Page, blocks: cupy.ndarray, output: cupy.ndarray) -> None:
        launch = ((page.keep_to - page.keep_from, len(plan.pieces)), (512,))
        self._launch("scatter", *launch, _uploaded(plan)[1], blocks, page.top, page.columns, page.keep_from, output)

    def views(self, plan: Plan, output: cupy.ndarray) -> list[cupy.ndarray]:
        return [cupy.ndarray(shape, dtype, output.data + start) for start, shape, dtype in plan.images]

    @functools.cached_property
    def _synthesis(self) -> tuple[CapturedEngine, dict[int, Engine]]:
        """All are made together, so that no later batch waits for one."""
        path, shapes = self._checkpoint.synthesis_path, functools.partial(canvas_shapes, self._checkpoint)
        wide = {rows: fixed_shape_engine(path, shapes(rows, CANVAS_COLUMNS)) for rows in reversed(self._page_rows)}
        return CapturedEngine(path, shapes(SMALL_PAGE, SMALL_PAGE)), wide

    def synthesize(self, latents: cupy.ndarray, inside: cupy.ndarray) -> cupy.ndarray:
        if self._foreign_synthesis:
            # The other side has streams of its own, and may free its result as soon as it is dropped.
            self._stream.synchronize()
            blocks = cupy.array(self._foreign_synthesis(latents, inside), np.float16, order="C")
            self._stream.synchronize()
            return blocks
        small, wide = self._synthesis
        if latents.shape[2] == CANVAS_COLUMNS:
            return wide[latents.shape[1]].run({"latents": latents, "inside": inside})["blocks"]
        cupy.copyto(small.inputs["latents"], latents)
        cupy.copyto(small.inputs["inside"], inside)
        return small.run()

    def _draw(self, page: Page, jobs: Iterable[_Job]) -> None:
        shown = [job for job in jobs if job.plan.canvas_rows.start < page.top + page.rows]
        inputs = None
        for job in shown:
            self._stream.wait_event(job.decoded)
            inputs = self.gather(job.plan, job.symbols, page, inputs)
        assert inputs
        blocks = self.synthesize(*inputs)
        for job in shown:
            self.scatter(job.plan, page, blocks, job.output)

    def decode(self, plans: Iterable[Plan]) -> list[cupy.ndarray]:
        """All plans share one canvas, so that only the batch's last page is partly empty."""
        images: list[cupy.ndarray] = []
        faults = []
        jobs: deque[_Job] = deque()
        drawn: deque[tuple[_Job, cupy.cuda.Event]] = deque()
        for number, plan in enumerate(plans):
            if not number:
                canvas, heights = self._canvas(plan)
            canvas.place(plan)
            while len(drawn) > 1:
                drawn[0][1].synchronize()
                drawn.popleft()[0].plan.uploaded = None
            with self._entropy_streams[number % 2] as stream:
                symbols = self.decode_tiles(plan)
            jobs.append(_Job(plan, symbols, stream.record(), cupy.empty(plan.output_size, np.uint8)))
            faults.append((symbols.faults, plan))
            images += self.views(plan, jobs[-1].output)
            for page in canvas.pages(heights, final=plan.ends_batch):
                self._draw(page, jobs)
                while jobs and jobs[0].plan.canvas_rows.stop <= canvas.done - canvas.halo:
                    drawn.append((jobs.popleft(), self._stream.record()))
        for found, plan in faults:
            check_streams(found, plan)
        return images


def _encoder_engine(path: Path, window: int, size: int, channels: int) -> CapturedEngine:
    """For features with `size` rows a latent."""
    features = (1, size * window, size * window, channels)
    return CapturedEngine(path, {"features": features, "inside": (1, window, window, 1), "log_step": (1, 1, 1, 1)})
