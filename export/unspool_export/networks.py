"""The codec's four networks: a mean-scale hyperprior (Minnen et al., 2018) with a light decoder.

blocks -> Analysis -> latents ------------------ round ------> Synthesis -> blocks
                         `-> HyperAnalysis -> round -> ScaleNetwork -> scales and means

"Blocks" are 8x8 squares of RGB pixels in -0.5..0.5, folded into 192 channels. `log_step` is log2 of the step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspool_export.layers import (
    Block,
    IntegerConv,
    SteppedBlock,
    conv,
    doubled,
    eight_bit_relu,
    fold,
    masked,
    per_channel,
    round_through,
    unfold,
)

BLOCK_CHANNELS = 192
LATENT_CHANNELS = 320  # With fewer, detailed photographs level off below 38 dB.
HYPER_CHANNELS = 128
WIDE, NARROW = 192, 128
PIXEL_GAIN = 4.0  # Brings pixels to about unit variance.
SMALLEST_SCALE = 0.11


class Analysis(nn.Module):
    halo = 6  # In latents: how far a latent's pixels reach.

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(BLOCK_CHANNELS, WIDE, 3, gain=0.0)
        self.fine = nn.ModuleList(SteppedBlock(WIDE, WIDE) for _ in range(4))
        self.down = conv(4 * WIDE, LATENT_CHANNELS, 1, gain=0.0)
        self.coarse = nn.ModuleList(SteppedBlock(LATENT_CHANNELS, WIDE) for _ in range(3))

    def forward(self, blocks: Tensor, log_step: Tensor, inside: Tensor | None = None) -> Tensor:
        inside_fine = doubled(inside)
        features = masked(self.stem(blocks * PIXEL_GAIN), inside_fine)
        for block in self.fine:
            features = block(features, inside_fine, log_step)
        features = masked(self.down(fold(features, 2)), inside)
        for block in self.coarse:
            features = block(features, inside, log_step)
        return features


class HyperAnalysis(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(2 * LATENT_CHANNELS, WIDE, 1, gain=2.0)
        self.down = conv(4 * WIDE, WIDE, 1, gain=1.5)
        self.block = SteppedBlock(WIDE, WIDE)
        self.head = conv(4 * WIDE, HYPER_CHANNELS, 1, gain=2.0)

    def forward(self, latents: Tensor, log_step: Tensor, inside: Tensor | None = None) -> Tensor:
        activity = (1 + latents.abs() * (-math.log(2) * log_step).exp().to(latents.dtype)).log()
        features = self.down(fold(functional.silu(self.stem(torch.cat([latents, activity], 1))), 2))
        inside = None if inside is None else functional.avg_pool2d(inside, 2)
        return self.head(fold(self.block(masked(features, inside), inside, log_step), 2))


class ScaleNetwork(nn.Module):
    """Gives each latent's log scale, in steps, and its mean. The decoder runs it in integers."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(
            [
                IntegerConv(HYPER_CHANNELS, WIDE, 3, upsample=2),
                IntegerConv(WIDE, NARROW, 3, upsample=2, gain=1.4),
                IntegerConv(NARROW, 256, 3, gain=1.4),
            ]
        )
        self.head = IntegerConv(256, 2 * LATENT_CHANNELS, 1, gain=0.05)

    def forward(self, features: Tensor, log_step: Tensor) -> list[Tensor]:
        for layer in self.hidden:
            features = eight_bit_relu(layer(features, log_step))
        return self.head(features, log_step).chunk(2, 1)


