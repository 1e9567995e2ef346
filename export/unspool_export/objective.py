"""The rate-distortion loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unspool_export.borders import Borders
from unspool_export.features import FeatureDistance
from unspool_export.layers import Setting, unfold
from unspool_export.networks import PIXEL_GAIN, SMALLEST_SCALE, Networks

LOG_STEP_RANGE = (-2.35, 0.6)  # From about 40 dB to about 29 dB on photographs.
VISION_CROPS = slice(1, None, 4)  # Those of a batch that have tune="vision", when it is trained.
# For tune="vision": what squared error still counts for, and the bits a pixel that a unit of feature distance costs.
VISION_ERROR_WEIGHT, FEATURE_WEIGHT = 0.12, 0.22
FEATURE_EXPONENT = 1.7  # That cost grows with this power of the step's fineness.
LOSS_CEILING = 2.5  # About the loss of the most detailed photographs.


def random_settings(count: int, device: torch.device, *, vision: bool) -> Setting:
    """A step from each of `count` equal slices of the range, which keeps the gradient's noise down."""
    low, high = LOG_STEP_RANGE
    numbers = torch.arange(count, device=device).view(-1, 1, 1, 1)
    log_step = low + (high - low) * (numbers + torch.rand(numbers.shape, device=device)) / count
    is_vision = torch.zeros_like(log_step)
    is_vision[VISION_CROPS].fill_(vision)
    return Setting(log_step, is_vision)


def _scale(log_scale: Tensor) -> Tensor:
    """The scale, bounded softly from below so that a gradient can always raise it again."""
    return (SMALLEST_SCALE**4 + (4 * log_scale.clamp(-20, 6)).exp()) ** 0.25


def _noisy_distance(values: Tensor) -> Tensor:
    return (values + torch.rand_like(values) - 0.5).abs()


def gaussian_bits(values: Tensor, log_scale: Tensor) -> Tensor:
    distance, width = _noisy_distance(values), _scale(log_scale) * math.sqrt(2)
    mass = 0.5 * (torch.erfc((distance - 0.5) / width) - torch.erfc((distance + 0.5) / width))
    # A faint wide tail keeps outliers' cost finite and their gradient alive, as the fitted tables do.
    tail = 1e-4 / (4 * width + 1) / (1 + (distance / (width + 1)) ** 2) ** 2
    return -(mass + tail).log2()


def logistic_bits(values: Tensor, log_scale: Tensor) -> Tensor:
    distance, width = _noisy_distance(values), _scale(log_scale) * 0.55
    return -(torch.sigmoid((0.5 - distance) / width) - torch.sigmoid((-0.5 - distance) / width) + 1e-12).log2()


class Outcome(NamedTuple):
    """What coding does to each crop."""

    rate: Tensor  # in bits a pixel
    error: Tensor  # mean squared
    decoded: Tensor


def _emphasis(blocks: Tensor, borders: Borders, setting: Setting) -> Tensor:
    """A weight for each block. Convolutions see zeros past an image's edge, which shows most in a flat colour."""
    flat = (blocks[:, 3:] == blocks[:, :-3]).all(1, keepdim=True)
    counts = (2 * axis.inside.sum(1).view(-1, 1, 1, 1) for axis in borders)
    rows, columns = (
        torch.arange(side, device=blocks.device) % (count - 1) == 0
        for side, count in zip(blocks.shape[2:], counts, strict=True)
    )
    # The feature loss does not mind a tinted corner, so there the error counts in full for either tuning.
    discount = 1 + setting.vision * (VISION_ERROR_WEIGHT - 1)
    return 1 + flat * (3 + (7 * (rows.mT | columns) + 100 * (rows.mT & columns)) / discount)


def code(networks: Networks, blocks: Tensor, setting: Setting) -> Outcome:
    """Noise stands in for rounding in the rate only."""
    borders = Borders.random(len(blocks), blocks.shape[2] // 2, blocks.shape[3] // 2, blocks.device)
    with torch.autocast("cuda", torch.float16, enabled=blocks.is_cuda, cache_enabled=False):
        coded = networks.encode(blocks, setting, borders)
        decoded = networks.decode(coded, borders).float().where(unfold(borders.inside.repeat(1, 4, 1, 1), 2), blocks)
    bits = (gaussian_bits(coded.residual, coded.log_scale) * borders.inside).sum((1, 2, 3))
    bits = bits + logistic_bits(coded.hyper, coded.hyper_log_scale).sum((1, 2, 3))
    difference = decoded - blocks
    # The decoder clamps, so going past black or white is nearly free where the image is black or white.
    difference = torch.where((blocks.abs() >= 0.5) & (difference * blocks > 0), difference / 8, difference)
    error = (difference.square() * _emphasis(blocks, borders, setting)).mean((1, 2, 3))
    return Outcome(bits / (blocks[0].numel() / 3), error, decoded)


def costs(outcome: Outcome, blocks: Tensor, setting: Setting, features: FeatureDistance | None) -> Tensor:
    """Each crop's rate and distortion together, in bits a pixel."""
    step = setting.log_step.flatten().exp2()
    # At high rates, one more bit saves ln(2) / 6 squared steps of a uniform quantizer's error.
    distortion = 3 * PIXEL_GAIN**2 * outcome.error / (math.log(2) / 6 * step**2)
    if features is not None:
        distance = features(blocks[VISION_CROPS], outcome.decoded[VISION_CROPS])
        distortion[VISION_CROPS] = (
            VISION_ERROR_WEIGHT * distortion[VISION_CROPS]
            + FEATURE_WEIGHT * distance / step[VISION_CROPS] ** FEATURE_EXPONENT
        )
    return outcome.rate + distortion


def level_weights(setting: Setting) -> Tensor:
    """Fine steps cost more. These make a percent of rate count alike at every quality."""
    return (0.8 * setting.log_step.flatten()).exp2()


def loss(crop_costs: Tensor, setting: Setting) -> Tensor:
    weighted = crop_costs * level_weights(setting)
    # Noise and saturated patterns cost a hundred times what a photograph does, and would take the networks over.
    return (weighted * (LOSS_CEILING / weighted.detach()).clamp(max=1)).mean()
