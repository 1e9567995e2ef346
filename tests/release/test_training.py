"""The release's training states resume, and its checkpoints fine-tune."""

import os
import subprocess
import sys

import pytest
import torch
from PIL import Image

from tests.pictures import photograph, psnr
from unspool import Codec
from unspool_export.cli import main

BRIEFLY = ("--device=cpu", "--crop=64", "--batch-size=2", "--learning-rate=1e-6")


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        Image.fromarray(photograph(128, 128, number)).save(tmp_path / "photos" / f"{number}.png")
    return tmp_path / "photos"


def train(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["unspool-export", "train", *BRIEFLY, *map(str, arguments)])
    main()


def test_an_interrupted_run_resumes_and_exports(released_code, photos, tmp_path, monkeypatch):
    run, environment = tmp_path / "run", os.environ | {"PYTHONPATH": str(released_code / "export")}
    command = [sys.executable, "-m", "unspool_export", "train", photos, run, *BRIEFLY, "--steps=2", "--no-export"]
    subprocess.run(command, cwd=released_code, env=environment, check=True)
    assert torch.load(run / "training.pt")["version"] == 1
    train(monkeypatch, photos, run, "--resume", "--steps=3")
    assert torch.load(run / "training.pt")["steps"] == 3
    codec, image = Codec(run, "cpu"), photograph(128, 128)
    assert psnr(image, codec.decode(codec.encode(image))) > 31


def test_a_checkpoint_fine_tunes(released_checkpoint, photos, tmp_path, monkeypatch):
    train(monkeypatch, photos, tmp_path / "run", "--start", released_checkpoint, "--steps=1", "--no-export")
    assert torch.load(tmp_path / "run" / "training.pt")["steps"] == 1
