"""Checking a synthesis engine against the CPU, because TensorRT can build one that runs and gives wrong pixels."""

import cupy
import numpy as np

from unspool.codec.learned.checkpoint import Checkpoint
from unspool.codec.learned.synthesis.shapes import canvas_shapes
from unspool.common.engines import Runnable
from unspool.common.errors import SetupError
from unspool.common.runtimes import cpu_session, tensorrt

TRIAL_ROWS, TRIAL_COLUMNS = 48, 64
CHECKED = 8  # latents a side


def _latents(checkpoint: Checkpoint) -> np.ndarray:
    noise = np.random.default_rng(0).random((TRIAL_ROWS, TRIAL_COLUMNS, checkpoint.latent_channels), np.float32)
    return (noise - 0.5).astype(np.float16)


def trial_answer(checkpoint: Checkpoint, engine: Runnable, rows: int, columns: int) -> np.ndarray:
    """The blocks for random latents in a corner that every sheet has."""
    inputs = {name: cupy.zeros(shape, np.float16) for name, shape in canvas_shapes(checkpoint, rows, columns).items()}
    inputs["latents"][0, :TRIAL_ROWS, :TRIAL_COLUMNS] = cupy.asarray(_latents(checkpoint))
    inputs["inside"][0, :TRIAL_ROWS, :TRIAL_COLUMNS] = 1
    return engine.run(inputs)["blocks"][0, : 2 * TRIAL_ROWS, : 2 * TRIAL_COLUMNS].get()


def is_right(checkpoint: Checkpoint, answer: np.ndarray) -> bool:
    side = CHECKED + checkpoint.halo
    inputs = {
        "latents": _latents(checkpoint)[None, :side, :side].copy(),
        "inside": np.ones((1, side, side, 1), np.float16),
    }
    corner = np.s_[: 2 * CHECKED, : 2 * CHECKED]
    expected = cpu_session(checkpoint.synthesis_path).run(None, inputs)[0][0][corner].astype(np.float32)
    return bool(np.abs(answer[corner] - expected).mean() <= 0.05 * expected.std() + 1e-3)


def wrong_pixels(checkpoint: Checkpoint) -> SetupError:
    return SetupError(
        f"{tensorrt().__name__} {tensorrt().__version__} computes wrong pixels from {checkpoint.synthesis_path} on "
        'this GPU. Install another version of TensorRT, or choose device "cpu".'
    )
