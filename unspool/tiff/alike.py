"""Reading the headers of many files that are alike, as the tiles of a dataset are.

tifffile takes longer over a header than the GPU takes over a small file's pixels. But two files whose directories
differ only in where the segments lie, and in tags that have no bearing on the pixels, have the same layout. So the
first such file is read in full and becomes a template. Of the others only the raw entries are compared, and only the
segments' positions and sizes are taken. Any file that is irregular in any way is read in full, which names the fault.

Neighbouring files of one template make one `Layout`, and are decoded together.
"""

import itertools
import operator
import struct
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unspool.common.limits import check_limit
from unspool.common.shared_cache import SharedCache
from unspool.common.sources import Source, source_name
from unspool.tiff import metadata
from unspool.tiff.directories import (
    POSITION_TAGS,
    STRIP_COUNTS,
    STRIP_OFFSETS,
    SUB_DIRECTORIES,
    TILE_COUNTS,
    TILE_OFFSETS,
    TYPE_BYTES,
    BrokenDirectory,
    Entry,
    RawTiff,
    Read,
)
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.layout import Layout, read_layout
from unspool.tiff.opening import open_tiff
from unspool.tiff.pages import SeveralPagesError

REMEMBERED_TEMPLATES = 128
MOST_DIRECTORIES = 16
LARGEST_VALUE = 2**16
SEGMENTS_IN_A_LAYOUT = 2**16  # of several files; each is a few Python integers while the layout is put together
# Names, dates, ranges, resolution, XMP, IPTC, ICC and the place on the map.
_IRRELEVANT = {269, 280, 281, 282, 283, 285, 286, 287, 306, 340, 341, 700, 33723, 34377, 34675, 34736, 34737}
_IRRELEVANT |= {
    metadata.PIXEL_SCALE,
    metadata.TIE_POINTS,
    metadata.TRANSFORMATION,
    metadata.RPC,
    metadata.GDAL_METADATA,
}
# Only these descriptions can make more of a single directory than one page.
_STACK_WORDS = (b"ImageJ=", b"SCIFIO=", b"truncated")


class _Template(NamedTuple):
    layout: Layout  # with no files, and no segments
    directories: tuple[int, ...]  # the numbers of those that hold its planes
    segments: tuple[int, ...]  # the shape of a file's table: planes, down, across
    stated_counts: tuple[int, ...] | None  # where the samples are not compressed, so that all files' must be equal
    needed_counts: tuple[int, ...] | None


class _Match(NamedTuple):
    template: _Template
    file: FileBytes
    offsets: tuple[int, ...]
    counts: tuple[int, ...]


_templates: SharedCache[_Template] = SharedCache(REMEMBERED_TEMPLATES)


def describe_tiff(source: Source, *, name: str | None = None, page: int | None = None, level: int = 0) -> Layout:
    """Check a TIFF's headers, decoding no pixels.

    The result has `shape` (H, W, C, as shown), `stored_dtype`, `meaning`, `pages` and `levels`. Of a file with several
    pages it describes the first, unless `page` chooses another.
    """
    file = FileBytes(source, name or source_name(source))
    try:
        return next(read_layouts([file], page, level))
    except SeveralPagesError:
        return next(read_layouts([file], 0, level))


def layout_of(source: Source, *, name: str | None = None, page: int | None = None, level: int = 0) -> Layout:
    """The layout that reading the file would use, so one with several pages is refused without `page`."""
    [layout] = read_layouts([FileBytes(source, name or source_name(source))], page, level)
    return layout


def read_layouts(files: Iterable[FileBytes], page: int | None, level: int) -> Iterator[Layout]:
    """Layouts that hold all the files, in their order."""
    run: list[_Match] = []
    for found in _matches(files, page, level):
        is_full = run and len(run) * len(run[0].offsets) >= SEGMENTS_IN_A_LAYOUT
        if run and (is_full or isinstance(found, Layout) or found.template is not run[0].template):
            yield _joined(run)
            run = []
        if isinstance(found, Layout):
            yield found
        else:
            run.append(found)
    if run:
        yield _joined(run)


def _matches(files: Iterable[FileBytes], page: int | None, level: int) -> Iterator[_Match | Layout]:
    last_key, template, fingerprints = None, None, _Fingerprints()
    is_usual = type(page) in (int, type(None)) and type(level) is int
    for file in files:
        with file.reading() as read:
            try:
                raw = RawTiff(read, file.size)
                key, tables = fingerprints.of(read, file.size)
                if key != last_key:
                    last_key, template = key, _templates.get((page, level, key)) if is_usual and key else None
                match = template and _match(template, file, raw, tables)
            except (BrokenDirectory, struct.error):
                last_key = template = match = None
        if match:
            yield match
            continue
        with open_tiff(file) as tiff:
            layout = read_layout(tiff, page, level)
            if is_usual and last_key and not template and (match := _first_match(layout, tiff.raw, tables)):
                template = _templates.put((page, level, last_key), match.template)
        yield match or layout


