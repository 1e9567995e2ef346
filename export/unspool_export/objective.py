"""The rate-distortion loss."""

import math

import torch
from torch import Tensor

from unspool_export.networks import PIXEL_GAIN, SMALLEST_SCALE, Networks

LOG_STEP_RANGE = (-2.35, 0.6)  # From about 40 dB to about 29 dB on photographs.


def random_log_steps(count: int, device: torch.device) -> Tensor:
    """One from each of `count` equal slices of the range, which keeps the gradient's noise down."""
    low, high = LOG_STEP_RANGE
    fractions = (torch.arange(count, device=device) + torch.rand(count, device=device)) / count
    return (low + (high - low) * fractions).view(-1, 1, 1, 1)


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


def rate_distortion(networks: Networks, blocks: Tensor, log_step: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and (loss, bits per pixel, PSNR) to display. Noise stands in for rounding in the rate only."""
    with torch.autocast("cuda", torch.float16, enabled=blocks.is_cuda, cache_enabled=False):
        coded = networks.encode(blocks, log_step)
        decoded = networks.decode(coded)
    pixels = blocks[0].numel() / 3
    bits = gaussian_bits(coded.residual, coded.log_scale).sum((1, 2, 3))
    rate = (bits + logistic_bits(coded.hyper, coded.hyper_log_scale).sum((1, 2, 3))) / pixels
    error = (decoded.float() - blocks).square().mean((1, 2, 3))
    step = log_step.flatten().exp2()
    # At high rates, one more bit saves ln(2) / 6 squared steps of a uniform quantizer's error.
    error_in_bits = 3 * PIXEL_GAIN**2 * error / (math.log(2) / 6 * step**2)
    # Fine steps have larger losses. This weight makes a percent of rate count alike at every quality.
    loss = ((rate + error_in_bits) * step**0.8).mean()
    return loss, torch.stack([loss, rate.mean(), -10 * (error + 1e-6).log10().mean()]).detach()
