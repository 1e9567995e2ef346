"""The release's `.nic` files and checkpoint folders give the pixels that they gave."""

import numpy as np
import pytest

from tests.pictures import largest_difference, photograph, psnr
from unspool import Codec


def assert_decodes(codec, folder):
    paths = sorted(folder.glob("*.nic"))
    assert paths
    for path, image in zip(paths, codec.decode_batch(paths), strict=True):
        expected = np.load(path.with_suffix(".npy"))
        # The symbols are exact. The network that turns them into pixels rounds differently on each processor.
        allowed = max(2, 2 * int(expected.max()) / 255) if expected.dtype == np.uint16 else 2
        assert largest_difference(image, expected) <= allowed, path.name
        assert largest_difference(codec.decode(path, (1, 9, 2, 8)), expected[1:3, 9:17]) <= allowed, path.name
        header = codec.verify(path.read_bytes())
        assert (header.shape, header.dtype) == (expected.shape, expected.dtype)


def test_files_decode(stored, device):
    codec = Codec(device=device)
    assert_decodes(codec, stored / "files")
    assert codec.verify(stored / "files" / "rgba.nic").quality == 1.5


def test_the_corpus_of_released_files_decodes(shared_data, device):
    assert_decodes(Codec(device=device), shared_data("released"))


def test_a_converted_checkpoint_decodes_and_encodes(stored, device):
    codec = Codec(stored / "narrow", device)
    assert_decodes(codec, stored / "narrow-files")
    expected = np.load(stored / "narrow-files" / "rgb.npy")
    assert psnr(expected, codec.decode(codec.encode(photograph(40, 56)))) > 35


def test_a_trained_checkpoint_decodes_and_encodes(released_checkpoint, stored, device):
    codec, image, recorded = Codec(released_checkpoint, device), photograph(40, 56), stored / "files" / "rgb.nic"
    assert_decodes(codec, stored / "files")
    data = codec.encode(image, 3)
    assert codec.verify(data).identity == codec.verify(recorded).identity
    assert psnr(image, codec.decode(data)) == pytest.approx(psnr(image, codec.decode(recorded)), abs=0.3)
