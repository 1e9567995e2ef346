"""Comparing trained weights with the starting ones, on images that training never saw."""

import math
import sys

import torch
from torch import Tensor

from unspool.codec.format.header import TUNES
from unspool_export.crops import Crops
from unspool_export.features import FeatureDistance
from unspool_export.networks import Networks
from unspool_export.objective import VISION_CROPS, code, costs, level_weights, random_settings

MOST_IMAGES, SHARE = 24, 0.05
BATCH_SIZE, MOST_BATCHES = 8, 32
NOTICEABLE_PERCENT = 0.5


def split(images: list[list[Tensor]]) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
    """Those to train on, and those to hold out. A single image is only trained on."""
    count = min(MOST_IMAGES, max(1, int(SHARE * len(images))), len(images) - 1)
    return images[count:], images[:count]


@torch.no_grad()
def score(networks: Networks, crops: Crops, features: FeatureDistance | None) -> Tensor:
    """Rows of bits a pixel, PSNR, and rate and cost as the loss weighs them, for each tuning, on fixed crops."""
    device, batches = crops.pixels.device, []
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        for _ in range(min(MOST_BATCHES, 1 + 2 * len(crops.pixels) // (BATCH_SIZE * crops.size**2))):
            blocks, setting = crops.sample(BATCH_SIZE), random_settings(BATCH_SIZE, device, vision=features is not None)
            outcome, weights = code(networks, blocks, setting), level_weights(setting)
            psnr, cost = -10 * (outcome.error + 1e-6).log10(), costs(outcome, blocks, setting, features)
            batches.append(torch.stack([outcome.rate, psnr, weights * outcome.rate, weights * cost], 1))
    figures = torch.stack(batches).mean(0).cpu()
    if features is None:
        return figures.mean(0, keepdim=True)
    return torch.stack([figures[~setting.vision.flatten().bool().cpu()].mean(0), figures[VISION_CROPS].mean(0)])


def report(before: Tensor, after: Tensor, images: int) -> None:
    print(f"On {images} held-out image{'s' * (images > 1)}, over all qualities and with estimated sizes:")
    for tune, (old_rate, old_psnr, weighted_rate, old_cost), (rate, psnr, _, cost) in zip(
        TUNES, before.tolist(), after.tolist(), strict=False
    ):
        # Distortion is counted in the bits that it would take to remove it.
        change = 100 * math.expm1(min((cost - old_cost) / weighted_rate, 10))
        print(
            f"  {tune}: {old_rate:.3f} bits a pixel at {old_psnr:.2f} dB before, {rate:.3f} at {psnr:.2f} dB after: "
            f"about {change:+.1f}% in bytes at equal quality"
        )
        if not change <= NOTICEABLE_PERCENT:
            print(
                f'Warning: for tune="{tune}", the new weights are worse than the starting ones. Keep those, or train '
                "for longer, on more images or with a lower --learning-rate.",
                file=sys.stderr,
            )
