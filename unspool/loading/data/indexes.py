"""Where each sample lies in a shard.

An index is made once and saved in the shard cache. Its entries are then read from that file one at a time, so a
sample costs the same, and a worker holds as little, however many shards a dataset has.
"""

import os
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgpack

_HEAD = struct.Struct("<QQ")  # the number of entries, and the size of the index's other fields, which end the file
_SPAN = struct.Struct("<QQ")  # neighbours in the table of offsets that follows the head
_OFFSET_BYTES = 8


class Index(NamedTuple):
    entries: Sequence[Any]  # one a sample, in a form that only the shard's own class reads
    labelled: bool = False
    damage: str | None = None  # why the shard could not be read to its end
    checksum: int = 0  # tells whether a shard that is read again is still the same one


def index_bytes(index: Index) -> bytes:
    *entries, rest = (msgpack.packb(part, unicode_errors="surrogateescape") for part in (*index.entries, index[1:]))
    offsets = list(accumulate(map(len, entries), initial=_HEAD.size + _OFFSET_BYTES * (len(entries) + 1)))
    return b"".join([_HEAD.pack(len(entries), len(rest)), struct.pack(f"<{len(offsets)}Q", *offsets), *entries, rest])


def load_index(path: str) -> Index:
    with open(path, "rb") as file:  # noqa: PTH123
        count, size = _HEAD.unpack(file.read(_HEAD.size))
        file.seek(-size, os.SEEK_END)
        return Index(_SavedEntries(path, count), *msgpack.unpackb(file.read(), unicode_errors="surrogateescape"))


class _SavedEntries(Sequence[Any]):
    def __init__(self, path: str, count: int) -> None:
        self._path, self._count = path, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        if not 0 <= number < self._count:
            raise IndexError(number)
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            start, end = _SPAN.unpack(os.pread(descriptor, _SPAN.size, _HEAD.size + _OFFSET_BYTES * number))
            return msgpack.unpackb(os.pread(descriptor, end - start, start), unicode_errors="surrogateescape")
        finally:
            os.close(descriptor)
