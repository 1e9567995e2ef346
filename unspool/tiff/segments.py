"""Decoding a slab's strips or tiles on the host."""

import contextlib
import io
import struct
from collections.abc import Callable
from functools import partial

import imagecodecs
import numpy as np
import tifffile
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, PHOTOMETRIC

from unspool.common.errors import InputError
from unspool.common.jpeg_ends import END_MARKER, decoded_without_end
from unspool.common.threads import Job
from unspool.tiff.file_bytes import FileBytes, Join, copy_jobs
from unspool.tiff.layout import JPEG_COMPRESSIONS, LIBTIFF_COMPRESSIONS
from unspool.tiff.opening import damaged, open_tiff
from unspool.tiff.slabs import BYTE_COMPRESSIONS, SPARE_BYTES, Slab, holds_plain_bytes, is_sliceable, is_subsampled

FEWEST_AT_ONCE = 16  # segments
Decode = Callable[[int, np.ndarray, np.ndarray, int], None]  # a segment's index, its bytes, a target, and its size


def decode_slab(slab: Slab, buffer: np.ndarray) -> np.ndarray:
    """The slab's stored samples, in its shape, as a view of `buffer`."""
    for job in fill_jobs(slab, buffer):
        job()
    dtype = slab.layout.stored_dtype
    samples = buffer[: slab.buffer_bytes - SPARE_BYTES].view(dtype).reshape(slab.shape)
    if slab.swapped:
        samples.byteswap(inplace=True)
    if slab.differenced:
        words = samples.view(f"u{dtype.itemsize}").reshape(-1, *slab.shape[2:])
        imagecodecs.delta_decode(words, axis=1, out=words)
    return samples


def fill_jobs(slab: Slab, buffer: np.ndarray, join: Join | None = None) -> list[Job]:
    """Jobs that write every byte of the slab's rows to the start of `buffer`, or raise. Buffers are never cleared."""
    plane = slab.plane
    starts = np.array(slab.segments) * plane.segment_height
    firsts = np.maximum(starts, slab.top)
    sizes = (np.minimum(starts + plane.segment_height, slab.top + slab.rows) - firsts) * slab.row_bytes
    offsets, counts = slab.offsets, slab.counts
    if is_sliceable(plane):
        skipped = (firsts - starts) * plane.segment_width + slab.left % plane.segment_width
        offsets, counts = offsets + skipped * slab.pixel_bytes, sizes * (counts > 0)
        if counts.all():
            owners = np.repeat(slab.files, len(sizes))
            return copy_jobs(slab.layout.files, owners, offsets.ravel(), counts.ravel(), buffer, join)[1]
    return [partial(_decode_segments, slab, offsets.tolist(), counts.tolist(), sizes.tolist(), buffer)]


def _decode_segments(
    slab: Slab, offsets: list[list[int]], counts: list[list[int]], sizes: list[int], buffer: np.ndarray
) -> None:
    plane, file_bytes = slab.plane, slab.shape[1] * slab.row_bytes
    is_zstandard = plane.directory.compression == COMPRESSION.ZSTD and holds_plain_bytes(plane)
    if is_zstandard and len(slab.files) * len(sizes) >= FEWEST_AT_ONCE:
        from unspool.tiff.zstandard import decompress_slab  # Numba is slow to import

        if decompress_slab(slab, buffer):
            return
    decode = _decompressor(slab) if holds_plain_bytes(plane) else partial(_decode_any, slab)
    indices = [plane.first_segment + row * plane.offsets.shape[2] + slab.column for row in slab.segments]
    for place, number in enumerate(slab.files):
        file, position = slab.layout.files[number], place * file_bytes
        for data, index, size in zip(file.ranges(offsets[place], counts[place]), indices, sizes, strict=True):
            target = buffer[position:]
            try:
                if data.size:
                    decode(index, data, target, size)
                else:
                    _fill_sparse(slab, target[:size])
            except InputError:
                raise
            except Exception as error:  # Codecs raise nearly every kind.
                if not _decode_whatever_its_count(slab, file, offsets[place][0], partial(decode, index), target, size):
                    raise damaged(file.name, f"{plane.segment_kind} {index}", error) from error
            position += size


