"""The loader for PyTorch training loops."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import torch

from unspool.common.cores import core_count
from unspool.common.devices import Device, resolve_device
from unspool.common.errors import InputError, SetupError
from unspool.loading.data.catalog import Location, Locations, find_shards
from unspool.loading.data.dataset import Dataset
from unspool.loading.fields.screening import Screen
from unspool.loading.order.batches import BatchReader
from unspool.loading.order.schedule import Schedule, choose_rank, whole_number
from unspool.loading.runtime.engine import Engine, Tensors
from unspool.loading.runtime.pipelines import Pipelines
from unspool.loading.runtime.preparation import Preparer
from unspool.loading.runtime.workers import WorkerDiedError, Workers
from unspool.loading.transforms.translation import translate

_STATE_VERSION = 1


class Loader:
    """Yields `(images, labels)` on the device: N,3,H,W in the transform's type (else uint8), and N int64.

    Args:
        data: A folder made by `unspool pack`, class folders, WebDataset tars or a Squirrel store: a path, an fsspec
            URL, a pattern with `*` or `{000..127}`, or a list of these.
        transform: A torchvision transform or `Compose`, v1 or v2. It is run in DALI.
        seed: With the epoch, this decides the order and every random transform. Give all ranks the same one.
        num_workers: Processes that read and check samples. By default up to 8; with 0, a thread does it.
        device: "auto", "cpu", "gpu" or a PyTorch device. "gpu" is PyTorch's current one.
        rank, world_size: By default those of `torch.distributed`, or else torchrun's.
        in_memory: Keep the compressed data in shared memory once it has been read.
        on_error: "skip" leaves bad samples out of their batch and lists them in `skipped`.
        fields: The names of the image and the label in a sample.
        checkpoint: The codec that wrote the `.nic` files. None is the shipped one.
        pin_memory, persistent_workers: Accepted so that a `DataLoader` call can stay as it is; they change nothing.

    Attributes:
        classes: Class names in label order, where the dataset has them.
        skipped: Why each sample skipped so far in this epoch was skipped.
    """

    def __init__(
        self,
        data: Locations,
        batch_size: int = 1,
        *,
        transform: Any = None,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        num_workers: int | None = None,
        device: str | torch.device = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        in_memory: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        fields: Sequence[str] = ("image", "label"),
        checkpoint: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = True,
    ) -> None:
        if isinstance(fields, str) or len(fields) != 2:
            raise InputError(f'fields is {fields!r}; name the image and the label, such as ("jpg", "cls").')
        if num_workers is None:
            num_workers = core_count(8)
        self.num_workers = whole_number("num_workers", num_workers)
        self.device = _choose_device(device)
        self._schedule = Schedule(batch_size, shuffle, seed, drop_last, *_choose_rank(rank, world_size))
        self._operations, self._checkpoint = translate(transform), checkpoint
        self._dataset = Dataset(find_shards(data, storage_options), in_memory=in_memory)
        reader = BatchReader(self._dataset, self._schedule, on_error)
        decoder: Device = "gpu" if self.device.type == "cuda" else "cpu"
        self._preparer = Preparer(reader, self._operations, Screen(checkpoint), (fields[0], fields[1]), decoder)
        self._dataset.count_all(self._count_shards)
        self._length = self._schedule.batch_count(reader.total())
        self._identity = self._dataset.identity()
        self._engine: Engine | None = None
        self.classes = self._dataset.classes
        self._move_to(0)

    def _count_shards(self, shards: range) -> list[int]:
        # These workers are not kept, because the ones that load must be forked with the counts in hand.
        with closing(Workers(self._preparer, min(self.num_workers, len(shards)))) as workers:
            return [count.result() for count in [workers.submit("count", shard) for shard in shards]]

    @property
    def batch_size(self) -> int:
        return self._schedule.batch_size

    @property
    def dataset(self) -> Any:
        """Has `len` and `classes`, as scripts written for `DataLoader` expect."""
        return self._dataset

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the one that comes next."""
        return self._epoch

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this, each pass takes the next one. A restored position is kept."""
        if whole_number("epoch", epoch) != self._epoch or self._begun:
            self._move_to(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as plain values. Any rank's state serves every rank."""
        skipped = [] if self._skipped_is_stale else list(self.skipped)
        position = {"epoch": self._epoch, "step": self._next_batch, "skipped": skipped}
        return {"version": _STATE_VERSION, **position, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass yields exactly the batches that the saved loader had left."""
        if state.get("version") != _STATE_VERSION:
            raise InputError(
                f"The loader state has version {state.get('version')!r}, and this release reads {_STATE_VERSION}. "
                "Pass the result of Loader.state_dict(), or upgrade Unspool."
            )
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise InputError(
                    f"The loader state was saved with {name} {state.get(name)!r}, but this loader has {value!r}. "
                    "Use the same data and settings, or start at an epoch's beginning with set_epoch."
                )
        epoch, number = (whole_number(f"The loader state's {name}", state.get(name, -1)) for name in ("epoch", "step"))
        if number > len(self):
            raise InputError(f"The loader state is at batch {number} of {len(self)}. Pass it as it was saved.")
        self._move_to(epoch, number, state.get("skipped", ()))

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "shuffle", "seed", "drop_last", "world_size")
        return {"dataset": self._identity} | {name: getattr(self._schedule, name) for name in names}

    def _move_to(self, epoch: int, number: int = 0, skipped: Sequence[str] | None = ()) -> None:
        self._epoch, self._next_batch, self._begun = epoch, number, False
        self._current_pass: object = None
        self._skipped_is_stale = skipped is None  # a finished epoch's list stays readable until the next one starts
        if skipped is not None:
            self.skipped = list(skipped)

    def __iter__(self) -> Iterator[Tensors]:
        if self._begun:
            self._move_to(self._epoch + 1)
        if self._engine is None:
            pipelines = Pipelines(self._operations, self.batch_size, self.device.index, self._checkpoint)
            self._engine = Engine(Workers(self._preparer, self.num_workers), self.num_workers, pipelines, self.device)
        if self._skipped_is_stale:
            self._move_to(self._epoch)
        self._current_pass = token = object()
        return self._pass(token, self._engine.run(self._epoch, range(self._next_batch, len(self))))

    def _pass(
        self, token: object, batches: Generator[tuple[Tensors | None, list[str]], None, None]
    ) -> Iterator[Tensors]:
        # An iterator that a newer one has replaced still works, but no longer moves the loader's position.
        try:
            for batch, faults in batches:
                if self._current_pass is token:
                    self._next_batch, self._begun = self._next_batch + 1, True
                    self.skipped += faults
                if batch:
                    yield batch
        except WorkerDiedError:
            self._stop_engine()
            raise
        finally:
            batches.close()
        if self._current_pass is token:
            self._move_to(self._epoch + 1, skipped=None)

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def close(self) -> None:
        """Stop the workers and free the cached shards now, instead of when the loader is collected."""
        self._stop_engine()
        self._dataset.cache.close()


def _choose_device(device: str | torch.device) -> torch.device:
    kind, _, index = str(device).partition(":")
    if resolve_device("gpu" if kind == "cuda" else kind) == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SetupError('There is a GPU but PyTorch cannot use it. Install its CUDA build, or choose device "cpu".')
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _choose_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() if rank is None else rank, torch.distributed.get_world_size()
    return choose_rank(rank, world_size)
