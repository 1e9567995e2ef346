"""Boxes: left, top, right and bottom, in pixels."""

from typing import Any

import numpy as np

from unspool.common.errors import InputError


def read_boxes(value: Any, name: str) -> np.ndarray:
    """n,4 float32."""
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
    if not is_numeric or value.ndim not in (1, 2) or (value.size and value.shape[-1] != 4):
        raise InputError(f"{name} has the boxes {value!r:.60}. Store a list of [left, top, right, bottom].")
    boxes = value.reshape(-1, 4).astype(np.float32)
    if (wrong := ~(np.isfinite(boxes).all(1) & (boxes[:, :2] <= boxes[:, 2:]).all(1))).any():
        raise InputError(
            f"{name} has the box {boxes[wrong][0].tolist()}. Store left, top, right and bottom, not a width and height."
        )
    return boxes
