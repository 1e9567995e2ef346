"""`backend: "dali"`: runs the serialized pipeline `model.dali`."""

import itertools
import re
from collections import defaultdict
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from nvidia.dali import Pipeline, types
from nvidia.dali.tensors import TensorListGPU

from unspool.common.devices import Array
from unspool.common.errors import InputError, SetupError
from unspool.serving.backends.graph import model_file, refuse_optional_inputs
from unspool.serving.launcher.repository import check_model_path
from unspool.serving.models.base import Answers, Model, Outputs, Request, error_response, host_input


class TritonPythonModel(Model):
    def load(self) -> None:
        path = model_file(self, "model.dali")
        check_model_path(path)
        refuse_optional_inputs(self.config)
        self.serialized = path.read_bytes()
        self.inputs = [tensor["name"] for tensor in self.config["input"]]
        self.outputs = [tensor["name"] for tensor in self.config["output"]]
        sources = external_sources(self.serialized)
        if sources.keys() != set(self.inputs):
            raise SetupError(f"The config's inputs are {self.inputs}, but the pipeline's are {list(sources)}.")
        for tensor in self.config["input"]:
            self.check_tensor(tensor, *sources[tensor["name"]])
        self.start()
        dtypes, ranks = self.pipeline.output_dtype(), self.pipeline.output_ndim()
        if len(dtypes) != len(self.outputs):
            raise SetupError(f"The config has {len(self.outputs)} outputs, but the pipeline has {len(dtypes)}.")
        for tensor, dtype, rank in zip(self.config["output"], dtypes, ranks, strict=True):
            self.check_tensor(tensor, dtype, rank)

    def check_tensor(self, tensor: dict[str, Any], dtype: Any, rank: int | None) -> None:
        name, listed = tensor["name"], tensor["data_type"]
        sample_rank = len(tensor["dims"]) - (self.config["max_batch_size"] == 0)
        if sample_rank < 1 or rank not in (None, sample_rank):
            raise SetupError(f"{name!r} has {sample_rank} axes after the batch in the config, {rank} in the pipeline.")
        if listed in ("TYPE_STRING", "TYPE_BF16"):
            raise SetupError(f"{name!r} is {listed}, which DALI cannot carry. Send files as TYPE_UINT8.")
        if dtype is not None and types.to_numpy_type(dtype) != triton.triton_string_to_numpy(listed):
            raise SetupError(f"{name!r} is {listed} in the config, but {dtype} in the pipeline.")

    def start(self) -> None:
        threads = self.parameter("num_threads")
        self.pipeline = Pipeline.deserialize(
            self.serialized,
            batch_size=self.config["max_batch_size"] or None,
            num_threads=int(threads) if threads else None,
            device_id=self.device_id if self.device == "gpu" else None,
            # The native backend always uses the legacy executor, with one batch in flight.
            exec_async=True,
            exec_pipelined=True,
            exec_dynamic=False,
            prefetch_queue_depth=1,
        )
        if self.device == "cpu" and self.pipeline.device_id is not None:
            raise SetupError("A KIND_CPU instance needs a pipeline serialized with device_id=None.")
        self.holds_outputs = False

    def answer_all(self, requests: list[Request]) -> Answers:
        """As in the native backend, the requests are one batch, and one bad sample fails them all."""
        try:
            for request in requests:
                if set(request.requested_output_names()) != set(self.outputs):
                    raise InputError(f"A DALI model gives all of its outputs or none: ask for {self.outputs}.")
            batches = {name: [host_input(request, name) for request in requests] for name in self.inputs}
            results = self.run(batches)
        except Exception as error:
            yield from [(request, error_response(error)) for request in requests]
            return
        ends = itertools.accumulate((len(batch) for batch in batches[self.inputs[0]]), initial=0)
        for request, span in zip(requests, itertools.pairwise(ends), strict=True):
            yield request, self.respond(request, self.gather, results, range(*span))

    def run(self, batches: dict[str, list[np.ndarray]]) -> list[Any]:
        try:
            # Triton copies the outputs after `execute` returns, so they are held until the next one.
            if self.holds_outputs:
                self.pipeline.release_outputs()
            for name, batch in batches.items():
                self.pipeline.feed_input(name, [np.require(row, requirements="W") for rows in batch for row in rows])
            self.pipeline.schedule_run()
            self.holds_outputs = True
            return self.pipeline.share_outputs()
        except Exception as error:
            self.start()  # A pipeline that has failed once stays failed.
            if re.search("Failed to decode|nvImageCodec failure", str(error)) and "memory" not in str(error).lower():
                raise InputError(
                    "input 0 cannot be decoded: its pixel data is damaged. Check the file against its original."
                    if self.config["max_batch_size"] == 1
                    else f"A file of this batch cannot be decoded: {error}"
                ) from error
            raise

    def gather(self, results: list[Any], samples: range) -> Outputs:
        outputs = {}
        for name, result in zip(self.outputs, results, strict=True):
            view = self.arrays.asarray if isinstance(result, TensorListGPU) else np.asarray
            arrays: list[Array] = [view(result[index]) for index in samples]
            if len({array.shape for array in arrays}) > 1:
                # The native backend would answer with misaligned values.
                raise InputError(f"The samples of {name!r} differ in shape. Pad them, or send one in each request.")
            outputs[name] = arrays[0][None] if len(arrays) == 1 else np.stack(arrays)
        return outputs


def fields(message: bytes) -> dict[int, list[Any]]:
    found = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        found[field.field_number].append(field.data)
    return found


def external_sources(serialized: bytes) -> dict[str, tuple[Any, int | None]]:
    """Each input's declared type and rank. DALI's Python API cannot list them, so this reads its dali.proto fields."""
    pipeline_operators, schema, arguments, instance_name, argument_name, integers = 5, 1, 4, 5, 1, 4
    sources = {}
    for operator in map(fields, fields(serialized)[pipeline_operators]):
        if operator[schema] in ([b"ExternalSource"], [b"_ExternalSource"]):
            values = {each[argument_name][0]: each[integers] for each in map(fields, operator[arguments])}
            dtype, rank = (next(iter(values.get(key, [])), None) for key in (b"dtype", b"ndim"))
            sources[operator[instance_name][0].decode()] = (None if dtype is None else types.DALIDataType(dtype), rank)
    return sources
