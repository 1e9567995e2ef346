"""A worker's part of a batch: read and check the samples, make every random choice and plan the decoding."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from unspool.codec.batches import Routed, plan_batch
from unspool.common.band_meaning import BandMeaning
from unspool.common.devices import Device
from unspool.common.errors import InputError
from unspool.common.forks import is_forked
from unspool.images import rgb8_losses, to_rgb8
from unspool.loading.data.samples import DatasetError, Sample
from unspool.loading.fields.images import RGB8, PixelType, Screened
from unspool.loading.fields.selection import Selection
from unspool.loading.order.batches import BatchReader, Refused
from unspool.loading.order.epochs import Epoch
from unspool.loading.order.seeding import integers
from unspool.loading.transforms.callables import run_callables
from unspool.loading.transforms.views import Decisions, View


@dataclass
class Group:
    """The samples of a batch that one decoder handles, in a few arrays, which are cheap to pass between processes."""

    rows: np.ndarray  # their places in the batch


@dataclass
class NicGroup(Group):
    calls: dict[int, list[Routed]]  # for each call of the codec, by its first sample's position in the epoch
    to_convert: dict[int, BandMeaning]  # the images that are not yet 8-bit RGB and must be, by place in the group


@dataclass
class FileGroup(Group):
    data: np.ndarray  # the files, end to end
    ends: list[int]
    regions: np.ndarray | None  # what to keep of each

    def files(self) -> list[np.ndarray]:
        return [self.data[start:end] for start, end in zip([0, *self.ends], self.ends, strict=False)]


@dataclass
class PixelGroup(Group):
    images: list[np.ndarray]


@dataclass
class PreparedView:
    decisions: Decisions
    shapes: dict[str, list[np.ndarray]]  # each sample's masks and boxes, after the operations
    seeds: list[int]  # for the callables


@dataclass
class PreparedBatch:
    faults: list[str]
    losses: dict[str, str] = field(default_factory=dict)  # what making 8-bit RGB loses, with a sample that loses it
    values: dict[str, list[Any]] = field(default_factory=dict)  # the fields that all views share
    views: list[PreparedView] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)


class _Checked(NamedTuple):
    name: str
    image: Screened
    values: dict[str, Any]


def crops_while_decoding(views: list[View]) -> bool:
    return len(views) == 1 and views[0].begins_with_area


class Preparer:
    def __init__(
        self, reader: BatchReader, selection: Selection, views: list[View], stored: PixelType | None, device: Device
    ) -> None:
        self._reader, self._selection, self._views, self._stored, self._device = (
            reader,
            selection,
            views,
            stored,
            device,
        )
        self._has_minimum_size = any(view.has_minimum_size for view in views)

    def prepare(self, epoch: Epoch, number: int, refused: Refused | None = None) -> PreparedBatch:
        """With `refused`, the batch is for finding bad files: JPEGs are decoded here, and each `.nic` goes alone."""
        read = partial(self._read, decode_jpeg=refused is not None or self._stored is not None)
        never_empty = self._reader.options.world_size > 1
        batch = self._reader.read(epoch, number, read, never_empty=never_empty, refused=refused)
        if batch is None:
            raise DatasetError("The dataset has shrunk since the loader counted it. Start again.")
        items, prepared = batch.items, PreparedBatch(batch.faults)
        if not items:
            return prepared
        shapes = (*self._selection.masks, *self._selection.boxes)
        prepared.values = {
            name: [item.values[name] for item in items] for name in items[0].values if name not in shapes
        }
        prepared.views = [
            self._choose(view, items, epoch.number, np.array(batch.positions)) for view in range(len(self._views))
        ]
        if not self._stored:
            kinds = {(item.image.meaning, *item.image.pixel_type): item.name for item in reversed(items)}
            prepared.losses = {loss: name for kind, name in kinds.items() for loss in rgb8_losses(*kind)}
        regions = None
        if crops_while_decoding(self._views):
            area = prepared.views[0].decisions.parameters[0]
            regions = np.hstack([area["start"], area["shape"]])
        is_nic = np.array([item.image.kind == "nic" for item in items])
        if (rows := np.flatnonzero(~is_nic)).size:
            prepared.groups.append(self._other_group(items, regions, rows))
        if (rows := np.flatnonzero(is_nic)).size:
            parts = [rows] if refused is None else np.split(rows, len(rows))
            calls = {batch.positions[part[0]]: self._plan_decoding(items, regions, part) for part in parts}
            images = enumerate(items[row].image for row in rows if not self._stored)
            to_convert = {place: image.meaning for place, image in images if not _is_rgb8(image)}
            prepared.groups.append(NicGroup(rows, calls, to_convert))
        return prepared

    def run_callables(self, view: int, samples: list[dict[str, Any]], seeds: list[int]) -> list[dict[str, Any]]:
        if is_forked():
            torch.set_num_threads(1)  # PyTorch's threads do not survive a fork
        return run_callables(self._views[view].callables, self._selection, samples, seeds)

    def _read(self, sample: Sample, decode_jpeg: bool) -> _Checked:
        image = self._selection.screen(self._selection.read_image(sample), sample.name, decode_jpeg=decode_jpeg)
        if self._stored and image.pixel_type != self._stored:
            raise InputError(
                f"{sample.name} has {image.pixel_type}, but the dataset's first image has {self._stored}. "
                "With keep_bands they must all be alike."
            )
        size = image.height, image.width
        if self._has_minimum_size:
            for view in self._views:
                view.choose(np.array([size]), np.zeros(1, int), (), [sample.name])  # fails while it can be skipped
        return _Checked(sample.name, image, self._selection.read_others(sample, size))

    def _choose(self, number: int, items: list[_Checked], epoch: int, positions: np.ndarray) -> PreparedView:
        view, key = self._views[number], (self._reader.options.seed, epoch, f"view {number}" if number else "transform")
        sizes = np.array([(item.image.height, item.image.width) for item in items], np.int64)
        decisions = view.choose(sizes, positions, key, [item.name for item in items])
        moves = dict.fromkeys(self._selection.masks, view.move_mask) | dict.fromkeys(
            self._selection.boxes, view.move_boxes
        )
        shapes = {
            name: [move(item.values[name], decisions, row) for row, item in enumerate(items)]
            for name, move in moves.items()
        }
        return PreparedView(
            decisions, shapes, integers(positions, *key, "callables").tolist() if view.callables else []
        )

    def _plan_decoding(self, items: list[_Checked], regions: np.ndarray | None, rows: np.ndarray) -> list[Routed]:
        files, names = [items[row].image.content for row in rows], [items[row].name for row in rows]
        areas = None if regions is None else regions[rows].tolist()
        return list(plan_batch(self._selection.screen.checkpoint, files, areas, names, self._device, ahead=True))

    def _other_group(self, items: list[_Checked], regions: np.ndarray | None, rows: np.ndarray) -> Group:
        images = [items[row].image for row in rows]
        if self._stored:
            areas = (
                [(0, 0, image.height, image.width) for image in images] if regions is None else regions[rows].tolist()
            )
            parts = (image.content[y : y + h, x : x + w] for image, (y, x, h, w) in zip(images, areas, strict=True))
            return PixelGroup(rows, [np.require(part, requirements=["C", "W"]) for part in parts])
        files = list(map(_as_file, images))
        data, ends = np.frombuffer(bytearray().join(files), np.uint8), np.cumsum(list(map(len, files))).tolist()
        return FileGroup(rows, data, ends, None if regions is None else regions[rows])


def _is_rgb8(image: Screened) -> bool:
    return image.pixel_type == RGB8 and image.meaning.colour == "rgb"


def _as_file(image: Screened) -> bytes:
    """Pixels decoded here go on as a PPM, so that they can share DALI's decoder with the JPEGs of their batch."""
    if image.kind != "pixels":
        return image.content
    return b"P6\n%d %d\n255\n" % (image.width, image.height) + to_rgb8(image.content, image.meaning).tobytes()
