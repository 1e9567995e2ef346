"""Loading for PyTorch training loops."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from typing import Any, Literal

import torch
from PIL import Image

from unspool.codec import MAGIC
from unspool.common.devices import Device, resolve_device
from unspool.common.errors import InputError, SetupError
from unspool.common.sources import source_bytes
from unspool.images import read_photo, to_rgb8
from unspool.loading.data.catalog import Location, Locations, find_shards
from unspool.loading.data.dataset import Dataset
from unspool.loading.data.samples import has_image_extension
from unspool.loading.fields.screening import Screen
from unspool.loading.order.batches import BatchReader, Refused
from unspool.loading.order.schedule import Schedule, choose_rank, whole_number
from unspool.loading.runtime.pipelines import DecoderError, Pipelines
from unspool.loading.runtime.prefetch import ahead
from unspool.loading.runtime.preparation import Plan, Planner
from unspool.loading.runtime.shared_codec import shared_codec
from unspool.loading.runtime.workers import WorkerDiedError, Workers
from unspool.loading.transforms.translation import translate

__all__ = ["Loader", "is_image_file", "load_image"]

_STATE_VERSION = 1
_GPU_THREADS = 3  # batches being decoded at once
_Batch = tuple[torch.Tensor, torch.Tensor]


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
            num_workers = min(8, len(os.sched_getaffinity(0)))
        self.num_workers = whole_number("num_workers", num_workers)
        self.device = _choose_device(device)
        self._schedule = Schedule(batch_size, shuffle, seed, drop_last, *_choose_rank(rank, world_size))
        self._steps, self._checkpoint = translate(transform), checkpoint
        self._dataset = Dataset(find_shards(data, storage_options), in_memory=in_memory)
        reader = BatchReader(self._dataset, self._schedule, on_error)
        decoder: Device = "gpu" if self.device.type == "cuda" else "cpu"
        self._planner = Planner(reader, self._steps, Screen(checkpoint), (fields[0], fields[1]), decoder)
        self._dataset.count_all(self._count_shards)
        self._length = self._schedule.steps(reader.total())
        self._identity = self._dataset.identity()
        self._engine: _Engine | None = None
        self.classes = self._dataset.classes
        self._move_to(0)

    def _count_shards(self, shards: range) -> list[int]:
        # These workers are not kept, because the ones that load must be forked with the counts in hand.
        with closing(Workers(self._planner, min(self.num_workers, len(shards)))) as workers:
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
        position = {"epoch": self._epoch, "step": self._step, "skipped": skipped}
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
        epoch, step = (whole_number(f"The loader state's {name}", state.get(name, -1)) for name in ("epoch", "step"))
        if step > len(self):
            raise InputError(f"The loader state is at step {step} of {len(self)}. Pass it as it was saved.")
        self._move_to(epoch, step, state.get("skipped", ()))

    def _settings(self) -> dict[str, Any]:
        names = ("batch_size", "shuffle", "seed", "drop_last", "world_size")
        return {"dataset": self._identity} | {name: getattr(self._schedule, name) for name in names}

    def _move_to(self, epoch: int, step: int = 0, skipped: Sequence[str] | None = ()) -> None:
        self._epoch, self._step, self._begun = epoch, step, False
        self._current_pass: object = None
        self._skipped_is_stale = skipped is None  # a finished epoch's list stays readable until the next one starts
        if skipped is not None:
            self.skipped = list(skipped)

    def __iter__(self) -> Iterator[_Batch]:
        if self._begun:
            self._move_to(self._epoch + 1)
        if self._engine is None:
            pipelines = Pipelines(self._steps, self.batch_size, self.device.index, self._checkpoint)
            self._engine = _Engine(Workers(self._planner, self.num_workers), self.num_workers, pipelines, self.device)
        if self._skipped_is_stale:
            self._move_to(self._epoch)
        self._current_pass = token = object()
        return self._pass(token, self._engine.run(self._epoch, range(self._step, len(self))))

    def _pass(self, token: object, steps: Generator[tuple[_Batch | None, list[str]], None, None]) -> Iterator[_Batch]:
        # An iterator that a newer one has replaced still works, but no longer moves the loader's position.
        try:
            for batch, faults in steps:
                if self._current_pass is token:
                    self._step, self._begun = self._step + 1, True
                    self.skipped += faults
                if batch:
                    yield batch
        except WorkerDiedError:
            self._stop_engine()
            raise
        finally:
            steps.close()
        if self._current_pass is token:
            self._move_to(self._epoch + 1, skipped=None)

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def close(self) -> None:
        """Stop the workers and free the cached shards now, instead of when the loader is collected."""
        self._stop_engine()
        self._dataset.spool.close()


class _Engine:
    def __init__(self, workers: Workers, worker_count: int, pipelines: Pipelines, device: torch.device) -> None:
        self._workers, self._pipelines, self._device = workers, pipelines, device
        self._plans_ahead = 2 * worker_count
        self._batches_ahead = _GPU_THREADS if device.type == "cuda" else 1
        self._threads = ThreadPoolExecutor(self._batches_ahead, "unspool-decoder")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, epoch: int, steps: range) -> Generator[tuple[_Batch | None, list[str]], None, None]:
        plans = ahead(steps, lambda step: self._workers.submit("plan", epoch, step), self._plans_ahead)
        batches = ahead(plans, lambda plan: self._threads.submit(self._finish, epoch, *plan), self._batches_ahead)
        with closing(plans), closing(batches):
            for _, future in batches:
                batch, faults = future.result()
                if batch and self._stream:
                    for tensor in batch:
                        tensor.record_stream(torch.cuda.current_stream(self._device))
                yield batch, faults

    def _finish(self, epoch: int, step: int, planned: Future[Plan]) -> tuple[_Batch | None, list[str]]:
        with suppress(DecoderError):
            return self._assemble(planned.result())
        refused: Refused = {}
        while True:
            try:
                return self._assemble(self._workers.submit("plan", epoch, step, refused).result())
            except DecoderError as error:
                if not error.refused:
                    raise
                refused |= error.refused

    def _assemble(self, plan: Plan) -> tuple[_Batch | None, list[str]]:
        if not plan.groups:
            return None, plan.faults
        outputs = [self._pipelines.run(group) for group in plan.groups]
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            parts = [torch.from_dlpack(output) for output in outputs]
            images = torch.cat(parts)  # also moves them into memory whose reuse PyTorch orders with the training step
            if len(parts) > 1:
                images = images[torch.cat([torch.from_numpy(group.rows) for group in plan.groups]).argsort()]
            labels = torch.tensor(plan.labels, device=self._device)
            if self._stream:
                self._stream.synchronize()
        return (images, labels), plan.faults

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)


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


def load_image(path: Location, *, checkpoint: Location | None = None) -> Image.Image:
    """Read a `.nic`, JPEG, PNG or TIFF file as an RGB image, on the CPU.

    For `ImageFolder(root, loader=load_image, is_valid_file=is_image_file)`.
    """
    name = os.fspath(path)
    data = source_bytes(path, name)
    if data[: len(MAGIC)].tobytes() == MAGIC:
        codec = shared_codec(checkpoint, "cpu")
        return Image.fromarray(to_rgb8(codec.decode_batch([data], names=[name])[0]))
    return Image.fromarray(to_rgb8(read_photo(data, name)))


def is_image_file(path: Location) -> bool:
    """Whether the name ends in `.nic` or another image extension. `ImageFolder` on its own ignores `.nic` files."""
    return has_image_extension(os.fspath(path))
