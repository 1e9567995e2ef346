import functools

import numpy as np
import pytest
import torch
from compressai import models

from tests.pictures import largest_difference, photograph, psnr
from unspool import Codec, InputError
from unspool_export.compressai_import import convert


def as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None] / 255


@functools.cache
def briefly_trained(architecture):
    torch.manual_seed(0)
    model, random = architecture(24, 40), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    pictures = torch.cat([as_tensor(photograph(256, 256, number)) for number in range(3)])
    for top, left in random.integers(0, 192, (250, 2)):
        batch = pictures[..., top : top + 64, left : left + 64]
        result = model(batch)
        rate = sum(-part.log2().sum() for part in result["likelihoods"].values()) / batch[:, 0].numel()
        optimizer.zero_grad()
        (rate + 650 * (result["x_hat"] - batch).square().mean() + 1e-3 * model.aux_loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.eval().update(force=True, update_quantiles=True)
    return model


@pytest.fixture(scope="module", params=[models.FactorizedPrior, models.ScaleHyperprior])
def converted(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("compressai"), briefly_trained(request.param)
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": state}, folder / "model.pth.tar")
    return model, convert(folder / "model.pth.tar", folder / "checkpoint").folder


def test_it_matches_the_original(converted, device):
    model, folder = converted
    codec, image = Codec(folder, device), photograph(512, 768, 1)
    with torch.no_grad():
        original = model.compress(as_tensor(image))
        expected = model.decompress(**original)["x_hat"][0].permute(1, 2, 0).mul(255).round().numpy()
    data = codec.encode(image)
    assert abs(psnr(image, codec.decode(data)) - psnr(image, expected)) < 0.1
    assert abs(len(data) / sum(len(strings[0]) for strings in original["strings"]) - 1) < 0.08
    assert largest_difference(codec.decode(data), Codec(folder, "cpu").decode(data)) <= 2
    with pytest.raises(InputError, match="other weights"):
        Codec(device="cpu").decode(data)


def test_regions_and_batches_keep_their_pixels(converted, device):
    codec = Codec(converted[1], device)
    files = [codec.encode(photograph(150, 201)), codec.encode(photograph(33, 17, 1))]
    alone = [codec.decode(file) for file in files]
    assert max(map(largest_difference, codec.decode_batch(files), alone)) <= 1
    assert largest_difference(codec.decode(files[0], (64, 80, 32, 48)), alone[0][64:96, 80:128]) <= 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: models.MeanScaleHyperprior(8, 8).state_dict(), "predicts means"),
        (lambda: models.JointAutoregressiveHierarchicalPriors(8, 12).state_dict(), "autoregressive"),
        (lambda: models.FactorizedPriorReLU(8, 8).state_dict(), "g_a.1.gamma is missing"),
        (lambda: torch.nn.Linear(2, 2).state_dict(), "lacks the four convolutions"),
        (lambda: models.FactorizedPrior(8, 8), "pickled objects"),
        (lambda: [1, 2], "holds a list"),
    ],
)
def test_other_files_are_refused(export, tmp_path, make, reason):
    torch.save(make(), tmp_path / "model.pth")
    with pytest.raises(SystemExit, match=reason):
        export("from-compressai", tmp_path / "model.pth", tmp_path / "checkpoint")
    assert not (tmp_path / "checkpoint").exists()
