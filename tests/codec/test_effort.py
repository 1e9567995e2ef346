"""Efforts 2 and 3: the files that they give, and the float networks and gradients that they search with."""

import functools
import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

from tests.pictures import largest_difference, photograph, psnr
from unspool.codec.learned import encoder
from unspool.codec.learned.backend import Setting
from unspool.codec.learned.checkpoint import FIRST_RELEASE, SHIPPED, load_checkpoint, shipped_checkpoint
from unspool.codec.learned.cpu import CpuBackend
from unspool.codec.learned.entropy.model import GAINS
from unspool.codec.learned.planning.plan import Tiles, as_table
from unspool.codec.learned.refinement import refiner
from unspool.codec.learned.refinement.layers import Grid
from unspool.codec.learned.refinement.rate import Rate
from unspool.codec.learned.refinement.synthesis import SynthesisWithGradient, UnknownGraphError
from unspool.codec.learned.refinement.window import Window
from unspool.codec.staged import StagedCodec

BYTES_A_DECIBEL = 0.2  # About the share of a file that one more costs.


def saving(codec, image, effort, peak=255):
    """The share of the bytes that is saved at equal PSNR, and the change in PSNR."""
    plain, refined = codec.encode(image), codec.encode(image, effort=effort)
    change = psnr(image, codec.decode(refined), peak) - psnr(image, codec.decode(plain), peak)
    return 1 - len(refined) / len(plain) + BYTES_A_DECIBEL * change, change


def test_more_effort_saves_more_at_about_the_same_psnr(codec):
    found = np.array([[saving(codec, photograph(128, 144, seed), effort) for effort in (2, 3)] for seed in range(3)])
    some, more = found[..., 0].mean(0)
    assert 0.05 < some < more
    assert abs(found[..., 1]).max() < 0.4


def test_text_gets_smaller_rather_than_sharper(codec):
    page = Image.new("RGB", (128, 96), "white")
    for line in range(7):
        ImageDraw.Draw(page).text((3, 13 * line), f"Line {line} of small print", fill=(30 * line, 0, 0))
    saved, change = saving(codec, np.array(page), 3)
    assert saved > 0.1 and abs(change) < 0.6


def test_refined_files_depend_only_on_the_image(codec):
    images = [photograph(40, 50), photograph(33, 70, 1)]
    assert codec.encode_batch(images, effort=2) == [codec.encode(image, effort=2) for image in images]


@pytest.mark.parametrize("bands", [1, 2, 3])
def test_refining_follows_each_band_s_own_range(codec, bands):
    image = photograph(90, 100)[..., :bands].astype(np.uint16) * 9 + np.array([3000, 40000, 7], np.uint16)[:bands]
    saved, change = saving(codec, image, 2, 9 * 255)
    assert saved > 0.02 and abs(change) < 0.6


@pytest.mark.parametrize("shape", [(5, 530), (530, 17)])
def test_thin_images_are_refined(codec, shape):
    assert saving(codec, photograph(*shape), 2)[0] >= -0.01


def test_one_pixel_is_refined(codec):
    plain, refined = (codec.encode(photograph(1, 1), effort=effort) for effort in (1, 2))
    assert len(refined) <= len(plain)
    assert largest_difference(codec.decode(refined), codec.decode(plain)) <= 4


def test_a_checkpoint_with_one_pass_is_refined_too(device, tmp_path):
    folder = shutil.copytree(SHIPPED, tmp_path / "one-pass")
    arrays = {name: values for name, values in np.load(folder / "entropy.npz").items() if "context" not in name}
    del arrays["activity"]
    arrays["weight3"], arrays["affine3"] = arrays["weight3"][:-GAINS], arrays["affine3"][:, :-GAINS]
    np.savez(folder / "entropy.npz", **arrays)
    settings = json.loads((folder / "codec.json").read_text()) | {"skipped_tables": 0}
    (folder / "codec.json").write_text(json.dumps(settings))
    saved, change = saving(StagedCodec(folder, device), photograph(96, 112), 2)
    assert saved > 0.025 and abs(change) < 0.6


def test_windows_leave_no_seams(codec, monkeypatch):
    monkeypatch.setattr(encoder, "TILE", 64)
    images = [photograph(140, 130, seed) for seed in range(3)]
    together = np.mean([saving(codec, image, 2)[0] for image in images])
    monkeypatch.setattr(refiner, "WINDOW", 4)
    assert np.mean([saving(codec, image, 2)[0] for image in images]) > max(0.02, together - 0.015)


