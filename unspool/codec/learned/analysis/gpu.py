"""From pixels to symbols on the GPU."""

import functools
from pathlib import Path

import cupy
import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS, STEP_OCTAVE
from unspool.codec.learned.backend import ANALYSIS_WINDOW, HYPER_WINDOW
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.kernels import launch
from unspool.common.engines import CapturedEngine, fixed_shape_engine
from unspool.common.runtimes import Shape


class GpuAnalysis:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._rounding = cupy.asarray(checkpoint.rounding, order="C")
        self._channel_steps = cupy.asarray(checkpoint.entropy.channel_steps)

    @functools.cached_property
    def _analysis(self) -> CapturedEngine:
        return _encoder_engine(self._checkpoint.analysis_path, ANALYSIS_WINDOW, 2, 192)

    @functools.cached_property
    def _hyper_analysis(self) -> CapturedEngine:
        return _encoder_engine(self._checkpoint.hyper_analysis_path, HYPER_WINDOW, 1, self._checkpoint.latent_channels)

    def analyse(
        self, image: cupy.ndarray, window: tuple[slice, slice], bands: range, ranges: np.ndarray, step: int
    ) -> cupy.ndarray:
        bounds = ranges[bands.start : bands.stop].ravel().tolist() * (3 // len(bands))
        launch(
            "fill_blocks", (2 * ANALYSIS_WINDOW,) * 2, (192,), image, image.itemsize, *image.shape[1:],
            window[0].start, window[1].start, *image[window].shape[:2], bands.start, len(bands) // 3, *bounds,
            step / STEP_OCTAVE, *self._analysis.inputs.values(),
        )  # fmt: skip
        return self._analysis.run()[0]

    def hyper_analyse(self, latents: cupy.ndarray, step: int) -> cupy.ndarray:
        rows, columns, channels = latents.shape
        launch(
            "fill_latents", (HYPER_WINDOW,) * 2, (channels // 8,), latents, latents.strides[0] // (2 * channels),
            rows, columns, step / STEP_OCTAVE, *self._hyper_analysis.inputs.values(),
        )  # fmt: skip
        cells = self._hyper_analysis.run()[0, : -(-rows // CELL_LATENTS), : -(-columns // CELL_LATENTS)]
        return cells.copy().reshape(-1, cells.shape[2])

    def quantize(
        self, latents: cupy.ndarray, tables: cupy.ndarray, means: cupy.ndarray, step: int
    ) -> tuple[cupy.ndarray, cupy.ndarray]:
        symbols, overflowed = cupy.empty_like(tables), cupy.zeros((), np.uint8)
        launch(
            "quantize", (len(latents),), (64,), latents, means, tables, latents.shape[1], self._channel_steps,
            step / STEP_OCTAVE, self._rounding, self._rounding.shape[1], symbols, overflowed,
        )  # fmt: skip
        return symbols, overflowed


def _encoder_engine(path: Path, window: int, size: int, channels: int) -> CapturedEngine:
    """For features with `size` rows a latent."""
    features = (1, size * window, size * window, channels)
    shapes: dict[str, Shape] = {"features": features, "inside": (1, window, window, 1), "log_step": (1, 1, 1, 1)}
    return CapturedEngine(fixed_shape_engine(path, shapes), shapes)
