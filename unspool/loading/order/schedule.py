"""How an epoch's positions are cut into batches and shared among ranks.

Each rank takes one unbroken stretch of the epoch's order, so it reads little more than its share of the shards.
"""

import operator
from dataclasses import dataclass

from unspool.common.errors import InputError


def whole_number(name: str, value: int, minimum: int = 0) -> int:
    try:
        if (number := operator.index(value)) >= minimum:
            return number
    except TypeError:
        pass
    raise InputError(f"{name} is {value!r}; give a whole number of at least {minimum}.")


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
