"""What every Python model shares: its device, moving tensors in and out, and turning exceptions into responses."""

import contextlib
import ctypes
import gc
import json
import math
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import triton_python_backend_utils as triton

from unspool.common.devices import Array, Device, array_module, to_host
from unspool.common.errors import InputError, SetupError
from unspool.serving.backlog import Backlog
from unspool.serving.models.pinning import SegmentPinner

Request: TypeAlias = Any  # triton.InferenceRequest
Response: TypeAlias = Any  # triton.InferenceResponse
Answers: TypeAlias = Iterator[tuple[Request, Response]]
Outputs: TypeAlias = dict[str, Array]

# CuPy keeps freed blocks for reuse. Past this much, they go back to the driver for the other models to use.
MAX_IDLE_GPU_BYTES = 5 * 2**29
MAX_UNCOLLECTED_SAMPLES = 2**24
CONSUMED_CAPSULE = b"used_dltensor"


class BusyError(RuntimeError):
    """The server cannot take the request now; a client may try again."""


class Model:
    """Subclasses define `answer`, and `load` if they hold anything."""

    def initialize(self, arguments: dict[str, str]) -> None:
        self.config = json.loads(arguments["model_config"])
        self.folder = Path(arguments["model_repository"], arguments["model_version"])
        self.device: Device = "gpu" if arguments["model_instance_kind"] == "GPU" else "cpu"
        self.device_id = int(arguments["model_instance_device_id"])
        self.arrays = array_module(self.device)
        self.use_device()
        self.backlog = self.pinner = None
        if self.device == "gpu" and self.parameter("max_result_bytes"):  # Its results go to clients.
            self.pinner = SegmentPinner(self.arrays.cuda, self.device_id)
        if limit := self.parameter("max_queue"):
            self.backlog = Backlog(int(limit), self.config["name"], (self.parameter("later_steps") or "").split())
        self.load()
        self.uncollected, self.frozen = 0, False

    def use_device(self) -> None:
        if self.device == "gpu":
            self.arrays.cuda.Device(self.device_id).use()

    def load(self) -> None:
        pass

    def answer(self, request: Request) -> Outputs:
        raise NotImplementedError

    def answer_all(self, requests: list[Request]) -> Answers:
        for request in requests:
            yield request, self.respond(request, self.answer, request)

    def execute(self, requests: list[Request]) -> list[Response] | None:
        if self.device == "gpu":
            self.prepare_gpu()
        try:
            return self.deliver(requests)
        finally:
            # Parsers leave reference cycles that keep whole inputs alive, and Python cannot see how large those are.
            self.uncollected += sum(map(host_samples, requests))
            if self.uncollected > MAX_UNCOLLECTED_SAMPLES:
                self.collect()

    def collect(self) -> None:
        gc.collect()
        if not self.frozen:
            gc.freeze()  # Later collections need not walk the libraries, which the first requests have now loaded.
        self.uncollected, self.frozen = 0, True

    def deliver(self, requests: list[Request]) -> list[Response] | None:
        if len(requests) == 1:
            return [response for _, response in self.admit(requests)]
        # Returned together, GPU outputs are copied together: if one caller's shared memory is too small, Triton copies
        # none, and sends the others whatever their buffers held before.
        for request, response in self.admit(requests):
            with contextlib.suppress(triton.TritonModelException):  # Triton has told that caller why.
                request.get_response_sender().send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            del response  # before the next one is made
        return None

    def admit(self, requests: list[Request]) -> Answers:
        excess = self.backlog.excess(len(requests)) if self.backlog else 0
        for request in requests[:excess]:
            yield request, error_response(BusyError("Too many requests are waiting. Try later, or raise --max-queue."))
        if admitted := requests[excess:]:
            yield from self.answer_all(admitted)

    def prepare_gpu(self) -> None:
        try:
            self.synchronize()
        except RuntimeError as error:
            # A fault in a kernel ruins the process's CUDA context for good. `unspool serve` starts a new one.
            triton.Logger.log_error(f"The GPU can no longer be used: {error}")
            os._exit(1)
        pool = self.arrays.get_default_memory_pool()
        if pool.free_bytes() > MAX_IDLE_GPU_BYTES:
            pool.free_all_blocks()

    def parameter(self, key: str) -> str | None:
        return self.config.get("parameters", {}).get(key, {}).get("string_value")

    def respond(self, request: Request, work: Callable[..., Outputs], *arguments: Any) -> Response:
        """Run `work`, so that whatever it raises fails this request alone."""
        try:
            wanted = request.requested_output_names()
            outputs = {name: array for name, array in work(*arguments).items() if name in wanted}
            tensors = [self.to_tensor(name, array) for name, array in outputs.items()]
            if self.pinner:
                self.pinner.expect(host_samples(request) + sum(array.nbytes for array in outputs.values()))
            self.synchronize()
            return triton.InferenceResponse(tensors)
        except Exception as error:
            return error_response(error)

    def synchronize(self) -> None:
        """Other processes read our outputs and reuse our inputs' memory, and they cannot see our streams."""
        if self.device == "gpu":
            self.arrays.cuda.Device().synchronize()

    def to_tensor(self, name: str, array: Array) -> Any:
        # DLPack, because the wheel's stub was built for NumPy 1 and misreads NumPy 2 arrays.
        if isinstance(array, np.ndarray):
            array = np.require(array, requirements=["C", "W"])
        else:
            array = self.arrays.ascontiguousarray(array)
        capsule = array.__dlpack__()
        tensor = triton.Tensor.from_dlpack(name, capsule)
        # Triton marks the capsule as consumed under a name of its own, on which NumPy's destructor crashes.
        ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), CONSUMED_CAPSULE)
        return tensor

    def on_device(self, tensor: Any) -> Array:
        """A tensor as an array on this instance's device. Triton may have put it on the host or on another GPU."""
        if tensor.is_cpu():
            return self.arrays.asarray(np.from_dlpack(tensor))
        array = self.arrays.from_dlpack(tensor.to_dlpack())
        return array if array.device.id == self.device_id else array.copy()

    def device_input(self, request: Request, name: str) -> Array:
        return self.on_device(triton.get_input_tensor_by_name(request, name))


