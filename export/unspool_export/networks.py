"""The codec's networks: a mean-scale hyperprior (Minnen et al., 2018) with a light decoder.

blocks -> Analysis -> latents ------------------ round ------> Synthesis -> blocks
                         `-> HyperAnalysis -> round -> ScaleNetwork -> scales, means and gains

"Blocks" are 8x8 squares of RGB pixels in -0.5..0.5, folded into 192 channels. A gain makes the quantizer finer or
coarser at one place. Latents are coded in two passes, as the squares of a chequerboard (He et al., 2021): the anchors
first, and then the others, whose scales and means `ContextNetwork` corrects from the four anchors around each.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspool.codec.learned.entropy.model import (
    CHANNELS_A_GAIN,
    GAIN_BOUND,
    SIGNED_CHANNELS,
    SIGNED_FACTOR,
)
from unspool_export.borders import Borders
from unspool_export.layers import (
    ACTIVATION_UNIT,
    Block,
    IntegerConv,
    Setting,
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

    def forward(self, blocks: Tensor, log_step: Tensor, vision: Tensor, inside: Tensor | None = None) -> Tensor:
        setting, inside_fine = Setting(log_step, vision), doubled(inside)
        features = masked(self.stem(blocks * PIXEL_GAIN), inside_fine)
        for block in self.fine:
            features = block(features, inside_fine, setting)
        features = masked(self.down(fold(features, 2)), inside)
        for block in self.coarse:
            features = block(features, inside, setting)
        return features


class HyperAnalysis(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(2 * LATENT_CHANNELS, WIDE, 1, gain=2.0)
        self.down = conv(4 * WIDE, WIDE, 1, gain=1.5)
        self.block = SteppedBlock(WIDE, WIDE)
        self.head = conv(4 * WIDE, HYPER_CHANNELS, 1, gain=2.0)

    def forward(self, latents: Tensor, log_step: Tensor, vision: Tensor, inside: Tensor | None = None) -> Tensor:
        activity = (1 + latents.abs() * (-math.log(2) * log_step).exp().to(latents.dtype)).log()
        features = self.down(fold(functional.silu(self.stem(torch.cat([latents, activity], 1))), 2))
        inside = None if inside is None else functional.avg_pool2d(inside, 2)
        return self.head(fold(self.block(masked(features, inside), inside, Setting(log_step, vision)), 2))


def _as_last_channels(values: Tensor) -> Tensor:
    return functional.pad(values, (0, 0, 0, 0, LATENT_CHANNELS - values.shape[1], 0))


class ScaleNetwork(nn.Module):
    """Gives its last features, and each latent's log scale in steps, mean and gain. The decoder runs it in integers."""

    def __init__(self, width: int, mean_channels: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(
            [
                IntegerConv(HYPER_CHANNELS, WIDE, 3, upsample=2),
                IntegerConv(WIDE, NARROW, 3, upsample=2, gain=1.4),
                IntegerConv(NARROW, width, 3, gain=1.4),
            ]
        )
        self.head = IntegerConv(width, LATENT_CHANNELS + mean_channels, 1, gain=0.05)
        self.gains = IntegerConv(width, LATENT_CHANNELS // CHANNELS_A_GAIN, 1, gain=0.0)

    def forward(self, features: Tensor, setting: Setting) -> tuple[Tensor, ...]:
        for layer in self.hidden:
            features = eight_bit_relu(layer(features, setting))
        gains = self.gains(features, setting).clamp(-GAIN_BOUND, GAIN_BOUND).repeat_interleave(CHANNELS_A_GAIN, 1)
        log_scale, mean = self.head(features, setting).tensor_split([LATENT_CHANNELS], 1)
        return features, log_scale, _as_last_channels(mean), gains


def activity_levels(total: Tensor) -> Tensor:
    """The 8-bit input that stands for the sum of four neighbours' magnitudes."""
    return round_through(24 * (1 + total.clamp(max=255)).log2())


class ContextNetwork(nn.Module):
    """Gives a latent's log scale and a correction to its mean, both in steps, from its neighbours' symbols."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inputs = width + LATENT_CHANNELS + 4 * SIGNED_CHANNELS
        self.hidden = IntegerConv(inputs, NARROW, 1)
        self.head = IntegerConv(inputs + NARROW, LATENT_CHANNELS + SIGNED_CHANNELS, 1, gain=0.0)

    def forward(self, features: Tensor, symbols: Tensor, setting: Setting) -> tuple[Tensor, Tensor]:
        tall = torch.cat([symbols[:, :, 1:2], symbols, symbols[:, :, -2:-1]], 2)
        wide = torch.cat([symbols[..., 1:2], symbols, symbols[..., -2:-1]], 3)
        up, down, left, right = neighbours = tall[:, :, :-2], tall[:, :, 2:], wide[..., :-2], wide[..., 2:]
        activity = activity_levels(up.abs() + down.abs() + left.abs() + right.abs())
        signed = [(SIGNED_FACTOR * neighbour[:, -SIGNED_CHANNELS:]).clamp(-128, 127) for neighbour in neighbours]
        inputs = torch.cat([features, *(levels * ACTIVATION_UNIT for levels in (activity, *signed))], 1)
        outputs = self.head(torch.cat([inputs, eight_bit_relu(self.hidden(inputs, setting))], 1), setting)
        log_scale, shift = outputs.split([LATENT_CHANNELS, SIGNED_CHANNELS], 1)
        return log_scale, _as_last_channels(shift)


class Synthesis(nn.Module):
    """Shaped by TensorRT's profile, where a concatenation or a fine 1x1 layer costs over half as much as a 3x3 one.

    Its stem has no bias, so it keeps the gutter at zero without a mask. The codec cuts the graph at the two masks.
    """

    halo = 2  # In latents: how far a pixel's latents reach.

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(LATENT_CHANNELS, WIDE, 1, bias=False)
        self.coarse = conv(WIDE, WIDE, 3, gain=2.0)
        self.mix = conv(WIDE, 4 * NARROW, 1, gain=0.02, bias=False)
        self.up = conv(LATENT_CHANNELS, 4 * NARROW, 1, gain=0.0, bias=False)
        self.fine = conv(NARROW, NARROW, 3)
        self.fine_gain = per_channel(NARROW, 0.02)
        self.head = conv(NARROW, BLOCK_CHANNELS, 3, gain=0.0)

    def forward(self, latents: Tensor, inside: Tensor | None = None) -> Tensor:
        change = self.mix(functional.silu(self.coarse(self.stem(latents))))
        inside_fine = doubled(inside)
        features = masked(unfold(self.up(latents) + change, 2), inside_fine)
        features = masked(features + functional.silu(self.fine(features)) * self.fine_gain, inside_fine)
        return self.head(features) / PIXEL_GAIN


class HeavySynthesis(nn.Module):
    halo = 4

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


class Unrounded(NamedTuple):
    """What the entropy coder would be given, before rounding."""

    hyper: Tensor
    hyper_log_scale: Tensor
    residual: Tensor  # The latent minus its mean, in steps.
    log_scale: Tensor
    mean: Tensor
    step: Tensor


class Networks(nn.Module):
    def __init__(self, *, heavy: bool = False) -> None:
        """`heavy` is the shape of version 1's weights, which is slower to decode."""
        super().__init__()
        self.heavy, width = heavy, 256 if heavy else NARROW
        self.analysis = Analysis()
        self.hyper_analysis = HyperAnalysis()
        self.scales = ScaleNetwork(width, LATENT_CHANNELS if heavy else SIGNED_CHANNELS)
        self.synthesis = HeavySynthesis() if heavy else Synthesis()
        self.context = ContextNetwork(width)
        # Each latent channel's log2 step, and each hyper channel's log scale, is linear in the setting.
        self.step_base, self.step_slope = per_channel(LATENT_CHANNELS), per_channel(LATENT_CHANNELS, 1.0)
        self.hyper_base, self.hyper_slope = per_channel(HYPER_CHANNELS), per_channel(HYPER_CHANNELS)
        self.vision_step, self.vision_hyper = per_channel(LATENT_CHANNELS), per_channel(HYPER_CHANNELS)
        self.vision_marks = per_channel(LATENT_CHANNELS)  # They tell the synthesis network the tuning.

    def encode(self, blocks: Tensor, setting: Setting, borders: Borders | None = None) -> Unrounded:
        def rearranged(values: Tensor, order: str) -> Tensor:
            return values if borders is None else borders.rearranged(values, order)

        (log_step, vision), inside = setting, None if borders is None else borders.inside
        latents = rearranged(self.analysis(masked(blocks, doubled(inside)), log_step, vision, inside), "sources")
        hyper = self.hyper_analysis(latents, log_step, vision).float().clamp(-127, 127)
        hyper_log_scale = self.hyper_base + self.hyper_slope * log_step + self.vision_hyper * vision
        features, log_scale, mean, gain = self.scales(round_through(hyper), setting)
        step = (self.step_base + self.step_slope * log_step + self.vision_step * vision + gain).exp2()
        residual = (latents - mean) / step

        # An anchor's neighbours are not anchors, so the context's answers for anchors would be cheating.
        rows, columns = (torch.arange(side, device=blocks.device) for side in latents.shape[2:])
        anchors = (rows[:, None] + columns) % 2 == 0
        later_log_scale, shift = self.context(features, rearranged(round_through(residual), "neighbours"), setting)
        log_scale, shift = torch.where(anchors, log_scale, later_log_scale), torch.where(anchors, 0, shift)
        mean = mean + shift * step + self.vision_marks * vision
        return Unrounded(hyper, hyper_log_scale, residual - shift, log_scale, mean, step)

    def decode(self, coded: Unrounded, borders: Borders | None = None) -> Tensor:
        latents = round_through(coded.residual) * coded.step + coded.mean
        if borders is None:
            return self.synthesis(latents)
        return self.synthesis(borders.rearranged(latents, "places") * borders.inside, borders.inside)
