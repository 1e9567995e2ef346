import importlib.util

import numpy as np
import pytest

from tests.codec.files import symbols
from tests.pictures import largest_difference, photograph
from unspool import Codec
from unspool.codec import load_checkpoint
from unspool.codec.format.header import TUNES
from unspool.codec.learned.synthesis.shapes import synthesis_profile
from unspool.common import runtimes


@pytest.fixture(scope="module")
def both():
    return Codec(device="cpu"), Codec(device="gpu")


def assert_same_on_both(both, image, quality, tolerance, tunes=TUNES):
    cpu, gpu = both
    for encoder, tune in zip(both, tunes, strict=True):
        data = encoder.encode(image, quality, tune)
        assert np.array_equal(symbols(cpu, data), symbols(gpu, data))
        assert largest_difference(cpu.decode(data), gpu.decode(data)) <= tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("quality", range(1, 7))
def test_kodak_crosses_devices(both, kodak, quality):
    assert len(kodak) == 24
    for number, image in enumerate(kodak):
        assert_same_on_both(both, image, quality, 2, TUNES[:: 1 if number % 2 else -1])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(1, 1), (33, 70), (300, 200), (530, 1030)])
def test_sixteen_bits_cross_devices(both, size):
    assert_same_on_both(both, photograph(*size).astype(np.uint16) * 257, 4.3, 2 * 257)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(200, 460), (800, 590)])
def test_a_huge_images_small_tiles_cost_the_same_on_both(both, size, monkeypatch):
    """The GPU analyses four at once. Mixing them up would cost bytes, and change hardly a pixel."""
    monkeypatch.setattr("unspool.codec.learned.encoder.HUGE_PIXELS", 0)
    on_cpu, on_gpu = (len(codec.encode(photograph(*size))) for codec in both)
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)


@pytest.mark.gpu
def test_an_image_that_is_sent_in_pieces_gives_the_same_file(both):
    import cupy

    image = photograph(2003, 3001)
    assert both[1].encode(image) == both[1].encode(cupy.asarray(image))


@pytest.mark.parametrize("graph", ["analysis", "hyper_analysis", "synthesis"])
def test_tensorrt_builds_each_graph(graph):
    if not any(map(importlib.util.find_spec, ["tensorrt", "tensorrt_rtx"])):
        pytest.skip("needs TensorRT, which `make test` installs")
    checkpoint = load_checkpoint()
    profile = synthesis_profile(checkpoint)
    if graph != "synthesis":
        features = (1, 64, 64, 192) if graph == "analysis" else (1, 32, 32, checkpoint.latent_channels)
        shapes = {"features": features, "inside": (1, 32, 32, 1), "log_step": (1, 1, 1, 1), "vision": (1, 1, 1, 1)}
        profile = {name: (shape,) * 3 for name, shape in shapes.items()}
    model = (checkpoint.folder / f"{graph}.onnx").read_bytes()
    assert len(runtimes.build_plan(model, profile)) > len(model) / 2
    model, channels_last = runtimes.without_transposes(model)
    assert len(channels_last) == 2
    assert len(runtimes.build_plan(model, profile, channels_last)) > len(model) / 2
