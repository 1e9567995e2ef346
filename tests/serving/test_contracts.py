"""What Triton's official container and its native backends require of a repository, checked on every config."""

import re

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from unspool.codec import load_checkpoint
from unspool.serving.launcher.configs import PUBLIC_MODELS, read_config, source_repository
from unspool.serving.launcher.engine_files import synthesis_profile, trtexec_arguments

MODELS = sorted(folder.name for folder in source_repository().iterdir())
TENSORRT_TYPES = {f"TYPE_{name}" for name in ("FP32", "FP16", "BF16", "INT8", "UINT8", "INT32", "INT64", "BOOL")}
GPU, CPU = schema.ModelInstanceGroup.KIND_GPU, schema.ModelInstanceGroup.KIND_CPU

pytestmark = pytest.mark.parametrize("target", ["gpu", "cpu"])


def configs(target, backend=None):
    found = [read_config(name, target) for name in MODELS]
    found = [config for config in found if backend in (None, config.backend, config.platform)]
    assert found
    return found


def type_name(tensor):
    return schema.DataType.Name(tensor.data_type)


def full_shape(config, tensor):
    return [-1] * (config.max_batch_size > 0) + list(tensor.dims)


def test_layout(target):
    for name, config in zip(MODELS, configs(target), strict=True):
        folder = source_repository() / name
        assert config.name == name
        assert re.fullmatch(r"\w+", name)
        assert any((folder / "1").iterdir()), "Git and wheels drop an empty version folder"
        assert not list(folder.rglob("model.dali")) + list(folder.rglob("model.plan"))
        assert (config.backend == "python") == (folder / "1" / "model.py").exists()
        assert not config.runtime, "a runtime would hide the native backend"
        assert not config.model_transaction_policy.decoupled, "HTTP and unary gRPC cannot call a decoupled model"
        assert all(tensor.dims and type_name(tensor) != "TYPE_STRING" for tensor in [*config.input, *config.output])
        if config.platform != "ensemble":
            assert [group.count for group in config.instance_group] == [1]
        if target == "cpu":
            assert GPU not in [group.kind for group in config.instance_group]


def test_a_cpu_config_changes_only_where_the_model_runs(target):
    for config in configs(target):
        default = text_format.Parse(
            (source_repository() / config.name / "config.pbtxt").read_text(), schema.ModelConfig()
        )
        for each in (config, default):
            each.ClearField("backend")
            each.ClearField("instance_group")
        assert config == default


def test_public_models_take_files_alike(target):
    for config in (read_config(name, target) for name in PUBLIC_MODELS):
        encoded, length, *others = config.input
        assert (encoded.name, type_name(encoded), full_shape(config, encoded)) == ("encoded", "TYPE_UINT8", [-1, -1])
        assert (length.name, type_name(length), full_shape(config, length)) == ("length", "TYPE_INT64", [-1, 1])
        assert all(tensor.optional for tensor in (length, *others))


def test_every_queue_that_a_client_can_fill_is_bounded(target):
    first, *later = [step.model_name for step in read_config("reconstruct", target).ensemble_scheduling.step]
    for name in {*PUBLIC_MODELS, first} - {"reconstruct"}:
        assert int(read_config(name, target).parameters["max_queue"].string_value) > 0
    assert read_config(first, target).parameters["later_steps"].string_value.split() == later


def test_no_model_has_a_queue_policy_which_would_stall_triton_s_batcher(target):
    for config in configs(target):
        assert not config.dynamic_batching.HasField("default_queue_policy")
        assert not config.dynamic_batching.priority_levels


def test_dali_models(target):
    for config in configs(target, "dali"):
        assert config.instance_group[0].kind == {"gpu": GPU, "cpu": CPU}[target]
        # One bad file fails a batch, and samples of different shapes are misaligned without an error.
        assert config.max_batch_size == 1
        assert not any(tensor.optional for tensor in config.input)
        assert [(type_name(tensor), list(tensor.dims)) for tensor in config.input] == [("TYPE_UINT8", [-1])]
        assert "TYPE_BF16" not in map(type_name, config.output)
        assert set(config.parameters) <= {"num_threads", "split_along_outer_axis"}


