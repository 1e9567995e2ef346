"""Random access to the samples of many shards, from any number of processes."""

import errno
import hashlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from unspool.common.errors import InputError
from unspool.common.forks import ProcessLocal
from unspool.common.limits import check_limit
from unspool.common.outputs import atomic_output
from unspool.loading.data.catalog import Catalog
from unspool.loading.data.indexes import Index, index_bytes, load_index
from unspool.loading.data.samples import DatasetError, Sample
from unspool.loading.data.shard_cache import ShardCache
from unspool.loading.data.shards import Archive, Census, FolderShard, Shard

MAX_OPEN_SHARDS = 256
COUNTING_THREADS = 8


class _Stamp(NamedTuple):
    """What the file system says of a file that is read in place."""

    contents: tuple[int, int]  # size and time of modification
    inode: tuple[int, int]  # number and time of change. These also change with permissions and links

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        return cls((status.st_size, status.st_mtime_ns), (status.st_ino, status.st_ctime_ns))


class _OpenFile:
    """Closed when the last thread has finished with it."""

    def __init__(self, path: str, shard: Shard) -> None:
        self._descriptor, self._shard = os.open(path, os.O_RDONLY), shard
        weakref.finalize(self, os.close, self._descriptor)

    def stamp(self) -> _Stamp:
        return _Stamp.of(os.fstat(self._descriptor))

    def read(self, offset: int, size: int) -> bytes:
        if size > 2**24:
            check_limit("bytes", size, f"A sample of {self._shard.name}")
        data = os.pread(self._descriptor, size, offset)
        if len(data) != size:
            raise _changed(self._shard)
        return data


class _OpenFiles:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_shard: LRUCache[int, _OpenFile] = LRUCache(MAX_OPEN_SHARDS)


