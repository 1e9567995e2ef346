"""Every command on a disk that really is full: a tiny tmpfs, which only the command and its children can see."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.pictures import photograph
from unspool import Codec
from unspool.serving.background import free_ports

PAGE = 4096
ROOT = Path(__file__).parents[1]
# The mount ends with the command, so what was left on it is copied out.
ON_SMALL_DISK = """
mount -t tmpfs -o size=$1 none "$2" || exit
disk=$2; shift 2
"$@"; status=$?
mkdir -p left && cp -a "$disk/." left; exit $status
"""


@pytest.fixture
def on_small_disk(tmp_path):
    def run(*command, size=PAGE, disk="disk"):
        script = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_SMALL_DISK, "sh", str(size), disk, *command]
        return subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, timeout=250)

    (tmp_path / "disk").mkdir()
    if run("true").returncode:
        pytest.skip("needs permission to make a mount namespace")
    return run


def files_left(folder):
    return [path.name for path in (folder / "left").rglob("*") if path.is_file()]


def assert_advised(finished):
    assert finished.returncode == 1
    assert "Traceback" not in finished.stderr
    assert "No space left on device" in finished.stderr and "Free some space" in finished.stderr


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("unspool encode photos/a/0.png disk/out.nic --device=cpu", []),
        ("unspool decode photo.nic disk/out.png --device=cpu", []),
        ("unspool decode photo.nic disk/out.tif --device=cpu", []),
        # The pixels alone would fit, so only the last few bytes are lost.
        ("unspool decode photo.nic disk/out.tif --region 0 0 30 45 --device=cpu", []),
        ("unspool pack photos disk/out --device=cpu", ["dataset.json"]),
        ("unspool build --output disk/out --device=cpu", []),
        ("unspool_export train photos disk/out --steps=1 --batch-size=1 --crop=64 --device=cpu", []),
    ],
)
def test_a_command_names_its_output_and_leaves_none_of_it(line, kept, on_small_disk, tmp_path):
    (tmp_path / "photos" / "a").mkdir(parents=True)
    Image.fromarray(photograph(300, 300)).save(tmp_path / "photos" / "a" / "0.png")
    (tmp_path / "photo.nic").write_bytes(Codec(device="cpu").encode(photograph(300, 300)))
    finished = on_small_disk(sys.executable, "-m", *line.split())
    assert_advised(finished)
    assert "disk/" in finished.stderr
    assert files_left(tmp_path) == kept


def test_the_server_does_not_start(on_small_disk, tmp_path):
    ports = [f"--{name}-port={port}" for name, port in zip(("grpc", "http", "metrics"), free_ports(), strict=True)]
    serve = [sys.executable, "-m", "unspool", "serve", "--device=cpu", *ports]
    assert_advised(on_small_disk("env", f"TMPDIR={tmp_path}/disk", *serve))
    assert not files_left(tmp_path)


SAVE = """
import numpy, pathlib, sys, unspool_client.saving
unspool_client.saving.save(pathlib.Path("disk/out.npy"), numpy.arange(int(sys.argv[1]), dtype="u2")[::-1])
"""


def test_the_client_saves_all_of_an_array_or_none(on_small_disk, tmp_path):
    finished = on_small_disk(sys.executable, "-c", SAVE, str(PAGE // 2 - 8))
    assert "disk/out.npy. Free some space" in finished.stderr
    assert not files_left(tmp_path)
    assert on_small_disk(sys.executable, "-c", SAVE, "1000").returncode == 0
    assert np.array_equal(np.load(next(tmp_path.rglob("out.npy"))), np.arange(1000)[::-1])


LARGE_THEN_SMALL = """
from benchmarks.inputs import picture, tiff
from unspool.serving.background import running_server
from unspool_client import Client, ServerError

with running_server("--device=cpu", "--models=tiff_to_tensor", "--drain-seconds=0") as server:
    with Client(server.grpc) as client:
        try:
            client.read_tiffs([tiff(picture(2000, 2000))])
        except ServerError as error:
            print(error)
        print(client.read_tiffs([tiff(picture(70, 100))]).shape)
"""


def test_full_shared_memory_fails_one_request(on_small_disk):
    command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-c", LARGE_THEN_SMALL]
    refusal, shape = on_small_disk(*command, size=2**25, disk="/dev/shm").stdout.splitlines()
    assert "--shm-size" in refusal
    assert shape == "(1, 3, 70, 100)"
