"""What every Python model shares: its device, turning Triton's calls into requests, and sending the answers."""

import contextlib
import gc
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import triton_python_backend_utils as triton

from unspool.common.devices import Array, Device, array_module, to_host
from unspool.common.errors import InputError
from unspool.common.heap import trim_heap
from unspool.serving.backlog import Backlog
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request, unpack_files
from unspool.serving.models.failures import BusyError, callee_error, report
from unspool.serving.models.metrics import Metrics
from unspool.serving.models.pinned_pool import takes_gpu_outputs
from unspool.serving.models.pinning import SegmentPinner
from unspool.serving.models.resting import RestTimer
from unspool.serving.models.tensors import to_array, to_tensor, unchanged_input

Call: TypeAlias = Any  # triton.InferenceRequest
Response: TypeAlias = Any  # triton.InferenceResponse

# CuPy keeps freed blocks for reuse. Past this much, they go back to the driver for the other models to use.
MAX_IDLE_GPU_BYTES = 5 * 2**29
MAX_UNCOLLECTED_SAMPLES, SMALL_SAMPLES = 2**24, 2**16
STACK_LIMIT, PRINTF_LIMIT, MALLOC_LIMIT = 0, 1, 2  # CUDA's cudaLimit


class Model:
    """Subclasses define `load`."""

    takes_files = True  # as `encoded` and `length`
    uses_gpu = True  # if its instance is given one
    feeds_ensemble = False  # Only an ensemble calls it, and that always has room for the outputs.
    waits_for_request = False  # before it takes a CUDA context, which many servers then never need

    def load(self) -> Handler:
        raise NotImplementedError

    def initialize(self, arguments: dict[str, str]) -> None:
        self.config = json.loads(arguments["model_config"])
        self.folder = Path(arguments["model_repository"], arguments["model_version"])
        self.device: Device = "gpu" if self.uses_gpu and arguments["model_instance_kind"] == "GPU" else "cpu"
        self.device_id = int(arguments["model_instance_device_id"])
        self.xp = array_module(self.device)
        self.metrics, self.request_id = Metrics(self.config["name"]), ""
        self.backlog = self.pinner = self.result_limit = None
        if limit := self.parameter("max_result_bytes"):  # Its results go to clients.
            self.result_limit = int(limit)
            if self.device == "gpu":
                self.pinner = SegmentPinner(self.xp.cuda, self.device_id)
        if limit := self.parameter("max_queue"):
            self.backlog = Backlog(int(limit), self.config["name"], (self.parameter("later_steps") or "").split())
        self.uncollected, self.frozen, self.started = 0, False, False
        if not (self.waits_for_request and self.device == "gpu"):
            self.start()
        self.rest_timer = RestTimer(self.rest)

    def start(self) -> None:
        self.use_device()
        if self.device == "gpu":
            trim_context(self.xp.cuda.runtime)
        self.handler = self.load()
        self.started = True

    def finalize(self) -> None:
        self.rest_timer.stop()

    def rest(self) -> None:
        if not self.started:
            return
        try:
            self.use_device()
            self.handler.rest()
            trim_heap()
            if self.device == "gpu":
                self.xp.get_default_memory_pool().free_all_blocks()
                trim_context(self.xp.cuda.runtime)
        except Exception as error:
            triton.Logger.log_error(f"{self.config['name']} could not give its memory back: {error}")

    def parameter(self, key: str) -> str | None:
        return self.config.get("parameters", {}).get(key, {}).get("string_value")

    def use_device(self) -> None:
        if self.device == "gpu":
            self.xp.cuda.Device(self.device_id).use()

    def execute(self, calls: list[Call]) -> list[Response] | None:
        try:
            with self.rest_timer.working():
                if not self.started:
                    try:
                        self.start()
                    except Exception as error:  # The GPU may be full now, and not at the next request.
                        return [self.fail(call, error) for call in calls]
                if self.device == "gpu":
                    self.prepare_gpu()
                return self.deliver(calls)
        finally:
            self.metrics.publish()
            # Parsers leave reference cycles that keep whole inputs alive, and Python cannot see how large those are.
            self.uncollected += sum(map(host_samples, calls))
            if self.uncollected > MAX_UNCOLLECTED_SAMPLES:
                self.collect()

    def prepare_gpu(self) -> None:
        try:
            self.synchronize()
        except RuntimeError as error:
            # A fault in a kernel ruins the process's CUDA context for good. `unspool serve` starts a new one.
            triton.Logger.log_error(f"The GPU can no longer be used: {error}")
            os._exit(1)
        pool = self.xp.get_default_memory_pool()
        if pool.free_bytes() > MAX_IDLE_GPU_BYTES:
            pool.free_all_blocks()

    def collect(self) -> None:
        gc.collect()
        if not self.frozen:
            gc.freeze()  # Later collections need not walk the libraries, which the first requests have now loaded.
        self.uncollected, self.frozen = 0, True

    def deliver(self, calls: list[Call]) -> list[Response] | None:
        if len(calls) == 1:
            return [response for _, response in self.responses(calls)]
        # Returned together, GPU outputs are copied together: if one caller's shared memory is too small, Triton copies
        # none, and sends the others whatever their buffers held before.
        # Each sending is a round trip to Triton, so if all are small and on the host, they are returned all the same.
        held, together = {}, True
        for call, response in self.responses(calls):
            held[call] = response
            together = together and (self.feeds_ensemble or is_small_on_host(response))
            del response  # so that a sent one is freed before the next is made
            while held and not together:
                send(*held.popitem())
        return [held[call] for call in calls] if together else None

    def responses(self, calls: list[Call]) -> Iterator[tuple[Call, Response]]:
        excess = self.backlog.excess(len(calls)) if self.backlog else 0
        self.request_id = ",".join(filter(None, (call.request_id() for call in calls[excess:])))
        admitted = {}
        for position, call in enumerate(calls):
            try:
                if position < excess:
                    raise BusyError("Too many requests are waiting. Try later, or raise --max-queue.")
                admitted[self.read_request(call)] = call
            except Exception as error:
                yield call, self.fail(call, error)
        for request, answer in self.handler.answer_all(list(admitted)):
            yield admitted[request], self.respond(admitted[request], request, answer)
            del answer  # before the next one is made

    def read_request(self, call: Call) -> Request:
        inputs = {tensor.name(): to_array(tensor, self.device_id) for tensor in call.inputs()}
        if not self.takes_files:
            return Request([], call.requested_output_names(), inputs)
        files = unpack_files(inputs.pop("encoded"), inputs.pop("length", None))
        room = json.loads(call.parameters() or "{}").get("max_result_bytes")
        if room is not None and type(room) is not int:
            raise InputError(f"The request parameter max_result_bytes is {room!r}; give a whole number.")
        return Request(files, call.requested_output_names(), inputs, self.result_limit, room)

    def respond(self, call: Call, request: Request, answer: Outputs | Exception) -> Response:
        if isinstance(answer, Exception):
            return self.fail(call, answer)
        try:
            outputs = {name: array for name, array in answer.items() if name in request.wanted}
            if self.device == "gpu" and not takes_gpu_outputs():
                outputs = {name: to_host(array) for name, array in outputs.items()}
            tensors = [unchanged_input(call, name, array) or to_tensor(name, array) for name, array in outputs.items()]
            if self.pinner:
                self.pinner.expect(host_samples(call) + sum(array.nbytes for array in outputs.values()))
            self.synchronize()
            if request.decoded_pixels is not None:
                self.metrics.counts.update(bytes=sum(map(len, request.files)), pixels=request.decoded_pixels)
            return triton.InferenceResponse(tensors)
        except Exception as error:
            return self.fail(call, error)

    def fail(self, call: Call, error: Exception) -> Response:
        code, response = report(error, self.config["name"], call.request_id())
        self.metrics.counts[code] += 1
        return response

    def synchronize(self) -> None:
        """Other processes read our outputs and reuse our inputs' memory, and they cannot see our streams."""
        if self.device == "gpu":
            self.xp.cuda.Device().synchronize()

    def call_model(self, inputs: Outputs, outputs: list[str]) -> list[Array]:
        """Run the model that the parameter `calls` names, and return its outputs on this one's device."""
        name, tensors = str(self.parameter("calls")), [to_tensor(*each) for each in inputs.items()]
        self.synchronize()
        memory = triton.TRITONSERVER_MEMORY_GPU if self.device == "gpu" else triton.TRITONSERVER_MEMORY_CPU
        response = triton.InferenceRequest(
            model_name=name,
            request_id=self.request_id,
            inputs=tensors,
            requested_output_names=outputs,
            preferred_memory=triton.PreferredMemory(memory, self.device_id if self.device == "gpu" else 0),
        ).exec()
        if response.has_error():
            raise callee_error(name, response.error().message())
        # The response's memory returns to Triton's pool when it is dropped, even if kernels are still reading it.
        found = {tensor.name(): tensor for tensor in response.output_tensors()}
        arrays = [self.xp.array(to_array(found[output], self.device_id)) for output in outputs]
        self.synchronize()
        return arrays


def host_samples(call: Call) -> int:
    return sum(math.prod(tensor.shape()) for tensor in call.inputs() if tensor.is_cpu())


def send(call: Call, response: Response) -> None:
    with contextlib.suppress(triton.TritonModelException):  # Triton has told that caller why.
        call.get_response_sender().send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def is_small_on_host(response: Response) -> bool:
    return all(tensor.is_cpu() and math.prod(tensor.shape()) <= SMALL_SAMPLES for tensor in response.output_tensors())


def trim_context(runtime: Any) -> None:
    """Half of a new CUDA context is room for stacks, printf and malloc. The driver grows stacks as kernels need."""
    for limit in (STACK_LIMIT, PRINTF_LIMIT, MALLOC_LIMIT):
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.deviceSetLimit(limit, 0)
