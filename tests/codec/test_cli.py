import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from tests.codec.exact.images import measured
from tests.pictures import photograph, psnr
from unspool.cli import main
from unspool.codec import read_header

METHODS = pytest.mark.parametrize("method", [["--max-error", 0], ["-q", 6]], ids=["exact", "learned"])


@pytest.fixture
def unspool(tmp_path, monkeypatch, capsys):
    """Runs a command in this process and in a folder of its own. `fails` is part of the error that it must end in."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=None):
        monkeypatch.setattr(sys, "argv", ["unspool", *map(str, arguments)])
        if fails is None:
            main()
        else:
            with pytest.raises(SystemExit, match=fails):
                main()
        out, err = capsys.readouterr()
        return SimpleNamespace(out=" ".join(out.split()), err=err)

    return run


def test_encode_info_decode(tmp_path, device):
    def run(*arguments):
        command = [sys.executable, "-m", "unspool", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    image = np.dstack([photograph(45, 70), photograph(45, 70, 1)[..., :2]]).astype(np.uint16) * 16
    source, coded, result = (tmp_path / name for name in ("bänds $x.tif", "bänds $x.nic", "out.tif"))
    tifffile.imwrite(source, image, photometric="minisblack", planarconfig="contig")
    encoded = run("encode", source, "-q", 5, "--device", device)
    assert "bits per pixel" in encoded.stdout and encoded.stderr.count("--max-error") == 1
    described = " ".join(run("info", coded).stdout.split())
    assert "bands: 5 type: uint16" in described and "method: learned tune: psnr quality: 5" in described
    run("decode", coded, "-o", result, "--region", 5, 10, 40, 50, "--device", device)
    assert psnr(image[5:, 10:60], tifffile.imread(result), 4095) > 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["encode", "a.png", "a.png"], "is the input"),
        (["encode", "a.png"], "a.nic exists"),
        (["encode", "a.png", "absent/b.nic"], "not a folder"),
        (["encode", "a.png", "b.nic", "-q", "7"], "quality"),
        (["encode", "a.png", "b.nic", "--max-error", "-1"], "max_error is -1"),
        (["encode", "a.png", "b.nic", "--page", "1"], "no page 1"),
        (["encode", "a.nic", "b.nic"], "a.nic"),
        (["encode", ".", "a.nic"], "Name a folder"),
        (["decode", "a.png", "b.png"], "not a .nic file"),
        (["verify", ".", "a.nic"], "is a folder"),
        (["info", "absent.nic"], "cannot be read"),
    ],
)
def test_mistakes_change_nothing(unspool, tmp_path, arguments, message):
    Image.fromarray(photograph(9, 9)).save("a.png")
    (tmp_path / "a.nic").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    unspool(*arguments, fails=message)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@METHODS
def test_a_geotiff_keeps_its_place_and_nodata(unspool, method):
    rasterio = pytest.importorskip("rasterio")
    image = measured((60, 80, 4)) + 100
    image[20:30, 40:] = 0
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000), "nodata": 0}
    with rasterio.open("a.tif", "w", "GTiff", 80, 60, 4, dtype="uint16", **place) as file:
        file.write(image.transpose(2, 0, 1))
        file.descriptions, file.scales = ("blue", "green", "red", "infrared"), (0.5,) * 4
        file.build_overviews([2])
    Path("a.tif.aux.xml").write_text("<PAMDataset/>")
    notes = unspool("encode", "a.tif", *method).err
    assert notes.count("Not kept") == 2 and ".aux.xml" in notes
    unspool("decode", "a.nic", "b.tif")
    unspool("decode", "a.nic", "part.tif", "--region", 10, 20, 5, 6)
    with rasterio.open("a.tif") as before, rasterio.open("b.tif") as after, rasterio.open("part.tif") as part:
        for fact in ("crs", "transform", "nodata", "descriptions", "scales", "colorinterp", "dtypes"):
            assert getattr(after, fact) == getattr(before, fact), fact
        assert after.tags() == before.tags()
        assert np.array_equal(after.read_masks(), before.read_masks())
        assert np.array_equal(after.read(), before.read()) == ("--max-error" in method)
        assert part.xy(0, 0) == before.xy(10, 20)


@METHODS
@pytest.mark.parametrize("mode", ["LA", "RGBA", "RGBX", "CMYK", "LAB"])
def test_colours_profile_and_resolution_are_kept(unspool, method, mode):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(photograph(40, 50)).convert(mode).save("a.tif", icc_profile=profile, dpi=(300, 150))
    assert not unspool("encode", "a.tif", *method).err and not unspool("decode", "a.nic", "b.tif").err
    with tifffile.TiffFile("a.tif") as before, tifffile.TiffFile("b.tif") as after:
        for fact in ("photometric", "extrasamples", "iccprofile", "resolution", "resolutionunit"):
            assert getattr(after.pages[0], fact) == getattr(before.pages[0], fact), fact
    assert psnr(*(np.array(Image.open(name).convert("RGB")) for name in ("a.tif", "b.tif"))) > 28


@pytest.mark.parametrize("kind", ["ome", "imagej"])
def test_a_stack_is_one_file(unspool, kind):
    stack = measured((6, 30, 40, 1)).reshape(3, 2, 30, 40)
    tifffile.imwrite("a.tif", stack, metadata={"axes": "ZCYX"}, **{kind: True})
    unspool("encode", "a.tif", fails="--max-error keeps a whole stack. Choose one with --page 0")
    unspool("encode", "a.tif", "--max-error", 0)
    assert "method: exact max error: 0 (lossless)" in unspool("info", "a.nic").out
    assert "largest error 0" in unspool("verify", "a.tif", "a.nic").out
    unspool("decode", "a.nic", "b.png", fails="cannot hold")
    unspool("decode", "a.nic", "b.tif")
    with tifffile.TiffFile("a.tif") as before, tifffile.TiffFile("b.tif") as after:
        assert after.pages[0].description == before.pages[0].description and np.array_equal(after.asarray(), stack)
    assert "description" in unspool("decode", "a.nic", "page.tif", "--page", 1).err
    unspool("encode", "a.tif", "one.nic", "--page", 1, "--max-error", 0)
    unspool("verify", "a.tif", "one.nic", fails="Keep a.tif")
    unspool("verify", "a.tif", "one.nic", "--page", 1)
    unspool("verify", "page.tif", "one.nic")


def test_verify_fails_when_the_bound_is_broken(unspool):
    image = measured((40, 50), np.int16)
    tifffile.imwrite("a.tif", image)
    unspool("encode", "a.tif", fails="signed int16 samples, which need max_error")
    unspool("encode", "a.tif", "--max-error", 3)
    assert "largest error 3, within its bound of 3" in unspool("verify", "a.tif", "a.nic").out
    unspool("verify", "a.tif", "a.nic", "--max-error", 2, fails="breaks --max-error of 2")
    image[-1, -1] += 7
    tifffile.imwrite("a.tif", image)
    unspool("verify", "a.tif", "a.nic", fails="breaks its recorded bound of 3")


def test_folders(unspool):
    Path("in/deep").mkdir(parents=True)
    images = {name: measured((20, 30), seed=seed) for seed, name in enumerate(["a.tif", "b.tif", "deep/c.d.tif"])}
    for name, image in images.items():
        tifffile.imwrite(Path("in", name), image)
    Image.fromarray(photograph(9, 9)).save("in/a.png")
    Path("in/notes.txt").write_text("words")
    Path("in/broken.tif").write_text("words")
    Path("in/loop").symlink_to(".")
    first = unspool("encode", "in", "out", "--max-error", 0, fails="1 file failed")
    assert "encoded 4 files" in first.out and "5/5" in first.err
    assert all(name in first.err for name in ("notes.txt: not an image", "broken.tif", "loop: a link"))
    assert "broken.tif has not been encoded" in unspool("verify", "in", "out", fails="1 file failed").err

    Path("in/broken.tif").unlink()
    Path("out/a.png.nic").unlink()
    os.truncate("out/b.nic", 100)
    Path("in/a.tif").touch()
    resumed = unspool("encode", "in", "out", "--max-error", 0).out
    assert "encoded 2 files" in resumed and "Skipped 2" in resumed
    assert "4 of 4 images passed" in unspool("verify", "in", "out").out

    unspool("decode", "out", "back")
    assert all(np.array_equal(tifffile.imread(Path("back", name)), image) for name, image in images.items())
    assert "Skipped 4" in unspool("decode", "out", "back").out
    unspool("decode", "out", "back", "--region", 0, 0, 2, 2, fails="4 files failed")


def test_resuming_neither_trusts_nor_replaces_a_file_of_something_else(unspool):
    Path("in").mkdir()
    for name in "ab":
        tifffile.imwrite(f"in/{name}.tif", measured((20, 30)))
    assert unspool("encode", "in").err.count("--max-error") == 1
    assert "other settings" in unspool("encode", "in", "--max-error", 0, fails="2 files failed").err
    assert read_header("in/a.nic").method == "learned"
    assert "Left out" not in unspool("encode", "in", "--max-error", 0, "--overwrite").err
    tifffile.imwrite("in/a.tif", measured((20, 30), seed=1))
    os.utime("in/a.tif", (0, 0))
    assert "a.tif has changed since" in unspool("encode", "in", "--max-error", 0, fails="1 file failed").err
    unspool("verify", "in", "in", fails="1 file failed")
