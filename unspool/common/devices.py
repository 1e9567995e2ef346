"""Choosing between the CPU and the GPU, and moving arrays between them."""

import importlib.util
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np

from unspool.common.cache import place_cupy_cache
from unspool.common.driver import check_cuda_is_usable, free_gpu_bytes, gpu_count
from unspool.common.errors import InputError, SetupError

__all__ = ["Array", "Device", "array_module", "free_gpu_bytes", "gpu_count", "resolve_device", "to_host"]

Device: TypeAlias = Literal["cpu", "gpu"]
Array: TypeAlias = Any  # numpy.ndarray on the CPU, cupy.ndarray on the GPU


def resolve_device(device: str) -> Device:
    """Turn "auto", "cpu" or "gpu" into a device. A GPU that is present but unusable is an error, not a fallback."""
    if device not in ("auto", "cpu", "gpu"):
        raise InputError(f'device is {device!r}; use "auto", "cpu" or "gpu".')
    if device == "cpu" or (device == "auto" and not gpu_count()):
        return "cpu"
    if not gpu_count():
        raise SetupError('No NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or choose device "cpu".')
    if importlib.util.find_spec("cupy") is None:
        raise SetupError('There is a GPU but no CuPy. Install the "gpu" or "gpu-cuda13" extra, or choose device "cpu".')
    check_cuda_is_usable()
    place_cupy_cache()
    return "gpu"


def array_module(device: Device) -> ModuleType:
    return importlib.import_module("cupy" if device == "gpu" else "numpy")


def to_host(array: Array) -> np.ndarray:
    return array.get() if hasattr(array, "get") else np.asarray(array)
