"""`backend: "onnxruntime"`: runs `model.onnx` on the CPU."""

from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import triton_python_backend_utils as triton
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from unspool.common.cores import core_count
from unspool.common.errors import InputError
from unspool.common.runtimes import cpu_session
from unspool.serving.backends.graph import check_signature, complete_config, model_file
from unspool.serving.handlers.graph import GraphRunner
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.models.base import Model
from unspool.serving.onnx_graphs import graph_tensors


class TritonPythonModel(Model):
    takes_files, uses_gpu = False, False

    @staticmethod
    def auto_complete_config(given: Any) -> Any:
        path = model_file(Path(triton.get_model_dir()), given.as_dict(), "model.onnx")
        complete_config(given.as_dict(), *graph_tensors(onnx.load(path, load_external_data=False)))
        return given

    def load(self) -> Handler:
        if any(group["kind"] == "KIND_GPU" for group in self.config["instance_group"]):
            triton.Logger.log_warn(f"{self.config['name']} runs on the CPU. `unspool add-model` would use TensorRT.")
        path = model_file(self.folder, self.config, "model.onnx")
        graph = onnx.load(path, load_external_data=False)
        check_signature(self.config, *graph_tensors(graph))
        self.session = open_session(path, graph)
        self.outputs = [tensor["name"] for tensor in self.config["output"]]
        return GraphRunner(self.run, "cpu", self.config["max_batch_size"] > 0)

    def run(self, inputs: Outputs) -> Outputs:
        try:
            return dict(zip(self.outputs, self.session.run(self.outputs, inputs), strict=True))
        except InvalidArgument as error:
            raise InputError(str(error)) from error


def open_session(path: Path, graph: onnx.ModelProto) -> Any:
    weights = graph.graph.initializer
    is_whole = all(tensor.data_location != onnx.TensorProto.EXTERNAL for tensor in weights)
    if is_whole and any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in weights):
        return cpu_session(path)  # which computes in FP32
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
