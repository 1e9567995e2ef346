"""The tags that travel with an image: georeferencing, descriptions, the ICC profile and the resolution.

They are kept as the file has them, without being interpreted. Beside them go the tags that say how the source stored
its samples, from which a writer can store them that way again, and can tell whether it has the whole image.
"""

import contextlib
import re
from fractions import Fraction

import numpy as np
import tifffile

from unspool.common.band_meaning import Tags
from unspool.tiff.directories import TYPE_BYTES, BrokenDirectory, RawTiff

ASCII, SHORT, LONG, RATIONAL, UNDEFINED, DOUBLE = 2, 3, 4, 5, 7, 12
WIDTH, HEIGHT, BITS, PHOTOMETRIC, DESCRIPTION, ORIENTATION, SAMPLES, PLANAR = 256, 257, 258, 262, 270, 274, 277, 284
X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT, PAGE_NUMBER, COLOUR_MAP, ICC_PROFILE = 282, 283, 296, 297, 320, 34675
PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC, GDAL_METADATA, NODATA = 33550, 33922, 34264, 50844, 42112, 42113
IMAGEJ_COUNTS, IMAGEJ_DATA, SOFTWARE = 50838, 50839, 305

STORAGE_TAGS = {WIDTH, HEIGHT, BITS, PHOTOMETRIC, ORIENTATION, SAMPLES, PLANAR, PAGE_NUMBER}
RESOLUTION_TAGS = {X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT}
GEO_TAGS = {PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, 34735, 34736, 34737, RPC}
# Any other tag may hold positions in its file, which a copy would make wrong.
KEPT = {
    "the georeferencing": GEO_TAGS,
    "GDAL's metadata": {GDAL_METADATA},
    "the nodata value": {NODATA},
    "the description": {DESCRIPTION},
    "ImageJ's metadata": {IMAGEJ_COUNTS, IMAGEJ_DATA},
    "the ICC profile": {ICC_PROFILE},
    "the resolution": RESOLUTION_TAGS,
    "the colour map": {COLOUR_MAP},
    "XMP": {700},
    "IPTC and Photoshop data": {33723, 34377},
    "the names, dates and copyright": {269, 271, 272, 285, SOFTWARE, 306, 315, 316, 33432},
    "the sample range, position and colorimetry": {280, 281, 286, 287, 301, 318, 319, 332, 333, 340, 341},
}
_KEPT_CODES = set().union(*KEPT.values())
# Of how the pixels are cut up and compressed, which means nothing once they are decoded.
_CODING_TAGS = {254, 255, 259, 263, 266, 273, 278, 279, 292, 293, 317, 322, 323, 324, 325, 330, 338, 339, 347, 50674}
_CODING_TAGS |= {*range(512, 522), *range(529, 533), 32996, 32997, 32998}
_DROPPED_NAMES = {34665: "EXIF", 34853: "the GPS position"}
_WORD_TYPES = {SHORT: "u2", LONG: "u4", RATIONAL: "u4", DOUBLE: "f8"}


def read_tags(raw: RawTiff, offset: int) -> tuple[Tags, list[str]]:
    """A directory's tags that are worth keeping, and the names of those that cannot be kept."""
    tags: Tags = {}
    dropped = []
    for entry in raw.directory(offset).entries:
        code, kind = entry[:2]
        if code in _CODING_TAGS or code in STORAGE_TAGS:
            continue
        value = None
        if code in _KEPT_CODES and kind <= DOUBLE:
            with contextlib.suppress(BrokenDirectory):
                value = raw.value(entry)
        if value is None or code in tags:
            if not (code == DESCRIPTION and value and value.startswith(b'{"shape"')):  # tifffile's second one
                dropped.append(_DROPPED_NAMES.get(code) or f"the tag {tifffile.TIFF.TAGS.get(code, str(code))}")
        elif value:
            tags[code] = kind, swapped(kind, value) if raw.byte_order == ">" else value
    if numbers(tags, RESOLUTION_UNIT) == [1] and numbers(tags, X_RESOLUTION) == numbers(tags, Y_RESOLUTION) == [1, 1]:
        tags = without(tags, RESOLUTION_TAGS)  # what writers put when they know of none
    if tags.get(SOFTWARE, (0, b""))[1].startswith(b"tifffile.py"):
        del tags[SOFTWARE]  # which writing the file puts back
    return tags, dropped


