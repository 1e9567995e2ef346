"""The operations that each of torchvision's and timm's crops, resizes and flips comes to."""

from typing import Any

import numpy as np

from unspool.loading.transforms import geometry
from unspool.loading.transforms.builder import NotBatchedError, ViewBuilder
from unspool.loading.transforms.settings import as_pair, as_size, filter_names, for_type


def add_geometry(builder: ViewBuilder, name: str, transform: Any) -> bool:
    """False if it is some other kind of transform."""
    plain = geometry.Padding()
    match name:
        case "RandomResizedCrop" | "timm.RandomResizedCropAndInterpolation":
            resize = geometry.ResizeTo(*filtering(builder, transform), as_pair(transform.size))
            builder.move(geometry.RandomArea(plain, tuple(transform.scale), tuple(transform.ratio)), resize)
        case "Resize":
            builder.move(geometry.ResizeTo(*filtering(builder, transform), as_size(transform.size), transform.max_size))
        case "timm.ResizeKeepRatio":
            zoom = transform.random_scale_prob, tuple(transform.random_scale_range)
            aspect = transform.random_aspect_prob, tuple(transform.random_aspect_range)
            size, longest, by_area = as_pair(transform.size), transform.longest, transform.random_scale_area
            builder.move(
                geometry.ResizeKeepingRatio(*filtering(builder, transform), size, longest, zoom, by_area, aspect)
            )
        case "CenterCrop":
            builder.move(geometry.CenterCrop(plain, as_pair(transform.size)))
        case "timm.CenterCropOrPad":
            builder.move(geometry.CenterCrop(_padding(builder, transform), as_pair(transform.size)))
        case "RandomCrop":
            widths, is_v2 = transform.padding or 0, ".v2." in type(transform).__module__
            left, top, right, bottom = np.resize(widths, 4)[[0, 2, 1, 3] if is_v2 else slice(None)].tolist()
            settings = as_pair(transform.size), (top, left), (bottom, right), transform.pad_if_needed
            padding = _padding(builder, transform) if widths or transform.pad_if_needed else plain
            builder.move(geometry.RandomCrop(padding, *settings))
        case "timm.RandomCropOrPad":
            builder.move(
                geometry.RandomCrop(_padding(builder, transform), as_pair(transform.size), (0, 0), (0, 0), True)
            )
        case "Pad":
            left, top, right, bottom = np.resize(transform.padding, 4).tolist()
            builder.move(geometry.Border(_padding(builder, transform), (top, left), (bottom, right)))
        case "timm.TrimBorder":
            builder.move(geometry.Border(plain, as_pair(-transform.border_size), as_pair(-transform.border_size)))
        case "RandomHorizontalFlip" | "RandomVerticalFlip":
            builder.append(geometry.Flip(name == "RandomHorizontalFlip", transform.p))
        case _:
            return False
    return True


def filtering(builder: ViewBuilder, transform: Any) -> tuple[tuple[str, ...], bool]:
    filters = filter_names(transform.interpolation)
    if not (set(filters) <= set(geometry.DALI_FILTERS) or filters in (("nearest",), ("nearest-exact",))):
        raise NotBatchedError(f" with interpolation {filters[0]!r}")
    if filters[0].startswith("nearest") and not builder.is_tensor:
        filters = (f"pillow-{filters[0]}",)
    return filters, bool(getattr(transform, "antialias", True)) or not builder.is_tensor  # Pillow always does


def _padding(builder: ViewBuilder, transform: Any) -> geometry.Padding:
    mask_fill = np.ravel(for_type(transform.fill, "Mask") or 0)
    return geometry.Padding(transform.padding_mode, builder.fill(transform.fill), int(mask_fill[0]))
