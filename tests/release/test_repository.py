"""The release's models keep their tensors, and a repository that it built is served by this code."""

import io
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import tifffile
from google.protobuf import text_format
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.pictures import largest_difference, photograph, psnr
from unspool.serving.background import running_server
from unspool_client import Client

MODELS = ("reconstruct", "compress", "decompress", "tiff_to_tensor", "video_frames", "inspect")


def config(repository, model):
    return text_format.Parse((repository / model / "config.pbtxt").read_text(), ModelConfig())


def tensors(listed):
    return {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in listed}


def test_models_keep_their_tensors(stored, tmp_path):
    subprocess.run([sys.executable, "-m", "unspool", "build", "--device=cpu", "--output", tmp_path], check=True)
    for model in MODELS:
        then, now = config(stored / "repository", model), config(tmp_path, model)
        for side in ("input", "output"):
            before, after = tensors(getattr(then, side)), tensors(getattr(now, side))
            assert {name: after.get(name) for name in before} == before, model
        required = [{tensor.name for tensor in version.input if not tensor.optional} for version in (now, then)]
        assert required[0] <= required[1], model
        assert now.max_batch_size >= then.max_batch_size, model


@pytest.fixture(scope="module")
def server(stored, tmp_path_factory):
    repository = shutil.copytree(stored / "repository", tmp_path_factory.mktemp("served") / "repository")
    # `serve` always brings an `inspect` of its own.
    renamed = (repository / "inspect").rename(repository / "released_inspect") / "config.pbtxt"
    renamed.write_text(renamed.read_text().replace('"inspect"', '"released_inspect"'))
    arguments = ("--device=cpu", "--models=inspect", f"--extra-models={repository}", "--drain-seconds=0")
    with running_server(*arguments) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.grpc) as connected:
        yield connected


def tiff(image):
    tifffile.imwrite(file := io.BytesIO(), image)
    return file.getvalue()


def test_its_codec_models_answer(client, stored):
    file, expected = stored / "narrow-files" / "rgb.nic", np.load(stored / "narrow-files" / "rgb.npy")
    original = tiff(photograph(40, 56))
    assert largest_difference(*client.decompress([file]), expected) <= 2
    data, result = client.compress(original), client.reconstruct(original)
    assert psnr(expected, *client.decompress([data])) > 35
    assert psnr(expected, result.image * 255) > 35
    assert result.bits_per_pixel == pytest.approx(8 * len(data) / 40 / 56, rel=0.02)


def test_its_tiff_model_answers(client):
    image = photograph(20, 30)
    np.testing.assert_allclose(client.read_tiffs([tiff(image)])[0], image.transpose(2, 0, 1) / 255, atol=1e-6)


def test_its_video_model_answers(client):
    with av.open(clip := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("h264", 10, width=64, height=48)
        for level in (40, 120, 200):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8))))
        container.mux(stream.encode())
    [frames] = client.read_frames([clip.getvalue()], [[2, 0]])
    np.testing.assert_allclose(frames.mean((1, 2, 3)), [200, 40], atol=4)


def test_its_inspect_model_answers(server, stored):
    file = np.fromfile(stored / "narrow-files" / "rgb.nic", np.uint8)[None]
    with InferenceServerClient(server.grpc) as triton:
        result = triton.infer(
            "released_inspect", [InferInput("encoded", file.shape, "UINT8").set_data_from_numpy(file)]
        )
    assert result.as_numpy("shape").tolist() == [[40, 56, 3]]
    assert result.as_numpy("dtype").tobytes().rstrip(b"\0") == b"uint8"