def host_samples(request: Request) -> int:
    return sum(math.prod(tensor.shape()) for tensor in request.inputs() if tensor.is_cpu())


def optional_input(request: Request, name: str) -> np.ndarray | None:
    return None if triton.get_input_tensor_by_name(request, name) is None else host_input(request, name)


def host_input(request: Request, name: str) -> np.ndarray:
    tensor = triton.get_input_tensor_by_name(request, name)
    if not tensor.is_cpu():
        return to_host(array_module("gpu").from_dlpack(tensor.to_dlpack()))
    return np.from_dlpack(tensor)


def error_response(error: Exception) -> Response:
    codes = triton.TritonError
    if isinstance(error, InputError):
        message, code = str(error), codes.INVALID_ARG
    elif isinstance(error, BusyError):
        message, code = str(error), codes.UNAVAILABLE
    elif isinstance(error, SetupError):
        message, code = str(error), codes.INTERNAL
    elif isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        remedy = "Send fewer or smaller files at a time, or serve fewer models (--models) or with a smaller --gpu-pool."
        message, code = f"The server ran out of memory ({error}). {remedy}", codes.INTERNAL
    else:
        triton.Logger.log_error("".join(traceback.format_exception(error)))
        message, code = f"{type(error).__name__}: {error}. The server's log has the details.", codes.INTERNAL
    # A message may quote bytes from a damaged file, and Triton can only carry UTF-8.
    return triton.InferenceResponse(error=triton.TritonError(message.encode(errors="replace").decode(), code))
