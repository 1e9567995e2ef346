"""Preparing a file for a serialized DALI pipeline, which cannot check or correct what it decodes."""

import io
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from unspool.common.cores import core_count
from unspool.common.errors import InputError
from unspool.common.sources import Source, source_bytes
from unspool.common.threads import MAX_WORKERS
from unspool.images.formats import sniff
from unspool.images.reading import read_image
from unspool.images.tiff_reading import picture_dtype
from unspool.tiff.alike import layout_of
from unspool.tiff.directories import STRIP_COUNTS, TILE_COUNTS
from unspool.tiff.engine import check_size
from unspool.tiff.layout import Layout
from unspool.tiff.opening import open_tiff

MAX_DALI_BANDS = 32
DALI_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)
LARGEST_COMPRESSED_SEGMENT = 8 * 2**20  # the GPU decodes in parallel only across segments


def for_dali(data: Source, name: str, *, page: int | None = None) -> tuple[np.ndarray, np.dtype]:
    """Return a file that DALI decodes exactly on any device, as a flat uint8 array, and `read_image`'s sample type.

    The file always holds 16-bit samples: `read_image`'s, times 257 if those are 8-bit. A whole 16-bit gray or RGB
    TIFF, uncompressed, LZW or Deflate, is returned as it is. Anything else is decoded here and rewritten as one.
    """
    encoded = source_bytes(data, name)
    if sniff(encoded) == "tiff":
        layout = layout_of(encoded, name=name, page=page)
        dtype = picture_dtype(layout, signed=False)
        check_size(layout, layout.height, layout.width)
        if layout.shape[2] > MAX_DALI_BANDS:
            raise InputError(
                f"{name} has {layout.shape[2]} bands, and DALI decodes at most {MAX_DALI_BANDS}. "
                "Use compress and decompress, which take more."
            )
        if _is_plain(layout) and _is_whole(layout, encoded):
            return encoded, dtype
    image = read_image(encoded, name, page=page)
    return _plain_tiff(image if image.dtype == np.uint16 else image * np.uint16(257)), image.dtype


def _is_plain(layout: Layout) -> bool:
    directory = layout.directory
    return (
        (layout.photometric, layout.stored_bands) in ((PHOTOMETRIC.MINISBLACK, 1), (PHOTOMETRIC.RGB, 3))
        and directory.tags.valueof(262) == layout.photometric
        and directory.compression in DALI_COMPRESSIONS
        and directory.predictor in ((1,) if directory.compression == COMPRESSION.NONE else (1, 2))
        and (directory.bitspersample, directory.planarconfig) == (16, 1)
        and (directory.tags.valueof(274, 1), directory.fillorder) == (1, 1)
        and not directory.extrasamples
        and directory.treeindex == (0,)
        and not layout.page
        and _is_regular(layout)
    )


def _is_regular(layout: Layout) -> bool:
    """Whether the header leaves nothing for another parser to read differently."""
    directory, plane = layout.directory, layout.planes[0]
    with open_tiff(layout.file) as tiff:
        first = tiff.raw.directory(tiff.raw.first_offset)
        entry = first.by_code().get(TILE_COUNTS if directory.is_tiled else STRIP_COUNTS)
        stated = tiff.raw.integers(entry) if entry and entry[1] in (3, 4, 16) else ()
    codes = [code for code, *_ in first.entries if code != 270]
    expected = _segment_sizes(layout) if directory.compression == COMPRESSION.NONE else plane.counts.ravel()
    return bool(
        len(codes) == len(set(codes))
        and plane.counts.all()
        and np.array_equal(stated, expected)
        and (plane.offsets.ravel() + expected).max() <= layout.file.size
    )


def _segment_sizes(layout: Layout) -> np.ndarray:
    """The decoded bytes of each segment. Tiles are padded, and the last strip is not."""
    plane = layout.planes[0]
    rows = np.full(plane.counts.size, plane.segment_height)
    if not layout.directory.is_tiled:
        rows[-1] -= rows.sum() - layout.height
    return rows * plane.segment_width * plane.samples * layout.stored_dtype.itemsize


def _is_whole(layout: Layout, encoded: np.ndarray) -> bool:
    """Whether every compressed segment is sound. Given a damaged one, DALI can return wrong pixels and no error."""
    plane, compression = layout.planes[0], layout.directory.compression
    if compression == COMPRESSION.NONE:
        return True
    from unspool.tiff.lzw_check import decoded_size  # Numba is slow to import

    def is_sound(offset: int, count: int, size: int) -> bool:
        data = encoded[offset : offset + count]
        if compression == COMPRESSION.LZW:
            return decoded_size(data) == size
        try:  # Deflate's checksum covers the inflated bytes.
            return len(imagecodecs.deflate_decode(data, out=size + 1)) == size  # type: ignore[arg-type]
        except imagecodecs.DeflateError:
            return False

    sizes = _segment_sizes(layout)
    if sizes.max() > LARGEST_COMPRESSED_SEGMENT:
        return False
    with ThreadPoolExecutor(core_count(MAX_WORKERS)) as pool:
        return all(pool.map(is_sound, plane.offsets.flat, plane.counts.flat, sizes.tolist()))


def _plain_tiff(image: np.ndarray) -> np.ndarray:
    bands = 1 if image.ndim == 2 else image.shape[2]
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        image,
        photometric="rgb" if bands >= 3 else "minisblack",
        planarconfig="contig" if bands > 1 else None,
        extrasamples=["unspecified"] * (bands - (3 if bands >= 3 else 1)),
        rowsperstrip=max(1, 2**18 // image[0].nbytes),
        metadata=None,
    )
    return np.frombuffer(file.getbuffer(), np.uint8)
