"""Running a checkpoint's FP16 graphs: TensorRT on the GPU, ONNX Runtime on the CPU."""

import functools
import hashlib
import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from unspool.cache import cached_file
from unspool.codec.checkpoint import Checkpoint
from unspool.codec.layout import CANVAS_COLUMNS
from unspool.devices import Array, gpu_count
from unspool.errors import SetupError

Shape: TypeAlias = tuple[int, ...]
Profile: TypeAlias = dict[str, tuple[Shape, Shape, Shape]]  # each input's smallest, usual and largest shape


def cpu_session(path: Path) -> Any:
    """An ONNX Runtime session with the graph's own inputs and outputs that computes in FP32, which CPUs do fast."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("UNSPOOL_CPU_THREADS", 0)) or len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = _widened(onnx.load(path, load_external_data=False))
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
def _logger() -> Any:
    return tensorrt().Logger(tensorrt().Logger.ERROR)


def _unusable(what: str) -> SetupError:
    return SetupError(
        f"{tensorrt().__name__} {tensorrt().__version__} could not {what}; its log above says why. Check that GPU "
        "memory is free and that this version supports this GPU. TensorRT-RTX 1.7 refuses Hopper: use 1.6.1."
    )


def build_plan(graph: bytes, profile: Profile) -> bytes:
    """Build a strongly typed engine: the precision is the graph's own."""
    trt = tensorrt()
    builder = trt.Builder(_logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger())
    if not parser.parse(graph):
        raise _unusable(f"parse the graph ({parser.get_error(0)})")
    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    for number in range(network.num_inputs):
        name = network.get_input(number).name
        shapes.set_shape(name, *profile[name])
    config.add_optimization_profile(shapes)
    if hasattr(trt, "ComputeCapability") and gpu_count():
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _unusable("build an engine")
    return bytes(plan)


def _gpu_description() -> object:
    if not gpu_count():
        return None
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
    return properties["name"], properties["major"], properties["minor"], cupy.cuda.runtime.driverGetVersion()


def cached_plan(path: Path, profile: Profile) -> Path:
    graph = path.read_bytes()
    key = (hashlib.sha256(graph).hexdigest(), profile, tensorrt().__name__, tensorrt().__version__, _gpu_description())
    return cached_file(key, ".plan", lambda: build_plan(graph, profile))


def canvas_shapes(checkpoint: Checkpoint, rows: int, columns: int) -> dict[str, Shape]:
    return {"latents": (1, rows, columns, checkpoint.latent_channels), "inside": (1, rows, columns, 1)}


def synthesis_profile(checkpoint: Checkpoint) -> Profile:
    """Shapes for an engine that takes any canvas that `Codec.expand` or `Codec.decode_batch` makes."""
    sizes = [(1, 1), (min(192, checkpoint.canvas_rows), CANVAS_COLUMNS), (checkpoint.canvas_rows, CANVAS_COLUMNS)]
    smallest, usual, largest = (canvas_shapes(checkpoint, *size) for size in sizes)
    return {name: (smallest[name], usual[name], largest[name]) for name in usual}


def synthesis_plan(checkpoint: Checkpoint) -> Path:
    return cached_plan(checkpoint.synthesis_path, synthesis_profile(checkpoint))


