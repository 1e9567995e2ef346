"""Reading one batch's samples, with the rule for bad ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

from unspool.common.errors import InputError
from unspool.loading.data.catalog import Locations, find_shards
from unspool.loading.data.dataset import Dataset
from unspool.loading.data.samples import DatasetError, Sample
from unspool.loading.order.epochs import Epoch, SamplerOrder, WindowOrder
from unspool.loading.order.options import ReadOptions

T = TypeVar("T")
Refused: TypeAlias = dict[int, str]  # why a decoder refused the samples at these positions
_Order: TypeAlias = WindowOrder | SamplerOrder


@dataclass
class Batch(Generic[T]):
    items: list[T] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # in the epoch's order
    faults: list[str] = field(default_factory=list)  # why each skipped sample was skipped


class BatchReader:
    def __init__(self, data: Locations, options: ReadOptions) -> None:
        self.dataset = Dataset(find_shards(data, options.storage_options).warn(), in_memory=options.in_memory)
        self.options = options
        self._latest: tuple[Epoch, _Order] | None = None

    def order(self, epoch: Epoch) -> _Order:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            if epoch.indices_path:
                latest = epoch, SamplerOrder(self.dataset, epoch.indices_path)
            else:
                latest = epoch, WindowOrder(self.dataset, self.options, epoch.number)
            self._latest = latest
        return latest[1]

    def read(
        self,
        epoch: Epoch,
        batch_number: int,
        prepare: Callable[[Sample], T],
        *,
        never_empty: bool,
        refused: Refused | None = None,
    ) -> Batch[T] | None:
        """None past the end of the epoch. `never_empty` repeats a good sample in a batch that has only bad ones."""
        order = self.order(epoch)
        positions = self._positions(order, batch_number)
        if not positions:
            return None
        batch = self._read(order, positions, prepare, refused)
        if batch.items or not never_empty:
            return batch
        share = self.options.share(order.total())
        for offset in range(len(share)):
            position = share[(positions.stop - share.start + offset) % len(share)]
            stand_in = self._read(order, range(position, position + 1), prepare, refused)
            if stand_in.items:
                return Batch(stand_in.items, stand_in.positions, batch.faults)
        raise InputError(f"No sample of rank {self.options.rank} can be read. For example: {batch.faults[0]}")

    def _positions(self, order: _Order, batch_number: int) -> range:
        if self.options.world_size > 1:
            return self.options.positions(batch_number, order.total())
        size = self.options.batch_size
        positions = order.clip(range(batch_number * size, (batch_number + 1) * size))
        return range(0) if self.options.drop_last and len(positions) < size else positions

    def _read(
        self, order: _Order, positions: range, prepare: Callable[[Sample], T], refused: Refused | None
    ) -> Batch[T]:
        batch: Batch[T] = Batch()
        for position, address in zip(positions, order.locate(positions), strict=True):
            try:
                if refused and position in refused:
                    raise InputError(refused[position])
                batch.items.append(prepare(self.dataset.sample(*address)))
                batch.positions.append(position)
            except InputError as error:
                if self.options.on_error == "raise" or isinstance(error, DatasetError):
                    raise
                batch.faults.append(str(error))
        return batch