@pytest.mark.parametrize("factor", [0.5, np.nan])
def test_a_search_that_goes_wrong_gives_the_file_of_effort_one(codec, monkeypatch, factor):
    run = refiner.Descent.run
    monkeypatch.setattr(refiner.Descent, "run", lambda self, latents, *rest: run(self, latents * factor, *rest))
    assert codec.encode(photograph(48, 48), effort=2) == codec.encode(photograph(48, 48))


def test_effort_says_that_it_leaves_the_vision_tuning_alone():
    codec, image = StagedCodec(device="cpu"), photograph(48, 48)
    if "vision" not in codec.checkpoint.tunes:
        pytest.skip("the shipped weights have one tuning")
    with pytest.warns(UserWarning, match='no effect with tune="vision"') as caught:
        files = {codec.encode(image, tune="vision", effort=effort) for effort in (1, 2, 3)}
    assert len(files) == len(caught) == 1


def test_effort_says_that_it_cannot_follow_another_graph(tmp_path, monkeypatch):
    codec, image = StagedCodec(device="cpu"), photograph(48, 48)
    model = onnx.load(codec.checkpoint.synthesis_path)
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
    onnx.save(model, tmp_path / "synthesis.onnx")
    with pytest.raises(UnknownGraphError, match="Tanh"):
        SynthesisWithGradient(np, tmp_path / "synthesis.onnx")
    monkeypatch.setattr(codec.checkpoint, "synthesis_path", tmp_path / "synthesis.onnx")
    with pytest.warns(UserWarning, match="no effect .* Tanh"):
        assert codec.encode(image, effort=3) == codec.encode(image)


@pytest.mark.parametrize("load", [load_checkpoint, functools.partial(shipped_checkpoint, FIRST_RELEASE)])
def test_synthesis_matches_onnx_runtime_and_its_gradient_matches_differences(load):
    checkpoint, random = load(), np.random.default_rng(0)
    latents = random.normal(0, 0.3, (1, 3, 5, checkpoint.latent_channels)).astype(np.float16)
    expected = CpuBackend(checkpoint, None).synthesize(latents, np.ones((1, 3, 5, 1), np.float16))[0]
    grid, flat = Grid(np, np.arange(15).reshape(3, 5), 5), latents.reshape(15, -1).astype(np.float32)
    synthesis = SynthesisWithGradient(np, checkpoint.synthesis_path)
    blocks, pullback = synthesis(flat, grid)
    np.testing.assert_allclose(blocks[grid.finer().numbers], expected, atol=0.005)

    direction = random.normal(0, 0.003, flat.shape).astype(np.float32)
    difference = (synthesis(flat + direction, grid)[0] - synthesis(flat - direction, grid)[0]) / 2
    assert (pullback(difference) * direction).sum() == pytest.approx(np.square(difference).sum(), rel=0.01)


def test_the_float_networks_choose_the_coder_s_tables_and_means():
    checkpoint, setting, random = load_checkpoint(), Setting(-110, 0), np.random.default_rng(0)
    entropy, backend, rate = checkpoint.entropy, CpuBackend(checkpoint, None), Rate(np, checkpoint, setting)
    window = Window(np, slice(0, 9), slice(0, 14), 8, len(entropy.passes))
    tiles = Tiles(as_table([(*shape, *setting, 1) for shape in window.tiles.values()]), np.zeros(4, np.int64))
    hyper = np.rint(random.normal(0, 0.6, (tiles.cells, entropy.hyper_channels))).astype(np.int8)
    symbols = np.rint(random.normal(0, 0.6, (tiles.latents, entropy.latent_channels))).astype(np.int16)

    prediction = backend.predict(tiles, hyper)
    (features, levels, means, steps), _ = rate.expect(window, hyper.astype(np.float32))
    if entropy.context:
        backend.predict_second_pass(tiles, prediction, symbols)
        anchors = symbols[window.in_tiles[: window.anchors]].astype(np.float32)
        levels[window.anchors :], shifts, _ = rate.correct(window, features, anchors)
        signed = np.s_[window.anchors :, -shifts.shape[1] :]
        means[signed] += shifts * steps[signed]
    tables = entropy.latent_tables[levels.clip(0, len(entropy.latent_tables) - 1).astype(int)]
    assert (tables == prediction.tables[window.in_tiles]).mean() > 0.995
    np.testing.assert_allclose(means[:, -entropy.mean_channels :], prediction.means[window.in_tiles], 0.01, 0.02)
