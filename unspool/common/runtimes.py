"""Preparing FP16 graphs for ONNX Runtime and TensorRT. None of this needs a GPU."""

import copy
import functools
import hashlib
import importlib
import importlib.util
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from unspool.common.cache import cached_file
from unspool.common.cores import cpu_threads
from unspool.common.devices import gpu_count
from unspool.common.errors import SetupError

Shape: TypeAlias = tuple[int, ...]
Profile: TypeAlias = dict[str, tuple[Shape, Shape, Shape]]  # each input's smallest, usual and largest shape


def cpu_session(graph: Path | onnx.ModelProto) -> Any:
    """An ONNX Runtime session with the graph's own inputs and outputs that computes in FP32, which CPUs do fast."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is on by default, and writes to the home folder.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = _widened(onnx.load(graph, load_external_data=False) if isinstance(graph, Path) else copy.deepcopy(graph))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _widened(model: onnx.ModelProto) -> onnx.ModelProto:
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == half:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f4"), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == half:
            attribute.i = single
    inputs, outputs = (
        {end.name: f"{end.name}_fp32" for end in ends if end.type.tensor_type.elem_type == half}
        for ends in (graph.input, graph.output)
    )
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inputs.get(name, outputs.get(name, name)) for name in names]
    for name, inner in inputs.items():
        graph.node.insert(0, onnx.helper.make_node("Cast", [name], [inner], to=single))
    graph.node.extend(onnx.helper.make_node("Cast", [inner], [name], to=half) for name, inner in outputs.items())
    del graph.value_info[:]
    return model


@functools.cache
def tensorrt() -> Any:
    """Whichever edition is installed. They have the same classes."""
    for name in ("tensorrt", "tensorrt_rtx"):
        if importlib.util.find_spec(name):
            try:
                return importlib.import_module(name)
            except (ImportError, OSError) as error:
                raise SetupError(f"{name} is installed but does not load: {error}. Reinstall it.") from error
    raise SetupError('TensorRT is not installed. Install the "gpu" or "gpu-cuda13" extra, or choose device "cpu".')


@functools.cache
def logger() -> Any:
    return tensorrt().Logger(tensorrt().Logger.ERROR)


def unusable(what: str) -> SetupError:
    return SetupError(
        f"{tensorrt().__name__} {tensorrt().__version__} could not {what}; its log above says why. Check that GPU "
        "memory is free and that this version supports this GPU. TensorRT-RTX 1.7 refuses Hopper: use 1.6.1."
    )


def without_transposes(graph: bytes) -> tuple[bytes, list[str]]:
    """Drop the transposes between NHWC and NCHW at the graph's ends, and name the tensors that became NCHW.

    Those are then given TensorRT's channels-last format. It is the same memory, without a copy at each end.
    """
    model, names = onnx.load_from_string(graph), []
    for end in [*model.graph.input, *model.graph.output]:
        nodes = [node for node in model.graph.node if end.name in (*node.input, *node.output)]
        sides = end.type.tensor_type.shape.dim
        if [node.op_type for node in nodes] == ["Transpose"] and sides[3].dim_value % 8 == 0:
            nodes[0].op_type = "Identity"
            del nodes[0].attribute[:]
            sides.insert(1, sides.pop())
            names.append(end.name)
    return model.SerializeToString(), names


def nchw(shape: Shape) -> Shape:
    return (shape[0], shape[3], shape[1], shape[2])


def build_plan(graph: bytes, profile: Profile, channels_last: Collection[str] = ()) -> bytes:
    """Build a strongly typed engine: the precision is the graph's own."""
    trt = tensorrt()
    builder = trt.Builder(logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse(graph):
        raise unusable(f"parse the graph ({parser.get_error(0)})")
    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    inputs = [network.get_input(number) for number in range(network.num_inputs)]
    for tensor in (*inputs, network.get_output(0)):
        if tensor.name in channels_last:
            tensor.allowed_formats = 1 << int(trt.TensorFormat.HWC8)
    for name in (tensor.name for tensor in inputs):
        shapes.set_shape(name, *(map(nchw, profile[name]) if name in channels_last else profile[name]))
    config.add_optimization_profile(shapes)
    if hasattr(trt, "ComputeCapability") and gpu_count():
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise unusable("build an engine")
    return bytes(plan)


def _gpu_description() -> object:
    if not gpu_count():
        return None
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
    return properties["name"], properties["major"], properties["minor"], cupy.cuda.runtime.driverGetVersion()


def cached_plan(graph: bytes, profile: Profile, channels_last: Collection[str] = ()) -> Path:
    key = (hashlib.sha256(graph).hexdigest(), profile, tensorrt().__name__, tensorrt().__version__, _gpu_description())
    return cached_file(key, ".plan", lambda: build_plan(graph, profile, channels_last))
