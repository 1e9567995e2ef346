"""What the TensorRT and ONNX Runtime backends share: one graph, whose tensors must agree with the config."""

from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from unspool.common.errors import SetupError
from unspool.serving.onnx_graphs import Tensors

DEFAULT_MAX_BATCH = 4  # Triton's own


def model_file(version: Path, config: dict[str, Any], default: str) -> Path:
    path = version / (config.get("default_model_filename") or default)
    if not path.is_file():
        raise SetupError(f"{path} does not exist. Build the repository with `unspool build`.")
    return path


def complete_config(config: dict[str, Any], inputs: Tensors, outputs: Tensors) -> None:
    """Fill in what a config leaves out, as the native backends do."""
    can_batch = all(list(shape[:1]) == [-1] for _, shape in (*inputs.values(), *outputs.values()))
    if can_batch and not (config["max_batch_size"] or config["input"] or config["output"]):
        config["max_batch_size"] = DEFAULT_MAX_BATCH
    if config["max_batch_size"] > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})
    for side, actual in (("input", inputs), ("output", outputs)):
        if not config[side]:
            for name, (dtype, shape) in actual.items():
                dims = list(shape[config["max_batch_size"] > 0 :])
                config[side].append({"name": name, "data_type": type_name(dtype), "dims": dims or [1]})
                if not dims:  # A config's tensor needs an axis.
                    config[side][-1]["reshape"] = {"shape": []}


def type_name(dtype: Any) -> str:
    return f"TYPE_{np_to_triton_dtype(np.dtype(dtype))}".replace("BYTES", "STRING")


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
            if tensor["data_type"] != type_name(dtype):
                raise SetupError(f"{name!r} is {tensor['data_type']} in the config, but {dtype} in the graph.")
            # Triton applies a reshape itself, so the graph sees that shape and callers see `dims`.
            listed = tensor["reshape"].get("shape", []) if "reshape" in tensor else tensor["dims"]
            dims = [-1] * batched + [int(size) for size in listed]
            # A config may fix an axis that the graph leaves free, but not the reverse.
            if len(dims) != len(shape) or any(fixed not in (-1, size) for size, fixed in zip(dims, shape, strict=True)):
                raise SetupError(f"{name!r} has shape {dims} in the config, batch included, but {shape} in the graph.")
