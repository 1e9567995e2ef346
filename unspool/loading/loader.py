"""The loader for PyTorch training loops.

A batch depends only on the seed, the epoch and its number, so the loader's whole state is those two counts. This module
keeps them, and leaves the making of batches to `runtime.producer`.
"""

import multiprocessing
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import torch

from unspool.common.cores import core_count
from unspool.common.devices import Device, resolve_device
from unspool.common.errors import InputError, SetupError
from unspool.common.forks import HomeProcess, ProcessLocal
from unspool.images import LossNotice
from unspool.loading.data.catalog import Location, Locations
from unspool.loading.data.samples import DatasetError
from unspool.loading.data.shards import Census
from unspool.loading.fields.images import PixelType, Screen
from unspool.loading.fields.selection import Fields, Selection
from unspool.loading.order.batches import BatchReader
from unspool.loading.order.epochs import Epoch, Numbering
from unspool.loading.order.options import ReadOptions, choose_rank
from unspool.loading.order.samplers import Draws
from unspool.loading.order.schedule import whole_number
from unspool.loading.order.state import StateFormat
from unspool.loading.runtime.pipelines import Pipelines
from unspool.loading.runtime.preparation import Preparer
from unspool.loading.runtime.producer import Finished, Producer
from unspool.loading.runtime.workers import WorkerDiedError, Workers
from unspool.loading.transforms.translation import translate


