"""The models that put a network behind the decoders.

NAME is an ensemble of NAME_input, which turns files into the network's tensor, and NAME_network, which is the graph.
An ensemble cannot loop, so with tiles NAME is a Python model that calls NAME_network itself.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig, ModelInstanceGroup
from tritonclient.utils import np_to_triton_dtype

from unspool.common.errors import InputError
from unspool.serving.adding.network import Choices, Network
from unspool.serving.launcher.configs import config_text
from unspool.serving.launcher.extra_models import MADE_BY
from unspool.serving.launcher.installing import check_output, install

# By default a batch is as many samples as fit in so many bytes. Tiles are many, and their memory is to stay small.
BATCH_BYTES, TILES_BYTES, LARGEST_BATCH, MOST_CLIPS = 2**30, 2**25, 256, 16
MAX_QUEUE, MAX_RESULT_BYTES = 256, 2**33


def add_model(graph: Path, output: Path, name: str, choices: Choices, force: bool = False) -> Network:
    check_output(output)
    network = Network(graph, choices)
    with tempfile.TemporaryDirectory(prefix="unspool-") as scratch:
        models = ModelWriter(Path(scratch), name, network, choices)
        models.write_network()
        if choices.tile:
            models.write_tiles(chosen_overlap(network, choices.overlap))
        else:
            models.write_input()
            models.write_ensemble()
        install(Path(scratch), output, f"model-{name}", force, "Choose another --name.")
    return network


def chosen_overlap(network: Network, asked: int | None) -> int:
    tile = network.input.length("H"), network.input.length("W")
    factors = []
    for name, (_, shape) in network.outputs.items():
        sides = shape[:2] if network.input.axes == "HWC" else shape[-2:]
        if len(shape) not in (2, 3) or min(sides) < 1 or tile != tuple(tile[0] // sides[0] * side for side in sides):
            raise InputError(
                f"{network.path} gives {name} the shape {shape} for a tile of {tile}, so it cannot be stitched. "
                "--tile needs outputs of the tile's height and width, or a whole fraction of them."
            )
        factors.append(tile[0] // sides[0])
    factor = math.lcm(*factors)
    overlap = min(tile) // 8 // factor * factor if asked is None else asked
    if 2 * overlap >= min(tile) or overlap % factor:
        raise InputError(f"--overlap is {overlap}; give a multiple of {factor} that is under half of the tile.")
    return overlap


def data_type(dtype: Any) -> Any:
    return DataType.Value(f"TYPE_{np_to_triton_dtype(np.dtype(dtype))}".replace("BYTES", "STRING"))


class ModelWriter:
    def __init__(self, folder: Path, name: str, network: Network, choices: Choices) -> None:
        self.folder, self.name, self.network, self.input = folder, name, network, network.input
        self.takes_clips = "T" in self.input.axes
        self.optional_inputs = ["length", *(["stream", "rotate"] if self.takes_clips else ["page", "level"])]
        if taken := {"encoded", *self.optional_inputs} & network.outputs.keys():
            raise InputError(f"{network.path} has an output called {taken.pop()}, as an input is. Rename it.")
        sample_bytes = math.prod(self.input.shape) * self.input.dtype.itemsize
        fitting = max(1, (TILES_BYTES if choices.tile else BATCH_BYTES) // sample_bytes)
        self.batch = choices.max_batch or min(fitting, MOST_CLIPS if self.takes_clips else LARGEST_BATCH)
        if not network.is_batched:
            if choices.max_batch not in (None, 1):
                raise InputError(f"--max-batch is {self.batch}, but the graph takes 1. Export a dynamic batch axis.")
            self.batch = 1

    def write(self, config: Any, comment: str, file: str = "config.pbtxt", **parameters: Any) -> Path:
        """Returns the model's version folder."""
        for key, value in (dict([MADE_BY]) | parameters).items():
            if value is not None:
                words = value if isinstance(value, tuple) else [value]
                config.parameters[key].string_value = " ".join(map(str, words))
        path, version = self.folder / config.name / file, self.folder / config.name / "1"
        for folder in (version, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {comment}\n{config_text(config)}", "utf-8")
        return version

    def write_network(self) -> None:
        # Triton's batch axis must be dynamic in the graph and the engine, so one that is always 1 is spelled out.
        batch, first = (self.batch, []) if self.batch > 1 else (0, [1])
        config = ModelConfig(name=f"{self.name}_network", backend="onnxruntime", max_batch_size=batch)
        config.input.add(name=self.input.name, data_type=data_type(self.input.dtype), dims=[*first, *self.input.shape])
        for name, (dtype, shape) in self.network.outputs.items():
            output = config.output.add(name=name, data_type=data_type(dtype), dims=[*first, *(shape or [1])])
            if not shape:  # A config's tensor needs an axis after the batch.
                output.reshape.shape[:] = first
                output.reshape.SetInParent()
        if batch:
            config.dynamic_batching.SetInParent()
        config.instance_group.add(count=1, kind=ModelInstanceGroup.KIND_CPU)
        version = self.write(config, "The network, on the CPU. With a GPU, configs/gpu.pbtxt is used instead.")
        onnx.save(self.network.graph, version / "model.onnx")
        config.backend, config.instance_group[0].kind = "tensorrt", ModelInstanceGroup.KIND_GPU
        self.write(
            config, "`unspool serve` and `unspool build` make its engine from 1/model.onnx.", "configs/gpu.pbtxt"
        )

    def taking_files(self, **fields: Any) -> Any:
        config = ModelConfig(**fields)
        config.input.add(name="encoded", data_type=DataType.TYPE_UINT8, dims=[-1])
        for name in self.optional_inputs:
            kind = DataType.TYPE_BOOL if name == "rotate" else DataType.TYPE_INT64
            config.input.add(name=name, data_type=kind, dims=[1], optional=True)
        return config

    def write_python(self, config: Any, kind: str, comment: str, **parameters: Any) -> None:
        wanted = self.input
        config.instance_group.add(count=1)
        parameters |= {key: getattr(wanted, key) for key in ("size", "crop", "bands", "mean", "std", "white_level")}
        parameters |= {"input": wanted.name, "input_type": DataType.Name(data_type(wanted.dtype))}
        parameters |= {"input_shape": wanted.shape, "input_axes": wanted.axes, "max_queue": MAX_QUEUE}
        # Empty means the shipped weights. A build puts the server's there.
        version = self.write(config, comment, checkpoint=None if self.takes_clips else "", **parameters)
        (version / "model.py").write_text(f"from unspool.serving.models.added import {kind} as TritonPythonModel\n")

    def write_input(self) -> None:
        config = self.taking_files(name=f"{self.name}_input", backend="python", max_batch_size=self.batch)
        config.input[0].allow_ragged_batch = True
        config.output.add(name="tensor", data_type=data_type(self.input.dtype), dims=self.input.shape)
        config.dynamic_batching.SetInParent()
        kind, comment = (
            "Clips" if self.takes_clips else "Images",
            "Files to the network's input, as the parameters say. Call it only through an ensemble.",
        )
        self.write_python(config, kind, comment, later_steps=f"{self.name}_network")

    def write_ensemble(self) -> None:
        config = self.taking_files(name=self.name, platform="ensemble", max_batch_size=self.batch)
        for name, (dtype, shape) in self.network.outputs.items():
            config.output.add(name=name, data_type=data_type(dtype), dims=shape or [1])
        between = "prepared" + "_" * max(map(len, self.network.outputs)) * ("prepared" in self.network.outputs)
        inputs, outputs = ({tensor.name: tensor.name for tensor in side} for side in (config.input, config.output))
        for model, input_map, output_map in (
            ("input", inputs, {"tensor": between}),
            ("network", {self.input.name: between}, outputs),
        ):
            config.ensemble_scheduling.step.add(
                model_name=f"{self.name}_{model}", model_version=-1, input_map=input_map, output_map=output_map
            )
        version = self.write(config, f"Files in, the network's outputs out. {self.name}_input has the preprocessing.")
        (version / ".keep").touch()  # Even an ensemble needs a version folder, and Git drops an empty one.

    def write_tiles(self, overlap: int) -> None:
        config = self.taking_files(name=self.name, backend="python", max_batch_size=1)
        for name, (dtype, shape) in self.network.outputs.items():
            dims = [-1, -1, *shape[2:]] if self.input.axes == "HWC" else [*shape[:-2], -1, -1]
            config.output.add(name=name, data_type=data_type(dtype), dims=dims)
        self.write_python(
            config,
            "TiledImages",
            "One large image in, the network's stitched outputs out. The parameters have the preprocessing.",
            calls=f"{self.name}_network",
            overlap=overlap,
            tiles_at_once=self.batch,
            max_result_bytes=MAX_RESULT_BYTES,
        )