class Synthesis(nn.Module):
    """Its 1x1 convolutions have no bias, so they keep the gutter at zero without a mask."""

    halo = 4  # In latents: how far a pixel's latents reach.

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(LATENT_CHANNELS, WIDE, 1, bias=False)
        self.coarse = nn.ModuleList(Block(WIDE, WIDE, bias=False) for _ in range(2))
        self.up = conv(LATENT_CHANNELS + WIDE, 4 * NARROW, 1, gain=0.0, bias=False)
        self.fine = nn.ModuleList(Block(NARROW, NARROW, bias=False) for _ in range(2))
        self.head = conv(NARROW, BLOCK_CHANNELS, 3, gain=0.0)

    def forward(self, latents: Tensor, inside: Tensor | None = None) -> Tensor:
        features = self.stem(latents)
        for block in self.coarse:
            features = block(features, inside)
        features = unfold(self.up(torch.cat([features, latents.to(features.dtype)], 1)), 2)
        inside_fine = doubled(inside)
        for block in self.fine:
            features = block(features, inside_fine)
        return self.head(features) / PIXEL_GAIN


class Coded(NamedTuple):
    """What the entropy coder would be given, before rounding."""

    hyper: Tensor
    hyper_log_scale: Tensor
    residual: Tensor  # The latent minus its mean, in steps.
    log_scale: Tensor
    mean: Tensor
    step: Tensor


class Networks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.analysis = Analysis()
        self.hyper_analysis = HyperAnalysis()
        self.scales = ScaleNetwork()
        self.synthesis = Synthesis()
        # Each latent channel's log2 step, and each hyper channel's log scale, is linear in log_step.
        self.step_base, self.step_slope = per_channel(LATENT_CHANNELS), per_channel(LATENT_CHANNELS, 1.0)
        self.hyper_base, self.hyper_slope = per_channel(HYPER_CHANNELS), per_channel(HYPER_CHANNELS)

    def encode(self, blocks: Tensor, log_step: Tensor) -> Coded:
        latents = self.analysis(blocks, log_step)
        hyper = self.hyper_analysis(latents, log_step).float().clamp(-127, 127)
        log_scale, mean = self.scales(round_through(hyper), log_step)
        step = (self.step_base + self.step_slope * log_step).exp2()
        hyper_log_scale = self.hyper_base + self.hyper_slope * log_step
        return Coded(hyper, hyper_log_scale, (latents - mean) / step, log_scale, mean, step)

    def decode(self, coded: Coded) -> Tensor:
        return self.synthesis(round_through(coded.residual) * coded.step + coded.mean)

    @torch.no_grad()
    def start_from_principal_components(self, blocks: Tensor) -> None:
        """Make the linear path the best orthogonal transform for these images, so that every channel starts useful.

        Features are divided by the square root of their spread. That evens out the networks' inputs, and the
        per-channel steps undo it. The strongest come last, where a sum kept in FP16 rounds them least often.
        """
        pixels = blocks.double() * PIXEL_GAIN
        fine_axes, fine_spread = _principal_components(pixels)
        kept = functional.conv2d(pixels, fine_axes[-NARROW:, :, None, None])
        axes, spread = (part[-LATENT_CHANNELS:] for part in _principal_components(fold(kept, 2)))
        fine_root, root = fine_spread.sqrt(), spread.sqrt()[:, None]
        kept_root = fine_root[-NARROW:].repeat(4)

        self.analysis.stem.weight[:, :, 1, 1] = fine_axes / fine_root[:, None]
        down = functional.pad((axes * kept_root / root).view(-1, 4, NARROW), (WIDE - NARROW, 0))
        self.analysis.down.weight[:, :, 0, 0] = down.flatten(1)
        self.synthesis.up.weight[:, WIDE:, 0, 0] = (axes * root / kept_root).T
        self.synthesis.head.weight[:, :, 1, 1] = (fine_axes * fine_root[:, None])[-NARROW:].T
        self.step_base[:, 0] = -root.log2()
        self.scales.head.bias[:LATENT_CHANNELS, 0, 0] = spread.log()
        self.scales.head.slope[:LATENT_CHANNELS] = -math.log(2)


def _principal_components(features: Tensor) -> tuple[Tensor, Tensor]:
    """Axes as rows, weakest first, and the spread along each."""
    samples = features.transpose(0, 1).flatten(1)
    variances, axes = torch.linalg.eigh(samples @ samples.T / samples.shape[1])
    return axes.T, variances.clamp_min(1e-3).sqrt()
