"""Cutting images into slabs, the pieces in which they are decoded.

A slab is a run of segments down one column of one plane. Laid end to end they form a C-ordered rectangle, so
strips and tiles need no separate handling and are decoded straight into the buffer that is uploaded. Where files are
small and alike, one slab holds the same rectangle of many, and each call to NumPy or the GPU serves them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC

from unspool.common.sources import Region
from unspool.tiff.layout import Layout, StoredPlane

SLAB_BYTES = 6 * 2**20
SPARE_BYTES = 16  # after a slab, so that a segment that decodes to too many bytes shows itself

# Plain byte streams: none, LZW, Deflate (two codes), PackBits, LZMA and Zstandard (two codes).
BYTE_COMPRESSIONS = {1, 5, 8, 32946, 32773, 34925, 34926, 50000}


@dataclass(frozen=True)
class Slab:
    layout: Layout
    plane: StoredPlane
    files: range  # of the layout's
    top: int  # the first row of the image that the slab holds
    rows: int
    left: int
    width: int  # a segment's, unless even one row of that is too large

    @property
    def column(self) -> int:
        return self.left // self.plane.segment_width

    @property
    def segments(self) -> range:
        height = self.plane.segment_height
        return range(self.top // height, -(-(self.top + self.rows) // height))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Files, rows, columns and samples in the buffer. A compressed segment at the foot may add rows of padding."""
        rows = self.rows if is_sliceable(self.plane) else len(self.segments) * self.plane.segment_height
        return len(self.files), rows, self.width, self.plane.samples

    @property
    def pixel_bytes(self) -> int:
        return self.plane.samples * self.layout.stored_dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.width * self.pixel_bytes

    @property
    def buffer_bytes(self) -> int:
        return len(self.files) * self.shape[1] * self.row_bytes + SPARE_BYTES

    @property
    def offsets(self) -> np.ndarray:
        """Indexed [file, segment], as `counts` is."""
        return self._own(self.plane.offsets)

    @property
    def counts(self) -> np.ndarray:
        return self._own(self.plane.counts)

    def _own(self, table: np.ndarray) -> np.ndarray:
        return table[self.files.start : self.files.stop, self.segments.start : self.segments.stop, self.column]

    @property
    def swapped(self) -> bool:
        """Whether `fill_jobs` leaves the samples in the other byte order."""
        directory = self.plane.directory
        return holds_plain_bytes(self.plane) and directory.dtype.itemsize > 1 and directory.parent.byteorder == ">"

    @property
    def differenced(self) -> bool:
        """Whether `fill_jobs` leaves each sample as its difference from the pixel to its left."""
        return holds_plain_bytes(self.plane) and self.plane.directory.predictor == 2


def holds_plain_bytes(plane: StoredPlane) -> bool:
    """Whether decompressing gives the samples themselves, but for byte order and horizontal differencing."""
    directory = plane.directory
    return (
        directory.compression in BYTE_COMPRESSIONS
        and directory.dtype.kind in "uif"
        and directory.bitspersample == directory.dtype.itemsize * 8
        and directory.fillorder == 1
        and (directory.predictor == 1 or (directory.predictor == 2 and directory.bitspersample <= 32))
        and not is_subsampled(plane)
    )


def is_sliceable(plane: StoredPlane) -> bool:
    """Whether any rows of a segment can be read without the rest."""
    return plane.directory.compression == COMPRESSION.NONE and holds_plain_bytes(plane)


def is_subsampled(plane: StoredPlane) -> bool:
    directory = plane.directory
    return (
        directory.photometric == PHOTOMETRIC.YCBCR
        and directory.compression in BYTE_COMPRESSIONS
        and directory.samplesperpixel == 3
        and tuple(directory.subsampling or (2, 2)) != (1, 1)
    )


def cut_slabs(layout: Layout, window: Region, scale: int = 1, most_files: int = 1) -> Iterator[Slab]:
    """The slabs that cover a window of the stored images, and no segment outside it."""
    top, left, height, width = window
    room = scale * SLAB_BYTES
    for plane in layout.planes:
        unit = 1 if is_sliceable(plane) else plane.segment_height
        first, stop = top // unit * unit, -(-(top + height) // unit) * unit
        pixel_bytes = plane.samples * layout.stored_dtype.itemsize
        row_bytes = plane.segment_width * pixel_bytes
        rows_each = max(1, room // (unit * row_bytes)) * unit
        files_each = max(1, min(most_files, room // ((stop - first) * row_bytes)))
        spans = _column_spans(plane, left, left + width, max(1, room // pixel_bytes))
        for file in range(0, len(layout.files), files_each):
            files = range(file, min(file + files_each, len(layout.files)))
            for row in range(first, stop, rows_each):
                rows = min(rows_each, stop - row, layout.height - row)
                yield from (Slab(layout, plane, files, row, rows, *span) for span in spans)


def _column_spans(plane: StoredPlane, left: int, right: int, widest: int) -> list[tuple[int, int]]:
    """The left edge and the width of each slab across."""
    whole = plane.segment_width
    edges = range(left // whole * whole, right, whole)
    if whole <= widest or not is_sliceable(plane):
        return [(edge, whole) for edge in edges]
    parts = ((max(edge, left), min(edge + whole, right)) for edge in edges)
    return [(start, min(widest, stop - start)) for first, stop in parts for start in range(first, stop, widest)]
