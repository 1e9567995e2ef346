"""The raw entries of a TIFF's directories.

tifffile interprets a directory, which takes it a few hundred microseconds. That is too slow for finding one page among
thousands, or for seeing that a small file is like the one before it. Those jobs need only the entries themselves.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import tifffile

Entry: TypeAlias = tuple[int, int, int, bytes]  # tag code, type, count, and the value or its position
Read: TypeAlias = Callable[[int, int], bytes]  # offset and count; gives fewer bytes at the end of the file

STRIP_OFFSETS, STRIP_COUNTS, TILE_OFFSETS, TILE_COUNTS, SUB_DIRECTORIES = 273, 279, 324, 325, 330
POSITION_TAGS = {STRIP_OFFSETS, STRIP_COUNTS, TILE_OFFSETS, TILE_COUNTS}
MOST_ENTRIES = 4096  # as in tifffile
TYPE_BYTES = {kind: struct.calcsize(f"<{code}") for kind, code in tifffile.TIFF.DATA_FORMATS.items()}
_INTEGER_CODES = {1: "B", 3: "H", 4: "I", 13: "I", 16: "Q", 18: "Q"}


class _Form(NamedTuple):
    byte_order: str
    entry_count: struct.Struct
    entry: struct.Struct
    offset: struct.Struct

    @classmethod
    def of(cls, order: str, count: str, entry: str, offset: str) -> "_Form":
        return cls(order, *(struct.Struct(order + code) for code in (count, entry, offset)))


_FORMS = {
    b"II*\0": _Form.of("<", "H", "HHI4s", "I"),
    b"MM\0*": _Form.of(">", "H", "HHI4s", "I"),
    b"II+\0": _Form.of("<", "Q", "HHQ8s", "Q"),
    b"MM\0+": _Form.of(">", "Q", "HHQ8s", "Q"),
}
SIGNATURES = tuple(_FORMS)


class BrokenDirectory(ValueError):
    """A directory or a value lies outside the file, or makes no sense."""


class RawDirectory(NamedTuple):
    offset: int
    entries: list[Entry]
    link: int | None  # the next directory's offset: 0 after the last one, and None if the file ends first

    def by_code(self) -> dict[int, Entry]:
        return {entry[0]: entry for entry in reversed(self.entries)}  # of a repeated tag, the first counts


class RawTiff:
    def __init__(self, read: Read, size: int) -> None:
        self._read, self.size = read, size
        head = read(0, 16)
        form = _FORMS.get(head[:4])
        if form is None or len(head) < 2 * form.offset.size:
            raise BrokenDirectory("the header is incomplete")
        self._form, self.byte_order = form, form.byte_order
        self.signature = head[: form.offset.size]
        (self.first_offset,) = form.offset.unpack_from(head, form.offset.size)

    def directory(self, offset: int) -> RawDirectory:
        _, count_form, entry_form, offset_form = self._form
        if not 0 < offset <= self.size - count_form.size:
            raise BrokenDirectory("a directory lies outside the file")
        count = int.from_bytes(self._read(offset, count_form.size), "little" if self.byte_order == "<" else "big")
        end = count * entry_form.size
        data = self._read(offset + count_form.size, end + offset_form.size) if count <= MOST_ENTRIES else b""
        if len(data) < end:
            raise BrokenDirectory("a directory is cut short")
        link = offset_form.unpack_from(data, end)[0] if len(data) == end + offset_form.size else None
        return RawDirectory(offset, list(entry_form.iter_unpack(data[:end])), link)

    def chain(self, offset: int | None = None) -> Iterator[RawDirectory]:
        """The main list of directories, or the list that starts at `offset`. A loop ends it."""
        seen = {0}
        offset = self.first_offset if offset is None else offset
        while offset not in seen:
            if offset is None:
                raise BrokenDirectory("the link to the next directory is missing")
            seen.add(offset)
            directory = self.directory(offset)
            yield directory
            offset = directory.link

    def position(self, entry: Entry) -> int | None:
        """Where the value is, unless it is in the entry itself."""
        _, kind, count, field = entry
        return self._form.offset.unpack(field)[0] if count * TYPE_BYTES.get(kind, 0) > len(field) else None

    def value(self, entry: Entry) -> bytes:
        _, kind, count, field = entry
        size = count * TYPE_BYTES.get(kind, 0)
        if size <= len(field):
            return field[:size]
        (position,) = self._form.offset.unpack(field)
        if not 8 <= position <= self.size - size:
            raise BrokenDirectory("a value lies outside the file")
        return self._read(position, size)

    def integers(self, entry: Entry) -> tuple[int, ...]:
        _, kind, count, _ = entry
        if kind not in _INTEGER_CODES:
            raise BrokenDirectory("a tag has the wrong type")
        value = self.value(entry)
        return struct.unpack(f"{self.byte_order}{count}{_INTEGER_CODES[kind]}", value)

    def integer(self, entry: Entry | None, default: int = 0) -> int:
        """A tag's one value, or the default if it has none."""
        if entry is None or entry[2] != 1 or entry[1] not in _INTEGER_CODES or self.position(entry) is not None:
            return default
        return struct.unpack_from(self.byte_order + _INTEGER_CODES[entry[1]], entry[3])[0]

    def room_at(self, offset: int) -> int:
        """The bytes from `offset` up to the next thing that a directory points to. A strip there can be no longer."""
        starts = [self.size]
        for directory in self.chain():
            starts.append(directory.offset)
            for entry in directory.entries:
                starts.append(self.position(entry) or 0)
                if entry[0] in (STRIP_OFFSETS, TILE_OFFSETS, SUB_DIRECTORIES, 34665, 34853):  # the last: EXIF and GPS
                    starts += self.integers(entry)
        return max(0, min((start for start in starts if offset < start <= self.size), default=0) - offset)
