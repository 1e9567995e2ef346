"""The examples in the manual's pages on the server, run as they are written."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.inputs import picture, tiff
from tests.manual import blocks
from tests.video.clips import encode, numbers
from unspool_client import cli


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photo.tif").write_bytes(tiff(picture()))
    Path("clip.mp4").write_bytes(encode())


@pytest.mark.parametrize(("page", "shape"), [("models.md", "(1, 3, 70, 100)"), ("client.md", "(70, 100, 3)")])
def test_python_examples(server, capsys, page, shape):
    for code in blocks(f"docs/{page}"):
        exec(code.replace("localhost:8001", server.grpc), {})
    assert capsys.readouterr().out.startswith(shape)


def test_commands(server, monkeypatch):
    monkeypatch.setenv("UNSPOOL_URL", server.grpc)
    for line in "".join(blocks("docs/client.md", "sh")).splitlines():
        assert cli.main(shlex.split(line, comments=True)[1:]) == 0
    assert numbers(np.load("clip.npy")) == [0, 7, 39]


def test_curl(server):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    (script,) = blocks("docs/models.md", "sh")
    command = ["sh", "-c", script.replace("http://localhost:8000", server.http)]
    run = subprocess.run(command, env=os.environ | {"no_proxy": "127.0.0.1"}, capture_output=True, check=True)
    (output,) = json.loads(run.stdout)["outputs"]
    assert output["name"] == "bits_per_pixel" and 0 < output["data"][0] < 8
