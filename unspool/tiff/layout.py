"""What a TIFF's headers say: the image's size and sample type, and where each strip or tile lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from unspool.common.errors import InputError, SetupError
from unspool.common.limits import check_limit
from unspool.common.sources import Source, source_name
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.pages import PagePlace, check_tags, select_pages

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_COMPRESSIONS = {6, 7, 33007, 34892}
LIBTIFF_COMPRESSIONS = {2, 3, 4, 32771, 32809}  # fax and ThunderScan, which older imagecodecs releases lack


@dataclass(frozen=True)
class Plane:
    """Samples that are stored together: a whole page, or one band of a planar page.

    Strips and tiles are both called segments here. A strip is a tile as wide as the image.
    """

    directory: Any  # tifffile.TiffPage
    offsets: np.ndarray  # of each segment, indexed [down, across]
    counts: np.ndarray  # 0 where a sparse file leaves the segment out
    first_segment: int  # tifffile's index of offsets[0, 0]
    first_band: int
    samples: int  # in each pixel
    segment_height: int
    segment_width: int

    @property
    def segment_kind(self) -> str:
        return "tile" if self.directory.is_tiled else "strip"


@dataclass(frozen=True)
class Layout:
    file: FileBytes
    planes: list[Plane]
    height: int  # as stored, before the orientation is applied
    width: int
    stored_bands: int
    stored_dtype: np.dtype
    bits: int
    photometric: int
    orientation: int
    palette: np.ndarray | None  # uint16 [index, RGB]

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def directory(self) -> Any:
        return self.planes[0].directory

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and bands as a viewer shows them."""
        bands = self.stored_bands + (0 if self.palette is None else 2)
        return (self.width, self.height, bands) if self.orientation > 4 else (self.height, self.width, bands)


def describe_tiff(source: Source, *, name: str | None = None, page: int | None = None) -> Layout:
    """Check a TIFF's headers, decoding no pixels. The result has `shape` (H, W, C, as shown) and `stored_dtype`."""
    file = FileBytes(source, name or source_name(source))
    with file.open() as opened, damage_reported(file.name, "its TIFF header"):
        if opened.read(4) not in SIGNATURES:
            cause = "is not a TIFF file" if file.size else "is empty"
            raise InputError(f"{file.name} {cause}. Pass a TIFF or a BigTIFF.")
        opened.seek(0)
        # An OME header can name other files; they must never be opened.
        with tifffile.TiffFile(opened, name="image.tif", _multifile=False, is_scanimage=False) as tiff:
            pages = select_pages(tiff, page, file.name)
            check_limit("bands", len(pages) * pages[0].directory.samplesperpixel, file.name)
            for directory, _ in pages:
                check_tags(tiff, directory, file.name)
                _check_supported(directory, file.name)
            return _layout(file, pages)


@contextmanager
def damage_reported(name: str, part: str) -> Iterator[None]:
    """Parsers and codecs raise nearly every kind of exception on damaged input."""
    try:
        yield
    except (InputError, SetupError):
        raise
    except Exception as error:
        raise InputError(
            f"{name} is truncated or damaged: {part} cannot be decoded ({error}). Copy or export it again."
        ) from error


def _check_supported(directory: Any, name: str) -> None:
    if 0 in directory.shaped:
        raise InputError(f"{name} has no pixels: its header gives a size of 0. Export it again.")
    if directory.dtype is None or (isinstance(directory.bitspersample, tuple) and directory.photometric != 2):
        feature = f"{directory.bitspersample}-bit samples of format {directory.sampleformat}"
    elif directory.imagedepth != 1 or directory.tiledepth != 1:
        feature = "a volume in one page (ImageDepth)"
    elif (
        directory.compression == COMPRESSION.LERC and directory.parent.byteorder == ">" and directory.dtype.itemsize > 1
    ):
        feature = "big-endian LERC"  # libtiff swaps the bytes before a codec that takes them for numbers
    elif not (directory.compression in LIBTIFF_COMPRESSIONS or directory.compression in tifffile.TIFF.DECOMPRESSORS):
        feature = f"compression {getattr(directory.compression, 'name', directory.compression)}"
    else:
        return
    raise InputError(f"{name} uses {feature}, which cannot be read. Export it as an ordinary 8-, 16- or 32-bit TIFF.")


