"""A worker's part of a batch: read and check the samples, make every random choice and plan the decoding."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from unspool.codec.batches import plan_batch
from unspool.codec.learned.planning import plan as layout
from unspool.common.devices import Device
from unspool.common.errors import InputError
from unspool.images import to_rgb8
from unspool.loading.data.samples import Sample
from unspool.loading.fields.screening import Screen, Screened
from unspool.loading.order.batches import BatchReader, Refused
from unspool.loading.order.seeding import uniform
from unspool.loading.transforms.operations import Operation, Parameters, RandomArea, RandomCrop, TooSmallError


@dataclass
class Group:
    """The samples of a batch that one decoder handles, in a few arrays, which are cheap to pass between processes."""

    rows: np.ndarray  # their places in the batch
    parameters: Parameters


@dataclass
class NicGroup(Group):
    calls: dict[int, list[layout.Plan]]  # for each call of the codec, by its first sample's position in the epoch


@dataclass
class FileGroup(Group):
    data: np.ndarray  # the files, end to end
    ends: list[int]
    regions: np.ndarray | None  # what to keep of each

    def files(self) -> list[np.ndarray]:
        return [self.data[start:end] for start, end in zip([0, *self.ends], self.ends, strict=False)]


@dataclass
class PreparedBatch:
    faults: list[str]
    labels: np.ndarray
    groups: list[NicGroup | FileGroup] = field(default_factory=list)


class _Item(NamedTuple):
    name: str
    image: Screened
    label: int


def crops_while_decoding(operations: list[Operation]) -> bool:
    return isinstance(operations[0], RandomArea)


class Preparer:
    def __init__(
        self, reader: BatchReader, operations: list[Operation], screen: Screen, fields: tuple[str, str], device: Device
    ) -> None:
        self._reader, self._operations, self._screen, self._device = reader, operations, screen, device
        self._image_field, self._label_field = fields
        self._has_minimum_size = any(
            isinstance(operation, RandomCrop) and not operation.pad_if_needed for operation in operations
        )

    def count(self, shard: int) -> int:
        return self._reader.dataset.count(shard)

    def prepare(self, epoch: int, number: int, refused: Refused | None = None) -> PreparedBatch:
        """With `refused`, the batch is for finding bad files: JPEGs are decoded here, and each `.nic` goes alone."""
        prepare = partial(self._prepare, decode_jpeg=refused is not None)
        never_empty = self._reader.schedule.world_size > 1
        batch = self._reader.read(epoch, number, prepare, never_empty=never_empty, refused=refused)
        if batch is None:
            raise InputError("The dataset has shrunk since the loader counted it. Start again.")
        items = batch.items
        prepared = PreparedBatch(batch.faults, np.array([item.label for item in items], np.int64))
        if not items:
            return prepared
        parameters = self._choose(items, epoch, np.array(batch.positions))
        regions = None
        if crops_while_decoding(self._operations):
            regions = np.hstack([parameters.pop("0.start"), parameters.pop("0.shape")])
        is_nic = np.array([item.image.kind == "nic" for item in items])
        for kind in np.unique(is_nic).tolist():
            rows = np.flatnonzero(is_nic == kind)
            chosen = {name: np.ascontiguousarray(values[rows]) for name, values in parameters.items()}
            if kind:
                parts = [rows] if refused is None else np.split(rows, len(rows))
                calls = {batch.positions[part[0]]: self._plan_decoding(items, regions, part) for part in parts}
                prepared.groups.append(NicGroup(rows, chosen, calls))
            else:
                files = [_as_file(items[row].image) for row in rows]
                data, ends = np.frombuffer(bytearray().join(files), np.uint8), np.cumsum(list(map(len, files))).tolist()
                prepared.groups.append(FileGroup(rows, chosen, data, ends, None if regions is None else regions[rows]))
        return prepared

    def _plan_decoding(self, items: list[_Item], regions: np.ndarray | None, rows: np.ndarray) -> list[layout.Plan]:
        files, names = [items[row].image.content for row in rows], [items[row].name for row in rows]
        areas = None if regions is None else regions[rows].tolist()
        return list(plan_batch(self._screen.checkpoint, files, areas, names, self._device, ahead=True))

    def _prepare(self, sample: Sample, decode_jpeg: bool) -> _Item:
        image = self._screen(sample.value(self._image_field), sample.name, decode_jpeg=decode_jpeg)
        item = _Item(sample.name, image, sample.label(self._label_field))
        if self._has_minimum_size:
            self._choose([item], 0, np.zeros(1, int))  # fails now, while it can still be skipped
        return item

    def _choose(self, items: list[_Item], epoch: int, positions: np.ndarray) -> Parameters:
        sizes = np.array([(item.image.height, item.image.width) for item in items], np.int64)
        seed = self._reader.schedule.seed
        parameters: Parameters = {}
        for number, operation in enumerate(self._operations):
            try:
                chosen, sizes = operation.choose(sizes, partial(_draw, positions, seed, epoch, number))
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


def _draw(positions: np.ndarray, seed: int, epoch: int, operation: int, count: int) -> np.ndarray:
    return uniform(positions, count, seed, epoch, "transform", operation)


def _describe(size: np.ndarray) -> str:
    return f"{size[0]} high and {size[1]} wide"


def _as_file(image: Screened) -> bytes:
    """Pixels decoded here go on as a PPM, so that they can share DALI's decoder with the JPEGs of their batch."""
    if image.kind != "pixels":
        return image.content
    return b"P6\n%d %d\n255\n" % (image.width, image.height) + to_rgb8(image.content).tobytes()
