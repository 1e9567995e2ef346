"""Grouping slabs into uploads.

A GPU is fast only with hundreds of strips or tiles in flight, and each call to it costs the host more than copying a
small strip does. So slabs travel in uploads of about 24 MiB. The host's threads fill a pinned buffer with one
(`staging`), a single copy takes it to the GPU, and a single launch decompresses all of its segments (`gpu`). LZW and
Deflate travel compressed. Any other compression is decoded by the threads that fill the buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tifffile import COMPRESSION

from unspool.tiff import slabs as slabs
from unspool.tiff.engine import Task
from unspool.tiff.layout import Layout, StoredPlane
from unspool.tiff.slabs import holds_plain_bytes, is_sliceable
from unspool.tiff.values import needs_colouring

SLABS_IN_AN_UPLOAD = 4
GPU_CODECS = {COMPRESSION.LZW: "lzw", COMPRESSION.ADOBE_DEFLATE: "deflate", COMPRESSION.DEFLATE: "deflate"}
# One block of threads decodes a segment, and bit positions must fit in 31 bits.
LARGEST_SEGMENT = {"lzw": 64 * 2**20, "deflate": 16 * 2**20}
GAP_BYTES = 16  # writers align segments or frame them, and one copy with the gaps beats many without
TABLE_BYTES = 8  # for each segment: its start and its size
COLOURING_GROWTH = 6  # a one-byte index becomes three 16-bit colours


@dataclass
class Upload:
    codec: str | None  # None if the host decodes it. Otherwise the tasks are all of one plane.
    tasks: list[Task] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # of each slab's buffer, when the host decodes it
    sample_bytes: int = 0
    packed_bytes: int = 0


def slab_scale(layout: Layout) -> int:
    """How many times the usual size this image's slabs may be. Those that the host decodes stay small."""
    plane = layout.planes[0]
    is_copied = (_gpu_codec(plane) or is_sliceable(plane)) and plane.counts.all() and not needs_colouring(layout)
    return SLABS_IN_AN_UPLOAD if is_copied else 1


def group_uploads(tasks: Sequence[Task]) -> list[Upload]:
    uploads: list[Upload] = []
    for task in tasks:
        codec, packed_bytes = _route(task)
        size = aligned(max(task.slab.buffer_bytes, task.needs_colouring * COLOURING_GROWTH * task.slab.row_bytes))
        if not (uploads and _can_join(uploads[-1], task, codec, size)):
            uploads.append(Upload(codec))
        last = uploads[-1]
        last.tasks.append(task)
        last.starts.append(last.sample_bytes)
        last.sample_bytes += size
        last.packed_bytes += aligned(packed_bytes)
    return uploads


def aligned(size: int) -> int:
    return -(-size // 256) * 256


def _can_join(last: Upload, task: Task, codec: str | None, size: int) -> bool:
    first = last.tasks[0]
    return (
        codec == last.codec
        and (codec is None or task.slab.plane is first.slab.plane)
        and not (task.needs_colouring or first.needs_colouring)
        and last.sample_bytes + size <= SLABS_IN_AN_UPLOAD * aligned(slabs.SLAB_BYTES + slabs.SPARE_BYTES)
    )


def _gpu_codec(plane: StoredPlane) -> str | None:
    return GPU_CODECS.get(plane.directory.compression) if holds_plain_bytes(plane) else None


def _route(task: Task) -> tuple[str | None, int]:
    """The codec that the GPU runs for a task, and the room that its table and compressed bytes take."""
    slab, codec = task.slab, _gpu_codec(task.slab.plane)
    if codec is None or task.needs_colouring:
        return None, 0
    counts = slab.counts
    size = int(counts.sum()) + counts.size * (TABLE_BYTES + GAP_BYTES)
    fits = max(counts.max(), slab.plane.segment_height * slab.row_bytes) <= LARGEST_SEGMENT[codec]
    return (codec, size) if fits and counts.all() and size <= 2 * slab.buffer_bytes + 2**16 else (None, 0)
