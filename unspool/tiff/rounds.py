"""Grouping bands into rounds, each of which reaches the GPU in one upload and is decompressed by one launch.

A GPU is fast only with hundreds of strips or tiles in flight, so calls to it are few and large.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tifffile import COMPRESSION

from unspool.tiff import bands
from unspool.tiff.bands import holds_plain_bytes, is_sliceable
from unspool.tiff.engine import Task
from unspool.tiff.layout import Layout, Plane
from unspool.tiff.values import needs_colouring

BANDS_IN_A_ROUND = 4
GPU_CODECS = {COMPRESSION.LZW: "lzw", COMPRESSION.ADOBE_DEFLATE: "deflate", COMPRESSION.DEFLATE: "deflate"}
# One block of threads decodes a segment, and bit positions must fit in 31 bits.
LARGEST_SEGMENT = {"lzw": 64 * 2**20, "deflate": 16 * 2**20}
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
    is_copied = (_gpu_codec(plane) or is_sliceable(plane)) and plane.counts.all() and not needs_colouring(layout)
    return BANDS_IN_A_ROUND if is_copied else 1


def group_rounds(tasks: Sequence[Task]) -> list[Round]:
    rounds: list[Round] = []
    for task in tasks:
        codec, packed_bytes = _route(task)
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


def _gpu_codec(plane: Plane) -> str | None:
    return GPU_CODECS.get(plane.directory.compression) if holds_plain_bytes(plane) else None


def _route(task: Task) -> tuple[str | None, int]:
    """The codec that the GPU runs for a task, and the room that its table and compressed bytes take."""
    band, codec = task.band, _gpu_codec(task.band.plane)
    if codec is None or task.needs_colouring:
        return None, 0
    counts = band.counts
    size = int(counts.sum()) + len(counts) * (TABLE_BYTES + GAP_BYTES)
    fits = max(counts.max(), band.plane.segment_height * band.row_bytes) <= LARGEST_SEGMENT[codec]
    return (codec, size) if fits and counts.all() and size <= 2 * band.buffer_bytes + 2**16 else (None, 0)