def _decode_whatever_its_count(
    slab: Slab, file: FileBytes, offset: int, decode: Callable[..., None], target: np.ndarray, size: int
) -> bool:
    """Try an image's only strip with all the bytes that could be its own, and again without a byte of padding."""
    directory = slab.plane.directory
    if slab.plane.offsets[0].size > 1 or directory.is_tiled or directory.compression not in BYTE_COMPRESSIONS - {1}:
        return False
    with open_tiff(file) as tiff:
        room = min(tiff.raw.room_at(offset), 2 * size + 2**16)
    for data in file.ranges([offset] * 2, [room, max(room - 1, 0)]):
        with contextlib.suppress(Exception):
            decode(data, target, size)
            return True
    return False


def _fill_sparse(slab: Slab, target: np.ndarray) -> None:
    dtype = slab.layout.stored_dtype
    samples = target.view(dtype.newbyteorder() if slab.swapped else dtype).reshape(-1, *slab.shape[2:])
    directory = slab.plane.directory
    # tifffile takes the commonest floating-point nodata value, the lowest float32, for 0.
    with np.errstate(over="ignore"):
        samples[...] = float(directory.tags.valueof(42113, 0)) if dtype.kind == "f" else directory.nodata
    if slab.differenced:
        samples[:, 1:] = 0


def _decompressor(slab: Slab) -> Decode:
    compression, row_bytes = slab.plane.directory.compression, slab.row_bytes
    decompress, whole = tifffile.TIFF.DECOMPRESSORS[compression], slab.plane.segment_height * row_bytes

    def decode(index: int, data: np.ndarray, target: np.ndarray, size: int) -> None:
        if compression == COMPRESSION.NONE:
            target[:size] = data
        else:
            _check_length(len(decompress(data, out=target[: whole + SPARE_BYTES])), size, whole, row_bytes)

    return decode


def _check_length(written: int, size: int, whole: int, row_bytes: int) -> None:
    # LZW and PackBits have no checksum, so a wrong length is often the only sign of damage.
    if not size <= written <= whole or written % row_bytes:
        raise ValueError(f"it holds {'fewer' if written < size else 'more'} than the {size:,} bytes expected")


def _decode_any(slab: Slab, index: int, data: np.ndarray, target: np.ndarray, size: int) -> None:
    directory = slab.plane.directory
    samples = target[:size].view(slab.layout.stored_dtype).reshape(-1, *slab.shape[2:])
    if is_subsampled(slab.plane):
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
    decoded: np.ndarray | None
    decode = partial(_decode_image, slab, index)
    if directory.compression in JPEG_COMPRESSIONS - {6} and not directory.jpegheader and END_MARKER not in encoded:
        is_one_scan = b"\xff\xc2" not in encoded and encoded.count(b"\xff\xda") == 1
        decoded = decoded_without_end(encoded, decode) if is_one_scan else None
    else:
        decoded = decode(encoded)
    if decoded is None:
        raise ValueError("its JPEG data has no end")
    if decoded.dtype.itemsize > samples.dtype.itemsize:
        raise ValueError(f"it holds {decoded.dtype} samples, and the header says {samples.dtype}")
    columns = min(slab.plane.segment_width, slab.layout.width - slab.left)
    samples[:, :columns] = decoded[: len(samples), :columns].reshape(len(samples), columns, -1)


def _decode_image(slab: Slab, index: int, encoded: bytes) -> np.ndarray:
    directory = slab.plane.directory
    if directory.compression == COMPRESSION.LERC:
        return _decode_lerc(slab, encoded)
    if directory.compression == COMPRESSION.JPEG and directory.planarconfig == 2 and directory.photometric == 2:
        # tifffile would tell libjpeg that the one band is RGB, unless it has a JFIF marker.
        return imagecodecs.jpeg_decode(encoded, tables=directory.jpegtables)
    if _is_unconverted_jpeg(slab, encoded):
        return imagecodecs.jpeg_decode(encoded, tables=directory.jpegtables, colorspace="RGB", outcolorspace="RGB")
    return directory.decode(encoded, index, jpegtables=directory.jpegtables, jpegheader=directory.jpegheader)[0][0]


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
    return triples.reshape(rows, *slab.shape[2:], 3) @ weights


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
