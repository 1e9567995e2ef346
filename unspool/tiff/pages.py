"""Which of a TIFF's directories hold the image that was asked for."""

import itertools
import math
import operator
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from unspool.common.errors import InputError

REDUCED, MASK = 1, 4  # bits of NewSubfileType
EXIF_TAG, EXIF_THUMBNAIL_SIDE = 34665, 160
OME_SIDE_IMAGES = {"thumbnail", "thumbnail image", "label", "label image", "macro", "macro image"}

# Size, sample layout, compression, colour, orientation and the positions of the strips or tiles.
PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 317, 320, 322, 323, 324, 325, 338, 339, 347}


class PagePlace(NamedTuple):
    directory: Any  # tifffile.TiffPage
    shift: int = 0  # bytes past the directory's own pixels, in a stack that has only one directory


def select_pages(tiff: Any, page: int | None, name: str) -> list[PagePlace]:
    """Return the one page asked for, or the pages that are the channels of one image."""
    if page is not None:
        return [_numbered_page(tiff, page, name)]
    directories = list(_full_resolution(tiff, name))
    count = _stack_depth(tiff, directories)
    if count == 1:
        return [PagePlace(directories[0])]
    channels = _channel_pages(tiff, directories, count)
    if channels is None:
        raise InputError(f"{name} has {count} pages. Choose one with page=0 to page={count - 1}.")
    return channels


def check_tags(tiff: Any, directory: Any, name: str) -> None:
    """tifffile skips a tag that it cannot read, and would then decode with the default in its place."""
    codes, _ = _raw_directory(tiff, directory)
    lost = sorted(code for code in codes & PIXEL_TAGS if code not in directory.tags)
    if lost:
        raise InputError(f"{name} is truncated or damaged: TIFF tag {lost[0]} cannot be read. Copy or export it again.")


def _numbered_page(tiff: Any, page: int, name: str) -> PagePlace:
    try:
        number = operator.index(page)
    except TypeError:
        number = -1
    if number < 0:
        raise InputError(f"{name}: page is {page!r}; give a whole number from 0.")
    directories = list(itertools.islice(_full_resolution(tiff, name), min(number + 1, 2**31)))
    if number < len(directories):
        return PagePlace(directories[number])
    count = _stack_depth(tiff, directories)
    if number >= count:
        raise InputError(f"{name} has no page {number}. Choose one from page=0 to page={count - 1}.")
    return PagePlace(directories[0], number * directories[0].nbytes)


def _raw_directory(tiff: Any, directory: Any) -> tuple[set[int], int | None]:
    """The tag codes that a directory lists, and the next directory's offset (None if the file ends first)."""
    form, file = tiff.tiff, tiff.filehandle
    file.seek(directory.offset)
    (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    entries = file.read(count * form.tagsize)
    codes = {struct.unpack_from(f"{form.byteorder}H", entries, index * form.tagsize)[0] for index in range(count)}
    link = file.read(form.offsetsize)
    return codes, struct.unpack(form.offsetformat, link)[0] if len(link) == form.offsetsize else None


def _directories(tiff: Any, name: str) -> Iterator[Any]:
    seen: set[int] = set()
    last = None
    for entry in tiff.pages:
        if entry.offset in seen:
            return
        seen.add(entry.offset)
        last = entry.aspage()
        yield last
    # tifffile stops quietly at a broken link, which would make the rest of a stack vanish.
    if last is None:
        raise InputError(f"{name} is truncated or empty: it has no TIFF directory. Copy or export it again.")
    if _raw_directory(tiff, last)[1] not in {0, *seen}:
        raise InputError(
            f"{name} is truncated or damaged: its list of pages breaks off after {len(seen)}. "
            "Copy it again, or choose one of the pages that remain with page=."
        )


def _full_resolution(tiff: Any, name: str) -> Iterator[Any]:
    previous = None
    reduced = []
    for directory in _directories(tiff, name):
        if directory.subfiletype & MASK or not directory.tags:
            continue
        if directory.subfiletype & REDUCED:
            reduced.append(directory)
        elif previous is None or not _is_unmarked_level(tiff, directory, previous):
            previous = directory
            yield directory
    if previous is None:
        # TIFF/EP and DNG put a thumbnail in the main list and the picture below it.
        candidates = [*reduced, *(child.aspage() for parent in reduced for child in parent.pages or ())]
        if not candidates:
            raise InputError(f"{name} is a TIFF with no image in it. Export it again.")
        yield max(candidates, key=lambda directory: directory.imagelength * directory.imagewidth)


def _is_unmarked_level(tiff: Any, directory: Any, full: Any) -> bool:
    """Cameras, slide scanners and some pyramid writers do not mark their reduced copies."""
    if directory.imagewidth >= full.imagewidth:
        return False
    if tiff.is_svs or tiff.is_ndpi:
        return True
    if tiff.is_ome and any(
        series.name.lower() in OME_SIDE_IMAGES and series.keyframe.offset == directory.offset for series in tiff.series
    ):
        return True
    if EXIF_TAG in full.tags and EXIF_TAG not in directory.tags and max(directory.shaped[2:4]) <= EXIF_THUMBNAIL_SIDE:
        return True
    scale = full.imagewidth / max(directory.imagewidth, 1)
    in_proportion = abs(full.imagelength / scale - directory.imagelength) <= 1 + full.imagelength / full.imagewidth
    return bool(full.is_tiled and directory.is_tiled and scale > 1.9 and in_proportion)


def _stack_depth(tiff: Any, directories: list[Any]) -> int:
    """ImageJ, MetaMorph and tifffile can store a whole stack behind a single directory."""
    first = directories[0]
    if len(directories) > 1 or first.compression != 1:
        return len(directories)
    if tiff.is_imagej:
        return max(1, int(tiff.imagej_metadata.get("images", 1)))
    if tiff.is_stk or (tiff.is_shaped and '"truncated": true' in first.description):
        return max(1, math.prod(tiff.series[0].shape) // first.size)
    return 1


def _channel_pages(tiff: Any, directories: list[Any], count: int) -> list[PagePlace] | None:
    first = directories[0]
    if any((other.shaped, other.bitspersample, other.dtype) != _format(first) for other in directories):
        return None
    by_offset = {directory.offset: directory for directory in directories}
    images = [each for each in tiff.series if each.keyframe.offset in by_offset] if tiff.is_ome else []
    if len(images) == 1 and images[0].kind == "ome":
        series = images[0]
        # The XML may list channels in another order than the file, or keep some in other files.
        ordered = [by_offset.get(entry.offset) if entry is not None else None for entry in series]
        if set(series.axes) - set("YXS") == {"C"} and len(ordered) == count and None not in ordered:
            return [PagePlace(directory) for directory in ordered]
    elif tiff.is_imagej and tiff.imagej_metadata.get("channels") == count == tiff.imagej_metadata.get("images", count):
        if len(directories) == count:
            return [PagePlace(directory) for directory in directories]
        if count * first.nbytes <= tiff.filehandle.size:
            return [PagePlace(first, index * first.nbytes) for index in range(count)]
    return None


def _format(directory: Any) -> tuple[Any, ...]:
    return directory.shaped, directory.bitspersample, directory.dtype
