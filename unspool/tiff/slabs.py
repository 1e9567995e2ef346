"""Cutting an image into slabs, and decoding one slab on the host.

A slab is a run of segments down one column of one plane. Laid end to end they form a C-ordered rectangle, so
strips and tiles need no separate handling and are decoded straight into the buffer that is uploaded.
"""

import contextlib
import io
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import imagecodecs
import numpy as np
import tifffile
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, PHOTOMETRIC

from unspool.common.errors import InputError
from unspool.common.sources import Region
from unspool.tiff.file_bytes import Copy
from unspool.tiff.layout import JPEG_COMPRESSIONS, LIBTIFF_COMPRESSIONS, Layout, Plane
from unspool.tiff.opening import damage_reported, open_tiff
from unspool.tiff.threads import Job

SLAB_BYTES = 6 * 2**20
SPARE_BYTES = 16  # after a slab, so that a segment that decodes to too many bytes shows itself

# Plain byte streams: none, LZW, Deflate (two codes), PackBits, LZMA and Zstandard (two codes).
BYTE_COMPRESSIONS = {1, 5, 8, 32946, 32773, 34925, 34926, 50000}


@dataclass(frozen=True)
class Slab:
    layout: Layout
    plane: Plane
    column: int  # of segments
    top: int  # the first row of the image that the slab holds
    rows: int

    @property
    def left(self) -> int:
        return self.column * self.plane.segment_width

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.plane.segment_width, self.plane.samples

    @property
    def row_bytes(self) -> int:
        return self.plane.segment_width * self.plane.samples * self.layout.stored_dtype.itemsize

    @property
    def buffer_bytes(self) -> int:
        """A compressed segment at the image's foot may hold rows of padding too."""
        rows = self.rows if is_sliceable(self.plane) else len(self.segments) * self.plane.segment_height
        return rows * self.row_bytes + SPARE_BYTES

    @property
    def segments(self) -> range:
        height = self.plane.segment_height
        return range(self.top // height, -(-(self.top + self.rows) // height))

    @property
    def offsets(self) -> np.ndarray:
        return self.plane.offsets[self.segments.start : self.segments.stop, self.column]

    @property
    def counts(self) -> np.ndarray:
        return self.plane.counts[self.segments.start : self.segments.stop, self.column]

    @property
    def swapped(self) -> bool:
        """Whether `fill_jobs` leaves the samples in the other byte order."""
        directory = self.plane.directory
        return holds_plain_bytes(self.plane) and directory.dtype.itemsize > 1 and directory.parent.byteorder == ">"

    @property
    def differenced(self) -> bool:
        """Whether `fill_jobs` leaves each sample as its difference from the pixel to its left."""
        return holds_plain_bytes(self.plane) and self.plane.directory.predictor == 2


Decode = Callable[[Slab, int, np.ndarray, np.ndarray, int], None]  # the segment's index and bytes, a target, its size


def holds_plain_bytes(plane: Plane) -> bool:
    """Whether decompressing gives the samples themselves, but for byte order and horizontal differencing."""
    directory = plane.directory
    return (
        directory.compression in BYTE_COMPRESSIONS
        and directory.dtype.kind in "uif"
        and directory.bitspersample == directory.dtype.itemsize * 8
        and directory.fillorder == 1
        and (directory.predictor == 1 or (directory.predictor == 2 and directory.bitspersample <= 32))
        and not _is_subsampled(plane)
    )


def is_sliceable(plane: Plane) -> bool:
    """Whether any rows of a segment can be read without the rest."""
    return plane.directory.compression == COMPRESSION.NONE and holds_plain_bytes(plane)


def _is_subsampled(plane: Plane) -> bool:
    directory = plane.directory
    return (
        directory.photometric == PHOTOMETRIC.YCBCR
        and directory.compression in BYTE_COMPRESSIONS
        and directory.samplesperpixel == 3
        and tuple(directory.subsampling or (2, 2)) != (1, 1)
    )


def cut_slabs(layout: Layout, window: Region, scale: int = 1) -> Iterator[Slab]:
    """The slabs that cover a window of the stored image, and no segment outside it."""
    top, left, height, width = window
    for plane in layout.planes:
        unit = 1 if is_sliceable(plane) else plane.segment_height
        first, stop = top // unit * unit, min(-(-(top + height) // unit) * unit, layout.height)
        row_bytes = plane.segment_width * plane.samples * layout.stored_dtype.itemsize
        rows_each = max(1, scale * SLAB_BYTES // (unit * row_bytes)) * unit
        for row in range(first, stop, rows_each):
            for column in range(left // plane.segment_width, -(-(left + width) // plane.segment_width)):
                yield Slab(layout, plane, column, row, min(rows_each, stop - row))


def fill_jobs(slab: Slab, buffer: np.ndarray, copy: Copy = np.copyto) -> list[Job]:
    """Jobs that write every byte of the slab's rows to the start of `buffer`, or raise. Buffers are never cleared."""
    plane = slab.plane
    starts = np.array(slab.segments) * plane.segment_height
    firsts = np.maximum(starts, slab.top)
    sizes = (np.minimum(starts + plane.segment_height, slab.top + slab.rows) - firsts) * slab.row_bytes
    offsets, counts = slab.offsets, slab.counts
    if is_sliceable(plane):
        offsets, counts = offsets + (firsts - starts) * slab.row_bytes, sizes * (counts > 0)
        if counts.all():
            return slab.layout.file.copy_jobs(offsets, counts, buffer, copy)[1]
    return [partial(_decode_segments, slab, offsets, counts, sizes, buffer)]


def _decode_segments(
    slab: Slab, offsets: np.ndarray, counts: np.ndarray, sizes: np.ndarray, buffer: np.ndarray
) -> None:
    plane = slab.plane
    decode = _decompress if holds_plain_bytes(plane) else _decode_any
    position = 0
    segments = slab.layout.file.ranges(offsets, counts)
    for data, row, size in zip(segments, slab.segments, sizes.tolist(), strict=True):
        index = plane.first_segment + row * plane.offsets.shape[1] + slab.column
        with damage_reported(slab.layout.name, f"{plane.segment_kind} {index}"):
            try:
                if data.size:
                    decode(slab, index, data, buffer[position:], size)
                else:
                    _fill_sparse(slab, buffer[position : position + size])
            except Exception:
                if not _decode_whatever_its_count(slab, index, decode, buffer, size):
                    raise
        position += size


def _decode_whatever_its_count(slab: Slab, index: int, decode: Decode, buffer: np.ndarray, size: int) -> bool:
    """Try an image's only strip with all the bytes that could be its own, and again without a byte of padding."""
    directory, file = slab.plane.directory, slab.layout.file
    if slab.plane.offsets.size > 1 or directory.is_tiled or directory.compression not in BYTE_COMPRESSIONS - {1}:
        return False
    with open_tiff(file) as tiff:
        room = min(tiff.raw.room_at(int(slab.offsets[0])), 2 * size + 2**16)
    for data in file.ranges(slab.offsets.repeat(2), np.array([room, max(room - 1, 0)])):
        with contextlib.suppress(Exception):
            decode(slab, index, data, buffer, size)
            return True
    return False


def decode_slab(slab: Slab, buffer: np.ndarray) -> np.ndarray:
    """The slab's stored samples, [rows, columns, samples], as a view of `buffer`."""
    for job in fill_jobs(slab, buffer):
        job()
    dtype = slab.layout.stored_dtype
    samples = buffer[: slab.rows * slab.row_bytes].view(dtype).reshape(slab.shape)
    if slab.swapped:
        samples.byteswap(inplace=True)
    if slab.differenced:
        words = samples.view(f"u{dtype.itemsize}")
        imagecodecs.delta_decode(words, axis=1, out=words)
    return samples


def _fill_sparse(slab: Slab, target: np.ndarray) -> None:
    dtype = slab.layout.stored_dtype
    samples = target.view(dtype.newbyteorder() if slab.swapped else dtype).reshape(-1, *slab.shape[1:])
    directory = slab.plane.directory
    # tifffile takes the commonest floating-point nodata value, the lowest float32, for 0.
    with np.errstate(over="ignore"):
        samples[...] = float(directory.tags.valueof(42113, 0)) if dtype.kind == "f" else directory.nodata
    if slab.differenced:
        samples[:, 1:] = 0


def _decompress(slab: Slab, index: int, data: np.ndarray, target: np.ndarray, size: int) -> None:
    compression = slab.plane.directory.compression
    if compression == COMPRESSION.NONE:
        target[:size] = data
        return
    whole = slab.plane.segment_height * slab.row_bytes
    written = len(tifffile.TIFF.DECOMPRESSORS[compression](data, out=target[: whole + SPARE_BYTES]))
    _check_length(written, size, whole, slab.row_bytes)


def _check_length(written: int, size: int, whole: int, row_bytes: int) -> None:
    # LZW and PackBits have no checksum, so a wrong length is often the only sign of damage.
    if not size <= written <= whole or written % row_bytes:
        raise ValueError(f"it holds {'fewer' if written < size else 'more'} than the {size:,} bytes expected")


def _decode_any(slab: Slab, index: int, data: np.ndarray, target: np.ndarray, size: int) -> None:
    directory = slab.plane.directory
    samples = target[:size].view(slab.layout.stored_dtype).reshape(-1, *slab.shape[1:])
    if _is_subsampled(slab.plane):
        samples[...] = _upsample_chroma(slab, data, len(samples))
        return
    if directory.bitspersample == 24 and samples.dtype.kind == "u":
        samples[...] = _unpack_24_bits(slab, data, len(samples))
        return
    encoded = data.tobytes()
    if directory.compression in LIBTIFF_COMPRESSIONS:
        samples[...] = _decode_with_libtiff(slab, encoded, len(samples)).reshape(samples.shape)
        return
    if directory.compression == COMPRESSION.OJPEG and not encoded.startswith(b"\xff\xd8"):
        raise InputError(
            f"{slab.layout.name} uses a form of old-style JPEG compression that cannot be read. "
            "Convert it with libtiff's tiff2rgba."
        )
    # libjpeg paints what is missing gray, and only warns.
    if directory.compression in JPEG_COMPRESSIONS - {6} and not directory.jpegheader and b"\xff\xd9" not in encoded:
        raise ValueError("its JPEG data has no end")
    if directory.compression == COMPRESSION.LERC:
        decoded = _decode_lerc(slab, encoded)
    elif directory.compression == COMPRESSION.JPEG and directory.planarconfig == 2 and directory.photometric == 2:
        # tifffile would tell libjpeg that the one band is RGB, unless it has a JFIF marker.
        decoded = imagecodecs.jpeg_decode(encoded, tables=directory.jpegtables)
    elif _is_unconverted_jpeg(slab, encoded):
        decoded = imagecodecs.jpeg_decode(encoded, tables=directory.jpegtables, colorspace="RGB", outcolorspace="RGB")
    else:
        tables = {"jpegtables": directory.jpegtables, "jpegheader": directory.jpegheader}
        decoded = directory.decode(encoded, index, **tables)[0][0]
    if decoded.dtype.itemsize > samples.dtype.itemsize:
        raise ValueError(f"it holds {decoded.dtype} samples, and the header says {samples.dtype}")
    columns = min(slab.plane.segment_width, slab.layout.width - slab.left)
    samples[:, :columns] = decoded[: len(samples), :columns].reshape(len(samples), columns, -1)


def _is_unconverted_jpeg(slab: Slab, encoded: bytes) -> bool:
    """libjpeg takes any three components for YCbCr. libtiff and GDAL convert only what the TIFF calls YCbCr.

    Some other writers do convert, and say so in the JPEG data with a JFIF or an Adobe marker.
    """
    directory = slab.plane.directory
    return (
        (directory.compression, slab.plane.samples) == (COMPRESSION.JPEG, 3)
        and directory.tags.valueof(262, PHOTOMETRIC.YCBCR) != PHOTOMETRIC.YCBCR
        and not directory.jpegheader
        and not any(
            name in head for name in (b"JFIF\0", b"Adobe") for head in (encoded[:32], directory.jpegtables or b"")
        )
    )


def _decode_lerc(slab: Slab, encoded: bytes) -> np.ndarray:
    """LERC keeps NaNs and all-or-nothing alpha in a mask, which tifffile drops."""
    values, valid = imagecodecs.lerc_decode(encoded, masks=True)
    if valid is None:
        valid = np.ones(values.shape[:2], bool)
    elif valid.ndim == 3:  # a mask for each band, and then the bands come one after another
        values, valid = np.moveaxis(values, 0, 2), np.moveaxis(valid, 0, 2)
    values, valid = np.atleast_3d(values, valid)
    if values.dtype.kind == "f":
        return np.where(valid, values, np.nan)
    if values.dtype == np.uint8 and values.shape[2] == slab.plane.samples - 1:
        return np.dstack([values, valid * np.uint8(255)])
    return values


def _unpack_24_bits(slab: Slab, data: np.ndarray, rows: int) -> np.ndarray:
    """tifffile returns these samples shifted left by 8, whatever the byte order."""
    directory = slab.plane.directory
    if directory.compression not in BYTE_COMPRESSIONS or (directory.predictor, directory.fillorder) != (1, 1):
        raise InputError(f"{slab.layout.name} holds 24-bit samples in a form that cannot be read. Export it as 32-bit.")
    triples = _unpacked_rows(slab, data, rows, slab.plane.segment_height, slab.row_bytes // 4 * 3)
    # libtiff follows the file's byte order. GDAL, which writes the GeoTIFFs, does the opposite.
    low_first = (directory.parent.byteorder == "<") != directory.is_geotiff
    weights = np.array([1, 2**8, 2**16], np.uint32)[:: 1 if low_first else -1]
    return triples.reshape(rows, *slab.shape[1:], 3) @ weights


def _unpacked_rows(slab: Slab, data: np.ndarray, rows: int, whole_rows: int, row_bytes: int) -> np.ndarray:
    compression = slab.plane.directory.compression
    if compression != COMPRESSION.NONE:
        whole = whole_rows * row_bytes
        data = np.frombuffer(tifffile.TIFF.DECOMPRESSORS[compression](data, out=whole + SPARE_BYTES), np.uint8)
        _check_length(data.size, rows * row_bytes, whole, row_bytes)
    return data[: rows * row_bytes]


def _decode_with_libtiff(slab: Slab, encoded: bytes, rows: int) -> np.ndarray:
    """Give one segment a header of its own, for the libtiff inside Pillow."""
    directory = slab.plane.directory
    tags = {
        256: slab.plane.segment_width,
        257: rows,
        258: directory.bitspersample,
        259: directory.compression,
        262: PHOTOMETRIC.MINISBLACK,
        266: directory.fillorder,
        273: 8,
        279: len(encoded),
    }
    if directory.compression == COMPRESSION.CCITTFAX3:
        tags[292] = directory.tags.valueof(292, 0)
    entries = b"".join(struct.pack("<HHII", code, 4, 1, value) for code, value in tags.items())
    header = struct.pack("<4sI", b"II*\0", 8 + len(encoded))
    file = io.BytesIO(header + encoded + struct.pack("<H", len(tags)) + entries + bytes(4))
    with TiffImageFile(file) as image:
        return np.asarray(image.convert("L")) >> (8 - directory.bitspersample)


def _upsample_chroma(slab: Slab, data: np.ndarray, rows: int) -> np.ndarray:
    """Unpack YCbCr stored as blocks of luma with one Cb and Cr each, which tifffile does not read."""
    directory, width = slab.plane.directory, slab.plane.segment_width
    if (directory.bitspersample, directory.planarconfig, directory.predictor, directory.fillorder) != (8, 1, 1, 1):
        raise InputError(
            f"{slab.layout.name} holds subsampled YCbCr, which is read only as interleaved 8-bit samples with no "
            "predictor. Export it as RGB."
        )
    wide, high = directory.subsampling or (2, 2)
    down, across, block_bytes = -(-rows // high), -(-width // wide), wide * high + 2
    data = _unpacked_rows(slab, data, down, -(-slab.plane.segment_height // high), across * block_bytes)
    blocks = data.reshape(down, across, block_bytes)
    luma = blocks[..., :-2].reshape(down, across, high, wide).swapaxes(1, 2).reshape(down * high, across * wide)
    return np.dstack([luma, blocks[..., -2:].repeat(high, 0).repeat(wide, 1)])[:rows, :width]
