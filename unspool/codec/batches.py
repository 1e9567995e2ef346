"""From a batch of files to plans. This needs no device, so a worker process can do it and pickle the plans.

A file's route is the identity of its weights, or EXACT. A plan holds files of one route, and a route's plans follow
each other, because they share a canvas. The first file's route is planned as its files are parsed, so that the GPU
decodes one plan while the host parses the next. Files of other routes wait until the end.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from unspool.codec.exact.plan import ExactPlan
from unspool.codec.format.bitstream import Bitstream, Header, parse
from unspool.codec.learned.checkpoint import Checkpoint, shipped_checkpoint
from unspool.codec.learned.planning.plan import Plan
from unspool.codec.nodata import Mask, mask_of
from unspool.codec.options import check_size, is_whole
from unspool.common.errors import InputError
from unspool.common.limits import check_limit, limit
from unspool.common.sources import Region, Source, check_region, source_name

Regions: TypeAlias = Sequence[Sequence[int] | None] | None
Pages: TypeAlias = Sequence[int | None] | None
_File: TypeAlias = tuple[int, Bitstream, Region, int | None]  # its place in the batch, and the region and page wanted

EXACT = ""
# On a GPU each plan costs one tile's rANS latency, so plans are large, but a small first one lets the GPU start early.
FIRST_PLAN_PIXELS, LARGEST_PLAN_PIXELS, PLAN_GROWTH = 23e6, 138e6, 3
PLAN_PLANES = 1024


class WeightsError(InputError):
    """The file is sound, but needs weights that are not at hand. Skipping it would not be skipping damage."""


class Routed(NamedTuple):
    plan: Plan | ExactPlan
    route: str
    places: Sequence[int]  # of its images in the batch
    masks: dict[int, Mask]  # by place


def checkpoint_for(given: Checkpoint, identity: str, name: str) -> Checkpoint:
    found = given if identity == given.identity else shipped_checkpoint(identity)
    if found is None:
        raise WeightsError(
            f"{name} was made with other weights: {identity}, not this codec's {given.identity}. "
            "Decode it with the checkpoint that encoded it."
        )
    return found


def verify_file(checkpoint: Checkpoint, source: Source, name: str | None = None) -> Header:
    """Check a file's structure, size, checksums and weights, without decoding it."""
    stream = parse(source, name or source_name(source))
    header = stream.header
    if header.identity != EXACT:
        checkpoint_for(checkpoint, header.identity, stream.name)
    check_size(header.height, header.width, header.bands, stream.name)
    stream.check_tiles()
    return header


def plan_batch(
    checkpoint: Checkpoint,
    sources: Sequence[Source],
    regions: Regions = None,
    names: Sequence[str] | None = None,
    device: str = "cpu",
    *,
    pages: Pages = None,
    ahead: bool = False,
) -> Iterator[Routed]:
    """Plan lazily for a device, unless all plans are to be made `ahead` of decoding."""
    waiting: dict[str, list[_File]] = {}
    files = _open_files(checkpoint, sources, regions, names, pages, waiting)
    yield from _plan_route(checkpoint, files, len(sources), device, ahead)
    for others in waiting.values():
        yield from _plan_route(checkpoint, others, len(others), device, ahead)


def plan_together(checkpoint: Checkpoint, sources: Sequence[Source], regions: Regions = None) -> Plan:
    """One plan for files that all have this checkpoint's weights."""
    waiting: dict[str, list[_File]] = {}
    files = list(_open_files(checkpoint, sources, regions, None, None, waiting))
    if not files:
        raise InputError("There are no files; give at least one.")
    for _, stream, _, _ in (files[0], *(others[0] for others in waiting.values())):
        if stream.header.identity != checkpoint.identity:
            raise WeightsError(f"{stream.name} was not made with the weights {checkpoint.identity}. Use decompress.")
    _, streams, areas, _ = zip(*files, strict=True)
    return Plan(list(streams), list(areas), checkpoint.halo, ends_batch=True)