def _layout(file: FileBytes, pages: list[PagePlace]) -> Layout:
    first = pages[0].directory
    planes: list[Plane] = []
    for number, page in enumerate(pages):
        planes += _planes(file, page, number * first.samplesperpixel)
    photometric = _photometric(first)
    if photometric == PHOTOMETRIC.PALETTE and len(pages) > 1:
        photometric = PHOTOMETRIC.MINISBLACK  # a channel's colour table only tints it on screen
    # tifffile widens mixed depths such as RGB 565 to the full type.
    bits = first.dtype.itemsize * 8 if isinstance(first.bitspersample, tuple) else first.bitspersample
    orientation = first.tags.valueof(274, 1)
    return Layout(
        file=file,
        planes=planes,
        height=int(first.imagelength),
        width=int(first.imagewidth),
        stored_bands=len(pages) * first.samplesperpixel,
        stored_dtype=np.dtype(np.uint8) if first.dtype == bool else first.dtype,
        bits=bits,
        photometric=photometric,
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        palette=_palette(first, file.name) if photometric == PHOTOMETRIC.PALETTE else None,
    )


def _photometric(directory: Any) -> int:
    """The meaning of the samples once they are decompressed."""
    if 262 not in directory.tags and directory.compression != COMPRESSION.OJPEG:
        if directory.compression in (2, 3, 4):  # fax
            return PHOTOMETRIC.MINISWHITE
        return PHOTOMETRIC.RGB if directory.samplesperpixel == 3 else PHOTOMETRIC.MINISBLACK
    if directory.photometric == PHOTOMETRIC.YCBCR:
        if directory.samplesperpixel < 3:
            return PHOTOMETRIC.MINISBLACK
        if directory.compression in tifffile.TIFF.IMAGE_COMPRESSIONS and directory.planarconfig == 1:
            return PHOTOMETRIC.RGB  # the codec converts
    return directory.photometric


def _palette(directory: Any, name: str) -> np.ndarray:
    table = directory.colormap
    if table is None or directory.dtype.kind not in "ub" or np.size(table) < 3 * 2**directory.bitspersample:
        raise InputError(f"{name} is a palette image whose colour map is missing or too short. Export it again.")
    colours = np.asarray(table, np.uint16).reshape(3, -1).T
    # Some writers store 8-bit colours. Like libtiff, recognise them by their range.
    return np.ascontiguousarray(colours * np.uint16(257 if colours.max() < 256 else 1))


def _planes(file: FileBytes, page: PagePlace, first_band: int) -> list[Plane]:
    directory = page.directory
    count, _, height, width, samples = directory.shaped
    if directory.is_tiled:
        rows, columns = int(directory.tilelength), int(directory.tilewidth)
    else:
        rows, columns = int(directory.rowsperstrip), int(width)
    down, across = -(-height // rows), -(-width // columns)
    total = count * down * across
    listed = min(len(directory.dataoffsets), len(directory.databytecounts))
    if listed < total:
        check_limit("pixels", height * width, file.name)
        raise InputError(
            f"{file.name} is damaged: it lists {listed:,} of the {total:,} strips or tiles that {height}x{width} "
            "pixels need. Copy or export it again."
        )
    offsets = np.array(directory.dataoffsets[:total], np.int64).reshape(count, down, across)
    counts = np.array(directory.databytecounts[:total], np.int64).reshape(count, down, across)
    if (((offsets <= 0) | (counts <= 0)) & ((offsets != 0) | (counts != 0))).any():
        raise InputError(f"{file.name} is damaged: a strip or tile has no position or no length. Export it again.")
    if directory.compression == COMPRESSION.NONE and not directory.is_subsampled:
        counts = _uncompressed_counts(file, directory, counts, rows, columns)
    if page.shift > file.size or (counts > file.size - page.shift - offsets).any():
        raise InputError(
            f"{file.name} is truncated: it has {file.size:,} bytes, and its pixels run to byte "
            f"{int((offsets + counts).max()) + page.shift:,}. Copy or export it again."
        )
    offsets += page.shift
    # Build tifffile's decoder, and load the tags it reads lazily, while the file is open.
    _ = directory.decode, directory.jpegtables, [directory.tags.valueof(code) for code in (292, 529, 530, 532, 42113)]
    return [
        Plane(
            directory, offsets[index], counts[index], index * down * across, first_band + index, samples, rows, columns
        )
        for index in range(count)
    ]


def _uncompressed_counts(file: FileBytes, directory: Any, counts: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The bytes of each segment that lie inside the image. Writers often overstate the last strip."""
    _, _, height, width, samples = directory.shaped
    depth = directory.bitspersample
    row_bytes = -(-columns * (sum(depth) if isinstance(depth, tuple) else depth * samples) // 8)
    if rows * row_bytes <= file.size:
        needed = np.minimum(rows, height - rows * np.arange(counts.shape[1]))[:, None] * row_bytes * (counts > 0)
        if (counts >= needed).all():
            return needed
    elif not counts.any() or (height < rows and height * row_bytes <= counts.min()):
        return np.minimum(counts, height * row_bytes)
    check_limit("pixels", height * width, file.name)
    raise InputError(
        f"{file.name} is truncated or damaged: it holds fewer bytes than {height}x{width} pixels need. "
        "Copy or export it again."
    )
