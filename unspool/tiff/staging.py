"""The host's half of a round: filling a pinned buffer with what the GPU will be sent."""

import numpy as np

from unspool.tiff.bands import decode_band, fill_jobs
from unspool.tiff.rounds import COLOURING_GROWTH, GAP_BYTES, TABLE_BYTES, Round
from unspool.tiff.threads import Job
from unspool.tiff.uncached import copy_uncached
from unspool.tiff.values import coloured


class Staging:
    """For a codec that the GPU runs, `pinned` holds `table` and then the segments. Otherwise it holds the bands."""

    def __init__(self, work: Round, pinned: np.ndarray) -> None:
        self.work, self.pinned = work, pinned
        self.table = np.empty(0, np.int32)  # each segment's start and size
        self.packed_bytes = 0
        self.colours: list[np.ndarray] = []  # runs of rows, each small enough for a lane

    def jobs(self) -> list[Job]:
        """What fills the buffer, in any order and on any threads."""
        work = self.work
        if work.tasks[0].needs_colouring:
            return [self._colour]
        if work.codec:
            return self._copy_segments()
        places = zip(work.tasks, work.starts, strict=True)
        return [job for task, start in places for job in fill_jobs(task.band, self.pinned[start:], copy_uncached)]

    def decoded_exactly(self) -> bool:
        """Read the table that the kernels sent back, in which a size is the decoded one, or -1 if irregular."""
        bands = [task.band for task in self.work.tasks]
        height, row_bytes = bands[0].plane.segment_height, bands[0].row_bytes
        written = self.table[1::2]
        exact = written == height * row_bytes
        lasts = np.cumsum([len(band.segments) for band in bands]) - 1
        exact[lasts] |= written[lasts] == [((band.rows - 1) % height + 1) * row_bytes for band in bands]
        return bool(exact.all())

    def _copy_segments(self) -> list[Job]:
        bands = [task.band for task in self.work.tasks]
        offsets = np.concatenate([band.offsets for band in bands])
        counts = np.concatenate([band.counts for band in bands])
        order, table_bytes = np.argsort(offsets), TABLE_BYTES * len(counts)
        starts, jobs = bands[0].layout.storage.copy_jobs(
            offsets[order], counts[order], self.pinned[table_bytes:], copy_uncached, gap=GAP_BYTES
        )
        self.table = self.pinned[:table_bytes].view(np.int32)
        self.table[2 * order], self.table[1::2] = table_bytes + starts, counts
        self.packed_bytes = int(table_bytes + starts[-1] + counts[order[-1]])
        return jobs

    def _colour(self) -> None:
        [task] = self.work.tasks
        samples = decode_band(task.band, self.pinned)[task.crop]
        step = self.work.sample_bytes // (COLOURING_GROWTH * task.band.row_bytes)
        for row in range(0, len(samples), step):
            self.colours.append(np.ascontiguousarray(coloured(task.band.layout, samples[row : row + step])))