def check_batch(count: int, **options: Sequence[object] | None) -> None:
    check_limit("batch", count, "The batch")
    for kind, given in options.items():
        if given is not None and not hasattr(given, "__len__"):
            raise InputError(f"{kind} is {given!r}; give a list with one for each file.")
        if given is not None and len(given) != count:
            raise InputError(f"There are {count} files and {len(given)} {kind}; give one for each file.")


def _open_files(
    checkpoint: Checkpoint,
    sources: Sequence[Source],
    regions: Regions,
    names: Sequence[str] | None,
    pages: Pages,
    waiting: dict[str, list[_File]],
) -> Iterator[_File]:
    """Yield the files of the first file's route, and leave the others `waiting`."""
    if isinstance(sources, str | bytes | bytearray | memoryview | os.PathLike):
        raise InputError("A batch is a list of files; use decode for one file.")
    check_batch(len(sources), regions=regions, names=names, pages=pages)
    most_pixels, most_bands = limit("pixels"), limit("bands")
    header = route = None
    for place, source in enumerate(sources):
        stream = parse(source, source_name(source, place) if names is None else names[place])
        if stream.header is not header:  # Files that are alike share one.
            header = stream.header
            height, width, bands = header.height, header.width, header.bands
            if header.identity not in (EXACT, route):
                checkpoint_for(checkpoint, header.identity, stream.name)
            route = header.identity if route is None else route
        area = check_region(None if regions is None else regions[place], height, width, stream.name)
        page = None if pages is None else _check_page(pages[place], header, stream.name)
        rows = area[2] * header.pages if page is None and header.identity == EXACT else area[2]
        if rows * area[3] * bands > most_pixels or bands > most_bands:
            check_size(rows, area[3], bands, stream.name)
        if header.identity == route:
            yield place, stream, area, page
        else:
            waiting.setdefault(header.identity, []).append((place, stream, area, page))


def _check_page(page: int | None, header: Header, name: str) -> int | None:
    if page is not None and not (is_whole(page) and 0 <= page < header.pages):
        raise InputError(f"{name} has no page {page!r}; give a page from 0 to {header.pages - 1}.")
    return page if page is None else int(page)


def _plan_route(
    checkpoint: Checkpoint, files: Iterable[_File], at_most: int, device: str, ahead: bool
) -> Iterator[Routed]:
    """A full plan is made only once another file is at hand, since the route's last plan must know that it is."""
    enough = LARGEST_PLAN_PIXELS if ahead else FIRST_PLAN_PIXELS
    held: list[_File] = []
    full, pixels, planes = False, 0, 0
    for file in files:
        if full:
            yield _plan(checkpoint, held, ends_batch=False)
            held, pixels, planes, enough = [], 0, 0, min(PLAN_GROWTH * enough, LARGEST_PLAN_PIXELS)
        held.append(file)
        at_most -= 1
        header, area = file[1].header, file[2]
        if groups := len(header.groups):  # The exact method divides its work itself.
            # Whole tiles are decoded, so a region counts for up to a tile more each way.
            pixels += min(header.shape[0], area[2] + header.tile) * min(header.shape[1], area[3] + header.tile) * groups
            planes += groups
            # A few last files join this plan rather than pay for their own. On the CPU batching gains nothing.
            full = (
                device == "cpu" or pixels >= enough * (1 if 2 * at_most > len(held) else 1.5) or planes >= PLAN_PLANES
            )
    if held:
        yield _plan(checkpoint, held, ends_batch=True)


def _plan(given: Checkpoint, files: list[_File], *, ends_batch: bool) -> Routed:
    places, streams, areas, pages = zip(*files, strict=True)
    route = streams[0].header.identity
    if route == EXACT:
        return Routed(ExactPlan(streams, areas, pages), route, places, {})
    checkpoint = checkpoint_for(given, route, streams[0].name)
    masks = {
        place: mask_of(stream, stream.header.nodata, area)
        for place, stream, area, _ in files
        if stream.header.nodata is not None
    }
    return Routed(Plan(list(streams), list(areas), checkpoint.halo, ends_batch=ends_batch), route, places, masks)
