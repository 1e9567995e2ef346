"""Translating torchvision's and timm's transforms into operations. They are read by attribute, not imported."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from unspool.common.errors import InputError
from unspool.loading.fields.images import PixelType
from unspool.loading.transforms import geometry
from unspool.loading.transforms.appearance_translation import add_appearance
from unspool.loading.transforms.builder import NotBatchedError, ViewBuilder
from unspool.loading.transforms.callables import check_callables, library_name
from unspool.loading.transforms.geometry_translation import add_geometry, filtering
from unspool.loading.transforms.settings import as_pair, as_size, for_type
from unspool.loading.transforms.views import Chance, View

_CONVERSIONS = (
    *("ToTensor", "ToImage", "PILToTensor", "ToDtype", "ConvertImageDtype", "Normalize"),
    *("timm.MaybeToTensor", "timm.MaybePILToTensor", "ImageClassification", "SemanticSegmentation", "ObjectDetection"),
)


def translate(transforms: Sequence[Any], stored: PixelType | None, *, has_shapes: bool) -> list[View]:
    """A view for each. `stored` is None if images become 8-bit RGB, and `has_shapes` tells of masks or boxes."""
    views, slow = [], []
    for transform in transforms:
        parts = list(_flatten(transform))
        builder, unbatched = ViewBuilder(stored, has_shapes), []
        for number, part in enumerate(parts):
            try:
                _add(builder, part)
            except NotBatchedError as error:
                unbatched.append(number)
                slow.append(getattr(part, "__name__", type(part).__name__) + str(error))
            except InputError:
                if not unbatched:  # after which nothing is known of the images
                    raise
        if unbatched:
            # Callables are given what they would get from a Dataset, so any conversion to a tensor is left to them.
            cut = min([unbatched[0], *(n for n, part in enumerate(parts) if library_name(part) in _CONVERSIONS)])
            builder = ViewBuilder(stored, has_shapes)
            for part in parts[:cut]:
                _add(builder, part)
            builder.view.callables = check_callables(parts[cut:], has_shapes=has_shapes)
        views.append(builder.finish())
    if slow:
        warnings.warn(
            f"The transform {', '.join(dict.fromkeys(slow))} cannot run on whole batches. It runs sample by sample on "
            "the CPU, with all that follows it, which is slower.",
            stacklevel=3,
        )
    return views


def _flatten(transform: Any) -> Iterator[Any]:
    if library_name(transform) == "Compose" or type(transform) in (
        list,
        tuple,
        torch.nn.Sequential,
        torch.nn.ModuleList,
    ):
        for part in getattr(transform, "transforms", transform):
            yield from _flatten(part)
    elif isinstance(transform, type) or not (callable(transform) or transform is None):
        raise InputError(f"The transform {transform!r:.80} is not something to call on an image. Pass an instance.")
    elif transform is not None:
        yield transform


def _add(builder: ViewBuilder, transform: Any) -> None:
    name = library_name(transform) or ""
    if name in _CONVERSIONS:
        if builder.chances:
            raise NotBatchedError(f" around {name}")
        _add_conversion(builder, name, transform)
    elif name in ("RandomApply", "RandomChoice"):
        _add_container(builder, name, transform)
    elif name not in ("ToPureTensor", "RGB", "Identity") and not add_geometry(builder, name, transform):
        add_appearance(builder, name, transform)


def _add_container(builder: ViewBuilder, name: str, transform: Any) -> None:
    if name == "RandomApply":
        branches = [(builder.chance(transform.p), transform.transforms)]
    else:
        weights = np.cumsum([0, *(transform.p or [1] * len(transform.transforms))])
        number, ranges = next(builder.chance_numbers), pairwise((weights / weights[-1]).tolist())
        branches = [(Chance(number, *span), part) for span, part in zip(ranges, transform.transforms, strict=True)]
    for chance, parts in branches:
        with builder.sometimes(chance):
            for part in _flatten(parts):
                try:
                    _add(builder, part)
                except NotBatchedError as error:
                    raise NotBatchedError(f" around {getattr(part, '__name__', type(part).__name__)}") from error


def _add_conversion(builder: ViewBuilder, name: str, transform: Any) -> None:
    match name:
        case "ToTensor" | "timm.MaybeToTensor" | "ObjectDetection":
            builder.to_dtype(torch.float32, scale=True)
        case "ToDtype" | "ConvertImageDtype":
            builder.to_dtype(for_type(transform.dtype, "Image"), scale=getattr(transform, "scale", True))
        case "Normalize":
            builder.normalize(transform)
        case "ImageClassification" | "SemanticSegmentation":  # what weights.transforms() gives
            if transform.resize_size is not None:
                builder.move(geometry.ResizeTo(*filtering(builder, transform), as_size(transform.resize_size)))
            if name == "ImageClassification":
                builder.move(geometry.CenterCrop(geometry.Padding(), as_pair(transform.crop_size)))
            builder.to_dtype(torch.float32, scale=True)
            builder.normalize(transform)
    builder.is_tensor = True