def test_the_synthesis_config_matches_its_graph(target):
    (config,) = configs(target, {"gpu": "tensorrt", "cpu": "onnxruntime"}[target])
    assert config.instance_group[0].kind == {"gpu": GPU, "cpu": CPU}[target]
    assert config.max_batch_size == 0, "the graph's first axis is fixed, so it cannot be a batch"
    assert not any(tensor.optional for tensor in config.input)
    checkpoint = load_checkpoint()
    config.input[0].dims[-1] = checkpoint.latent_channels  # as a build does
    graph = onnx.load(checkpoint.synthesis_path).graph
    for listed, actual in ((config.input, graph.input), (config.output, graph.output)):
        assert [tensor.name for tensor in listed] == [value.name for value in actual]
        for tensor, value in zip(listed, actual, strict=True):
            assert type_name(tensor) in TENSORRT_TYPES
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            assert (type_name(tensor), dtype) == ("TYPE_FP16", np.float16)
            assert list(tensor.dims) == [axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim]


def test_trtexec_gets_only_options_that_tensorrt_10_and_11_share(target):
    profile = {"a": ((1, 2), (1, 3), (1, 4)), "b": ((5,), (6,), (7,))}
    shapes = ["--minShapes=a:1x2,b:5", "--optShapes=a:1x3,b:6", "--maxShapes=a:1x4,b:7"]
    assert trtexec_arguments(profile) == ["--stronglyTyped", "--skipInference", *shapes]
    assert trtexec_arguments({}) == ["--stronglyTyped", "--skipInference"]


def test_the_native_backend_reserves_room_for_only_one_sheet(target):
    checkpoint = load_checkpoint()
    (_, sheet, whole), (_, _, largest) = (synthesis_profile(checkpoint, native)["latents"] for native in (False, True))
    assert largest == sheet
    assert 4 * largest[1] <= whole[1]


def test_ensembles(target):
    for ensemble in configs(target, "ensemble"):
        assert not ensemble.instance_group
        made = {tensor.name: (ensemble, tensor) for tensor in ensemble.input}
        optional = {tensor.name for tensor in ensemble.input if tensor.optional}
        used = {tensor.name for tensor in ensemble.output}
        for step in ensemble.ensemble_scheduling.step:
            member = read_config(step.model_name, target)
            assert member.max_batch_size == 0 or member.max_batch_size >= ensemble.max_batch_size
            assert set(step.input_map) == {tensor.name for tensor in member.input}
            assert set(step.input_map.values()) - optional, "a step needs an input that is always there"
            for tensor in member.input:
                name = step.input_map[tensor.name]
                producer, source = made[name]
                assert source.data_type == tensor.data_type
                sizes = zip(full_shape(producer, source), full_shape(member, tensor), strict=True)
                assert all(-1 in pair or pair[0] == pair[1] for pair in sizes)
                assert tensor.optional or name not in optional
                used.add(name)
            if member.backend == "dali":
                assert set(step.output_map) == {tensor.name for tensor in member.output}
            made |= {step.output_map[out.name]: (member, out) for out in member.output if out.name in step.output_map}
        assert used == set(made), "a tensor that nothing uses fails the load"


def test_python_steps_after_a_gpu_step_keep_their_inputs_on_the_gpu(target):
    backends = [
        read_config(step.model_name, target) for step in read_config("reconstruct", target).ensemble_scheduling.step
    ]
    decoder = {"gpu": "tensorrt", "cpu": "onnxruntime"}[target]
    assert [config.backend for config in backends] == ["python", "dali", "python", decoder, "python"]
    for config in backends[2::2]:
        assert config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value == "no"