class _Fingerprints:
    """Where the header comes first, a file often holds the same bytes in all the places that the last one was read."""

    def __init__(self) -> None:
        self._last: tuple[Hashable, list[dict[int, Entry]]] | None = None
        self._reads: list[tuple[int, int, bytes]] = []

    def of(self, read: Read, size: int) -> tuple[Hashable, list[dict[int, Entry]]]:
        for offset, count, found in self._reads:
            if read(offset, count) != found:
                self._last = None
                break
        if self._last is None:
            reads = self._reads = []

            def noted(offset: int, count: int) -> bytes:
                reads.append((offset, count, found := read(offset, count)))
                return found

            self._last = _fingerprint(RawTiff(noted, size))
        return self._last


def _fingerprint(raw: RawTiff) -> tuple[Hashable, list[dict[int, Entry]]]:
    """All that decides the layout, and each directory's entries of positions."""
    key: list[object] = [raw.signature]
    tables: list[dict[int, Entry]] = []
    directories = list(itertools.islice(raw.chain(), MOST_DIRECTORIES))
    if not directories or directories[-1].link != 0:
        return None, []
    is_alone = len(directories) == 1
    for directory in directories:
        tables.append(table := {})
        for entry in directory.entries:
            code, kind, count, field = entry
            if code in POSITION_TAGS and code not in table:
                table[code] = entry
                key.append((code, count))
            elif code not in _IRRELEVANT:
                size = count * TYPE_BYTES.get(kind, 0)
                if size > LARGEST_VALUE or code == SUB_DIRECTORIES:
                    return None, []
                value = entry if size <= len(field) else (code, kind, raw.value(entry))
                if not (code == metadata.DESCRIPTION and is_alone) or any(map(value[-1].__contains__, _STACK_WORDS)):
                    key.append(value)
        key.append(None)
    return tuple(key), tables


def _positions(raw: RawTiff, tables: list[dict[int, Entry]], numbers: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    offsets: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    for number in numbers:
        table = tables[number]
        first, second = (TILE_OFFSETS, TILE_COUNTS) if TILE_OFFSETS in table else (STRIP_OFFSETS, STRIP_COUNTS)
        if first not in table or second not in table or len(table) > 2 or table[first][2] != table[second][2]:
            raise BrokenDirectory("the positions are incomplete")
        offsets += raw.integers(table[first])
        counts += raw.integers(table[second])
    return offsets, counts


def _match(template: _Template, file: FileBytes, raw: RawTiff, tables: list[dict[int, Entry]]) -> _Match | None:
    offsets, counts = _positions(raw, tables, template.directories)
    if template.needed_counts is not None:
        if counts != template.stated_counts:
            return None
        counts = template.needed_counts
    is_sound = min(offsets) > 0 and min(counts) > 0 and max(map(operator.add, offsets, counts)) <= file.size
    return _Match(template, file, offsets, counts) if is_sound else None


def _first_match(layout: Layout, raw: RawTiff, tables: list[dict[int, Entry]]) -> _Match | None:
    """Make a template of a layout, provided that it gives that very layout again from the raw entries."""
    numbers = tuple(dict.fromkeys(plane.directory.index for plane in layout.planes))
    offsets = tuple(np.concatenate([plane.offsets for plane in layout.planes], axis=None).tolist())
    counts = tuple(np.concatenate([plane.counts for plane in layout.planes], axis=None).tolist())
    if len({plane.offsets.shape for plane in layout.planes}) > 1 or layout.directory.parent.is_stk:
        return None
    try:
        stated_offsets, stated = _positions(raw, tables, numbers)
    except BrokenDirectory:
        return None
    is_plain = {plane.directory.compression == 1 and not plane.directory.is_subsampled for plane in layout.planes}
    if stated_offsets != offsets or len(is_plain) > 1 or any(map(operator.lt, stated, counts)):
        return None
    none = np.empty(0, np.int64)
    bare = replace(layout, files=[], planes=[replace(plane, offsets=none, counts=none) for plane in layout.planes])
    fixed = (stated, counts) if is_plain == {True} else (None, None)
    template = _Template(bare, numbers, (len(layout.planes), *layout.planes[0].offsets.shape[1:]), *fixed)
    match = _match(template, layout.file, raw, tables)
    is_small = len(offsets) <= SEGMENTS_IN_A_LAYOUT or template.needed_counts is None
    return match if match and match.counts == counts and is_small else None


def _joined(run: list[_Match]) -> Layout:
    template, files = run[0].template, [match.file for match in run]
    check_limit("bands", template.layout.stored_bands, files[0].name)
    offsets = np.array([match.offsets for match in run], np.int64).reshape(len(run), *template.segments)
    counts = np.array([match.counts for match in run], np.int64).reshape(len(run), *template.segments)
    planes = [
        replace(plane, offsets=offsets[:, index], counts=counts[:, index])
        for index, plane in enumerate(template.layout.planes)
    ]
    return replace(template.layout, files=files, planes=planes)
