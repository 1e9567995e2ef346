import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.pictures import photograph, psnr


def unspool(*arguments):
    return subprocess.run([sys.executable, "-m", "unspool", *map(str, arguments)], capture_output=True, text=True)


def test_encode_info_decode(tmp_path, device):
    image = np.dstack([photograph(45, 70), photograph(45, 70, 1)[..., :2]]).astype(np.uint16) * 16
    source, coded, result = (tmp_path / name for name in ("bänds $x.tif", "bänds $x.nic", "out.tif"))
    tifffile.imwrite(source, image, photometric="minisblack", planarconfig="contig")
    assert "bits per pixel" in unspool("encode", source, "-q", 5, "--device", device).stdout
    assert "bands: 5 type: uint16" in " ".join(unspool("info", coded).stdout.split())
    assert unspool("decode", coded, "-o", result, "--region", 5, 10, 40, 50, "--device", device).returncode == 0
    assert psnr(image[5:, 10:60], tifffile.imread(result), 4095) > 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["encode", "a.png", "a.png"], "is the input"),
        (["encode", "a.png"], "a.nic exists"),
        (["encode", "a.png", "absent/b.nic"], "not a folder"),
        (["encode", "a.png", "b.nic", "-q", "7"], "quality"),
        (["encode", "a.nic", "b.nic"], "a.nic"),
        (["decode", "a.png", "b.png"], "not a .nic file"),
        (["info", "absent.nic"], "cannot be read"),
    ],
)
def test_mistakes_change_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(photograph(9, 9)).save("a.png")
    (tmp_path / "a.nic").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    finished = unspool(*arguments)
    assert finished.returncode == 1
    assert message in finished.stderr and "Traceback" not in finished.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
