"""From a batch of files to plans. This needs no device, so a worker process can do it and pickle the plans.

A file's route is the identity of its weights, or EXACT. A plan holds files of one route, and a route's plans follow
each other, because they share a canvas. The first file's route is planned as its files are parsed, so that the GPU
decodes one plan while the host parses the next. Files of other routes wait until the end.
"""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unspool.codec.exact.plan import ExactPlan
from unspool.codec.format.bitstream import Bitstream, Header, parse
from unspool.codec.format.scanning import HEIGHT, KIND, WIDTH, Scan, ScannedTiles, scan_files
from unspool.codec.learned.checkpoint import Checkpoint, shipped_checkpoint
from unspool.codec.learned.planning.plan import CheckedTiles, Plan, as_table
from unspool.codec.nodata import Mask, mask_of
from unspool.codec.options import check_size, is_whole
from unspool.common.errors import InputError
from unspool.common.limits import check_limit, limit
from unspool.common.sources import Region, Source, check_region, source_name

Regions: TypeAlias = Sequence[Sequence[int] | None] | None
Pages: TypeAlias = Sequence[int | None] | None
_File: TypeAlias = tuple[int, Bitstream, Region, int | None]  # its place in the batch, and the region and page wanted

EXACT = ""
# On a GPU each plan costs one tile's rANS latency, so plans are large, but a small first pair lets the GPU start early.
FIRST_PLAN_PIXELS, LARGEST_PLAN_PIXELS = 50e6, 150e6
PLAN_PLANES = 1024
FEWEST_SCANNED = 12  # Fewer files are parsed sooner one by one.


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
    _check_lists(sources, regions, names, pages)
    is_worth_scanning = (
        device == "gpu" and len(sources) >= FEWEST_SCANNED and (pages is None or all(page is None for page in pages))
    )
    if is_worth_scanning and (scan := scan_files(sources)) and _is_usual(checkpoint, scan):
        yield from _plan_scan(checkpoint, scan, regions, names, ahead)
        return
    waiting: dict[str, list[_File]] = {}
    files = _open_files(checkpoint, sources, regions, names, pages, waiting)
    yield from _plan_route(checkpoint, files, len(sources), device, ahead)
    for others in waiting.values():
        yield from _plan_route(checkpoint, others, len(others), device, ahead)


def plan_together(checkpoint: Checkpoint, sources: Sequence[Source], regions: Regions = None) -> Plan:
    """One plan for files that all have this checkpoint's weights."""
    _check_lists(sources, regions, None, None)
    waiting: dict[str, list[_File]] = {}
    files = list(_open_files(checkpoint, sources, regions, None, None, waiting))
    if not files:
        raise InputError("There are no files; give at least one.")
    for _, stream, _, _ in (files[0], *(others[0] for others in waiting.values())):
        if stream.header.identity != checkpoint.identity:
            raise WeightsError(f"{stream.name} was not made with the weights {checkpoint.identity}. Use decompress.")
    _, streams, areas, _ = zip(*files, strict=True)
    return Plan.of_streams(streams, areas, checkpoint.halo, ends_batch=True)


def check_batch(count: int, **options: Sequence[object] | None) -> None:
    check_limit("batch", count, "The batch")
    for kind, given in options.items():
        if given is not None and not hasattr(given, "__len__"):
            raise InputError(f"{kind} is {given!r}; give a list with one for each file.")
        if given is not None and len(given) != count:
            raise InputError(f"There are {count} files and {len(given)} {kind}; give one for each file.")


def _check_lists(sources: Sequence[Source], regions: Regions, names: Sequence[str] | None, pages: Pages) -> None:
    if isinstance(sources, str | bytes | bytearray | memoryview | os.PathLike):
        raise InputError("A batch is a list of files; use decode for one file.")
    check_batch(len(sources), regions=regions, names=names, pages=pages)


