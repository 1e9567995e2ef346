"""`backend: "dali"`: runs the serialized pipeline `model.dali`."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from nvidia.dali import Pipeline, backend, types
from nvidia.dali.tensors import TensorListGPU

from unspool.common.devices import Array, to_host
from unspool.common.errors import InputError, SetupError
from unspool.common.heap import reuse_heap
from unspool.serving.backends.dali_inputs import external_sources
from unspool.serving.backends.graph import model_file, refuse_optional_inputs
from unspool.serving.handlers.handler import Answers, Handler, Outputs, attempt
from unspool.serving.handlers.request import Request
from unspool.serving.model_paths import check_model_path
from unspool.serving.models.base import Model
from unspool.serving.models.tensors import writable_view

LARGE_OUTPUT_BYTES = 2**25


class TritonPythonModel(Model):
    takes_files = False

    def load(self) -> Handler:
        if self.device == "gpu":  # The stub copies each input to the heap.
            reuse_heap()
        path = model_file(self.folder, self.config, "model.dali")
        check_model_path(path)
        refuse_optional_inputs(self.config)
        serialized = path.read_bytes()
        sources, listed = external_sources(serialized), [tensor["name"] for tensor in self.config["input"]]
        if sources.keys() != set(listed):
            raise SetupError(f"The config's inputs are {listed}, but the pipeline's are {list(sources)}.")
        for tensor in self.config["input"]:
            self.check_tensor(tensor, *sources[tensor["name"]])
        runner = PipelineRunner(self, serialized)
        dtypes, ranks = runner.pipeline.output_dtype(), runner.pipeline.output_ndim()
        if len(dtypes) != len(runner.outputs):
            raise SetupError(f"The config has {len(runner.outputs)} outputs, but the pipeline has {len(dtypes)}.")
        for tensor, dtype, rank in zip(self.config["output"], dtypes, ranks, strict=True):
            self.check_tensor(tensor, dtype, rank)
        return runner

    def check_tensor(self, tensor: dict[str, Any], dtype: Any, rank: int | None) -> None:
        name, listed = tensor["name"], tensor["data_type"]
        dims = tensor["reshape"].get("shape", []) if "reshape" in tensor else tensor["dims"]
        sample_rank = len(dims) - (self.config["max_batch_size"] == 0)
        if sample_rank < 1 or rank not in (None, sample_rank):
            raise SetupError(f"{name!r} has {sample_rank} axes after the batch in the config, {rank} in the pipeline.")
        if listed in ("TYPE_STRING", "TYPE_BF16"):
            raise SetupError(f"{name!r} is {listed}, which DALI cannot carry. Send files as TYPE_UINT8.")
        if dtype is not None and types.to_numpy_type(dtype) != triton.triton_string_to_numpy(listed):
            raise SetupError(f"{name!r} is {listed} in the config, but {dtype} in the pipeline.")


class PipelineRunner(Handler):
    def __init__(self, model: Model, serialized: bytes) -> None:
        self.model, self.serialized = model, serialized
        self.inputs = [tensor["name"] for tensor in model.config["input"]]
        self.outputs = [tensor["name"] for tensor in model.config["output"]]
        self.start()

    def start(self) -> None:
        model, threads = self.model, self.model.parameter("num_threads")
        self.pipeline: Any = Pipeline.deserialize(
            self.serialized,
            batch_size=model.config["max_batch_size"] or None,
            num_threads=int(threads) if threads else None,
            device_id=model.device_id if model.device == "gpu" else None,
            # The native backend always uses the legacy executor, with one batch in flight.
            exec_async=True,
            exec_pipelined=True,
            exec_dynamic=False,
            prefetch_queue_depth=1,
        )
        if model.device == "cpu" and self.pipeline.device_id is not None:
            raise SetupError("A KIND_CPU instance needs a pipeline serialized with device_id=None.")
        self.holds_outputs, self.has_grown = False, False

    def rest(self) -> None:
        """The executor keeps every operator's largest output, so only dropping the pipeline gives that memory back."""
        if self.pipeline and (self.has_grown or not self.holds_outputs):
            self.pipeline = None
            if self.model.device == "gpu":
                backend.ReleaseUnusedMemory()  # type: ignore[attr-defined]

    def answer_all(self, requests: Sequence[Request]) -> Answers:
        """As in the native backend, the requests are one batch, and one bad sample fails them all."""
        if not requests:
            return
        try:
            for request in requests:
                if set(request.wanted) != set(self.outputs):
                    raise InputError(f"A DALI model gives all of its outputs or none: ask for {self.outputs}.")
            batches = {name: [to_host(request.options[name]) for request in requests] for name in self.inputs}
            results = self.run(batches)
        except Exception as error:
            yield from [(request, error) for request in requests]
            return
        ends = itertools.accumulate((len(batch) for batch in batches[self.inputs[0]]), initial=0)
        for request, span in zip(requests, itertools.pairwise(ends), strict=True):
            yield request, attempt(self.gather, results, range(*span))

    def run(self, batches: dict[str, list[np.ndarray]]) -> list[Any]:
        if self.pipeline is None:
            self.start()
        try:
            # Triton copies the outputs after `execute` returns, so they are held until the next one.
            if self.holds_outputs:
                self.pipeline.release_outputs()
            for name, batch in batches.items():
                self.pipeline.feed_input(name, [writable_view(row) for rows in batch for row in rows])
            self.pipeline.schedule_run()
            self.holds_outputs = True
            return self.pipeline.share_outputs()
        except Exception as error:
            self.start()  # A pipeline that has failed once stays failed.
            if re.search("Failed to decode|nvImageCodec failure", str(error)) and "memory" not in str(error).lower():
                raise InputError(
                    "input 0 cannot be decoded: its pixel data is damaged. Check the file against its original."
                    if self.model.config["max_batch_size"] == 1
                    else f"A file of this batch cannot be decoded: {error}"
                ) from error
            raise

    def gather(self, results: list[Any], samples: range) -> Outputs:
        outputs = {}
        for name, result in zip(self.outputs, results, strict=True):
            view = self.model.xp.asarray if isinstance(result, TensorListGPU) else np.asarray
            arrays: list[Array] = [view(result[index]) for index in samples]
            if len({array.shape for array in arrays}) > 1:
                # The native backend would answer with misaligned values.
                raise InputError(f"The samples of {name!r} differ in shape. Pad them, or send one in each request.")
            outputs[name] = arrays[0][None] if len(arrays) == 1 else np.stack(arrays)
        self.has_grown |= sum(array.nbytes for array in outputs.values()) > LARGE_OUTPUT_BYTES
        return outputs
