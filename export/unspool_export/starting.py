"""The weights that training starts from: principal components, earlier weights, or a lighter cut of those."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from unspool.codec.learned.entropy.model import SIGNED_CHANNELS
from unspool_export.layers import fold
from unspool_export.networks import LATENT_CHANNELS, NARROW, PIXEL_GAIN, WIDE, Networks

Weights = dict[str, Tensor]


def is_in_version_one(name: str) -> bool:
    """Whether version 1 of the networks, with one tuning and one pass, had this parameter."""
    return "vision" not in name and not name.startswith(("context.", "scales.gains."))


def is_heavy(weights: Weights) -> bool:
    return "synthesis.fine_gain" not in weights


def from_weights(weights: Weights) -> Networks:
    """Networks of the weights' shape. What version 1 lacks starts so that it changes nothing."""
    networks = Networks(heavy=is_heavy(weights))
    if "context.head.weight" in weights:
        networks.load_state_dict(weights)
    else:
        added = {name: values for name, values in networks.state_dict().items() if not is_in_version_one(name)}
        networks.load_state_dict(added | weights)
        _ignore_neighbours(networks)
    return networks


@torch.no_grad()
def _ignore_neighbours(networks: Networks) -> None:
    """Make the second pass choose the scales that the first would have."""
    first, second = networks.scales.head, networks.context.head
    second.weight[:LATENT_CHANNELS, : first.weight.shape[1]] = first.weight[:LATENT_CHANNELS]
    second.bias[:LATENT_CHANNELS] = first.bias[:LATENT_CHANNELS]
    second.slope[:LATENT_CHANNELS] = first.slope[:LATENT_CHANNELS]


@torch.no_grad()
def _mark_vision(networks: Networks) -> None:
    """Give the weakest latent channel the job of telling the synthesis network the tuning."""
    networks.vision_marks[0] = 1
    networks.synthesis.up.weight[:, 0] = 0


@torch.no_grad()
def lightened(heavy: Networks) -> Networks:
    """Heavy weights cut to the light shape. They need some minutes of training on a GPU to recover."""
    if not heavy.heavy:
        return heavy
    old = heavy.state_dict()
    weights = {name: values for name, values in old.items() if is_in_version_one(name) and "synthesis" not in name}
    head = old["scales.head.weight"]
    kept = (head.norm(dim=0).flatten() * old["scales.hidden.2.weight"].flatten(1).norm(dim=1)).argsort()[-NARROW:]
    outputs = [*range(LATENT_CHANNELS), *range(-SIGNED_CHANNELS, 0)]
    for part in ("weight", "bias", "slope"):
        weights[f"scales.hidden.2.{part}"] = old[f"scales.hidden.2.{part}"][kept]
        weights[f"scales.head.{part}"] = old[f"scales.head.{part}"][outputs]
    weights["scales.head.weight"] = weights["scales.head.weight"][:, kept]
    synthesis = _lighter_synthesis(heavy.synthesis.state_dict())
    light = from_weights(weights | {f"synthesis.{name}": values for name, values in synthesis.items()})
    _mark_vision(light)
    return light


def _lighter_synthesis(old: Weights) -> Weights:
    """The first block of each scale, as nearly as the light shape can say it."""
    stem, coarse_mix, up, fine_mix = (
        old[f"{name}.weight"].flatten(1) for name in ("stem", "coarse.0.mix", "up", "fine.0.mix")
    )
    linear = up[:, WIDE:] + up[:, :WIDE] @ stem
    mix = up[:, :WIDE] @ coarse_mix
    # Turn the fine features so that each hidden unit adds to one of them, as nearly as a rotation allows.
    left, _, right = torch.linalg.svd(fine_mix * fine_mix.norm(dim=0))
    basis = left @ right
    weights = {
        "stem.weight": old["stem.weight"],
        "mix.weight": (basis.T @ mix.view(4, NARROW, -1)).flatten(0, 1)[..., None, None],
        "up.weight": (basis.T @ linear.view(4, NARROW, -1)).flatten(0, 1)[..., None, None],
        "fine_gain": (basis * fine_mix).sum(0).view(-1, 1, 1),
        "coarse.weight": old["coarse.0.spatial.weight"],
        "coarse.bias": old["coarse.0.spatial.bias"],
    }
    for name, source in (("fine", "fine.0.spatial"), ("head", "head")):
        weights[f"{name}.weight"] = torch.einsum("oiyx,ij->ojyx", old[f"{source}.weight"], basis)
        weights[f"{name}.bias"] = old[f"{source}.bias"]
    return weights


@torch.no_grad()
def from_principal_components(blocks: Tensor) -> Networks:
    """Networks whose linear path is the best orthogonal transform for these images, so every channel starts useful.

    Features are divided by the square root of their spread. That evens out the networks' inputs, and the
    per-channel steps undo it. The strongest come last, where a sum kept in FP16 rounds them least often.
    """
    networks = Networks()
    pixels = blocks.double() * PIXEL_GAIN
    fine_axes, fine_spread = _principal_components(pixels)
    kept = functional.conv2d(pixels, fine_axes[-NARROW:, :, None, None])
    axes, spread = (part[-LATENT_CHANNELS:] for part in _principal_components(fold(kept, 2)))
    fine_root, root = fine_spread.sqrt(), spread.sqrt()[:, None]
    kept_root = fine_root[-NARROW:].repeat(4)

    networks.analysis.stem.weight[:, :, 1, 1] = fine_axes / fine_root[:, None]
    down = functional.pad((axes * kept_root / root).view(-1, 4, NARROW), (WIDE - NARROW, 0))
    networks.analysis.down.weight[:, :, 0, 0] = down.flatten(1)
    networks.synthesis.up.weight[:, :, 0, 0] = (axes * root / kept_root).T
    networks.synthesis.head.weight[:, :, 1, 1] = (fine_axes * fine_root[:, None])[-NARROW:].T
    networks.step_base[:, 0] = -root.log2()
    networks.scales.head.bias[:LATENT_CHANNELS, 0, 0] = spread.log()
    networks.scales.head.slope[:LATENT_CHANNELS] = -math.log(2)
    _ignore_neighbours(networks)
    _mark_vision(networks)
    return networks


def _principal_components(features: Tensor) -> tuple[Tensor, Tensor]:
    """Axes as rows, weakest first, and the spread along each."""
    samples = features.transpose(0, 1).flatten(1)
    variances, axes = torch.linalg.eigh(samples @ samples.T / samples.shape[1])
    return axes.T, variances.clamp_min(1e-3).sqrt()
