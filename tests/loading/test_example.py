import re
import subprocess
import sys

import skimage.data

from tests.loading import datasets
from tests.loading.test_pack import pack
from tests.manual import ROOT, blocks


def write_photos(folder):
    photos = {name: getattr(skimage.data, name)() for name in ("chelsea", "coffee", "rocket")}
    crops = {f"{name}/{n}.jpg": photo[25 * n :, 40 * n :][:64, :80] for name, photo in photos.items() for n in range(8)}
    return datasets.write_files(folder, {name: datasets.as_file(crop, "JPEG") for name, crop in crops.items()})


def test_the_training_examples_loss_falls(device, tmp_path):
    pack(write_photos(tmp_path / "photos"), tmp_path / "packed", device=device)
    options = ["--epochs=25", "--batch-size=8", "--size=32", f"--device={device}"]
    command = [sys.executable, ROOT / "examples" / "train.py", tmp_path / "packed", *options]
    output = subprocess.check_output(command, text=True, env=datasets.child_environment())
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 25 and sum(losses[-5:]) / 5 < 0.6 * losses[0]


def test_the_manuals_examples_run(tmp_path):
    pack(write_photos(tmp_path / "photos"), tmp_path / "packed")
    script = "\n".join(
        [*blocks("docs/loading.md"), "print(len(next(iter(graph))[0]), len(dataset), len(images), images[0].shape())"]
    )
    # One script holds them all, and DALI cannot fork after a Loader has started CUDA.
    environment = datasets.child_environment(CUDA_VISIBLE_DEVICES="")
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True, env=environment)
    assert output == "torch.Size([24, 3, 224, 224]) torch.Size([24])\n24 24 24 [224, 224, 3]\n"
