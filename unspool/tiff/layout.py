"""What a TIFF's headers say: the image's size and sample type, and where each strip or tile lies."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from unspool.common.band_meaning import COLOUR_BANDS, BandMeaning, Colour
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.opening import OpenTiff, open_tiff
from unspool.tiff.pages import Outline

# Size, sample layout, compression, colour, orientation and the positions of the strips or tiles.
PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 317, 320, 322, 323, 324, 325, 338, 339, 347}
JPEG_COMPRESSIONS = {6, 7, 33007, 34892}
LIBTIFF_COMPRESSIONS = {2, 3, 4, 32771, 32809}  # fax and ThunderScan, which older imagecodecs releases lack
_COLOURS: dict[int, Colour] = {
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.PALETTE: "rgb",
    PHOTOMETRIC.YCBCR: "rgb",
    PHOTOMETRIC.SEPARATED: "cmyk",
    PHOTOMETRIC.CIELAB: "lab",
    PHOTOMETRIC.ICCLAB: "lab",
}


@dataclass(frozen=True)
class StoredPlane:
    """Samples that are stored together: a whole page, or one band of a planar page.

    Strips and tiles are both called segments here. A strip is a tile as wide as the image.
    """

    directory: Any  # tifffile.TiffPage, perhaps of another file that is like this one
    offsets: np.ndarray  # of each segment, indexed [file, down, across]
    counts: np.ndarray  # 0 where a sparse file leaves the segment out
    first_segment: int  # tifffile's index of offsets[file, 0, 0]
    first_band: int
    samples: int  # in each pixel
    segment_height: int
    segment_width: int

    @property
    def segment_kind(self) -> str:
        return "tile" if self.directory.is_tiled else "strip"


@dataclass(frozen=True)
class Layout:
    """The image in one file, or in each of several that differ only in where their segments lie."""

    files: list[FileBytes]
    planes: list[StoredPlane]
    page: int | None  # that was asked for
    height: int  # as stored, before the orientation is applied
    width: int
    stored_bands: int
    stored_dtype: np.dtype
    bits: int
    photometric: int
    orientation: int
    palette: np.ndarray | None  # uint16 [index, RGB]
    meaning: BandMeaning  # of the bands as shown

    @property
    def file(self) -> FileBytes:
        return self.files[0]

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

    @property
    def pages(self) -> list[tuple[int, int]]:
        """The height and width of each page in the file. The channels of one image count as pages too."""
        with open_tiff(self.file) as tiff:
            return self._shown_sizes(tiff.pages.outlines())

    @property
    def levels(self) -> list[tuple[int, int]]:
        """The height and width of each level of this page's pyramid, from the full resolution down."""
        with open_tiff(self.file) as tiff:
            place = tiff.pages.select(self.page, 0)[0]
            return self._shown_sizes([place.outline] if place.shift else tiff.pages.levels(place.outline))

    def part(self, start: int, stop: int) -> "Layout":
        """The layout of some of the files."""
        planes = [
            replace(each, offsets=each.offsets[start:stop], counts=each.counts[start:stop]) for each in self.planes
        ]
        return replace(self, files=self.files[start:stop], planes=planes)

    def _shown_sizes(self, outlines: list[Outline]) -> list[tuple[int, int]]:
        return [(each.width, each.height) if self.orientation > 4 else (each.height, each.width) for each in outlines]


def read_layout(tiff: OpenTiff, page: int | None, level: int = 0) -> Layout:
    name, places = tiff.file.name, tiff.pages.select(page, level)
    check_limit("bands", len(places) * places[0].outline.samples, name)
    directories = [tiff.pages.directory(place.outline) for place in places]
    first = directories[0]
    planes: list[StoredPlane] = []
    for number, (place, directory) in enumerate(zip(places, directories, strict=True)):
        _check_tags(tiff, directory)
        _check_supported(directory, name)
        if (directory.shaped, directory.dtype) != (first.shaped, first.dtype):
            raise InputError(f"{name} has no level {level} that is alike in all its channels. Read another level.")
        planes += _planes(tiff, directory, place.shift, number * first.samplesperpixel)
    check_limit("bands", len(places) * first.samplesperpixel, name)
    photometric = _photometric(first)
    if photometric == PHOTOMETRIC.PALETTE and len(places) > 1:
        photometric = PHOTOMETRIC.MINISBLACK  # a channel's colour table only tints it on screen
    # tifffile widens mixed depths such as RGB 565 to the full type.
    bits = first.dtype.itemsize * 8 if isinstance(first.bitspersample, tuple) else first.bitspersample
    full = tiff.pages.directory(tiff.pages.select(page, 0)[0].outline) if level else first
    orientation = first.tags.valueof(274, full.tags.valueof(274, 1))
    return Layout(
        files=[tiff.file],
        planes=planes,
        page=page,
        height=int(first.imagelength),
        width=int(first.imagewidth),
        stored_bands=len(places) * first.samplesperpixel,
        stored_dtype=np.dtype(np.uint8) if first.dtype == bool else first.dtype,
        bits=bits,
        photometric=photometric,
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        palette=_palette(first, name) if photometric == PHOTOMETRIC.PALETTE else None,
        meaning=_meaning(first, photometric) if len(places) == 1 else BandMeaning("data"),
    )


