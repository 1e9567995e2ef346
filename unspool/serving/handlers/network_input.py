"""What a user's network is fed: the preprocessing that `unspool add-model` fixes in a config."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.common.devices import Array, Device, array_module
from unspool.common.errors import InputError


@dataclass(frozen=True, kw_only=True)
class NetworkInput:
    name: str  # of the tensor
    dtype: np.dtype
    shape: tuple[int, ...]  # after the batch
    axes: str  # what each of those is: C, H, W, and T for a clip's frames
    size: tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    bands: str | tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    white_level: float | None = None

    def length(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)]

    @property
    def shaping(self) -> dict[str, Any]:
        """The keywords of `read_images` that decide its result's shape."""
        return {key: getattr(self, key) for key in ("size", "crop", "bands", "mean", "std")}

    @property
    def read_as(self) -> Any:
        return "float16" if self.dtype == np.float16 else "float32"

    def check_bands(self, bands: int, name: str) -> None:
        if bands != self.length("C"):
            raise InputError(f"{name} has {bands} bands, but this model takes {self.length('C')}. Send another file.")

    def arrange(self, batch: Array, axes: str, device: Device) -> Array:
        """Normalized values with these axes after the batch, in the network's order and type."""
        xp = array_module(device)
        batch = batch.transpose(0, *(1 + axes.index(axis) for axis in self.axes))
        if self.dtype == np.uint8:  # Such a network normalizes for itself.
            batch = xp.rint(batch * np.float32(255)).clip(0, 255)
        return xp.ascontiguousarray(batch, self.dtype)
