"""What the shipped weights promise."""

import numpy as np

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


def test_the_range_of_qualities(codec, kodak):
    assert mean_psnr(codec, kodak, [codec.encode(image, 1) for image in kodak]) < 30
    assert mean_psnr(codec, kodak, [codec.encode(image, 6) for image in kodak]) > 38


def test_the_weights_stay_small():
    sizes = {path.name: path.stat().st_size for path in SHIPPED.iterdir()}
    assert sum(sizes.values()) < 16e6
    assert sizes["synthesis.onnx"] + sizes["entropy.npz"] < 6e6
