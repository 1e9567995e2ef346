"""Preparing a file for a serialized DALI pipeline, which cannot check or correct what it decodes."""

import io

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from unspool.errors import InputError
from unspool.sources import Source, source_bytes
from unspool.tiff.layout import Layout, describe_tiff
from unspool.tiff.reading import picture_dtype

MAX_DALI_BANDS = 32


def for_dali(data: Source, name: str) -> tuple[np.ndarray, np.dtype]:
    """Return a file that DALI decodes exactly on any device, as a flat uint8 array, and `read_image`'s sample type.

    The file always holds 16-bit samples: `read_image`'s, times 257 if those are 8-bit. An uncompressed 16-bit gray or
    RGB TIFF is returned as it is, with only its headers read. Anything else is decoded here and rewritten as one.
    That includes compressed TIFFs, because only decoding shows that a strip is whole.
    """
    from unspool.images import read_image, sniff  # which imports this package

    encoded = source_bytes(data, name)
    if sniff(encoded) == "tiff":
        layout = describe_tiff(encoded, name=name)
        dtype = picture_dtype(layout)
        if layout.shape[2] > MAX_DALI_BANDS:
            raise InputError(
                f"{name} has {layout.shape[2]} bands, and DALI decodes at most {MAX_DALI_BANDS}. "
                "Use compress and decompress, which take more."
            )
        if _is_plain(layout):
            return encoded, dtype
    image = read_image(encoded, name)
    return _plain_tiff(image if image.dtype == np.uint16 else image * np.uint16(257)), image.dtype


def _is_plain(layout: Layout) -> bool:
    directory = layout.directory
    return (
        (layout.photometric, layout.stored_bands) in ((PHOTOMETRIC.MINISBLACK, 1), (PHOTOMETRIC.RGB, 3))
        and directory.tags.valueof(262) == layout.photometric
        and (directory.compression, directory.bitspersample, directory.planarconfig) == (COMPRESSION.NONE, 16, 1)
        and (directory.tags.valueof(274, 1), directory.predictor, directory.fillorder) == (1, 1, 1)
        and not directory.extrasamples
        and directory.treeindex == (0,)
        and _is_regular(layout)
    )


def _is_regular(layout: Layout) -> bool:
    """Whether the header leaves nothing for another parser to read differently."""
    directory, plane = layout.directory, layout.planes[0]
    codes = [tag.code for tag in directory.tags.values() if tag.code != 270]
    counts = directory.tags.get(325 if directory.is_tiled else 279)
    tile_bytes = plane.segment_height * plane.segment_width * plane.samples * 2
    expected = np.full(plane.counts.size, tile_bytes) if directory.is_tiled else plane.counts.ravel()
    return bool(
        len(codes) == len(set(codes))
        and counts is not None
        and counts.count == plane.counts.size
        and plane.counts.all()
        and np.array_equal(directory.databytecounts, expected)
        and (plane.offsets.ravel() + expected).max() <= layout.storage.size
    )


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
