"""A view: the operations that one transform comes to, and the random choices that they make for a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from unspool.common.errors import InputError
from unspool.loading.order.seeding import uniform
from unspool.loading.transforms.geometry import Border, Gather, Geometry, RandomArea, RandomCrop
from unspool.loading.transforms.operations import DaliOperation, Operation, Parameters, rows_of


class Chance(NamedTuple):
    """An operation applies to the samples whose draw of this number lies in the range."""

    number: int
    low: float
    high: float


class Decisions(NamedTuple):
    parameters: list[Parameters]  # of each operation
    sizes: list[np.ndarray]  # before each operation, and at the end


@dataclass
class View:
    operations: list[Operation] = field(default_factory=list)
    chances: list[tuple[Chance, ...]] = field(default_factory=list)  # of each operation
    dtype: torch.dtype | None = None  # of the result, if it is not the decoded images' own
    callables: list[Any] = field(default_factory=list)  # run after the operations, sample by sample

    @property
    def begins_with_area(self) -> bool:
        """Whether the first operation is a crop that lies inside the image, so that nothing else need be decoded."""
        return bool(self.operations) and isinstance(self.operations[0], RandomArea)

    @property
    def has_minimum_size(self) -> bool:
        crops = [geometry for _, geometry in self._geometry()]
        return any(
            isinstance(crop, Border) or (isinstance(crop, RandomCrop) and not crop.pad_if_needed) for crop in crops
        )

    def segments(self) -> list[list[int]]:
        """The operations' numbers in runs for DALI and for PyTorch in turn. The first, DALI's, may be empty."""
        in_dali = [isinstance(operation, DaliOperation) for operation in self.operations]
        runs = [list(run) for _, run in groupby(range(len(in_dali)), in_dali.__getitem__)]
        return runs if in_dali[:1] == [True] else [[], *runs]

    def choose(
        self, sizes: np.ndarray, positions: np.ndarray, key: tuple[int | str, ...], names: Sequence[str]
    ) -> Decisions:
        decisions = Decisions([], [sizes])
        for number, (operation, chances) in enumerate(zip(self.operations, self.chances, strict=True)):
            chosen, after = operation.choose(sizes, partial(_draw, positions, (*key, number)))
            idle = np.zeros(len(sizes), bool)
            for chance in chances:
                drawn = _draw(positions, (*key, "chance", chance.number), 1)[:, 0]
                idle |= (drawn < chance.low) | (drawn >= chance.high)
            if idle.any():
                after = np.where(idle[:, None], sizes, after)
                for name, values in operation.idle(sizes).items():
                    chosen[name] = np.array(chosen.get(name, ~idle))
                    chosen[name][idle] = values[idle]
            if after.min() < 1:
                row = after.min(1).argmin()
                raise InputError(
                    f"{names[row]} is {sizes[row, 0]} high and {sizes[row, 1]} wide where a crop needs more. "
                    "Put Resize before it, or set pad_if_needed."
                )
            decisions.parameters.append(chosen)
            decisions.sizes.append(sizes := after)
        return decisions

    def _geometry(self) -> Iterator[tuple[int, Geometry]]:
        for number, operation in enumerate(self.operations):
            if isinstance(geometry := operation.geometry if isinstance(operation, Gather) else operation, Geometry):
                yield number, geometry

    def move_mask(self, mask: np.ndarray, decisions: Decisions, row: int) -> np.ndarray:
        for number, geometry in self._geometry():
            mask = geometry.move_mask(mask, rows_of(decisions.parameters[number], row))
        return mask

    def move_boxes(self, boxes: np.ndarray, decisions: Decisions, row: int) -> np.ndarray:
        for number, geometry in self._geometry():
            boxes = geometry.move_boxes(boxes, decisions.sizes[number][row], rows_of(decisions.parameters[number], row))
        return boxes


def _draw(positions: np.ndarray, key: tuple[int | str, ...], count: int) -> np.ndarray:
    return uniform(positions, count, *key)
