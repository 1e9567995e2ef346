"""Building blocks of the codec's networks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATION_UNIT = 1 / 32  # What one level of the scale network's 8-bit activations is worth.


class Setting(NamedTuple):
    """What each image of a batch is coded for. Both are [images, 1, 1, 1]."""

    log_step: Tensor  # log2 of the quantizer's step
    vision: Tensor  # 0 for tune="psnr", 1 for tune="vision"


def round_through(values: Tensor) -> Tensor:
    """Round, with the gradient of the identity."""
    return values + (values.round() - values).detach()


def fold(image: Tensor, size: int) -> Tensor:
    """Move size x size squares into channels ordered (row, column, channel), which is cheap in NHWC memory."""
    batch, channels, height, width = image.shape
    shape = (batch, channels * size * size, height // size, width // size)
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic("::SpaceToDepth", [image], {"blocksize": size}, dtype=image.dtype, shape=shape)
    squares = image.permute(0, 2, 3, 1).reshape(batch, shape[2], size, shape[3], size * channels)
    return squares.transpose(2, 3).reshape(batch, shape[2], shape[3], shape[1]).permute(0, 3, 1, 2)


def unfold(folded: Tensor, size: int) -> Tensor:
    """The inverse of `fold`."""
    batch, channels, height, width = folded.shape
    shape = (batch, channels // size**2, height * size, width * size)
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic("::DepthToSpace", [folded], {"blocksize": size}, dtype=folded.dtype, shape=shape)
    squares = folded.permute(0, 2, 3, 1).reshape(batch, height, width, size, channels // size)
    return squares.transpose(2, 3).reshape(batch, shape[2], shape[3], shape[1]).permute(0, 3, 1, 2)


def masked(features: Tensor, inside: Tensor | None) -> Tensor:
    """Zero what lies outside the image, so that a convolution sees zero padding there, whatever shares the canvas.

    TensorRT fuses the product into the convolution before it. The clamp removes infinities and, on a GPU, NaNs, which
    the product would carry from one hostile file across the gutter into its neighbours.
    """
    return features if inside is None else features.clamp(-6e4, 6e4) * inside


def doubled(inside: Tensor | None) -> Tensor | None:
    return None if inside is None else unfold(torch.cat([inside] * 4, 1), 2)


def conv(inputs: int, outputs: int, size: int, gain: float = 1.0, *, bias: bool = True) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)
    nn.init.normal_(layer.weight, std=gain / (size * inputs**0.5))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def per_channel(channels: int, value: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full((channels, 1, 1), value))


class Block(nn.Module):
    """A residual block. Its input must be zero outside the image, and its output is."""

    def __init__(self, channels: int, hidden: int, *, bias: bool = True) -> None:
        super().__init__()
        self.spatial = conv(channels, hidden, 3, gain=2.0)
        self.mix = conv(hidden, channels, 1, gain=0.02, bias=bias)

    def forward(self, features: Tensor, inside: Tensor | None) -> Tensor:
        return masked(features + self.mix(functional.silu(self.spatial(features))), inside)


class SteppedBlock(Block):
    """A residual block that knows the quantizer step and the tuning."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__(channels, hidden)
        self.gain = per_channel(hidden)
        self.shift = per_channel(hidden)
        self.vision_gain = per_channel(hidden)
        self.vision_shift = per_channel(hidden)

    def forward(self, features: Tensor, inside: Tensor | None, setting: Setting) -> Tensor:  # type: ignore[override]
        hidden = self.spatial(features)
        gain = (self.gain * setting.log_step + self.vision_gain * setting.vision).exp().to(hidden.dtype)
        shift = (self.shift * setting.log_step + self.vision_shift * setting.vision).to(hidden.dtype)
        return masked(features + self.mix(functional.silu(hidden * gain + shift)), inside)


def quantize_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Split a convolution's weights into 8-bit integers and one unit for each output channel."""
    magnitude = weight.detach().abs()
    # The second bound keeps every sum below 2^24, where float32 arithmetic on integers is exact.
    unit = torch.maximum(magnitude.amax((1, 2, 3), keepdim=True) / 127, magnitude.sum((1, 2, 3), keepdim=True) / 60_000)
    unit = unit.clamp_min(1e-7)
    return round_through(weight / unit), unit


class IntegerConv(nn.Module):
    """A convolution trained with its weights rounded to 8 bits, and a bias that is linear in the setting."""

    def __init__(self, inputs: int, outputs: int, size: int, upsample: int = 1, gain: float = 1.0) -> None:
        super().__init__()
        self.upsample = upsample
        self.weight = conv(inputs, outputs * upsample**2, size, gain).weight
        self.bias = per_channel(len(self.weight))
        self.slope = per_channel(len(self.weight))
        self.vision_bias = per_channel(len(self.weight))

    def forward(self, features: Tensor, setting: Setting) -> Tensor:
        levels, unit = quantize_weights(self.weight)
        sums = functional.conv2d(features, levels * unit, padding=self.weight.shape[-1] // 2)
        bias = self.bias + self.slope * setting.log_step + self.vision_bias * setting.vision
        return unfold(sums + bias, self.upsample)


def eight_bit_relu(values: Tensor) -> Tensor:
    return round_through((values / ACTIVATION_UNIT).clamp(0, 255)) * ACTIVATION_UNIT
