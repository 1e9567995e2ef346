"""The forms in which torchvision and timm keep a transform's settings."""

from typing import Any

import numpy as np

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def filter_names(interpolation: Any) -> tuple[str, ...]:
    modes = interpolation if isinstance(interpolation, list | tuple) else [interpolation]
    values: list[Any] = [getattr(mode, "value", mode) for mode in modes]
    return tuple(_PILLOW_FILTERS.get(value, value) for value in values)


def for_type(setting: Any, name: str) -> Any:
    """v2 also takes a setting as a dictionary by type."""
    if not isinstance(setting, dict):
        return setting
    by_name = {getattr(kind, "__name__", kind): value for kind, value in setting.items()}
    return by_name.get(name, by_name.get("Tensor", by_name.get("others")) if name == "Image" else by_name.get("others"))


def as_size(size: Any) -> tuple[int, int] | int | None:
    sides = [] if size is None else np.ravel(size).tolist()
    return as_pair(sides) if len(sides) == 2 else next(iter(sides), None)


def as_pair(size: Any) -> tuple[int, int]:
    height, width = np.resize(size, 2).tolist()
    return int(height), int(width)
