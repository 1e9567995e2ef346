"""The release's packed datasets load, its unfinished packs can be finished, and its loader states resume."""

import contextlib
import json
import shutil
import subprocess
import sys

import numpy as np
import torch

from tests.release.stored import PACK_OPTIONS, loader


def assert_resumes(data, state, rest, device):
    with contextlib.closing(loader(data, device)) as resumed:
        resumed.load_state_dict(json.loads(state.read_text()))
        assert (resumed.classes, resumed.batch_size, resumed.epoch, resumed.skipped) == (["a", "b", "c"], 3, 2, [])
        assert (len(resumed), len(resumed.dataset)) == (4, 12)
        images, labels = (torch.cat(parts).cpu().numpy() for parts in zip(*resumed, strict=True))
    with np.load(rest) as expected:
        np.testing.assert_array_equal(labels, expected["labels"])
        found, inner = images.astype(int), np.s_[..., 1:-1, 1:-1]
        np.testing.assert_allclose(found[inner], expected["images"][inner], atol=2 if device == "cpu" else 4)
        # The GPU's kernel weighs a crop's outermost pixels as Pillow does, and the release's DALI did not.
        np.testing.assert_allclose(found, expected["images"], atol=2 if device == "cpu" else 8)


def test_a_loader_resumes_on_a_pack(stored, device):
    assert_resumes(stored / "packed", stored / "packed-state.json", stored / "packed-rest.npz", device)


def test_a_loader_resumes_on_class_folders(stored, device):
    assert_resumes(stored / "photos", stored / "photos-state.json", stored / "photos-rest.npz", device)


def test_a_loader_resumes_on_the_corpus(shared_data, device):
    folder = shared_data("released")
    assert_resumes(folder / "packed", folder / "loader-state.json", folder / "loader-rest.npz", device)


def test_the_same_command_finishes_an_unfinished_pack(stored, tmp_path):
    folder = shutil.copytree(stored / "unfinished", tmp_path / "packed")
    finished = {path: path.read_bytes() for path in folder.glob("*.tar")}
    assert len(finished) == 2
    subprocess.run([sys.executable, "-m", "unspool", "pack", stored / "photos", folder, *PACK_OPTIONS], check=True)
    assert {path: path.read_bytes() for path in finished} == finished
    with contextlib.closing(loader(folder)) as batches:
        assert sorted(label for _, labels in batches for label in labels.tolist()) == [0] * 4 + [1] * 4 + [2] * 4
