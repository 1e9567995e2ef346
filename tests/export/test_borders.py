import pytest
import torch

from tests.pictures import photograph, psnr
from unspool import Codec
from unspool_export import checkpoints, objective
from unspool_export.borders import Borders
from unspool_export.layers import Setting, fold, unfold

SETTING = Setting(torch.full((1, 1, 1, 1), -0.5), torch.zeros(1, 1, 1, 1))


@pytest.fixture(scope="module")
def networks():
    return checkpoints.restore(Codec(device="cpu").checkpoint).requires_grad_(False)


def borders_where(wanted):
    torch.manual_seed(0)
    drawn = (Borders.random(1, 8, 8, torch.device("cpu")) for _ in range(1000))
    return next(borders for borders in drawn if wanted(*borders))


def blocks_of(image):
    return fold(torch.from_numpy(image).permute(2, 0, 1)[None] / 255 - 0.5, 8)


def test_a_crop_that_ends_early_does_not_see_past_its_end(networks):
    borders = borders_where(lambda rows, columns: rows.inside.sum() == 5 and columns.inside.sum() == 7)
    image, other = photograph(128, 128), photograph(128, 128, 1).copy()
    other[:80, :112] = image[:80, :112]
    first, second = (networks.encode(blocks_of(picture), SETTING, borders) for picture in (image, other))
    assert torch.equal(first.log_scale, second.log_scale) and torch.equal(first.residual, second.residual)


def test_a_rolled_crop_comes_back_in_place(networks):
    borders = borders_where(lambda rows, columns: rows.sources[0, 0] == 4 and columns.sources[0, 0] == 4)
    image = photograph(128, 128)
    decoded = networks.decode(networks.encode(blocks_of(image), SETTING, borders), borders)
    assert psnr(image, (unfold(decoded, 8)[0].permute(1, 2, 0) + 0.5).numpy() * 255) > 28


def test_every_parameter_gets_a_gradient(networks):
    networks.requires_grad_(True)
    setting, blocks = SETTING._replace(vision=torch.ones(1, 1, 1, 1)), blocks_of(photograph(128, 128))
    cost = objective.costs(objective.code(networks, blocks, setting), blocks, setting, None)
    gradients = torch.autograd.grad(objective.loss(cost, setting), list(networks.parameters()))
    networks.requires_grad_(False)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert sum(bool(gradient.any()) for gradient in gradients) > 0.9 * len(gradients)
