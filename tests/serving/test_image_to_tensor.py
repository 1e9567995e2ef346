import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import unspool
from benchmarks.inputs import picture, pillow_file, tiff
from benchmarks.serving.calls import infer, rows, send_together
from tests.serving.files import request
from unspool.common.devices import to_host
from unspool.serving.handlers.images import ImageToTensor
from unspool_client import Client, InputError, cli, connection


@pytest.fixture(scope="module")
def files(codec):
    return [
        tiff(picture(40, 30, 1)),
        pillow_file(picture(50, 64, dtype=np.uint8), "PNG"),
        pillow_file(picture(33, 47, dtype=np.uint8, seed=1), "JPEG"),
        codec.encode(picture(dtype=np.uint8, seed=2)),
        codec.encode(picture(35, 36, seed=3), max_error=0),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"size": (20, 24)},
        {"size": 28, "crop": 24, "mean": [0.4, 0.5, 0.6], "std": 0.25, "dtype": "float16"},
        {"crop": (8, 9), "bands": "gray", "white_level": 40000},
        {"size": [5, 6], "bands": [2, 0]},
    ],
)
def test_client_equals_the_in_process_reader(client, device, files, options):
    expected = to_host(unspool.read_images(files, device=device, **options))
    found = client.read_images(files, **options)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("order", [1, -1])
def test_gray_beside_colour_is_the_same_when_the_call_is_split(server, files, monkeypatch, order):
    with Client(server.grpc, shared_memory=False) as client:
        whole = client.read_images(files[:2][::order], (100, 100))
        monkeypatch.setattr(connection, "MAX_MESSAGE_BYTES", 150_000)
        np.testing.assert_array_equal(client.read_images(files[:2][::order], (100, 100)), whole, strict=True)


def test_a_row_does_not_depend_on_the_requests_that_it_was_merged_with(codec, files):
    handler = ImageToTensor(codec)
    requests = [request([file], "image", size=[[16, 16]]) for file in files]
    requests += [request([files[1]], "image", size=[[16, 16]], mean=[[0.5]]), request([files[1][:99]], "image")]
    answers = dict(handler.answer_all(requests))
    assert isinstance(answers.pop(requests[-1]), unspool.InputError)
    assert answers[requests[0]]["image"].shape == (1, 1, 16, 16)
    for asked, answer in answers.items():
        np.testing.assert_allclose(to_host(answer["image"]), to_host(handler.answer(asked)["image"]), atol=1 / 255)


def test_a_damaged_file_fails_only_its_own_request(triton, files):
    sent = [files[3][:-9] + bytes(9) if position == 5 else files[3] for position in range(12)]
    answers = send_together(triton, "image_to_tensor", [rows(file) | {"size": np.int64([[8, 8]])} for file in sent])
    assert "input 0 is damaged" in str(answers.pop(5))
    assert {answer.as_numpy("image").shape for answer in answers.values()} == {(1, 3, 8, 8)}


def test_bad_options_are_named(client, triton, files):
    for options, cause in (
        ({}, "input 1 would be 50x64"),
        ({"size": 9, "crop": 10}, "too small"),
        ({"bands": "x"}, "'x'"),
    ):
        with pytest.raises(InputError, match=cause):
            client.read_images(files, **options)
    with pytest.raises(InferenceServerException, match="rows of `size` differ"):
        infer(triton, "image_to_tensor", rows(*files[:2]) | {"size": np.int64([[8], [9]])})


def test_the_command(server, tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff(picture()))
    line = f"--url {server.grpc} read-images {tmp_path}/a.tif --crop 10 20 --bands 2 0 -o {tmp_path}/a.npy"
    assert cli.main(line.split()) == 0
    expected = picture()[30:40, 40:60, [2, 0]].transpose(2, 0, 1) / 65535
    np.testing.assert_allclose(np.load(tmp_path / "a.npy")[0], expected, atol=1e-6)
