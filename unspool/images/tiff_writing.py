"""Writing a picture as a TIFF, with its source's tags and with its samples stored as the source stored them."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from unspool.common.band_meaning import BandMeaning, Tags
from unspool.common.errors import InputError
from unspool.images.picture import Picture
from unspool.tiff import metadata
from unspool.tiff.alike import layout_of
from unspool.tiff.directories import TYPE_BYTES
from unspool.tiff.metadata import number, numbers, without
from unspool.tiff.values import as_stored, stored_window

STRIP_BYTES = 2**18
_PHOTOMETRICS = {"rgb": PHOTOMETRIC.RGB, "cmyk": PHOTOMETRIC.SEPARATED, "lab": PHOTOMETRIC.CIELAB}
_DESCRIBING = {metadata.DESCRIPTION, metadata.IMAGEJ_COUNTS, metadata.IMAGEJ_DATA}
_WRITTEN_CODES = set().union(*metadata.KEPT.values()) - metadata.RESOLUTION_TAGS - {metadata.SOFTWARE}


def encode_tiff(picture: Picture, origin: tuple[int, int]) -> tuple[memoryview, list[str]]:
    """The file, and the names of what no longer fits the pixels and was left out."""
    tags, meaning = dict(picture.tags), picture.meaning
    if picture.nodata is not None:
        tags.setdefault(metadata.NODATA, (metadata.ASCII, b"%d\0" % picture.nodata))
    samples = picture.pixels if picture.pixels.ndim == 4 else picture.pixels[None]
    samples, tags = _stored_orientation(np.moveaxis(samples, 3, 1), tags, origin)  # P,C,H,W from here on
    samples, photometric, bits, dropped = _stored_values(samples, meaning, tags)
    if photometric != number(tags, metadata.PHOTOMETRIC, photometric):
        tags = without(tags, {metadata.COLOUR_MAP, metadata.NODATA})  # They are of the source's stored samples.
    if photometric == PHOTOMETRIC.PALETTE:
        meaning = BandMeaning("gray")
    pages = _described_pages(samples, tags)
    if pages is None:
        if not metadata.is_only_a_shape(tags):
            dropped.append(f"the {metadata.description_kind(tags)} description, which is of the whole source")
        return _written(samples, meaning, photometric, bits, without(tags, _DESCRIBING)), dropped
    if len(pages) == len(samples):
        return _written(samples, meaning, photometric, bits, tags), dropped
    if pages.shape[1] == 3:
        meaning, photometric = BandMeaning("rgb"), PHOTOMETRIC.RGB
    file = _written(pages, meaning, photometric, bits, tags)
    order = _channel_order(file)
    if order != sorted(order):
        file = _written(pages[np.argsort(order)], meaning, photometric, bits, tags)
    return file, dropped


def _stored_orientation(samples: np.ndarray, tags: Tags, origin: tuple[int, int]) -> tuple[np.ndarray, Tags]:
    orientation = number(tags, metadata.ORIENTATION, 1)
    if orientation not in range(1, 9):
        orientation, tags = 1, without(tags, {metadata.ORIENTATION})
    size = number(tags, metadata.HEIGHT, 0), number(tags, metadata.WIDTH, 0)
    top, left, _, _ = stored_window((*origin, samples.shape[2], samples.shape[3]), orientation, *size)
    return as_stored(samples, orientation), metadata.moved_georeferencing(tags, top, left)


def _stored_values(samples: np.ndarray, meaning: BandMeaning, tags: Tags) -> tuple[np.ndarray, int, int, list[str]]:
    """Undo the reader's work. Also returns the photometric interpretation, the depth, and what could not be undone."""
    full, dropped = samples.itemsize * 8, []
    photometric: int = _PHOTOMETRICS.get(meaning.colour, PHOTOMETRIC.MINISBLACK)
    source, bits = number(tags, metadata.PHOTOMETRIC, photometric), number(tags, metadata.BITS, 0)
    if source == PHOTOMETRIC.PALETTE:
        if metadata.COLOUR_MAP not in tags:
            return samples, photometric, full, []
        indices = _palette_indices(samples, np.array(numbers(tags, metadata.COLOUR_MAP), np.uint16))
        if indices is None:
            return samples, photometric, full, ["the palette and any nodata index, as the colours are not all in it"]
        return indices, source, bits if 0 < bits < indices.itemsize * 8 else indices.itemsize * 8, []
    if (source, photometric) == (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK):
        if meaning.colour == "gray":
            samples, photometric = np.concatenate([~samples[:, :1], samples[:, 1:]], axis=1), source
        else:
            dropped.append("MinIsWhite (the samples are inverted instead)")
    elif (source, photometric) == (PHOTOMETRIC.ICCLAB, PHOTOMETRIC.CIELAB):
        photometric = source
    elif photometric == PHOTOMETRIC.CIELAB and samples.dtype.kind == "u":
        samples = samples.copy()
        samples[:, 1:3] ^= 1 << (full - 1)
    if not (full - 8 < bits < full and samples.dtype.kind == "u"):
        return samples, photometric, full, dropped
    narrowed = np.rint(np.arange(2**full) * ((2**bits - 1) / (2**full - 1))).astype(samples.dtype)
    return narrowed[samples], photometric, bits, dropped


