"""Transforms that have no batched form, run on one sample at a time as a `Dataset` would run them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from unspool.common.errors import InputError
from unspool.loading.fields.selection import Selection
from unspool.loading.order.global_seeds import seed_globally

# Of those that take only an image, the ones that move nothing.
_IN_PLACE = (
    "ToTensor",
    "PILToTensor",
    "ConvertImageDtype",
    "Normalize",
    "ColorJitter",
    "GaussianBlur",
    "RandomErasing",
)


def library_name(transform: Any) -> str | None:
    """None for a user's class, which may do anything even if it has a torchvision name or parent."""
    module, name = type(transform).__module__, type(transform).__name__
    if module.startswith("timm.data"):
        return f"timm.{name}"
    return name if module.startswith("torchvision.transforms") else None


def _takes_only_images(transform: Any) -> bool:
    return library_name(transform) is not None and ".v2." not in type(transform).__module__


def check_callables(callables: list[Any], *, has_shapes: bool) -> list[Any]:
    for part in callables:
        if has_shapes and _takes_only_images(part) and library_name(part) not in _IN_PLACE:
            raise InputError(
                f"{type(part).__name__} takes only an image, so masks and boxes could not follow it. "
                "Use the one in torchvision.transforms.v2."
            )
    return callables


def run_callables(
    callables: Sequence[Any], selection: Selection, samples: list[dict[str, Any]], seeds: list[int]
) -> list[dict[str, Any]]:
    """Each image is C,H,W. With masks or boxes, the callables get the whole sample, as v2's transforms expect."""
    results = []
    for sample, seed in zip(samples, seeds, strict=True):
        seed_globally(seed)
        sample = as_torchvision_takes_it(sample, selection)
        for part in callables:
            if not selection.has_shapes or _takes_only_images(part):
                sample[selection.image] = part(sample[selection.image])
            elif not isinstance(sample := part(sample), dict):
                raise InputError(
                    f"{part!r:.60} gave a {type(sample).__name__}. It must return the sample's dictionary."
                )
        results.append(sample)
    return results


def as_torchvision_takes_it(sample: dict[str, Any], selection: Selection) -> dict[str, Any]:
    pixels = sample[selection.image]
    image: Any = (
        torch.tensor(pixels).contiguous() if selection.keep_bands else Image.fromarray(pixels.transpose(1, 2, 0))
    )
    if not selection.has_shapes:
        return sample | {selection.image: image}
    from torchvision import tv_tensors

    typed = {name: torch.tensor(value) if isinstance(value, np.ndarray) else value for name, value in sample.items()}
    typed[selection.image] = tv_tensors.Image(image) if selection.keep_bands else image
    for name in selection.masks:
        typed[name] = tv_tensors.Mask(typed[name].int() if typed[name].dtype == torch.uint16 else typed[name])
    for name in selection.boxes:
        typed[name] = tv_tensors.BoundingBoxes(typed[name], format="XYXY", canvas_size=pixels.shape[1:])
    return typed