class Dataset:
    """Whichever process first needs a shard fetches and indexes it; the others find the result in the cache."""

    def __init__(self, catalog: Catalog, *, in_memory: bool = False) -> None:
        self.shards, self.classes = catalog.shards, catalog.classes
        self.is_folder = all(isinstance(shard, FolderShard) for shard in self.shards)
        self.shuffles_whole = self.is_folder or catalog.in_source_order
        self.labelled = False  # whether any shard counted so far has labels
        self.cache = ShardCache(digest((shard.name, shard.contents()) for shard in self.shards), in_memory=in_memory)
        self._in_place = [shard.reads_in_place and not in_memory for shard in self.shards]
        self._stamps = {
            number: _Stamp.of(Path(shard.path).stat())
            for number, shard in enumerate(self.shards)
            if self._in_place[number] and isinstance(shard, Archive)
        }
        self._counts: dict[int, int] = {}
        self._indexes: dict[int, Index] = {}
        self._files = ProcessLocal(_OpenFiles)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_indexes": {}}  # whose files may be gone by the time that it is used

    def __len__(self) -> int:
        return sum(map(self.count, range(len(self.shards))))

    def count_all(self, map_census: Callable[[range], Iterable[Census]] | None = None) -> None:
        """Learn every shard's size, on threads or through a function that calls `census` on many shards at once."""
        numbers = range(len(self.shards))
        if self.is_folder or len(self._counts) == len(numbers):
            return
        with ThreadPoolExecutor(COUNTING_THREADS) as pool:
            for number, census in enumerate(map_census(numbers) if map_census else pool.map(self.census, numbers)):
                self._record(number, census)

    def census(self, number: int, upcoming: Sequence[int] = ()) -> Census:
        """The unreadable remainder of a damaged shard counts as one sample, which fails when it is read."""
        if stated := self.shards[number].stated_census():
            return stated
        index = self._index(number, upcoming)
        return Census(len(index.entries) + bool(index.damage), index.labelled)

    def count(self, number: int, upcoming: Sequence[int] = ()) -> int:
        if number not in self._counts:
            self._record(number, self.census(number, upcoming))
        return self._counts[number]

    def _record(self, number: int, census: Census) -> None:
        self._counts[number] = census.samples
        self.labelled |= census.labelled

    def identity(self) -> str:
        """The same for the same data wherever it is mounted."""
        return digest((shard.contents(), self.count(number)) for number, shard in enumerate(self.shards))

    def sample(self, shard_number: int, number: int, upcoming: Sequence[int] = ()) -> Sample:
        """`upcoming` names the shards in use or needed next, which are worth fetching and keeping."""
        shard = self.shards[shard_number]
        if self._in_place[shard_number] and isinstance(shard, FolderShard):
            return shard.loose_sample(number)
        index = self._index(shard_number, upcoming)
        file = self._open(shard_number, upcoming)
        if shard_number in self._stamps and file.stamp() != self._stamps[shard_number]:
            file = self._reopen_if_the_same(shard_number, index)
        if len(index.entries) > self.count(shard_number):
            raise _changed(shard)
        if number >= len(index.entries):
            if not index.damage:
                raise _changed(shard)
            raise InputError(
                f"{shard.name} cannot be read from sample {len(index.entries)} on: {index.damage}. "
                "Copy or write the shard again."
            )
        sample = shard.sample(index, number, file.read)
        if shard_number in self._stamps and file.stamp().contents != self._stamps[shard_number].contents:
            raise _changed(shard)
        return sample

    def close_files(self) -> None:
        """A copy that the cache has dropped takes up space for as long as it is open."""
        files = self._files.get()
        with files.lock:
            files.by_shard.clear()

    def _index(self, number: int, upcoming: Sequence[int]) -> Index:
        if number not in self._indexes:
            if not Path(self.cache.index_path(number)).exists():
                self._obtain(number, upcoming)
            self._indexes[number] = load_index(self.cache.index_path(number))
        return self._indexes[number]

    def _open(self, number: int, upcoming: Sequence[int]) -> _OpenFile:
        shard = self.shards[number]
        if self.cache.in_memory:  # where nothing is dropped, and opening costs less than keeping track
            return _OpenFile(self.cache.data_path(number), shard)
        files = self._files.get()
        with files.lock:
            file = files.by_shard.get(number)
        while file is None:
            try:
                file = _OpenFile(shard.path if self._in_place[number] else self.cache.data_path(number), shard)
            except OSError as error:
                if self._in_place[number] or error.errno != errno.ENOENT:
                    raise _unreadable(shard, error) from error
                self._obtain(number, upcoming)  # it has been trimmed away
            else:
                with files.lock:
                    files.by_shard[number] = file
        return file

    def _reopen_if_the_same(self, number: int, index: Index) -> _OpenFile:
        """A new link or new permissions must not end a run, and a replacement with the old size and date must."""
        shard = self.shards[number]
        assert isinstance(shard, Archive)
        self.close_files()
        file = self._open(number, ())
        stamp = file.stamp()
        if stamp.contents != self._stamps[number].contents or shard.scan(Path(shard.path)).checksum != index.checksum:
            raise _changed(shard)
        self._stamps[number] = stamp
        return file

    def _is_ready(self, number: int) -> bool:
        return Path(self.cache.index_path(number)).exists() and (
            self._in_place[number] or Path(self.cache.data_path(number)).exists()
        )

    def _obtain(self, number: int, upcoming: Sequence[int]) -> None:
        if not self.cache.folder.exists():
            raise DatasetError(f"{self.shards[number].name} cannot be read, because its loader has been closed.")
        # Workers all want the same shard at the same time. Instead of waiting for the one that got there first,
        # the others fetch the shards that come next, which is what makes reading scale with their number.
        for other in (number, *upcoming):
            if self._is_ready(number):
                return
            self._fetch(other, upcoming, wait=False)
        self._fetch(number, upcoming, wait=True)

    def _fetch(self, number: int, upcoming: Sequence[int], *, wait: bool) -> None:
        shard, index_path = self.shards[number], Path(self.cache.index_path(number))
        if self._is_ready(number) or (self._in_place[number] and not isinstance(shard, Archive)):
            return
        with self.cache.lock(number, wait=wait) as held:
            if not held or self._is_ready(number):
                return
            try:
                if self._in_place[number] and isinstance(shard, Archive):
                    index = shard.scan(Path(shard.path))
                else:
                    self.cache.trim(keep=set(upcoming))
                    with atomic_output(Path(self.cache.data_path(number))) as temporary:
                        index = shard.fetch(temporary)
                        if index_path.exists() and load_index(str(index_path)).checksum != index.checksum:
                            raise _changed(shard)
                with atomic_output(index_path) as temporary:
                    temporary.write_bytes(index_bytes(index))
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise self.cache.full() from error
                raise _unreadable(shard, error) from error
            except InputError as error:
                raise DatasetError(str(error)) from error


def _changed(shard: Shard) -> DatasetError:
    return DatasetError(
        f"{shard.name} has changed since its samples were counted. Start again to read it as it is now."
    )


def _unreadable(shard: Shard, error: OSError) -> DatasetError:
    return DatasetError(f"{shard.name} cannot be read: {error.strerror}. Check the path.")


def digest(items: Iterable[object]) -> str:
    """A stable hash of JSON-like values. Saved loader state and packed datasets both store these."""
    hashed = hashlib.sha256()
    for item in items:
        hashed.update(json.dumps(item).encode())
    return hashed.hexdigest()[:32]
