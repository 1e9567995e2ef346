"""The `size` argument of the readers, which means what it means in torchvision."""

import operator
from typing import Any, TypeAlias

from unspool.common.errors import InputError
from unspool.common.limits import check_limit

Size: TypeAlias = int | tuple[int, int]  # the shorter side, or the height and the width


def check_size(size: Any, option: str = "size") -> Size | None:
    if size is None:
        return None
    try:
        is_sequence = hasattr(size, "__iter__") and getattr(size, "ndim", 1) > 0
        sides = [0 if isinstance(side, bool) else operator.index(side) for side in (size if is_sequence else [size])]
    except TypeError:
        sides = []
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise InputError(f"{option} is {size!r}; give one positive integer, or two positive integers (height, width).")
    check_limit("pixels", sides[0] * sides[-1], f"{option} {size}")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def resized(height: int, width: int, size: Size | None) -> tuple[int, int]:
    """The height and width that an image gets."""
    if isinstance(size, int):
        return (size, size * width // height) if height <= width else (size * height // width, size)
    return size or (height, width)
