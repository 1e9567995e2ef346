"""The callable behind DALI's parallel external source."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from unspool.common.errors import InputError
from unspool.loading.data.catalog import Location, Locations, find_shards
from unspool.loading.data.dataset import Dataset
from unspool.loading.data.samples import LABEL_FIELDS, Sample, has_image_extension
from unspool.loading.fields.screening import Screen
from unspool.loading.order.batches import BatchReader
from unspool.loading.order.schedule import Schedule, choose_rank

COUNTING_THREADS = 8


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
        schedule = Schedule(batch_size, shuffle, seed, drop_last, *choose_rank(rank, world_size))
        self._fields = tuple(fields)
        self._screen = Screen(checkpoint) if check else None
        self._dataset = Dataset(find_shards(data, storage_options), in_memory=in_memory)
        self._reader = BatchReader(self._dataset, schedule, on_error)
        self._fault_log = self._dataset.cache.private_file()
        if schedule.world_size > 1:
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
        with ThreadPoolExecutor(COUNTING_THREADS) as pool:
            self._dataset.count_all(lambda shards: pool.map(self._dataset.count, shards))
        return self._reader.schedule.batch_count(self._reader.total())

    def __call__(self, info: Any) -> tuple[list[np.ndarray], ...]:
        if not hasattr(info, "iteration") or hasattr(info, "idx_in_batch"):
            raise InputError("ShardSource needs the epoch: pass batch=True and batch_info=True to fn.external_source.")
        batch = self._reader.read(info.epoch_idx, info.iteration, self._prepare, never_empty=True)
        if batch is None:
            raise StopIteration
        for fault in batch.faults:
            with self._fault_log.open("a") as log:
                log.write(json.dumps(fault) + "\n")
        return tuple(list(column) for column in zip(*batch.items, strict=True))

    def _prepare(self, sample: Sample) -> list[np.ndarray]:
        return [self._field(sample, field) for field in self._fields]

    def _field(self, sample: Sample, field: str) -> np.ndarray:
        if field in LABEL_FIELDS and not _is_vector(sample.fields.get(field)):
            return np.array(sample.label(field), np.int64)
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
