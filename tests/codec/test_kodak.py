"""What the shipped weights promise."""

import numpy as np
import pytest

from tests.pictures import psnr
from unspool.codec.format import bitstream
from unspool.codec.learned.checkpoint import SHIPPED


def mean_psnr(codec, images, files):
    return np.mean([psnr(*pair) for pair in zip(images, codec.decode_batch(files), strict=True)])


def test_quality_three(codec, kodak):
    files = [codec.encode(image, 3) for image in kodak]
    assert abs(mean_psnr(codec, kodak, files) - 33) < 0.5
    streams = [bitstream.parse(file, "kodak") for file in files]
    overhead = sum(stream.offsets[0] + 4 * 32 * len(stream.checksums) for stream in streams)
    assert overhead < 0.03 * sum(map(len, files))
    # JPEG needs 1.08 bits a pixel for 33 dB.
    assert 8 * sum(map(len, files)) / (24 * 768 * 512) < 1.08 / 2


@pytest.mark.parametrize(("quality", "released"), [(1, 29.62), (6, 39.47)])
def test_qualities_give_what_the_first_release_did(codec, kodak, quality, released):
    assert abs(mean_psnr(codec, kodak, [codec.encode(image, quality) for image in kodak]) - released) < 0.35


def test_the_weights_stay_small():
    sizes = {path.name: path.stat().st_size for path in SHIPPED.iterdir()}
    assert sum(sizes.values()) < 16e6
    assert sizes["synthesis.onnx"] + sizes["entropy.npz"] < 6e6
