"""From a batch of files to plans. This needs no device, so a worker process can do it and pickle the plans."""

import os
from collections.abc import Iterator, Sequence

from unspool.codec.learned.checkpoint import Checkpoint, check_size
from unspool.codec.learned.planning.plan import Plan
from unspool.common.errors import InputError
from unspool.common.limits import check_limit, limit
from unspool.common.sources import Source, check_region, source_name

Regions = Sequence[Sequence[int] | None] | None
# On a GPU each plan costs one tile's rANS latency, so plans are large, but a small first one lets the GPU start early.
FIRST_PLAN_PIXELS, LARGEST_PLAN_PIXELS, PLAN_GROWTH = 23e6, 138e6, 3
PLAN_PLANES = 1024


def plan_batch(
    checkpoint: Checkpoint,
    sources: Sequence[Source],
    regions: Regions = None,
    names: Sequence[str] | None = None,
    device: str | None = None,
    *,
    ahead: bool = False,
) -> Iterator[Plan]:
    """Plan lazily, so that the GPU decodes one plan while the host parses the next, unless all are made `ahead`.

    On the CPU batching gains nothing, and an image alone needs no padding. With no device, there is just one plan.
    """
    enough = LARGEST_PLAN_PIXELS if ahead else FIRST_PLAN_PIXELS
    if isinstance(sources, str | bytes | bytearray | memoryview | os.PathLike):
        raise InputError("A batch is a list of files; use decode for one file.")
    check_batch(len(sources), regions=regions, names=names)
    most_pixels, most_bands = limit("pixels"), limit("bands")
    streams, areas, pixels, planes = [], [], 0, 0
    for index, source in enumerate(sources):
        stream = checkpoint.open(source, source_name(source, index) if names is None else names[index])
        shape, bands = stream.header.shape, len(stream.header.ranges) // 2
        area = check_region(None if regions is None else regions[index], shape[0], shape[1], stream.name)
        if area[2] * area[3] * bands > most_pixels or bands > most_bands:
            check_size(area[2], area[3], bands, stream.name)
        streams.append(stream)
        areas.append(area)
        planes += len(stream.header.groups)
        # Whole tiles are decoded, so a region counts for up to a tile more each way.
        tile = stream.header.tile
        pixels += min(shape[0], area[2] + tile) * min(shape[1], area[3] + tile) * len(stream.header.groups)
        left = len(sources) - 1 - index
        # A few last files join this plan rather than pay for their own.
        full = pixels >= enough * (1 if 2 * left > len(streams) else 1.5) or planes >= PLAN_PLANES
        if not left or device == "cpu" or (device and full):
            yield Plan(streams, areas, checkpoint.halo, ends_batch=not left)
            streams, areas, pixels, planes = [], [], 0, 0
            enough = min(PLAN_GROWTH * enough, LARGEST_PLAN_PIXELS)


def check_batch(count: int, **options: Sequence[object] | None) -> None:
    check_limit("batch", count, "The batch")
    for kind, given in options.items():
        if given is not None and len(given) != count:
            raise InputError(f"There are {count} files and {len(given)} {kind}; give one for each file.")
