"""Reading one batch's samples, with the rule for bad ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

from unspool.common.errors import InputError
from unspool.loading.data.dataset import Dataset
from unspool.loading.data.samples import Sample
from unspool.loading.order.schedule import EpochOrder, Schedule

T = TypeVar("T")
Refused: TypeAlias = dict[int, str]  # why a decoder refused the samples at these positions


@dataclass
class Batch(Generic[T]):
    items: list[T] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # in the epoch's order
    faults: list[str] = field(default_factory=list)  # why each skipped sample was skipped


class BatchReader:
    def __init__(self, dataset: Dataset, schedule: Schedule, on_error: str) -> None:
        if on_error not in ("raise", "skip"):
            raise InputError(f'on_error is {on_error!r}; use "raise" or "skip".')
        self.dataset, self.schedule = dataset, schedule
        self._skip = on_error == "skip"
        self._order: EpochOrder | None = None
        self._total: int | None = None

    def total(self) -> int:
        if self._total is None:
            self._total = len(self.dataset)
        return self._total

    def read(
        self,
        epoch: int,
        batch_number: int,
        prepare: Callable[[Sample], T],
        *,
        never_empty: bool,
        refused: Refused | None = None,
    ) -> Batch[T] | None:
        """None past the end of the epoch. `never_empty` repeats a good sample in a batch that has only bad ones."""
        if self._order is None or self._order.epoch != epoch:
            self._order = EpochOrder(self.dataset, self.schedule, epoch)
        positions = self._positions(self._order, batch_number)
        if not positions:
            return None
        batch = self._read(self._order, positions, prepare, refused)
        if batch.items or not never_empty:
            return batch
        share = self.schedule.share(self.total())
        for offset in range(len(share)):
            position = share[(positions.stop - share.start + offset) % len(share)]
            stand_in = self._read(self._order, range(position, position + 1), prepare, refused)
            if stand_in.items:
                return Batch(stand_in.items, stand_in.positions, batch.faults)
        raise InputError(f"No sample of rank {self.schedule.rank} can be read. For example: {batch.faults[0]}")

    def _positions(self, order: EpochOrder, batch_number: int) -> range:
        if self.schedule.world_size > 1:
            return self.schedule.positions(batch_number, self.total())
        size = self.schedule.batch_size
        positions = order.clip(range(batch_number * size, (batch_number + 1) * size))
        return range(0) if self.schedule.drop_last and len(positions) < size else positions

    def _read(
        self, order: EpochOrder, positions: range, prepare: Callable[[Sample], T], refused: Refused | None
    ) -> Batch[T]:
        batch: Batch[T] = Batch()
        for position, (shard, number) in zip(positions, order.locate(positions), strict=True):
            try:
                if refused and position in refused:
                    raise InputError(refused[position])
                batch.items.append(prepare(shard.sample(number)))
                batch.positions.append(position)
            except InputError as error:
                if not self._skip:
                    raise
                batch.faults.append(str(error))
        return batch