def _plan_pixels(ahead: bool) -> Iterator[float]:
    """How many are enough for each plan in turn."""
    return itertools.chain([] if ahead else [FIRST_PLAN_PIXELS] * 2, itertools.repeat(LARGEST_PLAN_PIXELS))


def _is_full(pixels: Any, planes: Any, held: Any, left: Any, enough: float) -> Any:
    """For numbers or arrays. A few last files join a plan rather than pay for their own."""
    return (pixels >= enough * (1 + 0.5 * (2 * left <= held))) | (planes >= PLAN_PLANES)


def _is_usual(checkpoint: Checkpoint, scan: Scan) -> bool:
    """Whether the files have one route, no masks, and no size that needs a closer look."""
    route, bands = scan.kinds[0].identity, max(kind.bands for kind in scan.kinds)
    samples = int((scan.files[:, HEIGHT] * scan.files[:, WIDTH]).max()) * bands
    return (
        all(kind.identity == route and kind.nodata is None for kind in scan.kinds)
        and (route == checkpoint.identity or shipped_checkpoint(route) is not None)
        and samples <= limit("pixels")
        and bands <= limit("bands")
    )


def _plan_scan(
    given: Checkpoint, scan: Scan, regions: Regions, names: Sequence[str] | None, ahead: bool
) -> Iterator[Routed]:
    """The plans that `_plan_route` would make, with no Python for each file."""
    count, route = len(scan.files), scan.kinds[0].identity
    names = [f"input {place}" for place in range(count)] if names is None else list(names)
    files = np.zeros((count, 7), np.int64)
    files[:, :3] = scan.files[:, [KIND, HEIGHT, WIDTH]]
    sizes = files[:, 5:] = files[:, 1:3]
    if regions is not None:
        files[:, 3:] = as_table(list(map(check_region, regions, *sizes.T.tolist(), names)))
    tiles, planes = np.array([(kind.tile, len(kind.groups)) for kind in scan.kinds])[files[:, 0]].T
    pixels = np.minimum(sizes, files[:, 5:] + tiles[:, None]).prod(1) * planes
    halo, goals, first = checkpoint_for(given, route, names[0]).halo, _plan_pixels(ahead), 0
    while first < count:
        held = np.arange(1, count - first + 1)
        full = _is_full(pixels[first:].cumsum(), planes[first:].cumsum(), held, count - first - held, next(goals))
        full[-1] = True
        end = first + int(full.argmax()) + 1
        fetch = functools.partial(ScannedTiles, scan, first, names[first:end])
        plan = Plan(scan.kinds, files[first:end], names[first:end], fetch, halo, ends_batch=end == count)
        if ahead:  # Damage is reported now.
            plan.coded = CheckedTiles([plan.joined()])
        yield Routed(plan, route, range(first, end), {})
        first = end


def _open_files(
    checkpoint: Checkpoint,
    sources: Sequence[Source],
    regions: Regions,
    names: Sequence[str] | None,
    pages: Pages,
    waiting: dict[str, list[_File]],
) -> Iterator[_File]:
    """Yield the files of the first file's route, and leave the others `waiting`."""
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
    goals = _plan_pixels(ahead)
    enough = next(goals)
    held: list[_File] = []
    full, pixels, planes = False, 0, 0
    for file in files:
        if full:
            yield _plan(checkpoint, held, ends_batch=False)
            held, pixels, planes, enough = [], 0, 0, next(goals)
        held.append(file)
        at_most -= 1
        header, area = file[1].header, file[2]
        if groups := len(header.groups):  # The exact method divides its work itself.
            # Whole tiles are decoded, so a region counts for up to a tile more each way.
            pixels += min(header.shape[0], area[2] + header.tile) * min(header.shape[1], area[3] + header.tile) * groups
            planes += groups
            full = device == "cpu" or _is_full(pixels, planes, len(held), at_most, enough)  # The CPU needs no batches.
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
    return Routed(Plan.of_streams(streams, areas, checkpoint.halo, ends_batch=ends_batch), route, places, masks)