def _palette_indices(samples: np.ndarray, colour_map: np.ndarray) -> np.ndarray | None:
    if samples.shape[1] != 3 or colour_map.size % 3 or not 0 < colour_map.size <= 3 * 2**16:
        return None
    colours = colour_map.reshape(3, -1) * np.uint16(257 if colour_map.max() < 256 else 1) >> (16 - 8 * samples.itemsize)

    def packed(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
        return red.astype(np.int64) << 32 | green.astype(np.int64) << 16 | blue

    known, firsts = np.unique(packed(*colours), return_index=True)
    indices = np.empty_like(samples[:, :1], np.uint8 if colours.shape[1] <= 256 else np.uint16)
    for page, row in np.ndindex(samples.shape[0], samples.shape[2]):
        wanted = packed(*samples[page, :, row])
        places = np.searchsorted(known, wanted).clip(0, len(known) - 1)
        if (known[places] != wanted).any():
            return None
        indices[page, 0, row] = firsts[places]
    return indices


def _described_pages(samples: np.ndarray, tags: Tags) -> np.ndarray | None:
    """The samples in the pages that the description lays out, or None if it is of another image."""
    if not metadata.description_kind(tags):
        return samples
    pages, bands, *size = (
        number(tags, code, 0) for code in (metadata.PAGE_NUMBER, metadata.SAMPLES, metadata.HEIGHT, metadata.WIDTH)
    )
    if samples.shape not in ((pages, bands, *size), (1, pages * bands, *size)):
        return None
    return samples.reshape(pages, bands, *size)


def _channel_order(file: memoryview) -> list[int]:
    """The page that the description gives each channel."""
    try:
        planes = layout_of(file).planes
    except InputError:
        return []
    return list(dict.fromkeys(plane.directory.index for plane in planes))


def _written(samples: np.ndarray, meaning: BandMeaning, photometric: int, bits: int, tags: Tags) -> memoryview:
    _, bands, height, width = samples.shape
    is_planar = bands > 1 and number(tags, metadata.PLANAR, 1) == 2
    pixels = samples if is_planar else samples[:, 0] if bands == 1 else np.moveaxis(samples, 1, 3)
    alpha = EXTRASAMPLE.ASSOCALPHA if meaning.premultiplied else EXTRASAMPLE.UNASSALPHA
    extras = range(max(1, meaning.colour_bands), bands)
    rows = max(1, STRIP_BYTES // (width * samples.itemsize * (1 if is_planar else bands)))
    # ImageJ's own tag holds numbers in its file's byte order.
    is_big_endian = tags.get(metadata.IMAGEJ_DATA, (0, b""))[1].startswith(b"IJIJ")
    options: dict[str, Any] = {
        "byteorder": ">" if is_big_endian else "<",
        # tifffile wants a whole colour map of its own for a palette, and knows fewer band counts for Lab.
        "photometric": {0: 1, 3: 1, 8: 2, 9: 2}.get(photometric, photometric),
        "planarconfig": "separate" if is_planar else "contig" if bands > 1 else None,
        "extrasamples": [alpha if band == meaning.alpha else EXTRASAMPLE.UNSPECIFIED for band in extras],
        "rowsperstrip": rows,
        "metadata": None,
        **_tag_options(tags),
    }
    file = io.BytesIO()
    if bits == samples.itemsize * 8:
        tifffile.imwrite(file, pixels, **options)
    else:
        planes = pixels.reshape(-1, height, width * (1 if is_planar else bands))
        strips = _packed_strips(planes, rows, bits)
        tifffile.imwrite(file, strips, shape=pixels.shape, dtype=pixels.dtype, compression="zlib", **options)
    if photometric != options["photometric"] or bits != samples.itemsize * 8:
        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            for page in tiff.pages:
                written = page.aspage().tags
                written[metadata.PHOTOMETRIC].overwrite(photometric)
                written[metadata.BITS].overwrite((bits,) * bands)
    if "resolution" not in options:
        _remove_resolution(file)
    return file.getbuffer()


def _remove_resolution(file: io.BytesIO) -> None:
    """tifffile always writes one, and GDAL would report it as the image's. The entries after it move up."""
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        form, offsets = tiff.tiff, [page.offset for page in tiff.pages]
    with file.getbuffer() as data:
        for offset in offsets:
            [count], first = struct.unpack_from(form.tagnoformat, data, offset), offset + form.tagnosize
            end = first + count * form.tagsize
            kept = [
                data[at : at + form.tagsize].tobytes()
                for at in range(first, end, form.tagsize)
                if struct.unpack_from(f"{form.byteorder}H", data, at)[0] not in metadata.RESOLUTION_TAGS
            ]
            shorter = b"".join([struct.pack(form.tagnoformat, len(kept)), *kept, data[end : end + form.offsetsize]])
            data[offset : offset + len(shorter)] = shorter


def _packed_strips(planes: np.ndarray, rows: int, bits: int) -> Iterator[bytes]:
    """tifffile cannot pack samples, and takes ready-made strips only if they are compressed."""
    for plane in planes:
        for top in range(0, len(plane), rows):
            strip = plane[top : top + rows]
            digits = (strip[..., None] >> np.arange(bits, dtype=np.uint8)[::-1] & 1).astype(bool)
            yield zlib.compress(np.packbits(digits.reshape(len(strip), -1), axis=1).tobytes(), 1)


def _tag_options(tags: Tags) -> dict[str, Any]:
    extra = []
    for code in sorted(tags.keys() & (_WRITTEN_CODES | {metadata.ORIENTATION})):
        kind, value = tags[code]
        if value and 0 < kind <= metadata.DOUBLE and len(value) % TYPE_BYTES[kind] == 0:
            letter = tifffile.TIFF.DATA_FORMATS[kind][-1]
            values = value if TYPE_BYTES[kind] == 1 else np.frombuffer(value, f"<{letter}").tolist()
            extra.append((code, kind, len(value) // TYPE_BYTES[kind], values, code in _DESCRIBING))
    options: dict[str, Any] = {"extratags": extra}
    across, down = numbers(tags, metadata.X_RESOLUTION), numbers(tags, metadata.Y_RESOLUTION)
    if len(across) == len(down) == 2 and across[1] and down[1] and all(isinstance(n, int) for n in across + down):
        unit = number(tags, metadata.RESOLUTION_UNIT, 2)
        options |= {"resolution": (tuple(across), tuple(down)), "resolutionunit": unit if 1 <= unit <= 5 else 1}
    options["software"] = tags[metadata.SOFTWARE][1] if metadata.SOFTWARE in tags else False
    return options
