"""The networks of Ballé et al. (2018), built from a CompressAI state_dict, with the codec's inputs and outputs."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspool.codec.learned.entropy.model import CHANNEL_MULTIPLE
from unspool.common.errors import InputError
from unspool_export.layers import doubled, fold, masked, unfold

PEDESTAL = 2.0**-36  # CompressAI stores sqrt(value + PEDESTAL) for GDN's parameters.
SHRINK = 0.25  # Keeps the squares in inverse GDN below FP16's largest number.
HYPER_CONSTANT = 8

State = Mapping[str, Tensor]


def checked_state(loaded: object, name: str) -> dict[str, Tensor]:
    """The weights under today's names, if they are those of a factorized or a hyperprior model."""
    if isinstance(loaded, dict):
        loaded = next((loaded[key] for key in ("state_dict", "network") if key in loaded), loaded)
    if not isinstance(loaded, dict):
        raise InputError(f"{name} holds a {type(loaded).__name__}; save the model's state_dict().")
    state = {_renamed(str(key)): value.detach().float() for key, value in loaded.items() if torch.is_tensor(value)}
    reason = _difference(state)
    if reason:
        raise InputError(f"{name} cannot be converted: {reason}. Use bmshj2018-factorized or bmshj2018-hyperprior.")
    return state


def _renamed(key: str) -> str:
    return re.sub(r"\._?(matri|bias|factor)(?:x|ces\.|es\.|s\.)?(\d)$", r".\1\2", key.removeprefix("module."))


def _difference(state: State) -> str | None:
    if any("context" in key for key in state):
        return "its context model is autoregressive, so it cannot be decoded in parallel"
    if "g_a.6.weight" not in state or "g_a.0.weight" not in state:
        return "it lacks the four convolutions of the bmshj2018 encoder"
    width, latents = len(state["g_a.0.weight"]), len(state["g_a.6.weight"])
    shapes: dict[str, tuple[int, ...]] = {}
    for number, sides in enumerate([(width, 3), (width, width), (width, width), (latents, width)]):
        shapes[f"g_a.{2 * number}.weight"] = shapes[f"g_s.{6 - 2 * number}.weight"] = (*sides, 5, 5)
    shapes |= {f"g_{side}.{number}.gamma": (width, width) for side in "as" for number in (1, 3, 5)}
    if "h_s.4.weight" in state:
        if len(state["h_s.4.weight"]) == 2 * latents:
            return "its hyperprior predicts means, as mbt2018-mean does"
        shapes |= {f"{key}.weight": (width, width, 5, 5) for key in ("h_a.2", "h_a.4", "h_s.0", "h_s.2")}
        shapes |= {"h_a.0.weight": (width, latents, 3, 3), "h_s.4.weight": (latents, width, 3, 3)}
    shapes["entropy_bottleneck.quantiles"] = (width if "h_s.4.weight" in state else latents, 1, 3)
    for key, shape in shapes.items():
        if key not in state or state[key].shape != shape:
            return f"{key} is missing or does not have the shape {shape}"
    for key, values in state.items():
        if key.endswith(".weight") and key not in shapes:
            return f"it has an extra layer, {key}"
        if not values.isfinite().all():
            return f"{key} is not finite"
    return None


