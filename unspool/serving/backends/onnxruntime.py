"""`backend: "onnxruntime"`: runs `model.onnx` on the CPU."""

from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from unspool.common.devices import to_host
from unspool.common.errors import InputError, SetupError
from unspool.common.runtimes import cpu_session
from unspool.serving.backends.graph import Tensors, check_signature, model_file
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request
from unspool.serving.models.base import Model


class TritonPythonModel(Model):
    takes_files = False

    def load(self) -> Handler:
        if self.device != "cpu":
            raise SetupError("Without Docker, the onnxruntime backend runs only KIND_CPU. Use tensorrt on the GPU.")
        session = cpu_session(model_file(self, "model.onnx"))
        check_signature(self.config, tensors(session.get_inputs()), tensors(session.get_outputs()))
        return SessionRunner(session)


class SessionRunner(Handler):
    def __init__(self, session: Any) -> None:
        self.session = session

    def answer(self, request: Request) -> Outputs:
        inputs, wanted = {name: to_host(array) for name, array in request.options.items()}, list(request.wanted)
        try:
            return dict(zip(wanted, self.session.run(wanted, inputs), strict=True))
        except InvalidArgument as error:
            raise InputError(str(error)) from error


def tensors(arguments: list[Any]) -> Tensors:
    def dtype(onnx_type: str) -> np.dtype:
        name = onnx_type.removeprefix("tensor(").removesuffix(")")
        return np.dtype({"float": "float32", "string": "object"}.get(name, name))

    return {
        each.name: (dtype(each.type), [size if isinstance(size, int) else -1 for size in each.shape])
        for each in arguments
    }
