"""The kinds of shard: how each is copied to local scratch space, indexed and read."""

import gzip
import re
import shutil
import tarfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np

from unspool.common.errors import InputError
from unspool.common.limits import limit
from unspool.loading.data.indexes import Index
from unspool.loading.data.samples import LABEL_FIELDS, NO_LABEL, Sample, is_label_name
from unspool.loading.data.volumes import Volume

ReadRange: TypeAlias = Callable[[int, int], bytes]  # offset, size
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
SHARD_SUFFIXES = (*TAR_SUFFIXES, ".gz")


class Census(NamedTuple):
    samples: int
    labelled: bool  # whether any of them is known to have a label


@dataclass
class Shard(ABC):
    volume: Volume
    path: str

    @property
    def name(self) -> str:
        return self.volume.display_name(self.path)

    @property
    def reads_in_place(self) -> bool:
        """Whether any sample can be reached cheaply without making a copy first."""
        return False

    def contents(self) -> object:
        """What tells it from other shards, wherever the dataset is mounted."""
        return Path(self.path.partition("?")[0]).name

    def stated_census(self) -> Census | None:
        """What it holds, if that can be had without reading the shard."""
        return None

    @abstractmethod
    def fetch(self, target: Path) -> Index:
        """Write an uncompressed copy and index it."""

    @abstractmethod
    def sample(self, index: Index, number: int, read: ReadRange) -> Sample: ...


class Archive(Shard):
    """A shard that is one file, gzipped or not."""

    @abstractmethod
    def scan(self, path: Path) -> Index: ...

    def fetch(self, target: Path) -> Index:
        self.volume.download(self.path, target)
        damage = _gunzip_in_place(target)
        index = self.scan(target)
        if damage and not damage.startswith("Compressed file ended"):
            # The checksum covers the whole stream, so no sample in it can be trusted.
            return Index([], damage=damage)
        return index._replace(damage=damage or index.damage, checksum=file_checksum(target))


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _gunzip_in_place(path: Path) -> str | None:
    with path.open("rb") as packed:
        if packed.read(2) != b"\x1f\x8b":
            return None
        packed.seek(0)
        path.unlink()
        with gzip.open(packed) as source, path.open("wb") as sink:
            try:
                shutil.copyfileobj(source, sink, 2**18)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                return str(error)
    return None


class TarShard(Archive):
    """WebDataset: neighbouring files whose names agree up to the first dot make one sample."""

    _MEMBER_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)

    @property
    def reads_in_place(self) -> bool:
        return self.volume.is_local and self.path.lower().endswith(".tar")

    def scan(self, path: Path) -> Index:
        entries: list[tuple[str, dict[str, tuple[int, int]]]] = []
        size, checksum = path.stat().st_size, 0
        try:
            with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
                for member in archive:
                    self._add(member, entries, size)
                    # This covers every header and every label, and reads little that tarfile has not read.
                    file.seek(member.offset_data - tarfile.BLOCKSIZE)
                    checksum = zlib.crc32(file.read(2 * tarfile.BLOCKSIZE), checksum)
                # tarfile takes a damaged or missing header for the end of the archive.
                file.seek(archive.offset)
                ended = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
                damage = None if ended else f"the tar file is cut short or damaged at byte {archive.offset:,}"
        except (tarfile.TarError, ValueError, IndexError, OverflowError, MemoryError, RecursionError) as error:
            damage = f"it is not a whole, uncompressed tar file: {error}"
        if damage:
            del entries[-1:]  # it may have lost some of its files
        labelled = any(is_label_name(field) for _, members in entries for field in members)
        return Index(entries, labelled, damage, checksum)

    def _add(self, member: tarfile.TarInfo, entries: list[Any], archive_size: int) -> None:
        if member.size < 0 or member.offset_data + member.size > archive_size:
            raise tarfile.ReadError(f"{member.name} is cut short")
        parts = self._MEMBER_NAME.fullmatch(member.name)
        if not parts or member.isdir() or re.match(r"__[^/]*__(/|$)", member.name):
            return
        key, field = parts[1], parts[2].lower()
        if not entries or entries[-1][0] != key or field in entries[-1][1]:
            entries.append((key, {}))
        entries[-1][1][field] = (member.offset_data, member.size) if member.isreg() and not member.issparse() else None

    def sample(self, index: Index, number: int, read: ReadRange) -> Sample:
        key, members = index.entries[number]
        name = f"{self.name}, sample {key}"
        if None in members.values():
            raise InputError(f"{name} is a link or a special file. Make the tar with --dereference --hard-dereference.")
        return Sample(name, key, {field: read(*span) for field, span in members.items()}, index.labelled)


