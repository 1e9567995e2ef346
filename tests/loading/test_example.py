import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import tifffile
from scipy.ndimage import gaussian_filter

import unspool
from tests.loading import datasets
from tests.loading.test_pack import pack
from tests.manual import ROOT, blocks

pytestmark = pytest.mark.filterwarnings("ignore:The pack is larger", "error:The transform")


def write_photos(folder):
    photos = {name: getattr(skimage.data, name)() for name in ("chelsea", "coffee", "rocket")}
    crops = {f"{name}/{n}.jpg": photo[25 * n :, 40 * n :][:64, :80] for name, photo in photos.items() for n in range(8)}
    return datasets.write_files(folder, {name: datasets.as_file(crop, "JPEG") for name, crop in crops.items()})


@pytest.fixture
def run_example(device, monkeypatch, capsys):
    """Gives the score that the script prints after each epoch."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), f"--device={device}"])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [float(score) for score in re.findall(r"^epoch .* ([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)]

    return run


def test_the_classifier_learns_to_label_images_that_it_has_not_seen(run_example, tmp_path):
    """The classes are stripes of any colour, so only images that keep their labels and their shape can teach them."""
    pytest.importorskip("timm")
    random, (y, x) = np.random.default_rng(0), np.mgrid[:24, :24]

    def sample(label):
        waves = np.sin((x, y)[label] * random.uniform(1, 1.6) + random.uniform(0, 7))
        return (128 + waves[..., None] * random.uniform(40, 120, 3)).astype(np.uint8), label

    unspool.pack([sample(n % 2) for n in range(160)], tmp_path, classes=["upright", "level"], max_error=0, device="cpu")
    assert run_example("train.py", tmp_path, "--epochs=3", "--batch-size=16", "--size=16")[-1] >= 95


def test_two_views_learn_to_find_each_other(run_example, tmp_path):
    """Views that were alike would be found from the start, and views of different images 3% of the time."""
    unspool.pack([datasets.picture(n, 96, 96)[::4, ::4] for n in range(64)], tmp_path, max_error=0, device="cpu")
    scores = run_example("two_views.py", tmp_path, "--epochs=30", "--batch-size=32", "--size=16")
    assert scores[0] < 40 and np.mean(scores[-8:]) > max(30, scores[0] + 10), scores


def test_segmentation_learns_from_the_low_bits_of_the_fifth_band(run_example, tmp_path):
    """8 bits or 3 bands would lose the signal, and a mask that did not follow the crops would miss it."""
    random = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for number in range(24):
        mask = (gaussian_filter(random.normal(size=(24, 24)), 1.5) > 0).astype(np.uint8)
        bands = random.integers(257 * 40 - 20, 257 * 40, (24, 24, 5), np.uint16)
        bands[..., 4] += 40 * mask
        tifffile.imwrite(tmp_path / "images" / f"{number}.tif", bands, photometric="minisblack", planarconfig="contig")
        datasets.write_files(tmp_path / "masks", {f"{number}.png": datasets.as_file(mask)})
    pack(tmp_path / "images", tmp_path / "packed", "--max-error=0", f"--masks={tmp_path / 'masks'}")
    assert (
        run_example("segment.py", tmp_path / "packed", "--classes=2", "--epochs=8", "--batch-size=4", "--size=16")[-1]
        > 97
    )


def test_the_manuals_examples_run(tmp_path):
    pack(write_photos(tmp_path / "photos"), tmp_path / "packed")
    script = "\n".join(
        [
            *blocks("docs/loading.md"),
            "print(len(next(iter(graph))[0]), len(dataset), len(images), images[0].shape())",
            *blocks("docs/packing.md"),
            *blocks("docs/transforms.md"),
            "print(len(next(iter(weighted))[0]), images.shape[2], third.shape[2])",
        ]
    )
    # One script holds them all, and DALI cannot fork after a Loader has started CUDA.
    environment = datasets.child_environment(CUDA_VISIBLE_DEVICES="")
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True, env=environment)
    assert output.splitlines() == [
        "torch.Size([24, 3, 224, 224]) torch.Size([24])",
        "24 24 24 [224, 224, 3]",
        "24 ['chelsea', 'coffee', 'rocket'] []",
        "24 224 96",
    ]
