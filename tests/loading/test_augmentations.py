"""Random transforms against the originals: what they can give, and how often."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chi2_contingency, ks_2samp
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from tests.loading import datasets
from unspool.torch import Loader

pytestmark = pytest.mark.filterwarnings("error:The transform")
PICTURE = np.array(Image.fromarray(datasets.PHOTO[:400]).resize((40, 32), Image.Resampling.BOX)) // 4 * 3 + 30


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return datasets.write_images(tmp_path_factory.mktemp("picture") / "a.tar", [datasets.as_file(PICTURE, "BMP")])


@pytest.fixture(scope="module")
def timm():
    return pytest.importorskip("timm.data")


def both(transform, shard, device, count):
    """The loader's outcomes for one picture, and the original's."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    theirs = torch.stack([v2.functional.to_image(transform(Image.fromarray(PICTURE))) for _ in range(count)])
    ((ours, _),) = Loader(shard, count, transform=transform, sampler=[0] * count, device=device, num_workers=0)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return ours.cpu().float(), theirs.float()


def timm_policy(timm, config, interpolation=Image.Resampling.BILINEAR):
    settings = {"translate_const": 9, "img_mean": (124, 116, 104), "interpolation": interpolation}
    make = timm.rand_augment_transform if config.startswith("rand") else timm.auto_augment_transform
    return make(config, settings)


FEW_OUTCOMES = {
    "RandAugment": lambda _: v1.RandAugment(1, 13, fill=[9, 99, 199]),
    "RandAugment v2": lambda _: v2.RandAugment(1, 20, interpolation=InterpolationMode.BILINEAR),
    "TrivialAugmentWide": lambda _: v2.TrivialAugmentWide(2, interpolation=InterpolationMode.BILINEAR),
    "AutoAugment": lambda _: v1.AutoAugment(interpolation=InterpolationMode.BILINEAR),
    "AutoAugment v2": lambda _: v2.AutoAugment(v2.AutoAugmentPolicy.SVHN),
    "timm rand": lambda timm: timm_policy(timm, "rand-m7-n1-p1"),
    "timm increasing": lambda timm: timm_policy(timm, "rand-m9-n1-inc1", Image.Resampling.BICUBIC),
    "timm original": lambda timm: timm_policy(timm, "original"),
    "containers": lambda _: v2.Compose(
        [
            v2.RandomApply([v2.RandomGrayscale(0.3), v2.RandomHorizontalFlip()], 0.6),
            v2.RandomChoice([v2.RandomSolarize(128), v2.RandomPosterize(2, 1), v2.ColorJitter((0.5, 0.5))], [1, 2, 3]),
        ]
    ),
}


@pytest.mark.parametrize("case", FEW_OUTCOMES)
def test_gives_the_originals_outcomes_as_often(case, timm, shard, device):
    ours, theirs = both(FEW_OUTCOMES[case](timm), shard, device, 600)
    outcomes, counts = theirs.flatten(1).unique(dim=0, return_counts=True)
    errors, nearest = (torch.cdist(ours.flatten(1), outcomes, 1) / outcomes.shape[1]).min(1)
    # The original's run may have missed an outcome that is rare. If so, it has about as many that it met only once.
    is_known = errors < 1.5
    assert (~is_known).sum() <= 2 * (counts == 1).sum()
    # Outcomes that hardly differ are counted together.
    alike = (torch.cdist(outcomes, outcomes, 1) / outcomes.shape[1] < 1.5).float().argmax(1)
    table = np.stack([np.bincount(alike, counts, len(alike)), np.bincount(alike[nearest[is_known]], None, len(alike))])
    assert not ((table[0] >= 10) & (table[1] == 0)).any()
    assert chi2_contingency(table[:, table.any(0)]).pvalue > 0.001


def statistics(images):
    return {
        "mean": images.mean((1, 2, 3)),
        "spread": images.std((1, 2, 3)),
        "colour": images.std(1).mean((1, 2)),
        "detail": images.diff(dim=3).abs().mean((1, 2, 3)),
        "top": images[:, :, :6].mean((1, 2, 3)),
        "left": images[:, :, :, :6].mean((1, 2, 3)),
    }


NORMALIZE = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
MANY_OUTCOMES = {
    "torchvision's recipe": lambda _: v2.Compose(
        [v2.RandomResizedCrop(24), v2.TrivialAugmentWide(), *NORMALIZE, v2.RandomErasing(0.5), v2.ToPureTensor()]
    ),
    "before the crop": lambda _: v1.Compose([v1.RandAugment(), v1.RandomResizedCrop(24), v1.ToTensor()]),
    "erasing": lambda _: v2.Compose([*NORMALIZE, v1.RandomErasing(1, value="random")]),
    "SimCLR": lambda timm: timm.create_transform(
        24, is_training=True, color_jitter_prob=0.8, grayscale_prob=0.2, gaussian_blur_prob=0.5
    ),
    "timm's recipe": lambda timm: timm.create_transform(
        24, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="random", re_prob=0.5, re_mode="pixel"
    ),
    "timm weighted": lambda timm: timm.create_transform(
        24, is_training=True, auto_augment="rand-m9-mstd101-t3aw", train_crop_mode="rkrc", re_prob=1, re_count=3
    ),
    "timm 3a": lambda timm: timm.create_transform(24, is_training=True, auto_augment="3a", train_crop_mode="rkrr"),
    "timm AugMix": lambda timm: timm.create_transform(24, is_training=True, auto_augment="augmix-m5-w3"),
}


@pytest.mark.parametrize("case", MANY_OUTCOMES)
def test_is_distributed_as_the_original(case, timm, shard, device):
    ours, theirs = map(statistics, both(MANY_OUTCOMES[case](timm), shard, device, 400))
    pvalues = {name: ks_2samp(ours[name].round(decimals=3), theirs[name].round(decimals=3)).pvalue for name in ours}
    assert min(pvalues.values()) > 0.0005, pvalues


def test_erasing_takes_rectangles_of_the_originals_sizes(shard, device):
    ours, theirs = (
        images[:, 0] == 1
        for images in both(v2.Compose([v2.ToImage(), v2.RandomErasing(1, value=1)]), shard, device, 300)
    )
    assert torch.equal(ours.sum((1, 2)), ours.any(1).sum(1) * ours.any(2).sum(1))
    assert all(ks_2samp(ours.any(axis).sum(1), theirs.any(axis).sum(1)).pvalue > 0.001 for axis in (1, 2))


def test_a_recipe_with_noise_resumes_exactly(timm, shard, device):
    first, resumed = (
        Loader(
            shard, 16, transform=MANY_OUTCOMES["timm's recipe"](timm), sampler=[0] * 32, device=device, num_workers=n
        )
        for n in (0, 1)
    )
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    torch.testing.assert_close(list(resumed), list(batches), rtol=0, atol=0)
