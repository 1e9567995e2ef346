"""What `unspool add-model` makes of a graph, without a server."""

import itertools

import numpy as np
import onnx
import pytest

from benchmarks.inputs import picture, tiff
from tests.serving.files import request
from tests.serving.networks import add_model, written
from unspool import InputError
from unspool.serving.handlers.images import ImagesForNetwork
from unspool.serving.handlers.network_input import NetworkInput
from unspool.serving.handlers.tiles import TiledNetwork, spans
from unspool.serving.launcher.configs import read_folder_config
from unspool.serving.launcher.repository import BuildOptions, build_repository
from unspool.serving.launcher.served_models import SMALLEST_POOL, ServedModels

POOLED = "y = GlobalAveragePool(x)"


def graph(tmp_path, shape, body="y = Identity(x)", dtype="float"):
    return written(tmp_path / "net.onnx", f"({dtype}[{shape}] x) => ({dtype}[] y)", body)


def parameters(folder):
    return {key: value.string_value for key, value in read_folder_config(folder, "cpu").parameters.items()}


@pytest.mark.parametrize(
    ("shape", "flags", "expected"),
    [
        ("N, 3, 20, 30", "", {"size": "20 30", "crop": None, "bands": "rgb", "input_axes": "CHW"}),
        ("N, 20, 30, 1", "--size 40", {"size": "40", "crop": "20 30", "bands": "gray", "input_axes": "HWC"}),
        ("N, 5, H, W", "--size 8 9", {"size": "8 9", "bands": "all", "input_shape": "5 8 9"}),
        ("N, C, H, W", "--crop 8 --bands 3 0", {"size": None, "crop": "8 8", "bands": "3 0", "input_shape": "2 8 8"}),
        ("N, T, 3, 8, 8", "--frames 5 --mean -0.5", {"input_axes": "TCHW", "input_shape": "5 3 8 8", "mean": "-0.5"}),
        ("N, 3, 3, 8, 8", "--layout ncthw", {"input_axes": "CTHW"}),
    ],
)
def test_the_preprocessing_follows_the_graph_and_the_flags(tmp_path, shape, flags, expected):
    add_model(graph(tmp_path, shape), tmp_path / "models", *flags.split())
    found = parameters(tmp_path / "models/net_input")
    assert {key: found.get(key) for key in expected} == expected
    ensemble = read_folder_config(tmp_path / "models/net", "cpu")
    assert ensemble.platform == "ensemble"
    assert [(each.name, " ".join(map(str, each.dims))) for each in ensemble.output] == [("y", found["input_shape"])]


@pytest.mark.parametrize(
    ("shape", "body", "flags", "cause"),
    [
        ("N, 3, H, W", POOLED, "", "Give --size"),
        ("N, 3, 20, 20", POOLED, "--size 10 10", "smaller than the 20x20"),
        ("N, 3, 20, 20", POOLED, "--crop 10", "--crop gives 10x10"),
        ("N, 3, 20, 20", POOLED, "--size 20 20 20", "a height and a width"),
        ("N, 3, 20, 20", POOLED, "--mean 1 2", "each of the 3 bands"),
        ("N, 3, 20, 20", POOLED, "--std 0", "no value may be 0"),
        ("N, 3, 20, 20", POOLED, "--bands gray", "gives 1 bands"),
        ("N, 3, 20, 20", POOLED, "--frames 4", "not clips"),
        ("N, 3, 20, 20", POOLED, "--overlap 4", "no --tile"),
        ("N, 3, 20, 20", POOLED, "--name ../up", "only letters"),
        ("N, 3, 20, 20", "y = Flatten(x)", "--tile 20", "cannot be stitched"),
        ("N, 3, H, W", "y = Identity(x)", "--tile 20 --overlap 10", "under half"),
        ("N, 3, 20, 20", "y = ReduceMean<keepdims = 0>(x)", "", "first axis of every output"),
        ("8, 3, 20, 20", POOLED, "", "exactly 8"),
        ("N, 100", "y = Identity(x)", "", "4 axes"),
        ("N, 3, T, 8, 8", POOLED, "", "Give --frames"),
        ("N, 3, 3, 8, 8", POOLED, "", "--layout"),
    ],
)
def test_what_cannot_work_is_named_and_nothing_is_written(tmp_path, shape, body, flags, cause):
    with pytest.raises(InputError, match=cause):
        add_model(graph(tmp_path, shape, body), tmp_path / "models", *flags.split())
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("contents", [b"", b"PK\3\4 a PyTorch file", None])
def test_a_file_that_is_no_graph_is_named(tmp_path, contents):
    if contents is not None:
        (tmp_path / "net.pt").write_bytes(contents)
    with pytest.raises(InputError, match=r"net\.pt cannot be read as an ONNX graph"):
        add_model(tmp_path / "net.pt", tmp_path / "models")


