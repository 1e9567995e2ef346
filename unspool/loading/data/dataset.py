"""Random access to the samples of many shards, from any number of processes."""

import errno
import hashlib
import json
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgpack

from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.outputs import atomic_output
from unspool.loading.data.catalog import Catalog
from unspool.loading.data.samples import Sample
from unspool.loading.data.shard_cache import ShardCache
from unspool.loading.data.shards import Archive, FolderShard, Index, Shard

MAX_OPEN_SHARDS = 256


class OpenShard:
    def __init__(self, shard: Shard, index: Index, path: Path | None) -> None:
        self._shard, self._index, self._path = shard, index, path
        if path:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def sample(self, number: int) -> Sample:
        if self._path and number >= len(self._index.entries):
            raise InputError(
                f"{self._shard.name} cannot be read from sample {len(self._index.entries)} on: "
                f"{self._index.damage or 'it has fewer samples than its receipt says'}. Copy or write the shard again."
            )
        return self._shard.sample(self._index, number, self._read)

    def _read(self, offset: int, size: int) -> bytes:
        if size > 2**24:
            check_limit("bytes", size, f"A sample of {self._shard.name}")
        data = os.pread(self._descriptor, size, offset)
        if len(data) != size:
            raise InputError(f"{self._shard.name} changed while it was being read. Start again.")
        return data


class Dataset:
    """Whichever process first needs a shard fetches and indexes it; the others find the result in the cache."""

    def __init__(self, catalog: Catalog, *, in_memory: bool = False) -> None:
        self.shards, self.classes = catalog.shards, catalog.classes
        self.is_folder = all(isinstance(shard, FolderShard) for shard in self.shards)
        self.cache = ShardCache(digest((shard.name, shard.contents()) for shard in self.shards), in_memory=in_memory)
        self._counts: dict[int, int] = {}
        self._open: dict[int, OpenShard] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": {}}

    def __len__(self) -> int:
        return sum(map(self.count, range(len(self.shards))))

    def count_all(self, map_count: Callable[[range], Iterable[int]]) -> None:
        """Learn every shard's size, through a function that calls `count` on many shards at once."""
        if not self.is_folder and len(self._counts) < len(self.shards):
            self._counts = dict(enumerate(map_count(range(len(self.shards)))))

    def count(self, number: int, upcoming: Sequence[int] = ()) -> int:
        """The unreadable remainder of a damaged shard counts as one sample, which fails when it is read."""
        if number not in self._counts:
            count = self.shards[number].stated_count()
            if count is None:
                if not self.cache.index_path(number).exists():
                    self._obtain(number, upcoming)
                index = self._load_index(number)
                count = len(index.entries) + bool(index.damage)
            self._counts[number] = count
        return self._counts[number]

    def identity(self) -> str:
        """The same for the same data wherever it is mounted."""
        return digest((shard.contents(), self.count(number)) for number, shard in enumerate(self.shards))

    def open(self, number: int, upcoming: Sequence[int] = ()) -> OpenShard:
        """`upcoming` names the shards in use or needed next, which are worth fetching and keeping."""
        if number not in self._open:
            if len(self._open) >= MAX_OPEN_SHARDS:
                del self._open[next(iter(self._open))]
            self._open[number] = self._open_anew(number, upcoming)
        return self._open[number]

    def close_all_but(self, numbers: Collection[int]) -> None:
        self._open = {number: shard for number, shard in self._open.items() if number in numbers}

    def _open_anew(self, number: int, upcoming: Sequence[int]) -> OpenShard:
        shard = self.shards[number]
        if self._in_place(number) and isinstance(shard, FolderShard):
            return OpenShard(shard, Index([]), None)
        while True:
            self._obtain(number, upcoming)
            index = self._load_index(number)
            if len(index.entries) > self.count(number):
                raise InputError(f"{shard.name} has more samples than it had when it was counted. Start again.")
            if self._in_place(number):
                return OpenShard(shard, index, Path(shard.path))
            try:
                return OpenShard(shard, index, self.cache.data_path(number))
            except FileNotFoundError:
                continue  # another process has just trimmed it away

    def _in_place(self, number: int) -> bool:
        return self.shards[number].reads_in_place and not self.cache.in_memory

    def _is_ready(self, number: int) -> bool:
        return self.cache.index_path(number).exists() and (
            self._in_place(number) or self.cache.data_path(number).exists()
        )

    def _obtain(self, number: int, upcoming: Sequence[int]) -> None:
        # Workers all want the same shard at the same time. Instead of waiting for the one that got there first,
        # the others fetch the shards that come next, which is what makes reading scale with their number.
        for other in (number, *upcoming):
            if self._is_ready(number):
                return
            self._fetch(other, upcoming, wait=False)
        self._fetch(number, upcoming, wait=True)

    def _fetch(self, number: int, upcoming: Sequence[int], *, wait: bool) -> None:
        shard = self.shards[number]
        if self._is_ready(number) or (self._in_place(number) and not isinstance(shard, Archive)):
            return
        with self.cache.lock(number, wait=wait) as held:
            if not held or self._is_ready(number):
                return
            try:
                if self._in_place(number) and isinstance(shard, Archive):
                    index = shard.scan(Path(shard.path))
                else:
                    self.cache.trim(keep=set(upcoming))
                    with atomic_output(self.cache.data_path(number)) as temporary:
                        index = shard.fetch(temporary)
                with atomic_output(self.cache.index_path(number)) as temporary:
                    temporary.write_bytes(msgpack.packb(index, unicode_errors="surrogateescape"))
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise self.cache.full() from error
                raise InputError(f"{shard.name} cannot be read: {error.strerror}. Check the path.") from error

    def _load_index(self, number: int) -> Index:
        data = self.cache.index_path(number).read_bytes()
        return Index(*msgpack.unpackb(data, unicode_errors="surrogateescape"))


def digest(items: Iterable[object]) -> str:
    """A stable hash of JSON-like values. Saved loader state and packed datasets both store these."""
    hashed = hashlib.sha256()
    for item in items:
        hashed.update(json.dumps(item).encode())
    return hashed.hexdigest()[:32]
