"""From pixels to latents on the GPU."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import cupy
import numpy as np
import onnx

from unspool.codec.format.bitstream import CELL_LATENTS, STEP_OCTAVE
from unspool.codec.learned.analysis.uploads import uploads
from unspool.codec.learned.backend import ANALYSIS_WINDOW, HYPER_WINDOW, Corner, Setting
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.kernels import launch
from unspool.codec.learned.planning.plan import Tiles
from unspool.codec.learned.transfers import small_upload
from unspool.common.devices import Array
from unspool.common.engines import CapturedEngine, Engine, fixed_shape_engine
from unspool.common.runtimes import Shape


class GpuAnalysis:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._engine = functools.cache(_encoder_engine)
        self._unused = cupy.empty(1, np.float16)  # for an input that these graphs do not have

    def on_device(self, images: Sequence[Array]) -> Iterator[cupy.ndarray]:
        return uploads(images, self._upload_stream)

    @functools.cached_property
    def _upload_stream(self) -> cupy.cuda.Stream:
        return cupy.cuda.Stream(non_blocking=True)

    @functools.cached_property
    def _analysis(self) -> CapturedEngine:
        return CapturedEngine(*self._engine(self._checkpoint.analysis_path, ANALYSIS_WINDOW, 2, 192))

    @functools.cached_property
    def _hyper_analysis(self) -> CapturedEngine:
        path, channels = self._checkpoint.hyper_analysis_path, self._checkpoint.latent_channels
        return CapturedEngine(*self._engine(path, HYPER_WINDOW, 1, channels))

    def drop_buffers(self) -> None:
        for name in ("_analysis", "_hyper_analysis"):
            vars(self).pop(name, None)

    def _inputs(self, engine: CapturedEngine, setting: Setting) -> tuple[object, ...]:
        """The last arguments of the kernels in windows.cu."""
        arrays = (engine.inputs.get(name, self._unused) for name in ("features", "inside", "log_step", "vision"))
        return setting.step / STEP_OCTAVE, float(setting.tune), *arrays

    def analyse(
        self, image: cupy.ndarray, window: tuple[slice, slice], bands: range, ranges: np.ndarray, setting: Setting
    ) -> cupy.ndarray:
        bounds = ranges[bands.start : bands.stop].ravel().tolist() * (3 // len(bands))
        launch(
            "fill_blocks", (2 * ANALYSIS_WINDOW,) * 2, (192,), image, image.itemsize, *image.shape[1:],
            window[0].start, window[1].start, *image[window].shape[:2], bands.start, len(bands) // 3, *bounds,
            *self._inputs(self._analysis, setting),
        )  # fmt: skip
        return self._analysis.run()[0]

    def hyper_analyse(self, latents: cupy.ndarray, side: int, setting: Setting) -> dict[Corner, cupy.ndarray]:
        """Small tiles share a window, with a gutter of one cell between them."""
        engine, (rows, columns, channels), cells = self._hyper_analysis, latents.shape, {}
        pitch, inputs = side + CELL_LATENTS, self._inputs(self._hyper_analysis, setting)
        across, hyper_channels = (HYPER_WINDOW + CELL_LATENTS) // pitch, engine.output.shape[3]
        room = (side // CELL_LATENTS) ** 2  # for each tile's cells
        for top, left in itertools.product(range(0, rows, across * side), range(0, columns, across * side)):
            sizes = min(rows - top, across * side), min(columns - left, across * side), side, pitch
            corner = np.uintp(latents.data.ptr + top * latents.strides[0] + left * latents.strides[1])
            launch("fill_latents", (HYPER_WINDOW,) * 2, (channels // 8,), corner, columns, *sizes, *inputs)
            found = cupy.empty((across**2 * room, hyper_channels), np.float16)
            launch("take_cells", engine.output.shape[1:3], (128,), engine.run(), hyper_channels, *sizes, across, found)
            for y, x in itertools.product(range(0, sizes[0], side), range(0, sizes[1], side)):
                count = -(-min(side, sizes[0] - y) // CELL_LATENTS) * -(-min(side, sizes[1] - x) // CELL_LATENTS)
                first = (y // side * across + x // side) * room
                cells[top + y, left + x] = found[first : first + count]
        return cells

    def join(
        self, tiles: Tiles, latents: Sequence[cupy.ndarray], cells: Sequence[cupy.ndarray]
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        cells = [cupy.ascontiguousarray(own, np.float16) for own in cells]
        sources = [(part.data.ptr, part.strides[0], own.data.ptr) for part, own in zip(latents, cells, strict=True)]
        joined = cupy.empty((tiles.latents, latents[0].shape[2]), np.float16)
        hyper = cupy.empty((tiles.cells, cells[0].shape[1]), np.int8)
        table = small_upload(np.hstack([tiles.table, sources]))
        launch("join_tiles", (HYPER_WINDOW, len(tiles)), (256,), table, joined.shape[1], hyper.shape[1], joined, hyper)
        return joined, hyper


def _encoder_engine(path: Path, window: int, size: int, channels: int) -> tuple[Engine, dict[str, Shape]]:
    """For features with `size` rows a latent."""
    features = (1, size * window, size * window, channels)
    shapes: dict[str, Shape] = {"features": features, "inside": (1, window, window, 1), "log_step": (1, 1, 1, 1)}
    if any(tensor.name == "vision" for tensor in onnx.load(path, load_external_data=False).graph.input):
        shapes["vision"] = (1, 1, 1, 1)
    return fixed_shape_engine(path.read_bytes(), shapes), shapes
