"""From pixels to latents on the CPU, with ONNX Runtime."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from unspool.codec.format.bitstream import CELL_LATENTS, STEP_OCTAVE
from unspool.codec.learned.analysis.planes import edge_padded, plane_blocks
from unspool.codec.learned.backend import Corner, Setting
from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.planning.plan import Tiles
from unspool.common.runtimes import cpu_session


class CpuAnalysis:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._session = functools.cache(cpu_session)

    def on_device(self, images: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        return (np.ascontiguousarray(image, image.dtype.newbyteorder("=")) for image in images)

    def _run_encoder(self, graph: Path, features: np.ndarray, latent_size: int, setting: Setting) -> np.ndarray:
        session = self._session(graph)
        inputs = {
            "features": np.ascontiguousarray(features[None], np.float16),
            "inside": np.ones((1, features.shape[0] // latent_size, features.shape[1] // latent_size, 1), np.float16),
            "log_step": np.full((1, 1, 1, 1), setting.step / STEP_OCTAVE, np.float16),
            "vision": np.full((1, 1, 1, 1), setting.tune, np.float16),
        }
        return session.run(None, {tensor.name: inputs[tensor.name] for tensor in session.get_inputs()})[0][0]

    def analyse(
        self, image: np.ndarray, window: tuple[slice, slice], bands: range, ranges: np.ndarray, setting: Setting
    ) -> np.ndarray:
        return self._run_encoder(self._checkpoint.analysis_path, plane_blocks(image[window], bands, ranges), 2, setting)

    def hyper_analyse(self, latents: np.ndarray, side: int, setting: Setting) -> dict[Corner, np.ndarray]:
        corners = itertools.product(range(0, latents.shape[0], side), range(0, latents.shape[1], side))
        return {(y, x): self._tile_cells(latents[y : y + side, x : x + side], setting) for y, x in corners}

    def _tile_cells(self, latents: np.ndarray, setting: Setting) -> np.ndarray:
        cells = self._run_encoder(self._checkpoint.hyper_analysis_path, edge_padded(latents, CELL_LATENTS), 1, setting)
        return cells.reshape(-1, cells.shape[2])

    def join(
        self, tiles: Tiles, latents: Sequence[np.ndarray], cells: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        hyper = np.rint(np.concatenate(cells)).clip(-127, 127).astype(np.int8)
        return np.concatenate([part.reshape(-1, part.shape[2]) for part in latents]), hyper
