"""The host's half of an upload: filling a pinned buffer with what the GPU will be sent."""

import numpy as np

from unspool.common.streaming_copy import streaming_join
from unspool.common.threads import Job
from unspool.tiff.file_bytes import copy_jobs
from unspool.tiff.segments import decode_slab, fill_jobs
from unspool.tiff.uploads import COLOURING_GROWTH, GAP_BYTES, TABLE_BYTES, Upload
from unspool.tiff.values import coloured


class Staging:
    """For a codec that the GPU runs, `pinned` holds `table` and then the segments. Otherwise it holds the slabs."""

    def __init__(self, work: Upload, pinned: np.ndarray) -> None:
        self.work, self.pinned = work, pinned
        self.table = np.empty(0, np.int32)  # each segment's start and size
        self.packed_bytes = 0
        self.colours: list[np.ndarray] = []  # runs of rows, each small enough for a stream's scratch memory

    def jobs(self) -> list[Job]:
        """What fills the buffer, in any order and on any threads."""
        work = self.work
        if work.tasks[0].needs_colouring:
            return [self._colour]
        if work.codec:
            return self._copy_segments()
        places = zip(work.tasks, work.starts, strict=True)
        return [job for task, start in places for job in fill_jobs(task.slab, self.pinned[start:], streaming_join)]

    def decoded_exactly(self) -> bool:
        """Read the table that the kernels sent back, in which a size is the decoded one, or -1 if irregular."""
        slabs = [task.slab for task in self.work.tasks]
        height, row_bytes = slabs[0].plane.segment_height, slabs[0].row_bytes
        written = self.table[1::2]
        exact = written == height * row_bytes
        files = [len(slab.files) for slab in slabs]
        lasts = np.cumsum(np.repeat([len(slab.segments) for slab in slabs], files)) - 1
        exact[lasts] |= written[lasts] == np.repeat([(slab.rows - 1) % height + 1 for slab in slabs], files) * row_bytes
        return bool(exact.all())

    def _copy_segments(self) -> list[Job]:
        slabs = [task.slab for task in self.work.tasks]
        owners = np.concatenate([np.repeat(slab.files, len(slab.segments)) for slab in slabs])
        offsets = np.concatenate([slab.offsets.ravel() for slab in slabs])
        counts = np.concatenate([slab.counts.ravel() for slab in slabs])
        order, table_bytes = np.lexsort((offsets, owners)), TABLE_BYTES * len(counts)
        ranges, target = (owners[order], offsets[order], counts[order]), self.pinned[table_bytes:]
        starts, jobs = copy_jobs(slabs[0].layout.files, *ranges, target, streaming_join, gap=GAP_BYTES)
        self.table = self.pinned[:table_bytes].view(np.int32)
        self.table[2 * order], self.table[1::2] = table_bytes + starts, counts
        self.packed_bytes = int(table_bytes + starts[-1] + counts[order[-1]])
        return jobs

    def _colour(self) -> None:
        [task] = self.work.tasks
        [samples] = decode_slab(task.slab, self.pinned)[task.crop]
        rows_each = self.work.sample_bytes // (COLOURING_GROWTH * task.slab.row_bytes)
        for row in range(0, len(samples), rows_each):
            self.colours.append(np.ascontiguousarray(coloured(task.slab.layout, samples[row : row + rows_each])))
