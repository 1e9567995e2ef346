"""Which samples make up each batch of an epoch, for each rank.

An epoch takes the shards in a random order, a window of them at a time, and shuffles the samples within each window.
Each rank takes one unbroken stretch of that sequence, so it reads little more than its share of the shards.
Saved loader state relies on this order: changing it needs a new state version.
"""

import bisect
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unspool.common.errors import InputError
from unspool.loading.data.dataset import Dataset, OpenShard
from unspool.loading.order.seeding import permutation

SHARDS_PER_WINDOW = 16


def whole_number(name: str, value: int, minimum: int = 0) -> int:
    try:
        if (number := operator.index(value)) >= minimum:
            return number
    except TypeError:
        pass
    raise InputError(f"{name} is {value!r}; give a whole number of at least {minimum}.")


def choose_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The caller's choice, or else torchrun's."""
    if world_size is None:
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if rank is None and world_size != 1 and "RANK" not in os.environ:
        raise InputError(f"world_size is {world_size} but the rank is unknown. Pass rank, or start with torchrun.")
    if rank is None:
        rank = 0 if world_size == 1 else int(os.environ["RANK"])
    return rank, world_size


@dataclass
class Schedule:
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size, 1)
        self.seed = whole_number("seed", self.seed)
        self.rank = whole_number("rank", self.rank)
        self.world_size = whole_number("world_size", self.world_size, 1)
        self.shuffle, self.drop_last = bool(self.shuffle), bool(self.drop_last)
        if self.rank >= self.world_size:
            raise InputError(f"rank is {self.rank}; with world_size {self.world_size} it must be below that.")

    def batch_count(self, total: int) -> int:
        """The same for every rank."""
        smallest, extra = divmod(total, self.world_size)
        if not smallest:
            raise InputError(f"The dataset has {total} samples, too few for {self.world_size} rank(s). Add samples.")
        if self.drop_last:
            return smallest // self.batch_size
        return min(smallest, -(-(smallest + bool(extra)) // self.batch_size))

    def share(self, total: int) -> range:
        return range(total * self.rank // self.world_size, total * (self.rank + 1) // self.world_size)

    def positions(self, batch_number: int, total: int) -> range:
        count, share = self.batch_count(total), self.share(total)
        if batch_number >= count:
            return range(0)
        # A rank that would run out a batch early holds one sample back for it.
        start, stop = (
            min(edge * self.batch_size, len(share) - (count - edge)) for edge in (batch_number, batch_number + 1)
        )
        return share[start:stop]


class EpochOrder:
    """Counts shards only as it reaches them, so that an epoch can start before the dataset's size is known."""

    def __init__(self, dataset: Dataset, schedule: Schedule, epoch: int) -> None:
        self.epoch = epoch
        self._dataset = dataset
        self._key = (schedule.seed, epoch) if schedule.shuffle else None
        count = len(dataset.shards)
        self._shards: list[int] = self._shuffled(count, "shards").tolist()
        self._width = count if dataset.is_folder else SHARDS_PER_WINDOW  # loose files can be read in any order
        self._window_ends = [0]
        self._window: tuple[int, np.ndarray] | None = None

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

    def locate(self, positions: range) -> Iterator[tuple[OpenShard, int]]:
        """The shard that holds each position's sample, and the sample's number in it."""
        positions = self.clip(positions)
        while positions:
            window = bisect.bisect_right(self._window_ends, positions.start) - 1
            first = positions.start - self._window_ends[window]
            pairs = self._pairs(window)[first : first + len(positions)]
            upcoming = self._members(window, 2)
            for shard, number in pairs.tolist():
                yield self._dataset.open(shard, upcoming), number
            positions = positions[len(pairs) :]

    def _pairs(self, window: int) -> np.ndarray:
        if self._window is None or self._window[0] != window:
            shards, counts = self._members(window), self._counts(window)
            self._dataset.close_all_but(set(shards))
            pairs = np.stack([np.repeat(shards, counts), np.concatenate([np.arange(count) for count in counts])], 1)
            self._window = window, pairs[self._shuffled(len(pairs), "samples", window)]
        return self._window[1]
