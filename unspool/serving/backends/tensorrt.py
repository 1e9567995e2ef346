"""`backend: "tensorrt"`: runs `model.plan`."""

import numpy as np

from unspool.common.errors import InputError, SetupError
from unspool.serving.backends.graph import check_signature, model_file
from unspool.serving.handlers.graph import GraphRunner
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.models.base import Model


class TritonPythonModel(Model):
    takes_files = False

    def load(self) -> Handler:
        if self.device != "gpu":
            raise SetupError("The tensorrt backend loads only KIND_GPU instances. Add a configs/cpu.pbtxt for the CPU.")
        from unspool.common.engines import Engine

        self.engine = Engine(model_file(self.folder, self.config, "model.plan"))
        check_signature(self.config, self.engine.inputs, self.engine.outputs)
        self.limits = {
            name: self.engine.shape_limits(name) if -1 in shape else (shape, shape)
            for name, (_, shape) in self.engine.inputs.items()
        }
        for name, (_, largest) in self.limits.items():
            if self.config["max_batch_size"] > largest[0]:
                raise SetupError(f"max_batch_size exceeds the engine's largest batch for {name!r}, {largest[0]}.")
        return GraphRunner(self.run, "gpu", self.config["max_batch_size"] > 0)

    def run(self, inputs: Outputs) -> Outputs:
        for name, (smallest, largest) in self.limits.items():
            shape = inputs[name].shape
            if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
                raise InputError(f"{name!r} has shape {shape}; the engine takes {smallest} to {largest}.")
        count = len(next(iter(inputs.values())))
        if (rows := min(usual_batch(count), self.config["max_batch_size"])) <= count:
            return self.engine.run(inputs)
        # Repeated rows, since zeros might not be a valid input.
        places = self.xp.asarray(np.arange(rows) % count)
        outputs = self.engine.run({name: array.take(places, 0) for name, array in inputs.items()})
        return {name: array[:count] for name, array in outputs.items()}


def usual_batch(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24... TensorRT-RTX takes long to prepare for each size that it meets."""
    unit = 1 << max(0, (count - 1).bit_length() - 2)
    return -(-count // unit) * unit
