"""Collecting a view's operations, and keeping track of what its pixels are by then."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch

from unspool.common.errors import InputError
from unspool.loading.fields.images import RGB8, PixelType
from unspool.loading.transforms import colour, geometry
from unspool.loading.transforms.operations import Operation, TensorOperation
from unspool.loading.transforms.settings import for_type
from unspool.loading.transforms.views import Chance, View


class NotBatchedError(Exception):
    """Its argument is what to add to the transform's name, if it is only some of its settings that cannot be."""


class ViewBuilder:
    """Scaling is put off for as long as possible, so that pixels stay uint8 and one operator does all of it."""

    def __init__(self, stored: PixelType | None, has_shapes: bool) -> None:
        self.view = View()
        self._stored, self.has_shapes = stored or RGB8, has_shapes
        self.scale, self._shift = np.ones(self._stored.bands), np.zeros(self._stored.bands)  # still to be applied
        self.is_tensor = stored is not None  # as the transform would see it, rather than a PIL image
        self._normalized = self._holds_floats = False
        self.chances: tuple[Chance, ...] = ()
        self.chance_numbers = count()

    def finish(self) -> View:
        if self.view.dtype is not None and (self._is_pending() or not self._holds_floats):
            self._apply_scale(is_last=True)
        return self.view

    def append(self, operation: Operation) -> None:
        self.view.operations.append(operation)
        self.view.chances.append(self.chances)

    @contextmanager
    def sometimes(self, chance: Chance) -> Iterator[None]:
        self.chances += (chance,)
        try:
            yield
        finally:
            self.chances = self.chances[:-1]

    def chance(self, probability: float) -> Chance:
        return Chance(next(self.chance_numbers), 0, probability)

    def to_dtype(self, dtype: torch.dtype | None, *, scale: bool) -> None:
        if dtype is None or (self.view.dtype is None and dtype == getattr(torch, self._stored.dtype.name)):
            return
        if not dtype.is_floating_point:
            raise NotBatchedError(f" to {dtype}")
        if scale and self.view.dtype is None:
            self.scale /= np.iinfo(self._stored.dtype).max
        self.view.dtype = dtype

    def normalize(self, transform: Any) -> None:
        if self.view.dtype is None:
            raise InputError("Normalize needs floats. Put ToTensor or ToDtype before it.")
        mean, std = (np.array(np.ravel(values), float) for values in (transform.mean, transform.std))
        if not {len(mean), len(std)} <= {1, self._stored.bands} or (std <= 0).any():
            hint = " Pass keep_bands=True for images of other than 3 bands." if self._stored is RGB8 else ""
            raise InputError(
                f"Normalize has mean {mean} and std {std}. Give 1 or {self._stored.bands} of each, with std above zero."
                + hint
            )
        self.scale, self._shift = self.scale / std, (self._shift - mean) / std
        self._normalized = True

    def _is_pending(self) -> bool:
        return bool((self.scale != 1).any() or self._shift.any())

    def _apply_scale(self, *, is_last: bool = False) -> None:
        operation: Operation = colour.Rescale(
            self.scale, self._shift, is_last and self.view.dtype == torch.float16, is_last
        )
        if self.view.operations and isinstance(self.view.operations[-1], TensorOperation):
            operation = colour.TensorRescale(self.scale, self._shift)
        self.view.operations.append(operation)
        self.view.chances.append(())
        self.scale, self._shift, self._holds_floats = np.ones_like(self.scale), np.zeros_like(self._shift), True

    def needs_floats(self) -> bool:
        """After Normalize, zero is the mean colour. Measurements must not be rounded after the transform says so."""
        return self._normalized or (self.view.dtype is not None and self._stored is not RGB8)

    def fill(self, value: Any) -> tuple[float, ...]:
        """In the units that the pixels will have."""
        fill = np.resize(for_type(value, "Image") or 0, self._stored.bands)
        return tuple((fill / (1 if self.needs_floats() else self.scale)).tolist())

    def move(self, *operations: geometry.Crop | geometry.Resize) -> None:
        if self.needs_floats():
            self._apply_scale()
        for operation in operations:
            if isinstance(operation, geometry.Crop):
                in_dali = operation.padding.mode == "constant"
            else:
                in_dali = operation.filters[0] in geometry.DALI_FILTERS
            self.append(operation if in_dali else geometry.Gather(operation))

    def prepare_values(self, *, exact: bool) -> None:
        if exact and (self._is_pending() or not self._holds_floats):
            self._apply_scale()
        if not self._holds_floats and self._stored.dtype == np.uint16:
            raise NotBatchedError(" before ToDtype")

    def check_rgb8(self) -> None:
        if self._normalized or self._holds_floats:
            raise NotBatchedError(" after Normalize" if self._normalized else " on floats")
        if self._stored != RGB8:
            raise NotBatchedError(f" on {self._stored}")
