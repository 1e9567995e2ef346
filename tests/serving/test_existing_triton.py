"""Unspool's models among other people's, on one server that polls its repositories."""

import shutil

import numpy as np
import onnx
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from benchmarks.inputs import picture, tiff
from benchmarks.serving.calls import infer, rows, send_together
from benchmarks.serving.memory import processes
from tests.serving.files import counter, statistics, wait_until
from unspool.serving.background import running_server
from unspool_client import Client, InputError, ServerError

DOUBLING_MODEL = """
import numpy as np
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            values = request.inputs()[0].as_numpy()
            values *= FACTOR
            tensors = [triton.Tensor("y", values[::-1]), triton.Tensor("large", values > 4)]
            assert isinstance(tensors[0], triton.Tensor) and np.array_equal(tensors[0].as_numpy(), values[::-1])
            responses.append(triton.InferenceResponse(tensors))
        return responses
"""
DOUBLING_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_INT32 dims: [-1] }
output [{ name: "y" data_type: TYPE_INT32 dims: [-1] }, { name: "large" data_type: TYPE_BOOL dims: [-1] }]
instance_group { kind: KIND_CPU }
"""
# Each row's sum, and for each row how many rows were run with it.
SUMS = """
<ir_version: 8, opset_import: ["" : 17]>
sums (float[N, 2, 3] x) => (float[N] sums, int64[N, 1] batch) <int64[2] axes = {1, 2}, int64[1] one = {1}> {
    sums = ReduceSum<keepdims = 0>(x, axes)
    count = Shape<end = 1>(x)
    shape = Concat<axis = 0>(count, one)
    batch = Expand(count, shape)
}
"""
RESHAPING_CONFIG = """
platform: "onnxruntime_onnx"
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [6] reshape { shape: [2, 3] } }
output [{ name: "sums" data_type: TYPE_FP32 dims: [1] reshape {} }, { name: "batch" data_type: TYPE_INT64 dims: [1] }]
dynamic_batching { preferred_batch_size: 8 max_queue_delay_microseconds: 30000000 }
"""


def write_model(folder, config, file, contents):
    (folder / "1").mkdir(parents=True)
    (folder / "1" / file).write_bytes(contents)
    if config:
        (folder / "config.pbtxt").write_text(config)


@pytest.fixture(scope="module")
def repository(tmp_path_factory, device):
    """One for each device, because a test edits it."""
    folder, sums = tmp_path_factory.mktemp("their models"), onnx.parser.parse_model(SUMS).SerializeToString()
    write_model(folder / "my.inspect", DOUBLING_CONFIG, "model.py", DOUBLING_MODEL.replace("FACTOR", "2").encode())
    write_model(folder / "bare", None, "model.onnx", sums)
    write_model(folder / "reshaping", RESHAPING_CONFIG, "model.onnx", sums)
    (folder / ".git" / "objects").mkdir(parents=True)
    return folder


@pytest.fixture(scope="module")
def server(repository, device):
    arguments = (f"--device={device}", "--models=inspect", "--prefix=my.", f"--extra-models={repository}")
    polling = ("--model-control-mode=poll", "--repository-poll-secs=1")
    with running_server(*arguments, "--gpu-pool=64MB", "--drain-seconds=0", "--", *polling) as running:
        yield running


def doubled(triton):
    return infer(triton, "my.inspect", {"x": np.int32([1, 2, 3, 4])})


def test_a_user_s_python_model_gets_and_gives_the_right_values(triton):
    answer = doubled(triton)
    assert answer["y"].tolist() == [8, 6, 4, 2]
    assert answer["large"].tolist() == [False, False, True, True]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_client_finds_a_model_that_stepped_aside(server, protocol):
    with Client(getattr(server, protocol), prefix="my.") as client:
        assert client.status().models == ("inspect",)
        assert client.inspect([tiff(picture())])[0].shape == (70, 100, 3)
    with Client(getattr(server, protocol)) as client, pytest.raises(ServerError, match="--prefix") as raised:
        client.inspect([tiff(picture())])
    assert raised.value.code == "no_such_model"


def test_an_onnx_model_needs_no_config(triton):
    values = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    assert infer(triton, "bare", {"x": values})["sums"].tolist() == [[15], [51]]


def test_requests_that_wait_together_are_reshaped_and_run_as_one_batch(triton):
    inputs = [np.full((count, 6), count, np.float32) for count in (1, 4, 3)]
    answers = send_together(triton, "reshaping", [{"x": values} for values in inputs])
    for position, values in enumerate(inputs):
        assert answers[position].as_numpy("sums").tolist() == [[6 * len(values)]] * len(values)
        assert answers[position].as_numpy("batch").tolist() == [[8]] * len(values)
    assert statistics(triton, "reshaping").execution_count == 1


def test_a_failure_is_counted_and_logged_once_under_its_request_id(server, triton):
    labels = {"model": "unspool_my.inspect", "cause": "bad_input"}
    before = counter(server, "unspool_failed_requests_total", **labels)
    encoded = tritonclient.grpc.InferInput("encoded", (1, 4), "UINT8").set_data_from_numpy(rows(b"text")["encoded"])
    with pytest.raises(InferenceServerException, match=r"input 0 is not .* \[unspool:bad_input\]$"):
        triton.infer("unspool_my.inspect", [encoded], request_id="order-1234")
    assert counter(server, "unspool_failed_requests_total", **labels) == before + 1
    wait_until(lambda: "order-1234" in server.log.read_text())
    assert server.log.read_text().count("order-1234") == 1
    with Client(server.grpc, prefix="my.") as client, pytest.raises(InputError, match=r"\.$") as raised:
        client.inspect([b"text"])
    assert raised.value.code == "bad_input"


def test_a_changed_model_is_reloaded_and_a_new_one_appears_without_a_restart(server, triton, repository):
    tritonserver = processes(server)[1]
    (repository / "my.inspect/1/model.py").write_text(DOUBLING_MODEL.replace("FACTOR", "10"))
    wait_until(lambda: doubled(triton)["y"].tolist() == [40, 30, 20, 10])
    shutil.copytree(repository / "bare", repository / "another")
    wait_until(lambda: triton.is_model_ready("another"))
    assert tritonserver.is_running()
    assert "Restarting" not in server.log.read_text()


def test_a_model_that_dies_still_restarts_a_triton_that_polls(server):
    next(process for process in processes(server) if "reshaping_0" in " ".join(process.cmdline())).kill()
    wait_until(lambda: "Restarting Triton" in server.log.read_text())
