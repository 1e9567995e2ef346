"""Makes `as_numpy()` and `Tensor(name, array)` right under NumPy 2, in users' own Python models.

The wheel's stub was built for NumPy 1, and takes every NumPy 2 type to be zero bytes long: it would turn [1 2 3 4] into
[1 1 1 1]. Here both go through DLPack instead. The launcher copies this file beside the stub and has it imported into
every model. It imports nothing of Unspool, because a model may run in an environment of its own.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

CONSUMED_CAPSULE = b"used_dltensor"
NO_STRINGS = (
    "This Triton cannot pass strings to or from a Python model under NumPy 2. "
    "Send them as TYPE_UINT8, or serve from an environment with NumPy 1 or from the container."
)


def through_dlpack(tensor_class: Any, name: str, array: Any) -> Any:
    capsule = array.__dlpack__()
    tensor = tensor_class.from_dlpack(name, capsule)
    # Triton marks the capsule as consumed under a name of its own, on which NumPy's destructor crashes.
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), CONSUMED_CAPSULE)
    return tensor


def mend(stub: Any, utilities: dict[str, Any]) -> None:
    if np.__version__.startswith("1."):
        return
    original = stub.Tensor.as_numpy

    def as_numpy(tensor: Any) -> np.ndarray:
        if original(tensor).dtype == object:  # It raises if the tensor is on a GPU.
            raise stub.TritonModelException(NO_STRINGS)
        return np.array(np.from_dlpack(tensor))

    def from_numpy(tensor_class: Any, name: str, array: np.ndarray) -> Any:
        if array.dtype.kind in "OSU":
            raise stub.TritonModelException(NO_STRINGS)
        return through_dlpack(stub.Tensor, name, np.require(array, requirements=["C", "W"]))

    # The stub hands this its wrong bytes before the model runs, and would die of the exception.
    utilities["deserialize_bytes_tensor"] = lambda _: SimpleNamespace(reshape=lambda shape: np.empty(shape, object))
    stub.Tensor.as_numpy = as_numpy
    stub.Tensor.__new__ = staticmethod(from_numpy)
    stub.Tensor.__init__ = lambda *_: None
