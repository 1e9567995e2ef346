"""Checking with Polygraphy that TensorRT and ONNX Runtime agree on a checkpoint's graphs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from polygraphy.json import save_json

from unspool.codec import Checkpoint
from unspool.common.devices import resolve_device
from unspool.common.errors import SetupError
from unspool.common.runtimes import cpu_session, tensorrt
from unspool_export.graphics import random_texture

SIDE = 256
TOLERANCE = 2 / 255  # For pixels, which span 1. Latents get the same share of their own span.


def check_graphs(checkpoint: Checkpoint) -> None:
    """Feed each graph what the one before it makes of a generated picture."""
    resolve_device("gpu")
    picture = random_texture(np.random.default_rng(0), SIDE) / 255 - 0.5
    blocks = picture.reshape(SIDE // 8, 8, SIDE // 8, 24).swapaxes(1, 2).reshape(1, SIDE // 8, SIDE // 8, 192)
    common = {"inside": np.ones((1, SIDE // 16, SIDE // 16, 1)), "log_step": np.zeros((1, 1, 1, 1))}
    common["vision"] = np.zeros((1, 1, 1, 1))
    latents = _compare(checkpoint.analysis_path, common | {"features": blocks})
    _compare(checkpoint.hyper_analysis_path, common | {"features": latents})
    _compare(checkpoint.synthesis_path, common | {"latents": latents})


def _compare(graph: Path, available: dict[str, np.ndarray]) -> np.ndarray:
    session = cpu_session(graph)
    inputs = {tensor.name: available[tensor.name].astype(np.float16) for tensor in session.get_inputs()}
    [expected] = session.run(None, inputs)
    tolerance = TOLERANCE * max(1.0, float(np.ptp(expected)))
    environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(tensorrt().__name__ == "tensorrt_rtx"))}
    with tempfile.TemporaryDirectory() as folder:
        save_json([inputs], f"{folder}/inputs.json")
        command = [sys.executable, "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
        command += ["run", str(graph.resolve()), "--trt", "--onnxrt", "--strongly-typed"]
        command += ["--load-inputs", f"{folder}/inputs.json", "--atol", str(tolerance), "--rtol", "0", "--input-shapes"]
        command += [f"{name}:[{','.join(map(str, array.shape))}]" for name, array in inputs.items()]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode:
        raise SetupError(
            f"Polygraphy's comparison of {graph} failed:\n{finished.stdout[-3000:]}{finished.stderr[-1000:]}"
        )
    print(f"{graph.name}: TensorRT and ONNX Runtime agree within {tolerance:.3g}")
    return expected
