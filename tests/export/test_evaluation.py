import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.pictures import photograph
from unspool import Codec
from unspool_export.evaluation import bd_rate


def test_bd_rate_of_a_known_saving():
    reference = [(0.5, 29), (1, 33), (2, 37)]
    assert bd_rate([(rate * 0.6, psnr) for rate, psnr in reference], reference, 30, 36) == -40
    assert bd_rate(reference[1:], reference, 30, 36) is None


def test_curves_come_from_real_files(export, tmp_path):
    (tmp_path / "in").mkdir()
    image = photograph(64, 96)
    Image.fromarray(image).save(tmp_path / "in/a.png")
    export("evaluate", tmp_path / "in", "--output", tmp_path / "curves", "--device", "cpu")
    curves = json.loads((tmp_path / "curves.json").read_text())["curves"]
    assert list(curves) == ["unspool", "jpeg", "webp", "avif"]
    assert curves["unspool"][0][0] == pytest.approx(8 * len(Codec(device="cpu").encode(image, 1)) / 64 / 96, abs=1e-4)
    assert all(curve[-1][1] > curve[0][1] + 5 for curve in curves.values())
    assert Image.open(tmp_path / "curves.png").width > 500
    with pytest.raises(SystemExit, match="one of the inputs"):
        export("evaluate", tmp_path / "in", "--output", tmp_path / "in/a.png")


def test_sixteen_bit_images_have_no_peers(export, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", photograph(64, 64)[..., 0].astype(np.uint16) * 16)
    export("evaluate", tmp_path, "--output", tmp_path / "curves")
    [curve] = json.loads((tmp_path / "curves.json").read_text())["curves"].values()
    assert 25 < curve[0][1] < curve[-1][1] < 55
