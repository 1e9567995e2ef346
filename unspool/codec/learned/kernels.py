"""The codec's CUDA kernels, compiled on first use."""

import functools
from pathlib import Path
from typing import Any

import cupy
import numpy as np

SOURCES = (
    "planning/plan.cuh",
    "entropy/rans_decode.cu",
    "entropy/rans_encode.cu",
    "entropy/scales.cu",
    "synthesis/canvas.cu",
    "analysis/windows.cu",
)
_C_TYPES = {int: np.int32, float: np.float32}


@functools.cache
def _module() -> cupy.RawModule:
    source = "\n".join((Path(__file__).parent / name).read_text() for name in SOURCES)
    return cupy.RawModule(code=source, options=("--std=c++17",))


@functools.cache
def _kernel(name: str, device: int) -> cupy.RawKernel:
    return _module().get_function(name)


def launch(name: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any) -> None:
    """Run a kernel on the current stream. Python numbers are passed as `int` and `float`."""
    values = [_C_TYPES[type(value)](value) if type(value) in _C_TYPES else value for value in arguments]
    _kernel(name, cupy.cuda.runtime.getDevice())(grid, block, tuple(values))
