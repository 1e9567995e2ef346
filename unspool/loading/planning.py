"""A worker's part of a loader step: read and check the samples, and make every random choice."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from unspool.errors import InputError
from unspool.images import to_rgb8
from unspool.loading.batches import BatchReader
from unspool.loading.samples import Sample
from unspool.loading.screening import Screen, Screened
from unspool.loading.seeding import uniform
from unspool.loading.steps import Parameters, RandomArea, RandomCrop, Step, TooSmallError

Refused: TypeAlias = dict[tuple[str, bytes], str]  # why the codec refused a file, by its name and contents


@dataclass
class Group:
    """The samples of a batch that one decoder handles, in a few arrays, which are cheap to pass between processes."""

    is_nic: bool
    rows: np.ndarray  # their places in the batch
    names: list[str]
    data: np.ndarray  # their files, end to end
    ends: list[int]
    regions: np.ndarray | None  # what to decode of each
    parameters: Parameters

    def files(self) -> list[np.ndarray]:
        return [self.data[start:end] for start, end in zip([0, *self.ends], self.ends, strict=False)]


@dataclass
class Plan:
    faults: list[str]
    labels: np.ndarray
    groups: list[Group] = field(default_factory=list)


class _Item(NamedTuple):
    name: str
    image: Screened
    label: int


def crops_while_decoding(steps: list[Step]) -> bool:
    return isinstance(steps[0], RandomArea)


class Planner:
    def __init__(self, reader: BatchReader, steps: list[Step], screen: Screen, fields: tuple[str, str]) -> None:
        self._reader, self._steps, self._screen = reader, steps, screen
        self._image_field, self._label_field = fields
        self._has_minimum_size = any(isinstance(step, RandomCrop) and not step.pad_if_needed for step in steps)

    def count(self, shard: int) -> int:
        return self._reader.dataset.count(shard)

    def plan(self, epoch: int, step: int, decode_jpeg: bool = False, refused: Refused | None = None) -> Plan:
        prepare = partial(self._prepare, decode_jpeg=decode_jpeg, refused=refused)
        batch = self._reader.read(epoch, step, prepare, never_empty=self._reader.schedule.world_size > 1)
        if batch is None:
            raise InputError("The dataset has shrunk since the loader counted it. Start again.")
        items = batch.items
        plan = Plan(batch.faults, np.array([item.label for item in items], np.int64))
        if not items:
            return plan
        parameters = self._choose(items, epoch, np.array(batch.positions))
        regions = None
        if crops_while_decoding(self._steps):
            regions = np.hstack([parameters.pop("0.start"), parameters.pop("0.shape")])
        is_nic = np.array([item.image.kind == "nic" for item in items])
        for kind in np.unique(is_nic).tolist():
            rows = np.flatnonzero(is_nic == kind)
            files = [_as_file(items[row].image) for row in rows]
            plan.groups.append(
                Group(
                    is_nic=kind,
                    rows=rows,
                    names=[items[row].name for row in rows],
                    data=np.frombuffer(bytearray().join(files), np.uint8),
                    ends=np.cumsum([len(file) for file in files]).tolist(),
                    regions=None if regions is None else regions[rows],
                    parameters={name: np.ascontiguousarray(values[rows]) for name, values in parameters.items()},
                )
            )
        return plan

    def _prepare(self, sample: Sample, decode_jpeg: bool, refused: Refused | None) -> _Item:
        image = self._screen(sample.value(self._image_field), sample.name, decode_jpeg=decode_jpeg)
        if refused and image.kind == "nic" and (reason := refused.get((sample.name, image.content))):
            raise InputError(reason)
        item = _Item(sample.name, image, sample.label(self._label_field))
        if self._has_minimum_size:
            self._choose([item], 0, np.zeros(1, int))  # fails now, while it can still be skipped
        return item

    def _choose(self, items: list[_Item], epoch: int, positions: np.ndarray) -> Parameters:
        sizes = np.array([(item.image.height, item.image.width) for item in items], np.int64)
        seed = self._reader.schedule.seed
        parameters: Parameters = {}
        for number, step in enumerate(self._steps):
            try:
                chosen, sizes = step.choose(sizes, partial(_draw, positions, seed, epoch, number))
            except TooSmallError as error:
                row = error.args[0]
                raise InputError(
                    f"{items[row].name} is {_describe(sizes[row])} where RandomCrop needs more. "
                    "Put Resize before it, or set pad_if_needed."
                ) from None
            parameters |= {f"{number}.{name}": values for name, values in chosen.items()}
        if (odd := np.flatnonzero((sizes != sizes[0]).any(1))).size:
            raise InputError(
                f"{items[0].name} comes out {_describe(sizes[0])} but {items[odd[0]].name} comes out "
                f"{_describe(sizes[odd[0]])}. A batch needs one size: add a crop, or Resize with a height and a width."
            )
        return parameters


def _draw(positions: np.ndarray, seed: int, epoch: int, step: int, count: int) -> np.ndarray:
    return uniform(positions, count, seed, epoch, "transform", step)


def _describe(size: np.ndarray) -> str:
    return f"{size[0]} high and {size[1]} wide"


def _as_file(image: Screened) -> bytes:
    """Pixels decoded here go on as a PPM, so that they can share DALI's decoder with the JPEGs of their batch."""
    if image.kind != "pixels":
        return image.content
    return b"P6\n%d %d\n255\n" % (image.width, image.height) + to_rgb8(image.content).tobytes()