def test_weights_beside_the_graph_are_taken_in(tmp_path):
    model = onnx.load(graph(tmp_path, "N, 3, 20, 20", "y = Add(x, weights)"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((3, 20, 20), np.float32), "weights"))
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="split.data")
    add_model(tmp_path / "split.onnx", tmp_path / "models")
    (weights,) = onnx.load(tmp_path / "models/split_network/1/model.onnx", load_external_data=False).graph.initializer
    assert onnx.numpy_helper.to_array(weights).sum() == 1200


def test_adding_again_replaces_only_that_model_and_only_if_unedited(tmp_path):
    net, models = graph(tmp_path, "N, 3, H, W"), tmp_path / "models"
    add_model(net, models, "--size=8")
    add_model(net, models, "--size=8", "--name=other")
    add_model(net, models, "--tile=16")
    assert {path.name for path in models.glob("[!.]*")} == {
        "net",
        "net_network",
        "other",
        "other_input",
        "other_network",
    }
    with pytest.raises(InputError, match="another --name"):
        add_model(net, models, "--size=8", "--name=other_input")
    (models / "net/config.pbtxt").write_text("# mine")
    with pytest.raises(InputError, match="--force"):
        add_model(net, models, "--tile=32")


@pytest.mark.parametrize(("shape", "batch"), [("N, 3, 32, 32", 256), ("1, 3, 32, 32", 1)])
def test_a_build_for_the_gpu_makes_the_engine_and_sizes_the_pool(tmp_path, shape, batch):
    pytest.importorskip("tensorrt_rtx", reason="only this edition builds without a GPU")
    add_model(graph(tmp_path, shape, POOLED), tmp_path / "mine")
    options = {"checkpoint": None, "instances": {}, "native": False, "max_queue": None, "max_result": None}
    options |= {"device": "gpu", "models": ("inspect",), "extra_repositories": (tmp_path / "mine",)}
    served = ServedModels(tmp_path, "gpu", [], [tmp_path / "mine"])
    build_repository(served.built, BuildOptions(**options))
    assert read_folder_config(served.built / "net_network", "gpu").backend == "tensorrt"
    assert (served.built / "net_network/1/model.plan").stat().st_size
    assert (served.built / "net_input/1/codec/codec.json").exists()
    assert served.pool_size() == SMALLEST_POOL + 2 * batch * 4 * (3 * 32 * 32 + 3)


def test_tiles_cover_every_pixel_once_and_keep_their_overlap():
    for length, (tile, overlap) in itertools.product(range(1, 40), [(8, 0), (8, 2), (9, 4)]):
        found = spans(length, tile, overlap)
        assert [pixel for span in found for pixel in range(*span[1:])] == list(range(length))
        assert all(span.keep_from - span.start == overlap for span in found[1:])
        assert all(span.start + tile - span.keep_to == overlap for span in found[:-1])
        assert found[-1].start + tile >= length


def test_tiles_with_channels_last_and_a_smaller_output_are_stitched_a_few_at_a_time(codec):
    batches = []

    def network(tiles):
        batches.append(tiles.shape)
        return {"half": tiles[:, ::2, ::2], "red": tiles[..., 0]}

    image = picture(37, 101, dtype=np.uint8)
    wanted = NetworkInput(name="x", dtype=np.dtype(np.uint8), shape=(16, 20, 3), axes="HWC", bands="rgb")
    found = TiledNetwork(codec, wanted, 2, 3, network).answer(request([tiff(image)], "half", "red"))
    np.testing.assert_array_equal(found["half"][0], image[::2, ::2], strict=True)
    np.testing.assert_array_equal(found["red"][0], image[..., 0], strict=True)
    assert max(batches) == (3, 16, 20, 3)


def test_a_file_with_other_bands_than_the_network_takes_fails_alone(codec):
    wanted = NetworkInput(name="x", dtype=np.dtype(np.float16), shape=(5, 4, 4), axes="CHW", size=(4, 4), bands="all")
    requests = [request([tiff(picture(8, 8, bands))], "tensor") for bands in (5, 4, 5, 5)]
    answers = dict(ImagesForNetwork(codec, wanted).answer_all(requests))
    assert "input 0 has 4 bands, but this model takes 5" in str(answers.pop(requests[1]))
    assert {(each["tensor"].shape, each["tensor"].dtype.name) for each in answers.values()} == {
        ((1, 5, 4, 4), "float16")
    }
    assert sum(each.decoded_pixels for each in answers) == 3 * 8 * 8
