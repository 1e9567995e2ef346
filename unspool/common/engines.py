"""Running TensorRT plans on CuPy arrays."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

import cupy
import numpy as np

from unspool.common.cache import cached_file
from unspool.common.devices import Array
from unspool.common.graphs import SerialGraph
from unspool.common.runtimes import Shape, cached_plan, logger, nchw, tensorrt, unusable, without_transposes


class Runnable(Protocol):
    """A network that runs on CuPy arrays, on the current stream, from one thread at a time."""

    inputs: dict[str, tuple[np.dtype, Shape]]

    def allocate(self, shapes: dict[str, Shape]) -> tuple[dict[str, Array], Any]:
        """Set the inputs' shapes, and return room for the outputs and for the activations."""

    def enqueue(self, tensors: dict[str, Array], workspace: Any) -> None: ...

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        arrays = {name: cupy.ascontiguousarray(inputs[name], dtype) for name, (dtype, _) in self.inputs.items()}
        outputs, workspace = self.allocate({name: array.shape for name, array in arrays.items()})
        self.enqueue(arrays | outputs, workspace)
        return outputs


class Engine(Runnable):
    """A TensorRT plan.

    If `eager`, TensorRT-RTX compiles kernels for each new shape. If not, all shapes share one set, and so one answer.
    """

    def __init__(
        self, plan: Path, *, eager: bool = False, kernels: bytes | None = None, channels_last: Collection[str] = ()
    ) -> None:
        trt = tensorrt()
        cupy.cuda.Device().synchronize()  # Makes the device's context current.
        self._runtime = trt.Runtime(logger())
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            raise unusable(f"load {plan}")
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
            self._config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if eager else strategies.NONE
            self._kernels = self._config.create_runtime_cache()
            if kernels:
                self._kernels.deserialize(kernels)
            self._config.set_runtime_cache(self._kernels)
        self._context = engine.create_execution_context(self._config)
        if self._context is None:
            raise unusable(f"start {plan}")
        self._shapes: dict[str, Shape] = {}
        self._workspace_size = 0
        self._channels_last = channels_last
        self._output_shapes: dict[str, Shape] = {}

    def shape_limits(self, name: str) -> tuple[Shape, Shape]:
        smallest, _, largest = self._engine.get_tensor_profile_shape(name, 0)
        return tuple(smallest), tuple(largest)

    def compiled_kernels(self) -> bytes:
        return b"" if self._kernels is None else bytes(self._kernels.serialize())

    def allocate(self, shapes: dict[str, Shape]) -> tuple[dict[str, Array], Array]:
        context = self._context
        if shapes != self._shapes:
            self._shapes = {}
            for name in self.inputs:
                if not context.set_input_shape(
                    name, nchw(shapes[name]) if name in self._channels_last else shapes[name]
                ):
                    raise ValueError(f"{name} has shape {shapes[name]}; the engine takes {self.shape_limits(name)}.")
            for name in self.outputs:
                shape = tuple(context.get_tensor_shape(name))
                self._output_shapes[name] = (shape[0], *shape[2:], shape[1]) if name in self._channels_last else shape
            self._shapes, self._workspace_size = shapes, context.update_device_memory_size_for_shapes()
        outputs = {name: cupy.empty(self._output_shapes[name], dtype) for name, (dtype, _) in self.outputs.items()}
        return outputs, cupy.empty(max(self._workspace_size, 256), np.uint8)

    def enqueue(self, tensors: dict[str, Array], workspace: Array) -> None:
        self._context.set_device_memory(workspace.data.ptr, workspace.size)
        for name in (*self.inputs, *self.outputs):
            self._context.set_tensor_address(name, tensors[name].data.ptr)
        if not self._context.execute_async_v3(cupy.cuda.get_current_stream().ptr):
            raise unusable("run an engine")


def fixed_shape_engine(graph: bytes, shapes: dict[str, Shape]) -> Engine:
    """An engine for one set of shapes, with its kernels compiled. It is a third faster than one for a range."""
    graph, channels_last = without_transposes(graph)
    plan = cached_plan(graph, {name: (shape, shape, shape) for name, shape in shapes.items()}, channels_last)

    @functools.cache
    def warmed(kernels: bytes | None) -> Engine:
        engine = Engine(plan, eager=True, kernels=kernels, channels_last=channels_last)
        engine.run({name: cupy.zeros(shape, np.float16) for name, shape in shapes.items()})
        cupy.cuda.get_current_stream().synchronize()
        return engine

    compiled = cached_file([plan.name], ".kernels", lambda: warmed(None).compiled_kernels())
    return warmed(None if warmed.cache_info().currsize else compiled.read_bytes())


class CapturedEngine:
    """A small engine with buffers of its own, as a CUDA graph: enqueueing its layers takes longer than they run."""

    def __init__(self, engine: Runnable, shapes: dict[str, Shape]) -> None:
        self._engine = engine
        with cupy.cuda.using_allocator(None):  # The pool could cut them from large blocks, and then never free those.
            self.inputs = {name: cupy.zeros(shape, np.float16) for name, shape in shapes.items()}
            outputs, self._workspace = self._engine.allocate(shapes)
        [self.output] = outputs.values()
        self._engine.enqueue(self.inputs | outputs, self._workspace)
        cupy.cuda.get_current_stream().synchronize()
        self._graph = SerialGraph(lambda: self._engine.enqueue(self.inputs | outputs, self._workspace))

    def run(self) -> Array:
        """Run on the current stream. The next call overwrites the result."""
        self._graph.launch()
        return self.output
