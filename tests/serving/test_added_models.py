"""Networks that `unspool add-model` put on a server, against the same networks in PyTorch."""

import contextlib
import io

import numpy as np
import onnx
import pytest
import skimage.data
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional

import unspool
from benchmarks.inputs import picture, pillow_file, tiff
from tests.manual import blocks
from tests.serving.files import counter, statistics
from tests.serving.networks import add_model, exported, written
from tests.video.clips import encode
from unspool.common.devices import to_host
from unspool.serving.background import running_server
from unspool_client import Client, InputError, ServerError, cli

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALIZED = ("--mean", *MEAN, "--std", *STD)
MANUAL = blocks("docs/your-model.md", "sh")[0].splitlines()
ESPRESSO = 967
ODD_NAME = 'a "mean"\\é'


@pytest.fixture(scope="module")
def networks():
    torch.manual_seed(0)
    classifier = torchvision.models.resnet18()
    classifier.is_pretrained = False
    with contextlib.suppress(ImportError, OSError):  # Offline, it keeps random weights.
        import huggingface_hub
        import safetensors.torch

        weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        classifier.load_state_dict(safetensors.torch.load_file(weights))
        classifier.is_pretrained = True
    return {
        "classifier": classifier.eval(),
        "segmenter": nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 5, padding=2), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 4)
        ),
        "actions": nn.Sequential(nn.Conv3d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 15 * 15, 5)),
    }


@pytest.fixture(scope="module")
def server(networks, device, tmp_path_factory):
    graphs, models = tmp_path_factory.mktemp("graphs"), tmp_path_factory.mktemp("my models")
    graph = exported(graphs / "resnet.onnx", networks["classifier"], (1, 3, 224, 224), "logits")
    add_model(graph, models, "--max-batch=3", *MANUAL[0].partition("--output models")[2].split())
    graph = exported(graphs / "segmenter.onnx", networks["segmenter"], (1, 3, 64, 64), "mask", free_axes=(2, 3))
    add_model(graph, models, "--tile=512", "--overlap=8", *NORMALIZED)
    graph = exported(graphs / "actions.onnx", networks["actions"], (1, 3, 4, 32, 32), "scores")
    add_model(graph, models, "--size", 40, *NORMALIZED)
    # One image at a time, channels last, with outputs of one number and of a name that a config must quote.
    body = "mean = ReduceMean<axes = [1, 2, 3], keepdims = 0>(x) copy = Identity(x)"
    odd = onnx.load(
        written(graphs / "odd.onnx", "(float[1, 6, 8, 3] x) => (float[1] mean, float[1, 6, 8, 3] copy)", body)
    )
    odd.graph.output[0].name = odd.graph.node[0].output[0] = ODD_NAME
    onnx.save(odd, graphs / "odd.onnx")
    add_model(graphs / "odd.onnx", models)
    with running_server(
        f"--device={device}", "--models=inspect", f"--extra-models={models}", "--drain-seconds=0"
    ) as running:
        yield running


@pytest.fixture
def grpc(server):
    with Client(server.grpc) as client:
        yield client


def as_tensor(image):
    return torch.from_numpy(np.atleast_3d(image) / np.float32(np.iinfo(image.dtype).max)).movedim(-1, -3)


def assert_close(found, expected, device):
    """TensorRT multiplies FP32 with ten bits of mantissa."""
    expected = expected.detach().numpy()
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < (1e-2 if device == "gpu" else 1e-3) * np.abs(expected).max()


def test_a_classifier_takes_all_four_file_types(grpc, networks, codec, device):
    cup, deep, gray = skimage.data.coffee(), skimage.data.astronaut() * np.uint16(257), skimage.data.camera()
    files = [
        tiff(deep),
        pillow_file(cup, "PNG"),
        pillow_file(cup[:350], "JPEG"),
        codec.encode(cup),
        pillow_file(gray, "PNG"),
    ]
    images = [deep, cup, np.array(Image.open(io.BytesIO(files[2]))), to_host(codec.decode(files[3])), gray]
    crops = [functional.center_crop(functional.resize(as_tensor(image), [256]), [224]) for image in images]
    batch = functional.normalize(torch.stack([crop.expand(3, -1, -1) for crop in crops]), MEAN, STD)
    found = grpc.predict("resnet", files)
    assert list(found) == ["logits"]
    assert_close(found["logits"], networks["classifier"](batch), device)
    assert_close(grpc.predict("resnet", files[3:4])["logits"], torch.from_numpy(found["logits"][3:4]), device)
    assert not networks["classifier"].is_pretrained or found["logits"][1:4].argmax(1).tolist() == [ESPRESSO] * 3