class Engine:
    """A TensorRT plan that runs on CuPy arrays, on the current stream, from one thread at a time.

    TensorRT-RTX compiles kernels for each new shape. It runs slower ones meanwhile, or waits if `eager`.
    """

    def __init__(self, plan: Path, *, eager: bool = False, kernels: bytes | None = None) -> None:
        import cupy

        trt = tensorrt()
        cupy.cuda.Device().synchronize()  # Makes the device's context current.
        self._runtime = trt.Runtime(_logger())
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            raise _unusable(f"load {plan}")
        self.inputs: dict[str, tuple[np.dtype, Shape]] = {}
        self.outputs: dict[str, tuple[np.dtype, Shape]] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            tensors = self.inputs if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else self.outputs
            tensors[name] = np.dtype(trt.nptype(engine.get_tensor_dtype(name))), tuple(engine.get_tensor_shape(name))

        # Activations are sized for each call and not for the largest shape, which may be a hundred times as large.
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._kernels = None
        if hasattr(trt, "IRuntimeCache"):
            self._config = engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            self._config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if eager else strategies.LAZY
            self._kernels = self._config.create_runtime_cache()
            if kernels:
                self._kernels.deserialize(kernels)
            self._config.set_runtime_cache(self._kernels)
        self._context = engine.create_execution_context(self._config)
        if self._context is None:
            raise _unusable(f"start {plan}")
        self._shapes: dict[str, Shape] = {}
        self._workspace_size = 0

    def shape_limits(self, name: str) -> tuple[Shape, Shape]:
        smallest, _, largest = self._engine.get_tensor_profile_shape(name, 0)
        return tuple(smallest), tuple(largest)

    def compiled_kernels(self) -> bytes:
        return b"" if self._kernels is None else bytes(self._kernels.serialize())

    def allocate(self, shapes: dict[str, Shape]) -> tuple[dict[str, Array], Array]:
        """Set the inputs' shapes, and return room for the outputs and for the activations."""
        import cupy

        context = self._context
        if shapes != self._shapes:
            self._shapes = {}
            for name in self.inputs:
                if not context.set_input_shape(name, shapes[name]):
                    raise ValueError(f"{name} has shape {shapes[name]}; the engine takes {self.shape_limits(name)}.")
            self._shapes, self._workspace_size = shapes, context.update_device_memory_size_for_shapes()
        outputs = {
            name: cupy.empty(tuple(context.get_tensor_shape(name)), dtype) for name, (dtype, _) in self.outputs.items()
        }
        return outputs, cupy.empty(max(self._workspace_size, 256), np.uint8)

    def enqueue(self, tensors: dict[str, Array], workspace: Array) -> None:
        import cupy

        self._context.set_device_memory(workspace.data.ptr, workspace.size)
        for name in (*self.inputs, *self.outputs):
            self._context.set_tensor_address(name, tensors[name].data.ptr)
        if not self._context.execute_async_v3(cupy.cuda.get_current_stream().ptr):
            raise _unusable("run an engine")

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        import cupy

        arrays = {name: cupy.ascontiguousarray(inputs[name], dtype) for name, (dtype, _) in self.inputs.items()}
        outputs, workspace = self.allocate({name: array.shape for name, array in arrays.items()})
        self.enqueue(arrays | outputs, workspace)
        return outputs


def fixed_shape_engine(path: Path, shapes: dict[str, Shape]) -> Engine:
    """An engine for one set of shapes, with its kernels compiled. It is a third faster than one for a range."""
    import cupy

    plan = cached_plan(path, {name: (shape, shape, shape) for name, shape in shapes.items()})

    @functools.cache
    def warmed(kernels: bytes | None) -> Engine:
        engine = Engine(plan, eager=True, kernels=kernels)
        engine.run({name: cupy.zeros(shape, np.float16) for name, shape in shapes.items()})
        cupy.cuda.get_current_stream().synchronize()
        return engine

    compiled = cached_file([plan.name], ".kernels", lambda: warmed(None).compiled_kernels())
    return warmed(None if warmed.cache_info().currsize else compiled.read_bytes())


class CapturedEngine:
    """A small engine with buffers of its own, as a CUDA graph: enqueueing its layers takes longer than they run."""

    def __init__(self, path: Path, shapes: dict[str, Shape]) -> None:
        import cupy

        self._engine = fixed_shape_engine(path, shapes)
        self.inputs = {name: cupy.zeros(shape, np.float16) for name, shape in shapes.items()}
        outputs, self._workspace = self._engine.allocate(shapes)
        [self.output] = outputs.values()
        self._engine.enqueue(self.inputs | outputs, self._workspace)
        cupy.cuda.get_current_stream().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                self._engine.enqueue(self.inputs | outputs, self._workspace)
            finally:
                self._graph = stream.end_capture()

    def run(self) -> Array:
        """Run on the current stream. The next call overwrites the result."""
        self._graph.launch()
        return self.output
