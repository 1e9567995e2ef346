"""The order of an epoch's samples.

Shuffling a whole dataset would need every shard at hand at once, which remote or gzipped ones cannot be. So an epoch
takes the shards in a random order, cuts that into windows of 16, and shuffles the samples within each window. Only a
window and the next need be in the shard cache. Loose files, which can be read in any order, make a single window.
A sample's place in the result is its position. Saved loader state is a position, so changing this order needs a new
state version.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unspool.loading.data.dataset import Dataset
from unspool.loading.order.schedule import Schedule
from unspool.loading.order.seeding import permutation

SHARDS_PER_WINDOW = 16


class Epoch(NamedTuple):
    number: int
    indices_path: str | None = None  # of what a sampler drew, as int64, if there is one


class Address(NamedTuple):
    """The arguments of `Dataset.sample`."""

    shard: int
    number: int
    upcoming: Sequence[int]


class WindowOrder:
    """Counts shards only as it reaches them, so that an epoch can start before the dataset's size is known."""

    def __init__(self, dataset: Dataset, schedule: Schedule, epoch: int) -> None:
        self._dataset = dataset
        self._key = (schedule.seed, epoch) if schedule.shuffle else None
        count = len(dataset.shards)
        self._shards: list[int] = self._shuffled(count, "shards").tolist()
        self._width = count if dataset.shuffles_whole and (schedule.shuffle or dataset.is_folder) else SHARDS_PER_WINDOW
        self._window_ends = [0]
        self._window: tuple[int, np.ndarray] | None = None
        self._total: int | None = None

    def total(self) -> int:
        if self._total is None:
            self._total = len(self._dataset)
        return self._total

    def _shuffled(self, length: int, *key: int | str) -> np.ndarray:
        return permutation(length, *self._key, *key) if self._key else np.arange(length)

    def _members(self, window: int, windows: int = 1) -> list[int]:
        return self._shards[window * self._width : (window + windows) * self._width]

    def _counts(self, window: int) -> list[int]:
        upcoming = self._members(window, 2)
        return [self._dataset.count(shard, upcoming) for shard in self._members(window)]

    def clip(self, positions: range) -> range:
        """Those of the positions that exist."""
        while self._window_ends[-1] < positions.stop and self._members(window := len(self._window_ends) - 1):
            self._window_ends.append(self._window_ends[-1] + sum(self._counts(window)))
        return range(positions.start, min(positions.stop, self._window_ends[-1]))

    def locate(self, positions: range) -> Iterator[Address]:
        positions = self.clip(positions)
        while positions:
            window = bisect.bisect_right(self._window_ends, positions.start) - 1
            first = positions.start - self._window_ends[window]
            pairs = self._pairs(window)[first : first + len(positions)]
            upcoming = self._members(window, 2)
            for shard, number in pairs.tolist():
                yield Address(shard, number, upcoming)
            positions = positions[len(pairs) :]

    def _pairs(self, window: int) -> np.ndarray:
        if self._window is None or self._window[0] != window:
            shards, counts = self._members(window), self._counts(window)
            self._dataset.close_files()
            pairs = np.stack([np.repeat(shards, counts), np.concatenate([np.arange(count) for count in counts])], 1)
            self._window = window, pairs[self._shuffled(len(pairs), "samples", window)]
        return self._window[1]


class Numbering:
    """A sample's index counts through the shards in their stored order."""

    def __init__(self, dataset: Dataset) -> None:
        self._starts = np.cumsum([0, *map(dataset.count, range(len(dataset.shards)))])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, indices: Sequence[int] | np.ndarray) -> list[Address]:
        shards = np.searchsorted(self._starts, indices, "right") - 1
        upcoming = list(dict.fromkeys(shards.tolist()))
        numbers = indices - self._starts[shards]
        return [Address(*pair, upcoming) for pair in zip(shards.tolist(), numbers.tolist(), strict=True)]


class SamplerOrder:
    def __init__(self, dataset: Dataset, indices_path: str) -> None:
        self._numbering, self._indices = Numbering(dataset), np.fromfile(indices_path, np.int64)

    def total(self) -> int:
        return len(self._indices)

    def clip(self, positions: range) -> range:
        return range(positions.start, min(positions.stop, self.total()))

    def locate(self, positions: range) -> list[Address]:
        return self._numbering.locate(self._indices[positions.start : positions.stop])