class SquirrelShard(Archive):
    """A gzip stream of msgpack maps, with arrays in msgpack-numpy's encoding."""

    def scan(self, path: Path) -> Index:
        entries: list[tuple[int, int]] = []
        labelled, end, damage, size = False, 0, None, path.stat().st_size
        with path.open("rb") as file:
            # The buffer's size also bounds the lengths that msgpack believes, and allocates for.
            stream = msgpack.Unpacker(file, max_buffer_size=min(limit("bytes"), size + 1), strict_map_key=False)
            try:
                while end < size:
                    for _ in range(stream.read_map_header()):
                        labelled |= stream.unpack() in LABEL_FIELDS
                        stream.skip()
                    entries.append((end, stream.tell() - end))
                    end = stream.tell()
            except (ValueError, TypeError, msgpack.UnpackException):
                damage = f"it is not a stream of msgpack samples from byte {end:,} on"
        return Index(entries, labelled, damage if end or damage else "it is empty")

    def sample(self, index: Index, number: int, read: ReadRange) -> Sample:
        key = f"{Path(self.path).stem}/{number}"
        name = f"{self.name}, sample {number}"
        try:
            fields = msgpack.unpackb(read(*index.entries[number]), object_hook=_to_array, strict_map_key=False)
            return Sample(name, key, {str(field): value for field, value in fields.items()}, index.labelled)
        except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, OverflowError) as error:
            raise InputError(f"{name} cannot be unpacked: {error}. Write the shard again.") from error


def _to_array(packed: dict[Any, Any]) -> Any:
    if b"nd" not in packed:
        return packed
    if packed.get(b"kind") in (b"O", b"V"):  # an array of objects is a pickle, which is never loaded
        raise ValueError("arrays of objects or records are not supported")
    values = np.frombuffer(packed[b"data"], np.dtype(packed[b"type"]))
    shape = list(packed[b"shape"]) if packed[b"nd"] else []
    if min(shape, default=0) < 0:  # which NumPy would take as a length to work out
        raise ValueError(f"an array has the shape {shape}")
    return values.reshape(shape).astype(values.dtype.newbyteorder("="), copy=False)


@dataclass
class FolderShard(Shard):
    """Some of the files under a class folder, `path`."""

    files: list[tuple[str, int]]  # relative path, label

    @property
    def reads_in_place(self) -> bool:
        return True

    def contents(self) -> object:
        return self.files

    def stated_census(self) -> Census:
        return Census(len(self.files), self.files[0][1] != NO_LABEL)

    def fetch(self, target: Path) -> Index:
        spans: list[tuple[int, int] | None] = []
        with target.open("wb") as sink:
            for file, _ in self.files:
                try:
                    spans.append((sink.tell(), sink.write(self.volume.read(f"{self.path}/{file}"))))
                except InputError:
                    spans.append(None)  # tried again, and reported, when its turn comes
        return Index(spans, self.stated_census().labelled)

    def sample(self, index: Index, number: int, read: ReadRange) -> Sample:
        span = index.entries[number]
        return self.loose_sample(number, read(*span) if span else None)

    def loose_sample(self, number: int, image: bytes | None = None) -> Sample:
        file, label = self.files[number]
        path = f"{self.path}/{file}"
        fields: dict[str, Any] = {"image": self.volume.read(path) if image is None else image}
        if label != NO_LABEL:
            fields["label"] = label
        return Sample(self.volume.display_name(path), file, fields, label != NO_LABEL)
