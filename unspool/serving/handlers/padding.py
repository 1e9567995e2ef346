"""Results of different sizes in one tensor."""

import math
from collections.abc import Sequence
from types import ModuleType

from unspool.common.devices import Array


def padded_size(shapes: Sequence[Sequence[int]]) -> int:
    """How many elements `pad` makes of arrays of these shapes."""
    return len(shapes) * math.prod(max(axis) for axis in zip(*shapes, strict=True))


def pad(xp: ModuleType, arrays: Sequence[Array]) -> Array:
    """Stack arrays of one type and rank, filling the end of each axis with zeros."""
    if len(arrays) == 1:
        return arrays[0][None]
    shape = [max(axis) for axis in zip(*(array.shape for array in arrays), strict=True)]
    if all(array.shape == arrays[0].shape for array in arrays):  # On a GPU that is one kernel, and not one for each.
        return xp.concatenate(arrays).reshape(len(arrays), *shape)
    batch = xp.zeros((len(arrays), *shape), arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch
