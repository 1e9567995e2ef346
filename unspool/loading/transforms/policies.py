"""How torchvision's and timm's automatic augmentations pick their effects, and how strong they make them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from unspool.loading.transforms.augmentation import Augment, AugMix, Candidate, Pick
from unspool.loading.transforms.effects import EFFECTS, WARPS

_BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
_RAND_AUGMENT_EFFECTS = ("Identity", *WARPS, *_BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize")
_TIMM_VARIANTS = ("Increasing", "Original", "Rel", "Rand")


def _independently(candidates: int, layers: int, random: np.ndarray) -> np.ndarray:
    return (random[:, :layers] * candidates).astype(int)


def _without_replacement(weights: np.ndarray, layers: int, random: np.ndarray) -> np.ndarray:
    waits = -np.log1p(-random[:, : len(weights)]) / np.maximum(weights, 1e-300)
    return np.argsort(waits, 1)[:, :layers]


def _sub_policies(policies: Sequence[Sequence[Candidate]]) -> tuple[list[Candidate], int, Pick]:
    lengths = np.array(list(map(len, policies)))
    layers = np.arange(lengths.max())
    table = np.where(layers < lengths[:, None], (np.cumsum(lengths) - lengths)[:, None] + layers, -1)
    candidates = [candidate for policy in policies for candidate in policy]
    return candidates, len(layers), lambda random: table[(random[:, 0] * len(table)).astype(int)]


def _signs(random: np.ndarray) -> np.ndarray:
    return np.where(random[:, 0] < 0.5, -1, 1)


def from_torchvision(transform: Any, interpolation: str, fill: tuple[int, ...]) -> Augment:
    def candidate(effect: str, bins: int, magnitude: int | None, probability: float = 1.0) -> Candidate:
        return Candidate(effect, partial(_torchvision_amount, effect, bins, magnitude), probability)

    if type(transform).__name__ == "AutoAugment":
        from torchvision.transforms import AutoAugment  # v2 keeps the same policies private

        policies = getattr(transform, "policies", None) or AutoAugment(transform.policy).policies
        chosen = [
            [candidate(effect, 10, level or 0, chance) for effect, chance, level in policy] for policy in policies
        ]
        return Augment(*_sub_policies(chosen), (interpolation,), fill)
    layers, magnitude = getattr(transform, "num_ops", 1), getattr(transform, "magnitude", None)
    candidates = [candidate(effect, transform.num_magnitude_bins, magnitude) for effect in _RAND_AUGMENT_EFFECTS]
    return Augment(candidates, layers, partial(_independently, len(candidates), layers), (interpolation,), fill)


def _torchvision_amount(
    effect: str, bins: int, magnitude: int | None, random: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """No magnitude stands for TrivialAugmentWide, which draws one and has wider ranges."""
    wide = magnitude is None
    strength = (np.floor(random[:, 1] * bins) if magnitude is None else np.full(len(random), magnitude)) / (bins - 1)
    signed = strength * _signs(random)
    if effect in _BLENDS:
        return 1 + signed * (0.99 if wide else 0.9)
    if effect.startswith("Shear"):
        return signed * (0.99 if wide else 0.3)
    if effect.startswith("Translate"):
        return np.trunc(signed * (32 if wide else 150 / 331 * sizes[:, int(effect.endswith("X"))]))
    if effect == "Rotate":
        return signed * (135 if wide else 30)
    if effect == "Posterize":
        return 8 - np.rint(strength * (6 if wide else 4))
    return 255 * (1 - strength)  # Solarize's threshold


def timm_operations(transform: Any) -> list[Any]:
    return [part for policy in transform.policy for part in policy] if hasattr(transform, "policy") else transform.ops


def timm_effect(operation: Any) -> str | None:
    name = operation.name.replace("Desaturate", "Color")
    for variant in _TIMM_VARIANTS:
        name = name.removesuffix(variant)
    return name if name in (*WARPS, *EFFECTS) else None


def from_timm(transform: Any, filters: tuple[str, ...], fill: tuple[int, ...]) -> Augment:
    def candidate(operation: Any) -> Candidate:
        return Candidate(timm_effect(operation) or "", partial(_timm_amount, operation), operation.prob)

    if hasattr(transform, "policy"):
        return Augment(*_sub_policies([list(map(candidate, policy)) for policy in transform.policy]), filters, fill)
    candidates = list(map(candidate, transform.ops))
    if hasattr(transform, "width"):
        layers = transform.width * (transform.depth if transform.depth > 0 else 3)
        pick = partial(_mixed_chains, len(candidates), transform.width, transform.depth)
        return AugMix(candidates, layers, pick, filters, fill, transform.width)
    layers, weights = transform.num_layers, transform.choice_weights
    pick = (
        partial(_independently, len(candidates))
        if weights is None
        else partial(_without_replacement, np.array(weights))
    )
    return Augment(candidates, layers, partial(pick, layers), filters, fill)


def _mixed_chains(candidates: int, width: int, depth: int, random: np.ndarray) -> np.ndarray:
    """A depth that is not positive is drawn from 1 to 3, for each chain."""
    if depth > 0:
        return _independently(candidates, width * depth, random)
    scaled = random[:, : 3 * width].reshape(-1, width, 3) * candidates
    depths = 1 + (scaled[:, :, :1] % 1 * 3).astype(int)  # the fraction is independent of the whole part
    return np.where(np.arange(3) < depths, scaled.astype(int), -1).reshape(len(random), -1)


def _timm_amount(operation: Any, random: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    if np.isinf(operation.magnitude_std):
        magnitude = operation.magnitude * random[:, 1]
    else:
        normal = np.sqrt(-2 * np.log1p(-random[:, 1])) * np.cos(2 * np.pi * random[:, 2])
        magnitude = operation.magnitude + max(operation.magnitude_std, 0) * normal
    strength = np.clip(magnitude, 0, operation.magnitude_max or 10) / 10
    signed, capped = strength * _signs(random), np.minimum(strength, 1)
    match name := operation.name:
        case "Rotate":
            return 30 * signed
        case "ShearX" | "ShearY":
            return 0.3 * signed
        case "TranslateX" | "TranslateY":
            return operation.hparams["translate_const"] * signed
        case "TranslateXRel" | "TranslateYRel":
            return operation.hparams.get("translate_pct", 0.45) * signed * sizes[:, int("X" in name)]
        case "Posterize" | "PosterizeOriginal":
            return np.floor(4 * strength) + (4 if name == "PosterizeOriginal" else 0)
        case "PosterizeIncreasing":
            return 4 - np.floor(4 * strength)
        case "Solarize":
            return np.floor(256 * capped)
        case "SolarizeIncreasing":
            return 256 - np.floor(256 * capped)
        case "SolarizeAdd":
            return np.minimum(np.floor(110 * strength), 128)
        case "Desaturate":
            return 0.5 - 0.5 * capped
        case "GaussianBlur":
            return 0.1 + 1.9 * capped
        case "GaussianBlurRand":
            return np.maximum(0.1 + (2 * capped - 0.1) * random[:, 3], 1e-3)
    return np.maximum(1 + 0.9 * signed, 0.1) if name.endswith("Increasing") else 0.1 + 1.8 * strength
