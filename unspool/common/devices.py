"""Choosing between the CPU and the GPU, and moving arrays between them."""

import ctypes
import functools
import importlib.util
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np

from unspool.common.errors import InputError, SetupError

Device: TypeAlias = Literal["cpu", "gpu"]
Array: TypeAlias = Any  # numpy.ndarray on the CPU, cupy.ndarray on the GPU


@functools.cache
def gpu_count() -> int:
    """Ask the driver itself, so that the answer does not depend on which wheels are installed."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return 0
    return count.value


def free_gpu_bytes(gpu: int) -> int:
    """What a new process could allocate. Unlike CuPy, this leaves no CUDA context behind."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    device, free, total = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), gpu)
    if status := status or driver.cuCtxCreate_v2(ctypes.byref(context), 0, device):
        raise SetupError(f"GPU {gpu} is full or cannot be used (CUDA error {status}). See what nvidia-smi says of it.")
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxDestroy_v2(context)
    return free.value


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
    return "gpu"


def array_module(device: Device) -> ModuleType:
    return importlib.import_module("cupy" if device == "gpu" else "numpy")


def to_host(array: Array) -> np.ndarray:
    return array.get() if hasattr(array, "get") else np.asarray(array)