class Loader:
    """Yields `(images, labels)` on the device: N,3,H,W in the transform's type (else uint8), and N int64.

    Args:
        data: A folder made by `unspool pack`, class folders, WebDataset tars or a Squirrel store: a path, an fsspec
            URL, a pattern with `*` or `{000..127}`, or a list of these.
        transform: torchvision's or timm's, which run on whole batches, or any other callable, which is slower.
            Images that it leaves with different sizes come as a list.
        views: Several transforms, in place of `transform`. Images are decoded once, and come as a list of views.
        sampler: Indices as `PackedDataset` numbers them, or a PyTorch `Sampler`. `shuffle` shuffles what it gives.
        seed: With the epoch, this decides the order and every random transform. Give all ranks the same one.
        num_workers: Processes that read and check samples. By default up to 8; with 0, a thread does it.
        device: "auto", "cpu", "gpu" or a PyTorch device. "gpu" is PyTorch's current one.
        rank, world_size: By default those of `torch.distributed`, or else torchrun's.
        in_memory: Keep the compressed data in shared memory once it has been read.
        on_error: "skip" leaves bad samples out of their batch and lists them in `skipped`.
        fields: The names of the image and the label in a sample. A dictionary, such as
            `{"image": "jpg", "mask": "mask.png"}`, makes each batch a dictionary with its keys.
        keep_bands: Keep every band and 16-bit samples, instead of making 8-bit RGB.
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
        views: Sequence[Any] | None = None,
        sampler: Iterable[int] | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        num_workers: int | None = None,
        device: str | torch.device = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        in_memory: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        fields: Fields = ("image", "label"),
        keep_bands: bool = False,
        checkpoint: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = True,
    ) -> None:
        if views is not None and (transform is not None or not isinstance(views, list | tuple) or not views):
            raise InputError("views must be a list of transforms, one for each view, and replaces transform.")
        self.num_workers = whole_number("num_workers", core_count(8) if num_workers is None else num_workers)
        self.device = _choose_device(device)
        ranks = _choose_rank(rank, world_size)
        options = ReadOptions(
            batch_size, shuffle, seed, drop_last, *ranks, in_memory, on_error, checkpoint, storage_options
        )
        screen, reader = Screen(checkpoint), BatchReader(data, options)
        self._options, self._dataset, self._has_views = options, reader.dataset, views is not None
        self._selection = Selection(fields, self._dataset, screen, keep_bands=keep_bands)
        self._dataset.count_all(self._count_shards)
        self._size = len(self._dataset)
        stored = self._first_pixel_type() if keep_bands else None
        self._views = translate(views or [transform], stored, has_shapes=self._selection.has_shapes)
        decoder: Device = "gpu" if self.device.type == "cuda" else "cpu"
        self._preparer = Preparer(reader, self._selection, self._views, stored, decoder)
        self._draws = None if sampler is None else Draws(sampler, options, self._size)
        self._states = StateFormat(reader, has_sampler=sampler is not None)
        self._notice = LossNotice("Pass keep_bands=True to keep them.")
        self._home, self._producers = HomeProcess(), ProcessLocal[list[Producer]](list)
        self._newest_pass: object = None
        self.classes = self._dataset.classes
        self._move_to(0)
        len(self)  # fails now if there are too few samples

    def _worker_count(self) -> int:
        return 0 if multiprocessing.current_process().daemon else self.num_workers  # which may not have children

    def _count_shards(self, shards: range) -> list[Census]:
        # These workers are not kept, because the ones that load must be forked with the counts in hand.
        with closing(Workers(self._dataset, min(self._worker_count(), len(shards)))) as workers:
            return [census.result() for census in [workers.submit("census", shard) for shard in shards]]

    def _first_pixel_type(self) -> PixelType:
        numbering, fault = Numbering(self._dataset), "It is empty."
        for index in range(len(numbering)):
            try:
                sample = self._dataset.sample(*numbering.locate([index])[0])
                return self._selection.screen(
                    self._selection.read_image(sample), sample.name, decode_jpeg=True
                ).pixel_type
            except InputError as error:
                if self._options.on_error == "raise" or isinstance(error, DatasetError):
                    raise
                fault = str(error)
        raise DatasetError(f"No image of the dataset can be read. {fault}")

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def dataset(self) -> Any:
        """Has `len` and `classes`, as scripts written for `DataLoader` expect."""
        return self._dataset

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, which Lightning and scripts written for `DistributedSampler` call, and `len`."""
        return _Sampler(self.set_epoch, len(self._options.share(self._total())))

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the one that comes next."""
        return self._epoch

    def _total(self) -> int:
        return self._draws.total(self._epoch) if self._draws else self._size

    def __len__(self) -> int:
        return self._options.batch_count(self._total())

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this, each pass takes the next one. A restored position is kept."""
        if whole_number("epoch", epoch) != self._epoch or self._begun:
            self._move_to(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as plain values. Any rank's state serves every rank."""
        state = self._states.save(self._epoch, self._next_batch, [] if self._skipped_is_stale else list(self.skipped))
        if self._draws:
            state["sampler"] = self._draws.digest(self._epoch) if 0 < self._next_batch < len(self) else None
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass yields exactly the batches that the saved loader had left."""
        epoch, number = self._states.restore(state, len(self))
        if self._draws and state["sampler"] and state["sampler"] != self._draws.digest(epoch):
            raise InputError(
                f"The sampler gives other indices for epoch {epoch} than when the loader state was saved. "
                "Use the same sampler, or start at an epoch's beginning with set_epoch."
            )
        self._move_to(epoch, number, state.get("skipped", ()))

    def _move_to(self, epoch: int, number: int = 0, skipped: Sequence[str] | None = ()) -> None:
        self._epoch, self._next_batch, self._begun = epoch, number, False
        self._current_pass: object = None
        self._skipped_is_stale = skipped is None  # a finished epoch's list stays readable until the next one starts
        if skipped is not None:
            self.skipped = list(skipped)

    def __iter__(self) -> Iterator[Any]:
        if self.device.type == "cuda":
            self._home.check("This Loader", "CUDA cannot be used after a fork; start the process with spawn.")
        if self._begun:
            self._move_to(self._epoch + 1)
        if not (producers := self._producers.get()):
            settings = self.batch_size, self.device.index, self._options.checkpoint
            pipelines = Pipelines(self._views, *settings, keep_bands=self._selection.keep_bands)
            producers.append(Producer(self._preparer, self._selection, pipelines, self._worker_count(), self.device))
        self._newest_pass = token = object()
        self._current_pass = None
        return self._pass(token, producers[0], HomeProcess())

    def _pass(self, token: object, producer: Producer, home: HomeProcess) -> Iterator[Any]:
        # The position is read only now, because Lightning makes the iterator first and sets the epoch afterwards.
        home.check("This Loader's iterator", "Call iter on the loader again.")
        if self._newest_pass is token:
            if self._skipped_is_stale:
                self._move_to(self._epoch)
            self._current_pass = token
        faults, has_yielded = list(self.skipped), False
        # An iterator that a newer one has replaced still works, but no longer moves the loader's position.
        try:
            with closing(self._batches(producer, home)) as batches:
                for batch in batches:
                    faults += batch.faults
                    if self._current_pass is token:
                        self._next_batch, self._begun = self._next_batch + 1, True
                        self.skipped += batch.faults
                    for name in dict.fromkeys(batch.losses.values()):
                        self._notice.tell([loss for loss in batch.losses if batch.losses[loss] == name], name)
                    if batch.views:
                        has_yielded = True
                        yield self._as_asked_for(batch.views)
                        home.check("This Loader's iterator", "Call iter on the loader again.")
        except WorkerDiedError:
            self._stop_producer()
            raise
        if faults and not has_yielded and len(faults) >= min(self._total(), len(self) * self.batch_size):
            raise DatasetError(f"Every sample of the epoch was skipped. For example: {faults[0]}")
        if self._current_pass is token:
            self._move_to(self._epoch + 1, skipped=None)

    def _batches(self, producer: Producer, home: HomeProcess) -> Generator[Finished, None, None]:
        if not self._draws:
            yield from producer.run(Epoch(self._epoch), range(self._next_batch, len(self)))
            return
        indices, path = self._draws.indices(self._epoch, anew=not self._next_batch), self._dataset.cache.private_file()
        try:
            path.write_bytes(indices.tobytes())
            numbers = range(self._next_batch, self._options.batch_count(len(indices)))
            yield from producer.run(Epoch(self._epoch, str(path)), numbers)
        finally:
            if home.is_current:
                path.unlink(missing_ok=True)

    def _as_asked_for(self, views: list[dict[str, Any]]) -> Any:
        selection = self._selection
        batch = {name: views[0][name] for name in (*selection.stored, *views[0]) if name in views[0]}
        if self._has_views:
            batch |= {
                name: [view[name] for view in views] for name in (selection.image, *selection.masks, *selection.boxes)
            }
        return batch if selection.as_dict else (batch["image"], batch["label"])

    def _stop_producer(self) -> None:
        if producers := self._producers.get():
            producers.pop().close()

    def close(self) -> None:
        """Stop the workers and free the cached shards now, instead of when the loader is collected."""
        self._stop_producer()
        self._dataset.cache.close()


@dataclass
class _Sampler:
    set_epoch: Callable[[int], None]
    samples: int  # this rank's, in an epoch

    def __len__(self) -> int:
        return self.samples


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
