"""The operations that each of torchvision's and timm's other augmentations comes to."""

from typing import Any

import numpy as np

from unspool.common.errors import InputError
from unspool.loading.transforms import augmentation, colour, policies
from unspool.loading.transforms.builder import NotBatchedError, ViewBuilder
from unspool.loading.transforms.settings import as_pair, filter_names

_SINGLE_EFFECTS = {  # the effect, and the attribute that holds its value
    "RandomGrayscale": ("Color", ""),
    "RandomInvert": ("Invert", ""),
    "RandomAutocontrast": ("AutoContrast", ""),
    "RandomEqualize": ("Equalize", ""),
    "RandomPosterize": ("Posterize", "bits"),
    "RandomSolarize": ("Solarize", "threshold"),
    "RandomAdjustSharpness": ("Sharpness", "sharpness_factor"),
}


def add_appearance(builder: ViewBuilder, name: str, transform: Any) -> None:
    if name in _SINGLE_EFFECTS:
        effect, attribute = _SINGLE_EFFECTS[name]
        builder.check_rgb8()
        value = getattr(transform, attribute, 0.0) / (builder.scale[0] if effect == "Solarize" else 1)
        with builder.sometimes(builder.chance(transform.p)):
            builder.append(augmentation.always(effect, value))
    elif name == "Grayscale" and transform.num_output_channels == 3:
        builder.check_rgb8()
        builder.append(augmentation.always("Color"))
    elif name == "ColorJitter":
        builder.check_rgb8()
        blends = {kind: getattr(transform, kind) for kind in ("brightness", "contrast", "saturation")}
        builder.append(colour.ColorJitter({kind: span for kind, span in blends.items() if span}, transform.hue))
    elif name in ("RandAugment", "TrivialAugmentWide", "AutoAugment"):
        _check_policy(builder, name)
        (mode,) = _warp_filters(transform.interpolation)
        builder.append(policies.from_torchvision(transform, mode, tuple(map(round, builder.fill(transform.fill)))))
    elif name in ("timm.RandAugment", "timm.AutoAugment", "timm.AugMixAugment"):
        _check_policy(builder, name)
        operations = policies.timm_operations(transform)
        if not all(map(policies.timm_effect, operations)) or getattr(transform, "alpha", 1) != 1:
            raise NotBatchedError(" with these settings")
        settings = operations[0].kwargs
        builder.append(policies.from_timm(transform, _warp_filters(settings["resample"]), settings["fillcolor"]))
    elif name == "GaussianBlur":
        builder.prepare_values(exact=builder.needs_floats())
        builder.append(augmentation.Blur(as_pair(transform.kernel_size), (transform.sigma[0], transform.sigma[-1])))
    elif name in ("RandomErasing", "timm.RandomErasing"):
        _add_erasing(builder, name, transform)
    else:
        raise NotBatchedError("")


def _add_erasing(builder: ViewBuilder, name: str, transform: Any) -> None:
    builder.prepare_values(exact=builder.view.dtype is not None)
    if name == "RandomErasing":
        is_noise = transform.value is None or isinstance(transform.value, str)
        value = "pixel" if is_noise else tuple(np.ravel(transform.value).tolist())
        erase, probability = augmentation.Erase(transform.scale, transform.ratio, (1, 1), value), transform.p
    else:
        value = "pixel" if transform.per_pixel else "band" if transform.rand_color else (0.0,)
        area, counts = (transform.min_area, transform.max_area), (transform.min_count, transform.max_count)
        ratio = tuple(np.exp(transform.log_aspect_ratio))
        erase, probability = augmentation.Erase(area, ratio, counts, value), transform.probability
    with builder.sometimes(builder.chance(probability)):
        builder.append(erase)


def _check_policy(builder: ViewBuilder, name: str) -> None:
    if builder.has_shapes:
        raise InputError(
            f"{name} shears and rotates the image, which masks and boxes do not follow. Remove it, or those fields."
        )
    builder.check_rgb8()


def _warp_filters(interpolation: Any) -> tuple[str, ...]:
    filters = filter_names(interpolation)
    if not set(filters) <= {"nearest", "bilinear", "bicubic"}:
        raise NotBatchedError(f" with interpolation {filters[0]!r}")
    return filters
