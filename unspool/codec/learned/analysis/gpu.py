"""From pixels to latents on the GPU."""

import functools
from pathlib import Path

import cupy
import numpy as np
import onnx

from unspool.codec.format.bitstream import CELL_LATENTS, STEP_OCTAVE
from unspool.codec.learned.analysis.uploads import uploads
from unspool.codec.learned.backend import ANALYSIS_WINDOW, HYPER_WINDOW, Setting
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.kernels import launch
from unspool.common.engines import CapturedEngine, Engine, fixed_shape_engine
from unspool.common.runtimes import Shape


class GpuAnalysis:
    on_device = staticmethod(uploads)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._engine = functools.cache(_encoder_engine)
        self._unused = cupy.empty(1, np.float16)  # for an input that these graphs do not have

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

    def hyper_analyse(self, latents: cupy.ndarray, setting: Setting) -> cupy.ndarray:
        rows, columns, channels = latents.shape
        launch(
            "fill_latents", (HYPER_WINDOW,) * 2, (channels // 8,), latents, latents.strides[0] // (2 * channels),
            rows, columns, *self._inputs(self._hyper_analysis, setting),
        )  # fmt: skip
        cells = self._hyper_analysis.run()[0, : -(-rows // CELL_LATENTS), : -(-columns // CELL_LATENTS)]
        return cells.copy().reshape(-1, cells.shape[2])


def _encoder_engine(path: Path, window: int, size: int, channels: int) -> tuple[Engine, dict[str, Shape]]:
    """For features with `size` rows a latent."""
    features = (1, size * window, size * window, channels)
    shapes: dict[str, Shape] = {"features": features, "inside": (1, window, window, 1), "log_step": (1, 1, 1, 1)}
    if any(tensor.name == "vision" for tensor in onnx.load(path, load_external_data=False).graph.input):
        shapes["vision"] = (1, 1, 1, 1)
    return fixed_shape_engine(path.read_bytes(), shapes), shapes