def padded_channels(channels: int) -> int:
    return -(-channels // CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE


def pad_to(tensor: Tensor, *sizes: int) -> Tensor:
    """Extend the first axes with zeros."""
    result = tensor.new_zeros(*sizes, *tensor.shape[len(sizes) :])
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


def medians(state: State) -> Tensor:
    return state["entropy_bottleneck.quantiles"][:, 0, 1]


def cumulative(state: State, offsets: Tensor) -> Tensor:
    """Each bottleneck channel's distribution function, at these offsets from its median."""
    values, number = (medians(state)[:, None, None] + offsets).double(), 0
    while f"entropy_bottleneck.matri{number}" in state:
        matrix, bias = (state[f"entropy_bottleneck.{part}{number}"].double() for part in ("matri", "bias"))
        values = functional.softplus(matrix) @ values + bias
        if (factor := state.get(f"entropy_bottleneck.factor{number}")) is not None:
            values = values + factor.tanh() * values.tanh()
        number += 1
    return values[:, 0].sigmoid()


class _Convolution(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor, *, transposed: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.transposed = nn.Parameter(weight), nn.Parameter(bias), transposed

    def forward(self, features: Tensor) -> Tensor:
        if self.transposed:
            return functional.conv_transpose2d(features, self.weight, self.bias, 2, 2, 1)
        size = self.weight.shape[-1]
        return functional.conv2d(features, self.weight, self.bias, 2 if size == 5 else 1, size // 2)


class _Gdn(nn.Module):
    """Divided through by beta, which may be too small for FP16."""

    def __init__(self, state: State, key: str, *, inverse: bool) -> None:
        super().__init__()
        beta = (state[f"{key}.beta"].clamp_min(0) ** 2 - PEDESTAL).clamp_min(1e-6)
        gamma = (state[f"{key}.gamma"].clamp_min(0) ** 2 - PEDESTAL).clamp_min(0) / beta[:, None]
        self.inverse, self.shrink = inverse, SHRINK if inverse else 1.0
        self.norm = _Convolution(gamma[..., None, None] / self.shrink**2, torch.ones_like(beta))
        self.gain = nn.Parameter(beta[:, None, None] ** (0.5 if inverse else -0.5))

    def forward(self, features: Tensor) -> Tensor:
        shrunk = features * self.shrink
        root = self.norm(shrunk * shrunk).sqrt()
        return (features * root if self.inverse else features / root) * self.gain


def _layer(state: State, key: str) -> tuple[Tensor, Tensor]:
    return state[f"{key}.weight"], state[f"{key}.bias"]


class Analysis(nn.Module):
    halo = 2

    def __init__(self, state: State) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Convolution(*_layer(state, f"g_a.{number}")) for number in (0, 2, 4))
        self.norms = nn.ModuleList(_Gdn(state, f"g_a.{number}", inverse=False) for number in (1, 3, 5))
        self.head = _Convolution(*(pad_to(part, padded_channels(len(part))) for part in _layer(state, "g_a.6")))

    def forward(self, blocks: Tensor, log_step: Tensor, vision: Tensor, inside: Tensor) -> Tensor:
        features = unfold(blocks, 8) + 0.5
        for factor, layer, norm in zip((16.0, 8.0, 4.0), self.layers, self.norms, strict=True):
            features = norm(layer(masked(features, functional.interpolate(inside, scale_factor=factor))))
        return self.head(masked(features, doubled(inside)))


class Synthesis(nn.Module):
    halo = 2

    def __init__(self, state: State) -> None:
        super().__init__()
        (weight, bias), *middle, (last_weight, last_bias) = (_layer(state, f"g_s.{number}") for number in (0, 2, 4, 6))
        layers = [(pad_to(weight, padded_channels(len(weight))), bias), *middle]
        self.layers = nn.ModuleList(_Convolution(*layer, transposed=True) for layer in layers)
        self.norms = nn.ModuleList(_Gdn(state, f"g_s.{number}", inverse=True) for number in (1, 3, 5))
        self.head = _Convolution(last_weight, last_bias - 0.5, transposed=True)

    def forward(self, features: Tensor, inside: Tensor) -> Tensor:
        for factor, layer, norm in zip((2.0, 4.0, 8.0), self.layers, self.norms, strict=True):
            features = masked(norm(layer(features)), functional.interpolate(inside, scale_factor=factor))
        return fold(self.head(features), 8)


class HyperAnalysis(nn.Module):
    """Gives hyper-latents minus their medians, and then one channel that is always HYPER_CONSTANT.

    The scale network multiplies that channel to put the medians back. A bias would also add them to the padding.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        weight, bias = _layer(state, "h_a.0")
        self.stem = _Convolution(pad_to(weight, len(weight), padded_channels(weight.shape[1])), bias)
        self.middle = _Convolution(*_layer(state, "h_a.2"))
        weight, bias = _layer(state, "h_a.4")
        bias = torch.cat([bias - medians(state), torch.tensor([HYPER_CONSTANT])])
        self.head = _Convolution(*(pad_to(part, padded_channels(len(bias))) for part in (weight, bias)))

    def forward(self, latents: Tensor, log_step: Tensor, vision: Tensor, inside: Tensor) -> Tensor:
        features = masked(self.stem(latents.abs()).relu(), inside)
        return self.head(masked(self.middle(features).relu(), functional.avg_pool2d(inside, 2)))


class NoHyperAnalysis(nn.Module):
    """The format always has hyper-latents. A factorized model's are zeros, which cost nothing."""

    def forward(self, latents: Tensor, log_step: Tensor, vision: Tensor, inside: Tensor) -> Tensor:
        return functional.avg_pool2d(latents[:, :CHANNEL_MULTIPLE], 4) * 0


def scale_layers(state: State) -> list[tuple[Tensor, Tensor]]:
    """The hyper-synthesis as 3x3 convolutions, the first two of which give the four corners of a 2x2 square."""
    layers = []
    for key in ("h_s.0", "h_s.2"):
        weight, bias = _layer(state, key)
        taps = functional.pad(weight, (0, 1, 0, 1)).transpose(0, 1)
        corners = [taps[:, :, row::2, column::2].flip(2, 3) for row in (0, 1) for column in (0, 1)]
        layers.append((torch.cat(corners), bias.repeat(4)))
    weight, bias = layers[0]
    restored = (weight * medians(state)[:, None, None]).sum(1, keepdim=True) / HYPER_CONSTANT
    return [(torch.cat([weight, restored], 1), bias), layers[1], _layer(state, "h_s.4")]
