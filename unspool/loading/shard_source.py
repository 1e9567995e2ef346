"""The callable behind DALI's parallel external source."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from unspool.common.errors import InputError
from unspool.loading.data.catalog import Location, Locations
from unspool.loading.data.samples import LABEL_FIELDS, Sample, has_image_extension
from unspool.loading.fields.images import Screen
from unspool.loading.fields.labels import LabelReader
from unspool.loading.order.batches import BatchReader
from unspool.loading.order.epochs import Epoch
from unspool.loading.order.options import ReadOptions, choose_rank
from unspool.loading.order.passes import Passes
from unspool.loading.order.schedule import whole_number
from unspool.loading.order.state import StateFormat


class ShardSource:
    """Batches from WebDataset tars, a Squirrel store or class folders, for `fn.external_source`.

        fn.external_source(source, num_outputs=2, batch=True, batch_info=True, parallel=True)

    Args:
        data: A folder, a shard, a pattern with `*` or `{000..127}`, or a list of these; paths or fsspec URLs.
        batch_size: At most the pipeline's. The last batch of an epoch may be smaller.
        fields: One output each: a member's extension in a tar, a key in a Squirrel sample, or "image", "label" or
            "__key__". Files and text come as flat uint8, labels as int64 scalars, arrays and numbers as stored.
        rank, world_size: By default, torchrun's.
        in_memory: Keep the shards in shared memory once they have been read.
        check: Check images here, where the error can name the sample, instead of leaving that to the decoder.
        on_error: "skip" leaves bad samples out and lists them in `skipped`.
        checkpoint: The codec that `.nic` files are checked against. None is the shipped one.
    """

    def __init__(
        self,
        data: Locations,
        batch_size: int,
        *,
        fields: Sequence[str] = ("image", "label"),
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        in_memory: bool = False,
        check: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        checkpoint: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(fields, str) or not fields:
            raise InputError(f'fields is {fields!r}; give a sequence of names, such as ("image", "label").')
        ranks = choose_rank(rank, world_size)
        options = ReadOptions(
            batch_size, shuffle, seed, drop_last, *ranks, in_memory, on_error, checkpoint, storage_options
        )
        self._fields = tuple(fields)
        self._screen = Screen(checkpoint) if check else None
        self._reader = BatchReader(data, options)
        self._dataset = self._reader.dataset
        self._labels = {field: LabelReader(self._dataset, field) for field in fields if field in LABEL_FIELDS}
        self._fault_log = self._dataset.cache.private_file()
        self._passes = Passes(self._dataset.cache.private_file())
        if options.world_size > 1:
            len(self)  # every worker will need the total

    @property
    def classes(self) -> list[str]:
        return self._dataset.classes

    @property
    def skipped(self) -> list[str]:
        """Why each bad sample that any worker has met so far was skipped. A sample is listed once."""
        lines = self._fault_log.read_bytes().split(b"\n")[:-1]
        return list(dict.fromkeys(map(json.loads, lines)))

    def __len__(self) -> int:
        """Batches in an epoch."""
        self._dataset.count_all()
        return self._reader.options.batch_count(len(self._dataset))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this, each pass takes the next one. A restored position is kept."""
        self._passes.request(whole_number("epoch", epoch))

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """A position, as plain values in `Loader`'s format.

        Args:
            batches: How many the loop has taken since the last `set_epoch` or `load_state_dict`, or else since the
                start. The source cannot tell, because DALI reads ahead. Without it, the position is where the current
                pass began.
        """
        length = len(self)
        if batches is None:
            epoch, number = self._passes.current()
        else:
            epoch, number = self._passes.requested()
            finished, number = divmod(number + whole_number("batches", batches), max(length, 1))
            epoch += finished
        return StateFormat(self._reader).save(epoch, number, [])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass gives exactly the batches that were left."""
        length = len(self)
        epoch, number = StateFormat(self._reader).restore(state, length)
        self._passes.request(*((epoch, number) if number < length else (epoch + 1, 0)))

    def __call__(self, info: Any) -> tuple[list[np.ndarray], ...]:
        if not hasattr(info, "iteration") or hasattr(info, "idx_in_batch"):
            raise InputError("ShardSource needs the epoch: pass batch=True and batch_info=True to fn.external_source.")
        epoch, number = self._passes.place(info.epoch_idx, info.iteration)
        batch = self._reader.read(Epoch(epoch), number, self._prepare, never_empty=True)
        if batch is None:
            self._passes.end(info.epoch_idx)
            raise StopIteration
        for fault in batch.faults:
            with self._fault_log.open("a") as log:
                log.write(json.dumps(fault) + "\n")
        return tuple(list(column) for column in zip(*batch.items, strict=True))

    def _prepare(self, sample: Sample) -> list[np.ndarray]:
        return [self._field(sample, field) for field in self._fields]

    def _field(self, sample: Sample, field: str) -> np.ndarray:
        if field in self._labels and not _is_vector(sample.fields.get(field)):
            label = self._labels[field](sample)
            return np.array(label, np.int64) if isinstance(label, int) else label
        value = sample.value(field)
        if isinstance(value, str):
            return np.frombuffer(value.encode(errors="surrogateescape"), np.uint8)
        if isinstance(value, bytes):
            if self._screen and (field == "image" or has_image_extension(field)):
                self._screen(value, sample.name)
            return np.frombuffer(value, np.uint8)
        try:
            if (array := np.asarray(value)).dtype.kind in "biuf":
                return array
        except ValueError:
            pass
        raise InputError(f"{sample.name}: {field!r} is {value!r:.60}. DALI takes bytes, text, numbers and arrays.")


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
