"""Grouping bands into rounds, each of which reaches the GPU in one upload and is decompressed by one launch.

A GPU is fast only with hundreds of strips or tiles in flight, and every call to it hands Python's lock to another
thread. So calls are few and large.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tifffile import COMPRESSION

from unspool.tiff import bands
from unspool.tiff.bands import Band, holds_plain_bytes, is_sliceable
from unspool.tiff.engine import Task
from unspool.tiff.layout import Layout
from unspool.tiff.values import needs_colouring

BANDS_IN_A_ROUND = 6
GPU_CODECS = {COMPRESSION.LZW: "lzw", COMPRESSION.ADOBE_DEFLATE: "deflate", COMPRESSION.DEFLATE: "deflate"}
# LZW's bit positions must fit in 31 bits. A Deflate segment is serial work, which a host core does much faster.
LARGEST_SEGMENT = {"lzw": 64 * 2**20, "deflate": 2 * 2**20}
FEWEST_DEFLATE_SEGMENTS = 64
GAP_BYTES = 16  # writers align segments or frame them, and one copy with the gaps beats many without
TABLE_BYTES = 8  # for each segment: its start and its size
COLOURING_GROWTH = 6  # a one-byte index becomes three 16-bit colours


@dataclass
class Round:
    codec: str | None  # None if the host decodes it. Otherwise the tasks are all of one plane.
    tasks: list[Task] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # of each band's buffer, when the host decodes it
    sample_bytes: int = 0
    packed_bytes: int = 0


def band_scale(layout: Layout) -> int:
    """How many times the usual size this image's bands may be. Those that the host decodes stay small."""
    plane = layout.planes[0]
    is_lzw = GPU_CODECS.get(plane.directory.compression) == "lzw" and holds_plain_bytes(plane)
    is_copied = (is_lzw or is_sliceable(plane)) and plane.counts.all() and not needs_colouring(layout)
    return BANDS_IN_A_ROUND if is_copied else 1


def group_rounds(tasks: Sequence[Task]) -> list[Round]:
    rounds: list[Round] = []
    for task, codec, packed_bytes in _routes(tasks):
        size = aligned(max(task.band.buffer_bytes, task.needs_colouring * COLOURING_GROWTH * task.band.row_bytes))
        if not (rounds and _can_join(rounds[-1], task, codec, size)):
            rounds.append(Round(codec))
        last = rounds[-1]
        last.tasks.append(task)
        last.starts.append(last.sample_bytes)
        last.sample_bytes += size
        last.packed_bytes += aligned(packed_bytes)
    return rounds


def aligned(size: int) -> int:
    return -(-size // 256) * 256


def _can_join(last: Round, task: Task, codec: str | None, size: int) -> bool:
    first = last.tasks[0]
    return (
        codec == last.codec
        and (codec is None or task.band.plane is first.band.plane)
        and not (task.needs_colouring or first.needs_colouring)
        and last.sample_bytes + size <= BANDS_IN_A_ROUND * aligned(bands.BAND_BYTES + bands.SPARE_BYTES)
    )


def _routes(tasks: Sequence[Task]) -> Iterator[tuple[Task, str | None, int]]:
    """Each task, the codec that the GPU runs for it, and the room that its table and compressed bytes take."""
    for _, group in itertools.groupby(tasks, lambda task: id(task.band.plane)):
        alike = list(group)
        plane = alike[0].band.plane
        codec = GPU_CODECS.get(plane.directory.compression)
        too_few = codec == "deflate" and sum(len(task.band.segments) for task in alike) < FEWEST_DEFLATE_SEGMENTS
        if too_few or alike[0].needs_colouring or not holds_plain_bytes(plane):
            codec = None
        for task in alike:
            size = _packed_bytes(task.band, LARGEST_SEGMENT[codec]) if codec else 0
            yield task, codec if size else None, size


def _packed_bytes(band: Band, largest_segment: int) -> int:
    """0 for a band that is sparse or too large for the kernels."""
    counts = band.counts
    size = int(counts.sum()) + len(counts) * (TABLE_BYTES + GAP_BYTES)
    fits = max(counts.max(), band.plane.segment_height * band.row_bytes) <= largest_segment
    return size if fits and counts.all() and size <= 2 * band.buffer_bytes + 2**16 else 0
