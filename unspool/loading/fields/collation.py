"""From a value for each sample to a batch's value on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image


def collate(values: Sequence[Any], device: torch.device, *, as_list: bool = False) -> Any:
    """Numbers and arrays of one shape make one tensor, other arrays a list of tensors, and anything else a list."""
    if all(isinstance(value, int | float) for value in values):
        array = np.array(values)
        return torch.tensor(array, device=device) if array.dtype.kind in "bif" else list(values)
    if not all(isinstance(value, torch.Tensor | Image.Image) or _is_numeric(value) for value in values):
        return [[] if isinstance(value, np.ndarray) and not value.size else value for value in values]
    tensors = [_as_tensor(value) for value in values]
    if not as_list and len({tensor.shape for tensor in tensors}) == 1:
        return torch.stack(tensors).to(device)
    together = torch.cat([tensor.flatten() for tensor in tensors]).to(device)  # one copy, not one a sample
    parts = together.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def collate_nested(values: Sequence[Any], device: torch.device) -> Any:
    """For what a user's transform returns, which may be several views or a dictionary."""
    if isinstance(values[0], Mapping):
        return {name: collate_nested([value[name] for value in values], device) for name in values[0]}
    if isinstance(values[0], list | tuple) and len(set(map(len, values))) == 1:
        return [collate_nested(column, device) for column in zip(*values, strict=True)]
    return collate(values, device)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | int | float) and np.asarray(value).dtype.kind in "biuf"


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor)
    if isinstance(value, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1)
    return torch.from_numpy(np.require(value, requirements=["C", "W"]))