def test_a_segmenter_s_tiles_are_stitched_over_a_5000_by_10000_tiff(server, grpc, triton, networks, device):
    image = np.tile(picture(250, 200), (20, 50, 1))
    image[::7] //= 2
    image[:, ::11] //= 3
    (mask,) = grpc.predict("segmenter", [tiff(image, rowsperstrip=16)])["mask"]
    assert mask.shape == (1, 5000, 10000)
    assert statistics(triton, "segmenter").execution_count == 1, "the file was sent once"
    assert counter(server, "unspool_decoded_pixels_total", model="segmenter") == 5000 * 10000

    def whole(top, left, rows, columns):
        """What the network makes of a part, as if zeros lay beyond the bottom and the right."""
        part = functional.normalize(as_tensor(image[top : top + rows, left : left + columns]), MEAN, STD)
        return networks["segmenter"](nn.functional.pad(part, (0, 16, 0, 16)))[:, :rows, :columns]

    assert_close(mask[:, :592, :592], whole(0, 0, 600, 600)[:, :592, :592], device)
    assert_close(mask[:, 4408:], whole(4400, 0, 600, 10000)[:, 8:], device)
    assert_close(mask[:, :, 9808:], whole(0, 9800, 5000, 200)[:, :, 8:], device)


def test_an_image_smaller_than_a_tile_is_padded(grpc):
    assert grpc.predict("segmenter", [tiff(picture(5, 7))] * 2)["mask"].shape == (2, 1, 5, 7)
    with pytest.raises(InputError, match=r"input 1 has a `mask` of shape \(1, 6, 7\)"):
        grpc.predict("segmenter", [tiff(picture(5, 7)), tiff(picture(6, 7))])


def test_a_video_classifier_gets_frames_spread_evenly(grpc, networks, device):
    clips = [encode(), encode(size=(192, 192))]
    frames = unspool.read_frames(clips, [[0, 13, 26, 39]] * 2, size=40, device=device)
    crops = [functional.center_crop(as_tensor(to_host(each)), [32]) for each in frames]
    batch = functional.normalize(torch.stack(crops), MEAN, STD).transpose(1, 2)
    assert_close(grpc.predict("actions", clips, rotate=False, stream=0)["scores"], networks["actions"](batch), device)


def test_a_graph_without_a_batch_takes_several_files(client):
    images = [picture(6, 8, seed=seed) for seed in range(3)]
    found = client.predict("odd", list(map(tiff, images)), page=0)
    np.testing.assert_allclose(found["copy"], np.divide(images, 65535), atol=1e-6)
    np.testing.assert_allclose(found[ODD_NAME], found["copy"].mean((1, 2, 3))[:, None], atol=1e-5)


def test_status_lists_the_models_and_mistakes_are_named(client, tmp_path):
    assert client.status().models == ("inspect", "actions", "odd", "resnet", "segmenter")
    (tmp_path / "notes.png").write_text("no image")
    with pytest.raises(InputError, match=r"^/.*notes\.png is not"):
        client.predict("resnet", [tiff(picture()), tmp_path / "notes.png"])
    with pytest.raises(InputError, match="has no input size"):
        client.predict("resnet", [tiff(picture())], size=3)
    with pytest.raises(InputError, match="not files"):
        client.predict("resnet_network", [tiff(picture())])
    with pytest.raises(ServerError, match="--extra-models"):
        client.predict("resnot", [tiff(picture())])


def test_the_command_prints_and_saves(server, grpc, tmp_path, capsys):
    (file := tmp_path / "a.tif").write_bytes(tiff(picture()))
    (logits,) = grpc.predict("resnet", [file])["logits"]
    assert cli.main(["--url", server.grpc, "predict", "resnet", str(file), "-o", f"{tmp_path}/a.npz"]) == 0
    assert f"a.tif: logits largest at {logits.argmax()} (" in capsys.readouterr().out
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["logits"], [logits], atol=1e-3)


def test_the_manual_s_calls(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.tif").write_bytes(tiff(picture()))
    exec(blocks("docs/your-model.md")[0].replace("localhost:8001", server.grpc), {})
    assert capsys.readouterr().out == "(2, 1000)\n"
    assert cli.main(["--url", server.grpc, *MANUAL[2].split()[1:]]) == 0
