"""`backend: "tensorrt"`: runs `model.plan`."""

from typing import Any

from unspool.common.devices import array_module
from unspool.common.errors import InputError, SetupError
from unspool.serving.backends.graph import check_signature, model_file
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request
from unspool.serving.models.base import Model


class TritonPythonModel(Model):
    takes_files = False

    def load(self) -> Handler:
        if self.device != "gpu":
            raise SetupError("The tensorrt backend loads only KIND_GPU instances. Add a configs/cpu.pbtxt for the CPU.")
        from unspool.common.engines import Engine

        engine = Engine(model_file(self, "model.plan"))
        check_signature(self.config, engine.inputs, engine.outputs)
        runner = EngineRunner(engine)
        for name, (_, largest) in runner.limits.items():
            if self.config["max_batch_size"] > largest[0]:
                raise SetupError(f"max_batch_size exceeds the engine's largest batch for {name!r}, {largest[0]}.")
        return runner


class EngineRunner(Handler):
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.limits = {name: engine.shape_limits(name) for name in engine.inputs}

    def answer(self, request: Request) -> Outputs:
        inputs = {name: array_module("gpu").asarray(request.options[name]) for name in self.limits}
        for name, (smallest, largest) in self.limits.items():
            shape = inputs[name].shape
            if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
                raise InputError(f"{name!r} has shape {shape}; the engine takes {smallest} to {largest}.")
        return self.engine.run(inputs)
