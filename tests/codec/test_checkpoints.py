"""A checkpoint's identity, and what version 1 checkpoints can still do."""

import json
import shutil

import numpy as np
import onnx
import pytest

from tests.codec import specification
from tests.codec.test_format import golden
from tests.pictures import largest_difference, photograph
from unspool import Codec, InputError
from unspool.codec import WeightsError, load_checkpoint
from unspool.codec.learned.checkpoint import FILES, FIRST_RELEASE, SHIPPED, WEIGHTS


@pytest.fixture
def shipped(tmp_path):
    return shutil.copytree(SHIPPED, tmp_path / "shipped")


@pytest.fixture
def released(tmp_path):
    """The first release's decoder. Its encoder is not shipped, and these tests do not run the one put in its place."""
    folder = shutil.copytree(WEIGHTS / FIRST_RELEASE, tmp_path / "released")
    for name in FILES:
        if not (folder / name).exists():
            shutil.copy(SHIPPED / name, folder)
    return folder


def edit(folder, change):
    model = onnx.load(folder / "synthesis.onnx")
    change(model.graph)
    onnx.save(model, folder / "synthesis.onnx")


def other_activation(graph):
    next(node for node in graph.node if node.op_type == "Sigmoid").op_type = "Tanh"


def other_constant(graph):
    name = next(node for node in graph.node if node.op_type == "Div").input[1]
    next(tensor for tensor in graph.initializer if tensor.name == name).CopyFrom(
        onnx.numpy_helper.from_array(np.array(3.9, np.float16), name)
    )


def swapped_weights(graph):
    first, second = (tensor for tensor in graph.initializer if list(tensor.dims) == [128, 128, 3, 3])
    first.name, second.name = second.name, first.name


def other_weight(graph):
    tensor = next(tensor for tensor in graph.initializer if "head.bias" in tensor.name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) + np.float16(0.1), tensor.name))


def renamed_nodes(graph):
    for number, node in enumerate(graph.node):
        node.name = f"another_{number}"


def test_the_identity_is_as_specified():
    assert specification.identity(SHIPPED).hex() == load_checkpoint().identity


@pytest.mark.parametrize("change", [other_activation, other_constant, other_weight])
def test_an_edited_graph_is_another_checkpoint(shipped, change):
    edit(shipped, change)
    with pytest.raises(WeightsError):
        Codec(device="cpu").decode(Codec(shipped, "cpu").encode(photograph(16, 16)))


def test_an_edited_halo_is_another_checkpoint(shipped):
    settings = json.loads((shipped / "codec.json").read_text())
    (shipped / "codec.json").write_text(json.dumps(settings | {"halo": 1}))
    assert load_checkpoint(shipped).identity != load_checkpoint().identity


@pytest.mark.parametrize(
    "changes", [[other_activation], [other_constant], [swapped_weights], [other_weight, other_activation]]
)
def test_an_edited_graph_of_version_one_is_refused(released, changes):
    for change in changes:
        edit(released, change)
    with pytest.raises(InputError, match=r"synthesis\.onnx was edited"):
        load_checkpoint(released)


def test_version_one_may_write_its_graph_differently(released):
    edit(released, renamed_nodes)
    data, picture, tolerance = golden("gray")
    assert load_checkpoint(released).identity == FIRST_RELEASE
    assert largest_difference(Codec(released, "cpu").decode(data), picture) <= tolerance


def test_version_one_may_have_weights_of_its_own(released):
    edit(released, other_weight)
    assert load_checkpoint(released).identity != FIRST_RELEASE


def test_version_one_has_one_tuning(released):
    with pytest.raises(InputError, match='not trained for tune="vision"'):
        Codec(released, "cpu").encode(photograph(16, 16), tune="vision")
