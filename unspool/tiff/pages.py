"""Which of a TIFF's directories hold the image that was asked for.

A page is a full-resolution image. The other directories are its pyramid's levels, or masks, thumbnails and labels.
Telling them apart takes one walk along the file's list of directories, which is remembered for long stacks.
"""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import tifffile

from unspool.common.errors import InputError
from unspool.common.shared_cache import SharedCache
from unspool.tiff.directories import POSITION_TAGS, SUB_DIRECTORIES, BrokenDirectory, RawDirectory, RawTiff

REDUCED, MASK = 1, 4  # bits of NewSubfileType
EXIF_TAG, EXIF_THUMBNAIL_SIDE = 34665, 160
OME_SIDE_IMAGES = {"thumbnail", "thumbnail image", "label", "label image", "macro", "macro image"}
LONG_STACK_PAGES = 16
REMEMBERED_PAGES = 200_000  # of all long stacks together, at about 500 bytes each
MOST_LEVELS = 64


class SeveralPagesError(InputError):
    """The file has several pages, and none was chosen."""

    def __init__(self, name: str, pages: int, advice: str | None = None) -> None:
        self.name, self.pages = name, pages
        self.advice = advice or f"Choose one with page=0 to page={pages - 1}."
        super().__init__(f"{name} has {pages} pages. {self.advice}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.pages, self.advice)

    def advising(self, advice: str) -> "SeveralPagesError":
        """The same error, for a caller that has no `page` argument."""
        return SeveralPagesError(self.name, self.pages, advice)


class Outline(NamedTuple):
    """As much of a directory as shows what it is."""

    number: int | None  # in the main list
    offset: int
    height: int
    width: int
    samples: int
    kind: int  # NewSubfileType
    is_tiled: bool
    has_exif: bool
    children: tuple[int, ...]  # the offsets of its SubIFDs


class PagePlace(NamedTuple):
    outline: Outline
    shift: int = 0  # bytes past the directory's own pixels, in a stack that has only one directory


@dataclass
class Survey:
    pages: list[Outline] = field(default_factory=list)
    reduced: dict[int, list[Outline]] = field(default_factory=dict)  # what follows a page, by the page's offset
    has_masks: bool = False
    breaks_after: int | None = None  # directories, if the list is broken


_surveys: SharedCache[Survey] = SharedCache(REMEMBERED_PAGES, lambda survey: len(survey.pages))


class PageFinder:
    """The pages and levels of one open file. `identify` gives a key for its contents, or None."""

    def __init__(self, tiff: tifffile.TiffFile, raw: RawTiff, name: str, identify: Callable[[], Hashable]) -> None:
        self._tiff, self._raw, self._name, self._identify = tiff, raw, name, identify
        self._loaded: dict[int, Any] = {}

    def select(self, page: int | None, level: int) -> list[PagePlace]:
        """The one page asked for, or the pages that are the channels of one image."""
        level = self._whole_number("level", level)
        if page is not None:
            places = [self._numbered(self._whole_number("page", page))]
        elif (count := self.count()) == 1:
            places = [PagePlace(self._survey.pages[0])]
        elif not (places := self._channels(count)):
            raise SeveralPagesError(self._name, count)
        return [self._at_level(place, level) for place in places] if level else places

    def count(self) -> int:
        """ImageJ, MetaMorph and tifffile can store a whole stack behind a single directory."""
        survey, tiff = self._survey, self._tiff
        if survey.breaks_after is not None:
            raise InputError(
                f"{self._name} is truncated or damaged: its list of pages breaks off after {survey.breaks_after}. "
                "Copy or export it again."
            )
        if len(survey.pages) > 1 or (first := self.directory(survey.pages[0])).compression != 1:
            return len(survey.pages)
        if tiff.is_imagej:
            return max(1, int((tiff.imagej_metadata or {}).get("images", 1)))
        if tiff.is_stk or (tiff.is_shaped and '"truncated": true' in first.description):
            return max(1, math.prod(tiff.series[0].shape) // first.size)
        return 1

    def outlines(self) -> list[Outline]:
        """One for each page that the file holds."""
        pages = self._survey.pages
        if self._survey.breaks_after is not None or len(pages) > 1 or (count := self.count()) == 1:
            return pages
        return pages * min(count, self._raw.size // max(1, self.directory(pages[0]).nbytes))

    def levels(self, page: Outline) -> list[Outline]:
        """The page itself, and then its reduced copies from the largest down."""
        survey = self._survey
        # GDAL appends the first page's overviews to the file, where they would pass for the last page's.
        following = survey.reduced.get(page.offset, []) if survey.pages[0].offset in survey.reduced else []
        found = [each for each in (*self._children(page), *following) if self._is_level(each, page)]
        by_width = {each.width: each for each in reversed(found)}
        return [page, *(by_width[width] for width in sorted(by_width, reverse=True))]

    def side_images(self) -> list[str]:
        """The names of what the file holds beside its pages."""
        survey = self._survey
        has_copies = survey.reduced or any(page.children for page in survey.pages) or survey.pages[0].number != 0
        return ["pyramid levels, thumbnails and labels"] * bool(has_copies) + ["the mask"] * survey.has_masks

    def directory(self, outline: Outline) -> Any:
        """tifffile's reading of a directory. It corrects those of LSM and NDPI files as it opens them."""
        tiff, number = self._tiff, outline.number
        if outline.offset not in self._loaded:
            if number == 0 or (number is not None and (tiff.is_lsm or tiff.is_ndpi)):
                self._loaded[outline.offset] = tiff.pages[number].aspage()
            else:
                tiff.filehandle.seek(outline.offset)
                self._loaded[outline.offset] = tifffile.TiffPage(tiff, index=(0, 0) if number is None else number)
        return self._loaded[outline.offset]

    def forget_positions(self) -> None:
        """tifffile holds a Python integer for each tile, and its objects form cycles that are seldom collected."""
        for directory in [self._tiff.pages.first, *self._loaded.values()]:
            directory.dataoffsets = directory.databytecounts = ()
            for code in POSITION_TAGS:
                if code in directory.tags:
                    directory.tags[code].value = ()

    def _whole_number(self, option: str, value: Any) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            number = -1
        if number < 0:
            raise InputError(f"{self._name}: {option} is {value!r}; give a whole number from 0.")
        return number

    def _numbered(self, number: int) -> PagePlace:
        is_near = number < LONG_STACK_PAGES and "_survey" not in vars(self)
        pages = (self._walk(number + 1) if is_near else self._survey).pages
        if number < len(pages):
            return PagePlace(pages[number])
        if number >= (count := self.count()):
            raise InputError(f"{self._name} has no page {number}. Its pages are numbered 0 to {count - 1}.")
        return PagePlace(pages[0], number * self.directory(pages[0]).nbytes)

    def _at_level(self, place: PagePlace, level: int) -> PagePlace:
        levels = [place.outline] if place.shift else self.levels(place.outline)
        if level >= len(levels):
            known = f"Its levels are numbered 0 to {len(levels) - 1}" if levels[1:] else "It has only level 0"
            raise InputError(f"{self._name} has no level {level}. {known}.")
        return PagePlace(levels[level])

    @cached_property
    def _survey(self) -> Survey:
        survey = self._walk(LONG_STACK_PAGES)
        if len(survey.pages) < LONG_STACK_PAGES:
            return survey
        identity = self._identify()
        if identity is None:
            return self._walk(None)
        return _surveys.get(identity) or _surveys.put(identity, self._walk(None))

    def _walk(self, most: int | None) -> Survey:
        survey, leading, seen = Survey(), [], 0
        try:
            for seen, directory in enumerate(self._raw.chain(), 1):
                outline = self._outline(seen - 1, directory)
                full = survey.pages[-1] if survey.pages else None
                survey.has_masks |= bool(outline.kind & MASK)
                if outline.kind & MASK or not directory.entries:
                    continue
                if full and (outline.kind & REDUCED or self._is_unmarked_copy(outline, full)):
                    survey.reduced.setdefault(full.offset, []).append(outline)
                elif outline.kind & REDUCED:
                    leading.append(outline)
                else:
                    survey.pages.append(outline)
                    if len(survey.pages) == most:
                        break
        except BrokenDirectory:
            survey.breaks_after = seen
        if not seen:
            raise InputError(f"{self._name} is truncated or empty: it has no TIFF directory. Copy or export it again.")
        if not survey.pages:
            # TIFF/EP and DNG put a thumbnail in the main list and the picture below it.
            candidates = [*leading, *(child for parent in leading for child in self._children(parent))]
            if not candidates or survey.breaks_after:
                raise InputError(f"{self._name} is truncated, or is a TIFF with no image in it. Export it again.")
            survey.pages.append(max(candidates, key=lambda each: each.height * each.width))
        return survey

    def _outline(self, number: int | None, directory: RawDirectory) -> Outline:
        tags, integer = directory.by_code(), self._raw.integer
        kind = integer(tags.get(254)) or REDUCED * (integer(tags.get(255)) == 2)
        size = integer(tags.get(257)), integer(tags.get(256)), integer(tags.get(277), 1)
        try:
            children = self._raw.integers(tags[SUB_DIRECTORIES])[:MOST_LEVELS] if SUB_DIRECTORIES in tags else ()
        except BrokenDirectory:
            children = ()
        return Outline(number, directory.offset, *size, kind, 322 in tags, EXIF_TAG in tags, children)

    def _children(self, parent: Outline) -> Iterator[Outline]:
        """Writers list SubIFDs in the tag, or link them to each other, or both."""
        if len(parent.children) == 1:
            directories = itertools.islice(self._raw.chain(parent.children[0]), MOST_LEVELS)
        else:
            directories = (self._raw.directory(offset) for offset in parent.children if offset)  # type: ignore[assignment]
        return (self._outline(None, directory) for directory in directories)

    def _is_unmarked_copy(self, outline: Outline, full: Outline) -> bool:
        """Cameras, slide scanners and some pyramid writers do not mark their reduced copies."""
        if outline.width >= full.width:
            return False
        if self._tiff.is_svs or self._tiff.is_ndpi or outline.offset in self._ome_side_images:
            return True
        if full.has_exif and not outline.has_exif and max(outline.height, outline.width) <= EXIF_THUMBNAIL_SIDE:
            return True
        return full.is_tiled and outline.is_tiled and full.width > 1.9 * outline.width and _in_proportion(outline, full)

    def _is_level(self, outline: Outline, full: Outline) -> bool:
        is_side_image = outline.offset in self._ome_side_images or (self._tiff.is_svs and not outline.is_tiled)
        is_copy = outline.samples == full.samples and outline.width < full.width and _in_proportion(outline, full)
        return is_copy and not (is_side_image or outline.kind & MASK)

    @cached_property
    def _ome_side_images(self) -> set[int]:
        images = self._tiff.series if self._tiff.is_ome else []
        return {series.keyframe.offset for series in images if series.name.lower() in OME_SIDE_IMAGES}

    def _channels(self, count: int) -> list[PagePlace]:
        tiff, pages = self._tiff, self._survey.pages
        by_offset = {page.offset: page for page in pages}
        images = [each for each in tiff.series if each.keyframe.offset in by_offset] if tiff.is_ome else []
        imagej = (tiff.imagej_metadata or {}) if tiff.is_imagej else {}
        places = []
        if len(images) == 1 and images[0].kind == "ome":
            # The XML may list channels in another order than the file, or keep some in other files.
            if set(images[0].axes) - set("YXS") == {"C"}:
                places = [PagePlace(by_offset[each.offset]) for each in images[0] if each and each.offset in by_offset]
                places *= len(images[0]) == count
        elif imagej.get("channels") == count == imagej.get("images", count):
            page_bytes = self.directory(pages[0]).nbytes
            if len(pages) == count:
                places = [PagePlace(page) for page in pages]
            elif count * page_bytes <= self._raw.size:
                places = [PagePlace(pages[0], index * page_bytes) for index in range(count)]
        formats = {_format(self.directory(outline)) for outline in {place.outline for place in places}}
        return places if len(places) == count and len(formats) == 1 else []


def _in_proportion(outline: Outline, full: Outline) -> bool:
    expected = full.height * outline.width / full.width
    return outline.width > 0 and abs(expected - outline.height) <= 1 + full.height / full.width


def _format(directory: Any) -> tuple[Any, ...]:
    return directory.shaped, directory.bitspersample, directory.dtype
