"""Triton's tensors as arrays and back, through DLPack: the wheel's stub was built for NumPy 1 and misreads NumPy 2."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from unspool.common.devices import Array, array_module
from unspool.serving.models.numpy_2 import through_dlpack


def writable_view(array: np.ndarray) -> np.ndarray:
    """For DLPack and DALI, which refuse a read-only array although they only read it. A copy of a huge file is slow."""
    array = np.require(array, requirements="C")
    if array.flags.writeable or not array.size:
        return np.require(array, requirements="W")
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def to_tensor(name: str, array: Array) -> Any:
    contiguous = writable_view if isinstance(array, np.ndarray) else array_module("gpu").ascontiguousarray
    return through_dlpack(triton.Tensor, name, contiguous(array))


def unchanged_input(call: Any, name: str, array: Array) -> Any:
    """The request's tensor of this name if it is that very array. The stub copies any other tensor twice."""
    tensor = triton.get_input_tensor_by_name(call, name)
    if tensor is None or not tensor.is_cpu() or not isinstance(array, np.ndarray) or not array.flags.c_contiguous:
        return None
    given = np.from_dlpack(tensor)
    is_same = (given.ctypes.data, given.shape, given.dtype) == (array.ctypes.data, array.shape, array.dtype)
    return tensor if is_same else None


def to_array(tensor: Any, device_id: int) -> Array:
    """Triton may have put the tensor on the host, where it stays, or on another GPU, from which it is copied."""
    if tensor.is_cpu():
        return np.from_dlpack(tensor)
    array = array_module("gpu").from_dlpack(tensor.to_dlpack())
    return array if array.device.id == device_id else array.copy()