def _check_tags(tiff: OpenTiff, directory: Any) -> None:
    """tifffile skips a tag that it cannot read, and would then decode with the default in its place."""
    listed = tiff.raw.directory(directory.offset).by_code()
    if lost := sorted(code for code in PIXEL_TAGS if code in listed and code not in directory.tags):
        raise InputError(
            f"{tiff.file.name} is truncated or damaged: TIFF tag {lost[0]} cannot be read. Copy or export it again."
        )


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


def _meaning(directory: Any, photometric: int) -> BandMeaning:
    """A band is alpha only if ExtraSamples says so. That tag describes the last samples of a pixel."""
    bands, extras = directory.samplesperpixel + 2 * (photometric == PHOTOMETRIC.PALETTE), directory.extrasamples
    colour = _COLOURS.get(photometric, "data")
    if colour == "cmyk" and (directory.tags.valueof(332, 1) != 1 or bands - len(extras) > 4):  # other inks
        colour = "data"
    if COLOUR_BANDS[colour] > bands:
        colour = "data"
    marks = dict(zip(range(bands - len(extras), bands), extras, strict=True))
    alphas = (band for band, mark in marks.items() if mark in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA))
    alpha = next((band for band in alphas if band >= max(1, COLOUR_BANDS[colour])), None)
    if colour == "data" and bands - (alpha is not None) == 1:
        colour = "gray"
    return BandMeaning(colour, alpha, alpha is not None and marks[alpha] == EXTRASAMPLE.ASSOCALPHA)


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


def _planes(tiff: OpenTiff, directory: Any, shift: int, first_band: int) -> list[StoredPlane]:
    file = tiff.file
    count, _, height, width, samples = directory.shaped
    if directory.is_tiled:
        rows, columns = int(directory.tilelength), int(directory.tilewidth)
    else:
        rows, columns = int(directory.rowsperstrip), int(width)
    down, across = -(-height // rows), -(-width // columns)
    total = count * down * across
    stated = _mended_counts(tiff, directory) if down == 1 and not directory.is_tiled else directory.databytecounts
    listed = min(len(directory.dataoffsets), len(stated))
    if listed < total:
        check_limit("pixels", height * width, file.name)
        raise InputError(
            f"{file.name} is damaged: it lists {listed:,} of the {total:,} strips or tiles that {height}x{width} "
            "pixels need. Copy or export it again."
        )
    offsets = np.array(directory.dataoffsets[:total], np.int64).reshape(count, down, across)
    counts = np.array(stated[:total], np.int64).reshape(count, down, across)
    if (((offsets <= 0) | (counts <= 0)) & ((offsets != 0) | (counts != 0))).any():
        raise InputError(f"{file.name} is damaged: a strip or tile has no position or no length. Export it again.")
    if directory.compression == COMPRESSION.NONE and not directory.is_subsampled:
        counts = _uncompressed_counts(file, directory, counts, rows, columns)
    if shift > file.size or (counts > file.size - shift - offsets).any():
        raise InputError(
            f"{file.name} is truncated: it has {file.size:,} bytes, and its pixels run to byte "
            f"{int((offsets + counts).max()) + shift:,}. Copy or export it again."
        )
    offsets += shift
    # Build tifffile's decoder, and load the tags it reads lazily, while the file is open.
    _ = directory.decode, directory.jpegtables, [directory.tags.valueof(code) for code in (292, 529, 530, 532, 42113)]
    return [
        StoredPlane(
            directory,
            offsets[index, None],
            counts[index, None],
            index * down * across,
            first_band + index,
            samples,
            rows,
            columns,
        )
        for index in range(count)
    ]


def _mended_counts(tiff: OpenTiff, directory: Any) -> list[int]:
    """Many writers of one-strip images leave the byte count out or get it wrong. Like libtiff, work it out.

    Decoding checks the guess, as it checks any strip's length.
    """
    offsets = directory.dataoffsets[: directory.shaped[0]]
    stated = directory.databytecounts if 279 in directory.tags or 514 in directory.tags else ()
    is_plain = directory.compression == COMPRESSION.NONE and not directory.is_subsampled
    least = directory.imagelength * _row_bytes(directory, directory.imagewidth) if is_plain else 1
    counts = []
    for offset, count in zip(offsets, (*stated, *[0] * len(offsets)), strict=False):
        is_wrong = offset > 0 and (count < least or (offset + count > tiff.file.size and not is_plain))
        counts.append((tiff.raw.room_at(offset) or count) if is_wrong else count)
    return counts


def _row_bytes(directory: Any, columns: int) -> int:
    depth = directory.bitspersample
    return -(-columns * (sum(depth) if isinstance(depth, tuple) else depth * directory.shaped[4]) // 8)


def _uncompressed_counts(file: FileBytes, directory: Any, counts: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The bytes of each segment that lie inside the image. Writers often overstate the last strip."""
    height, width, row_bytes = directory.imagelength, directory.imagewidth, _row_bytes(directory, columns)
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
