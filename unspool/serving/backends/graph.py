"""What the TensorRT and ONNX Runtime backends share: one graph, whose tensors must agree with the config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import triton_python_backend_utils as triton

from unspool.common.errors import SetupError
from unspool.serving.models.base import Model

Tensors: TypeAlias = Mapping[str, tuple[Any, Sequence[int]]]  # name: (dtype, shape with -1 for a dynamic axis)


def model_file(model: Model, default: str) -> Path:
    path = model.folder / (model.config.get("default_model_filename") or default)
    if not path.is_file():
        raise SetupError(f"{path} does not exist. Build the repository with `unspool build`.")
    return path


def refuse_optional_inputs(config: dict[str, Any]) -> None:
    if optional := [tensor["name"] for tensor in config["input"] if tensor.get("optional")]:
        raise SetupError(f"The {config['backend']} backend has no optional inputs, but {optional} are marked so.")


def check_signature(config: dict[str, Any], inputs: Tensors, outputs: Tensors) -> None:
    refuse_optional_inputs(config)
    if missing := inputs.keys() - {tensor["name"] for tensor in config["input"]}:
        raise SetupError(f"The config lacks the graph's inputs {sorted(missing)}. List every input.")
    batched = config["max_batch_size"] > 0
    for kind, actual in (("input", inputs), ("output", outputs)):
        for tensor in config[kind]:
            name = tensor["name"]
            if name not in actual:
                raise SetupError(f"The graph has no {kind} {name!r}; it has {sorted(actual)}.")
            dtype, shape = np.dtype(actual[name][0]), list(actual[name][1])
            if triton.triton_string_to_numpy(tensor["data_type"]) != dtype:
                raise SetupError(f"{name!r} is {tensor['data_type']} in the config, but {dtype} in the graph.")
            dims = [-1] * batched + [int(size) for size in tensor["dims"]]
            # A config may fix an axis that the graph leaves free, but not the reverse.
            if len(dims) != len(shape) or any(fixed not in (-1, size) for size, fixed in zip(dims, shape, strict=True)):
                raise SetupError(f"{name!r} has shape {dims} in the config, batch included, but {shape} in the graph.")