def photo_tags(icc_profile: bytes, dots_an_inch: tuple[float, float] | None) -> Tags:
    """What a PNG or a JPEG says of itself, as TIFF tags."""
    tags: Tags = {ICC_PROFILE: (UNDEFINED, icc_profile)} if icc_profile else {}
    if dots_an_inch and all(0.001 < dots < 10**6 for dots in dots_an_inch):
        for code, dots in zip((X_RESOLUTION, Y_RESOLUTION), dots_an_inch, strict=True):
            tags[code] = tag(RATIONAL, Fraction(float(dots)).limit_denominator(1000).as_integer_ratio())
        tags[RESOLUTION_UNIT] = tag(SHORT, [2])
    return tags


def dots_an_inch(tags: Tags) -> tuple[float, float] | None:
    units_an_inch = {2: 1.0, 3: 2.54}.get(number(tags, RESOLUTION_UNIT, 2))
    across, down = numbers(tags, X_RESOLUTION), numbers(tags, Y_RESOLUTION)
    if not (units_an_inch and len(across) == len(down) == 2 and all(across + down)):
        return None
    return across[0] / across[1] * units_an_inch, down[0] / down[1] * units_an_inch


def tag(kind: int, values: object) -> tuple[int, bytes]:
    return kind, np.asarray(values, f"<{_WORD_TYPES[kind]}").tobytes()


def numbers(tags: Tags, code: int) -> list:
    """A tag's values, with two for each rational. There are none if it is absent or holds something else."""
    kind, value = tags.get(code, (0, b""))
    is_numeric = kind in _WORD_TYPES and len(value) % TYPE_BYTES[kind] == 0
    return np.frombuffer(value, f"<{_WORD_TYPES[kind]}").tolist() if is_numeric else []


def number(tags: Tags, code: int, default: int) -> int:
    values = numbers(tags, code)
    return values[-1] if values and isinstance(values[-1], int) else default


def swapped(kind: int, value: bytes) -> bytes:
    word_bytes = 4 if kind in (RATIONAL, 10) else TYPE_BYTES[kind]
    return np.frombuffer(value, f"u{word_bytes}").byteswap().tobytes()


def without(tags: Tags, codes: set[int]) -> Tags:
    return {code: value for code, value in tags.items() if code not in codes}


def names_of(tags: Tags) -> list[str]:
    return [name for name, codes in KEPT.items() if not codes.isdisjoint(tags)]


def description_kind(tags: Tags) -> str | None:
    """Whose description this is, if it lays out the file's pages and sizes, and so fits no other image."""
    text = tags.get(DESCRIPTION, (0, b""))[1].rstrip(b"\0 \r\n")
    if text.endswith(b"OME>"):
        return "OME"
    starts = {b"ImageJ=": "ImageJ", b"SCIFIO=": "ImageJ", b"Aperio ": "Aperio", b'{"shape"': "tifffile"}
    return next((kind for start, kind in starts.items() if text.startswith(start)), None)


def is_only_a_shape(tags: Tags) -> bool:
    """Whether the description is the one that tifffile writes unasked, and so is no loss."""
    return re.fullmatch(rb'\{"shape": \[[\d, ]*\]\}\0*', tags.get(DESCRIPTION, (0, b""))[1]) is not None


def is_scientific(tags: Tags) -> bool:
    """Whether the tags hold what a measurement needs, and only a TIFF can keep."""
    return not GEO_TAGS.isdisjoint(tags) or description_kind(tags) in ("OME", "ImageJ")


def moved_georeferencing(tags: Tags, top: int, left: int) -> Tags:
    """The tags for the part of the stored image that starts at this row and column."""
    if not (top or left):
        return tags
    ties, scale, matrix, rpc = (
        np.array(numbers(tags, code), float) for code in (TIE_POINTS, PIXEL_SCALE, TRANSFORMATION, RPC)
    )
    moved = dict(tags)
    if ties.size == 6 and scale.size >= 2:
        ties[3:5] += left * scale[0], -top * scale[1]
        moved[TIE_POINTS] = tag(DOUBLE, ties)
    elif ties.size and ties.size % 6 == 0:  # ground control points
        moved[TIE_POINTS] = tag(DOUBLE, ties.reshape(-1, 6) - (left, top, 0, 0, 0, 0))
    if matrix.size == 16:
        matrix[3::4] += left * matrix[0::4] + top * matrix[1::4]
        moved[TRANSFORMATION] = tag(DOUBLE, matrix)
    if rpc.size == 92:
        rpc[2:4] -= top, left
        moved[RPC] = tag(DOUBLE, rpc)
    return moved
