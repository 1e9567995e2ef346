"""The README's three paths, run as they are written."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

from benchmarks.inputs import picture, pillow_file
from tests.manual import blocks, promised_output
from tests.serving.networks import written
from unspool import cli
from unspool.serving.background import running_server
from unspool_client import cli as client_cli

_, SERVE, PACK, STORE = (
    [shlex.split(line, comments=True) for line in block.splitlines()] for block in blocks("README.md", "sh")
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(words):
        assert words[0] == "unspool"
        monkeypatch.setattr(sys, "argv", words)
        cli.main()

    return run_command


def test_serving_a_model(run, monkeypatch, capsys):
    add_model, serve, predict = SERVE
    body = "means = ReduceMean<axes = [2, 3], keepdims = 0>(x)"
    written("net.onnx", "(float[N, 3, 224, 224] x) => (float[N, 3] means)", body)
    Path("photo.jpg").write_bytes(pillow_file(np.full((60, 80, 3), 128, np.uint8), "JPEG"))
    run(add_model)
    assert (serve[:2], predict[0]) == (["unspool", "serve"], "unspool-client")
    # Unspool's own models are left out only because they take long to start.
    with running_server(*serve[2:], "--models=inspect", "--drain-seconds=0") as server:
        monkeypatch.setenv("UNSPOOL_URL", server.grpc)
        assert client_cli.main(predict[1:]) == 0
    means = [float(mean) for _, mean in sorted(re.findall(r"(\d) \(([\d.]+)\)", capsys.readouterr().out))]
    assert means == pytest.approx((128 / 255 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225], abs=0.002)


@pytest.mark.filterwarnings("ignore:The pack is larger")
def test_training_from_a_pack(run, capsys):
    for number, name in enumerate("aabb"):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        Path("photos", name, f"{number}.jpg").write_bytes(pillow_file(picture(dtype=np.uint8, seed=number), "JPEG"))
    run(*PACK)
    capsys.readouterr()
    [code], names = blocks("README.md"), {}
    exec(code, names)
    assert capsys.readouterr().out.splitlines() == promised_output(code)
    assert sorted(names["labels"].tolist()) == [0, 0, 1, 1]


def test_storing_images_exactly(run, capsys):
    Path("scans").mkdir()
    tifffile.imwrite("scans/a.tif", scan := picture(), photometric="rgb", description="slide 7", metadata=None)
    for command in STORE:
        run(command)
    assert "1 of 1 image passed, with a largest error of 0." in capsys.readouterr().out
    with tifffile.TiffFile("restored/a.tif") as restored:
        assert restored.pages.first.description == "slide 7"
        np.testing.assert_array_equal(restored.asarray(), scan, strict=True)
