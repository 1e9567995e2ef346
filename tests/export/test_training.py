import numpy as np
import pytest
import torch

from tests.pictures import photograph, psnr
from unspool import Codec, InputError, SetupError
from unspool.codec import load_checkpoint
from unspool.codec.format.bitstream import STEP_OCTAVE
from unspool_export import checkpoints, objective, runs, starting, training
from unspool_export.features import FeatureDistance
from unspool_export.layers import Setting, fold, unfold
from unspool_export.networks import Networks

SMALL = ("--batch-size", 2, "--crop", 64, "--no-compile")


def setting(log_step=0.0, vision=0.0):
    return Setting(torch.full((1, 1, 1, 1), log_step), torch.full((1, 1, 1, 1), vision))


@pytest.mark.parametrize("tune", load_checkpoint().tunes)
def test_the_checkpoint_does_what_the_pytorch_networks_do(monkeypatch, tune):
    codec, image = Codec(device="cpu"), photograph(256, 256)
    networks = checkpoints.restore(codec.checkpoint)
    blocks = fold(torch.from_numpy(image).permute(2, 0, 1)[None] / 255 - 0.5, 8)
    with torch.no_grad():
        coded = networks.encode(blocks, setting(codec.checkpoint.step(4, tune) / STEP_OCTAVE, float(tune == "vision")))
        expected = (unfold(networks.decode(coded), 8)[0].permute(1, 2, 0) + 0.5).clamp(0, 1).numpy() * 255
        bits = objective.gaussian_bits(coded.residual, coded.log_scale).sum().item()
    monkeypatch.setattr(codec.checkpoint, "rounding", np.full_like(codec.checkpoint.rounding, 0.5))
    monkeypatch.setattr(codec.checkpoint, "skipped_tables", 0)
    monkeypatch.setattr(codec.checkpoint, "analysis_leads", [0, 0])
    data = codec.encode(image, 4, tune)
    assert psnr(image, codec.decode(data)) == pytest.approx(psnr(image, expected), abs=0.05)
    assert 0.75 * bits < 8 * len(data) < bits  # Noise costs more than rounding does.


def test_fine_tuning_survives_an_interruption(export, photographs, tmp_path, device, monkeypatch, capsys):
    command = ("train", photographs, tmp_path, "--steps", 4, "--learning-rate", 1e-5, "--device", device, *SMALL)
    rate = training.TrainingSchedule.rate

    def interrupted(schedule, steps, seconds):
        if steps == 2:
            raise KeyboardInterrupt
        return rate(schedule, steps, seconds)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(training.TrainingSchedule, "rate", interrupted)
        export(*command)
    assert runs.load_state(tmp_path)[1]["steps"] == 2
    with pytest.raises(SystemExit, match="--resume"):
        export(*command)
    export(*command, "--resume")
    printed = capsys.readouterr()
    assert "step 4" in printed.err and "On 1 held-out image" in printed.out

    tuned, shipped, image = Codec(tmp_path, "cpu"), Codec(device="cpu"), photograph(256, 256)
    data, before = tuned.encode(image), shipped.encode(image)
    assert psnr(image, tuned.decode(data)) > psnr(image, shipped.decode(before)) - 0.5
    assert len(data) < 1.1 * len(before)
    with pytest.raises(InputError, match=load_checkpoint(tmp_path).identity):
        shipped.decode(data)
    with pytest.raises(SystemExit, match="already holds a checkpoint"):
        export(*command)


def test_training_from_scratch_lowers_the_loss(export, photographs, tmp_path):
    def loss(networks):
        torch.manual_seed(0)
        blocks = fold(torch.from_numpy(photograph(128, 192)).permute(2, 0, 1)[None] / 255 - 0.5, 8)
        return objective.costs(objective.code(networks, blocks, setting()), blocks, setting(), None).item()

    common = (*SMALL, "--no-export", "--learning-rate", 1e-4)
    export("train", photographs, tmp_path / "a", "--start", "scratch", "--steps", 1, *common)
    # The principal components are too good a start for a few small batches to show a gain, so they are spoilt first.
    state = runs.load_tensors(tmp_path / "a/training.pt")
    state["weights"]["synthesis.head.weight"] += 0.03 * torch.randn(192, 128, 3, 3)
    torch.save(state, tmp_path / "spoilt.pt")
    export("train", photographs, tmp_path / "b", "--start", tmp_path / "spoilt.pt", "--steps", 30, *common)
    start, spoilt, trained = (loss(runs.load_state(tmp_path / name)[0]) for name in ("a", "spoilt.pt", "b"))
    assert start < trained < 0.99 * spoilt


def test_the_feature_loss_trains_both_tunings_and_worse_weights_get_a_warning(export, photographs, tmp_path, capsys):
    try:
        distance = FeatureDistance(torch.device("cpu"))
    except SetupError as error:
        pytest.skip(str(error))
    codec, image = Codec(device="cpu"), photograph(256, 256)
    psnr_file, vision_file = codec.encode(image, 3), codec.encode(image, 2, "vision")
    pictures = np.stack([image, codec.decode(psnr_file), codec.decode(vision_file)])
    original, *decoded = fold(torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255 - 0.5, 8).split(1)
    distances = [(torch.manual_seed(0), distance(original, picture).item())[1] for picture in decoded]
    assert len(vision_file) < len(psnr_file) and distances[1] < distances[0]

    options = ("--steps", 2, "--learning-rate", 3e-3, "--feature-loss", "--no-export", "--device", "cpu")
    export("train", photographs, tmp_path, *options, *SMALL)
    assert runs.load_state(tmp_path)[1]["tunes"] == ["psnr", "vision"]
    assert 'for tune="vision", the new weights are worse' in capsys.readouterr().err
    with pytest.raises(SystemExit, match="began with --feature-loss"):
        export("train", photographs, tmp_path, "--resume", "--steps", 3, *SMALL)


def test_lightening_keeps_the_linear_path():
    torch.manual_seed(0)
    heavy, latents = Networks(heavy=True).requires_grad_(False), torch.randn(1, 320, 3, 3)
    for name, weight in heavy.synthesis.named_parameters():
        weight.normal_(std=1e-9 if "mix" in name else 0.05)
    light = starting.lightened(heavy)
    latents[:, 0] = 0  # This channel becomes the tuning's mark.
    assert not light.heavy and torch.allclose(light.synthesis(latents), heavy.synthesis(latents), atol=1e-3)


def test_training_refuses_bad_arguments(export, photographs, tmp_path):
    for arguments, message in [
        ((tmp_path / "absent", tmp_path / "out"), "not a folder"),
        ((tmp_path, tmp_path / "out"), "no readable image"),
        ((photographs, tmp_path / "out", "--crop", 100), "multiple of 64"),
        ((photographs, tmp_path / "out", "--resume"), "no run to resume"),
    ]:
        with pytest.raises(SystemExit, match=message):
            export("train", *arguments)
    with pytest.raises(SystemExit, match="weights only"):
        export("onnx", photographs / "0.png", tmp_path / "out")


@pytest.mark.gpu
def test_polygraphy_finds_that_tensorrt_and_onnx_runtime_agree(export, capsys):
    export("check")
    assert capsys.readouterr().out.count("agree") == 3
