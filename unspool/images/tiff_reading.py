"""A TIFF as a picture: its pixels as a viewer shows them, and the tags from which it can be written again."""

from dataclasses import replace

import numpy as np
from tifffile import PHOTOMETRIC

from unspool.common.band_meaning import Tags
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.sources import Region, Source
from unspool.images.picture import ImageDescription, PageChoice, Picture
from unspool.tiff import metadata
from unspool.tiff.alike import layout_of
from unspool.tiff.engine import check_size, convert_on_cpu, plan_tasks, run_on_cpu
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.layout import Layout, read_layout
from unspool.tiff.opening import OpenTiff, open_tiff
from unspool.tiff.pages import SeveralPagesError
from unspool.tiff.values import as_stored, check_viewable, coefficients, needs_colouring, stored_window


def describe_tiff_picture(source: Source, name: str, page: PageChoice, with_metadata: bool) -> ImageDescription:
    return _open(source, name, page, with_metadata, signed=True)[1]


def read_tiff_picture(source: Source, name: str, page: PageChoice, with_metadata: bool, signed: bool) -> Picture:
    layouts, image = _open(source, name, page, with_metadata, signed)
    pixels = np.empty((len(layouts), *image.shape), image.dtype)
    for layout, target in zip(layouts, pixels, strict=True):
        _fill(layout, (0, 0, *image.shape[:2]), target)
    return Picture(pixels if len(pixels) > 1 else pixels[0], image.meaning, image.nodata, image.tags, image.dropped)


def picture_dtype(layout: Layout, signed: bool = True) -> np.dtype:
    """The type in which this image is shown. Refuses what 16 bits cannot hold."""
    stored = layout.stored_dtype
    if not ((stored.kind == "u" and layout.bits <= 16) or (signed and stored == np.int16 and layout.bits == 16)):
        kind = {"i": "signed ", "f": "floating-point "}.get(stored.kind, "")
        usable = "uint8, uint16 or int16" if signed else "uint8 or uint16"
        raise InputError(
            f"{layout.name} has {kind}{stored} samples, and only {usable} can be used here. "
            "Convert it to one of those, or read it with unspool.read_tiffs."
        )
    check_viewable(layout)
    if layout.palette is None:
        return stored
    eight_bit = not (layout.palette % 257).any() or not (layout.palette % 256).any()
    return np.dtype(np.uint8 if eight_bit else np.uint16)


def shown_pixels(layout: Layout, region: Region | None = None) -> np.ndarray:
    """The picture or a region of it, H,W,C, with white at the top of its type."""
    region = region or (0, 0, *layout.shape[:2])
    pixels = np.empty((*region[2:], layout.shape[2]), picture_dtype(layout))
    _fill(layout, region, pixels)
    return pixels


def _open(
    source: Source, name: str, page: PageChoice, with_metadata: bool, signed: bool
) -> tuple[list[Layout], ImageDescription]:
    if not with_metadata and page != "all":
        layouts = [layout_of(source, name=name, page=page)]
        return layouts, _describe(layouts, signed)
    with open_tiff(FileBytes(source, name)) as tiff:
        layouts = _layouts(tiff, page)
        image = _describe(layouts, signed)
        tags, dropped = _metadata(tiff, layouts) if with_metadata else ({}, [])
    if with_metadata and layouts[0].palette is not None and not all(map(_colours_tell_indices, layouts)):
        lost = {code: tags.pop(code) for code in (metadata.COLOUR_MAP, metadata.NODATA) if code in tags}
        dropped += ["the palette's indices (expanded to RGB)", *metadata.names_of(lost)]
    return layouts, replace(image, tags=tags, dropped=tuple(dropped))


def _layouts(tiff: OpenTiff, page: PageChoice) -> list[Layout]:
    try:
        return [read_layout(tiff, None if page == "all" else page)]  # type: ignore[arg-type]
    except SeveralPagesError as error:
        if page != "all":
            raise
        first = read_layout(tiff, 0)
        check_limit("pixels", error.pages * first.height * first.width, f"The stack in {first.name}")
        return [first, *(read_layout(tiff, number) for number in range(1, error.pages))]


def _describe(layouts: list[Layout], signed: bool) -> ImageDescription:
    first = layouts[0]
    check_size(first, len(layouts) * first.height, first.width)
    for number, layout in enumerate(layouts[1:], 1):
        if _storage(layout) != _storage(first) or not np.array_equal(layout.palette, first.palette):  # type: ignore[arg-type]
            raise SeveralPagesError(
                first.name,
                len(layouts),
                f"Page {number} differs from page 0 in size, type or colours, so they are not one stack. "
                "Take one page at a time.",
            )
        check_size(layout, layout.height, layout.width)
    return ImageDescription(first.shape, picture_dtype(first, signed), first.meaning, len(layouts), _nodata(first))


def _storage(layout: Layout) -> tuple[object, ...]:
    return layout.shape, layout.stored_dtype, layout.bits, layout.photometric, layout.orientation, layout.meaning


def _fill(layout: Layout, region: Region, pixels: np.ndarray) -> None:
    target = as_stored(pixels.transpose(2, 0, 1)[None], layout.orientation)
    window = stored_window(region, layout.orientation, layout.height, layout.width)
    run_on_cpu(plan_tasks(layout, window, target, _terms(layout)))
    if layout.photometric == PHOTOMETRIC.CIELAB and layout.meaning.colour == "lab" and pixels.dtype.kind == "u":
        pixels[..., 1:3] ^= 1 << (8 * pixels.itemsize - 1)  # a and b are stored signed


def _terms(layout: Layout) -> np.ndarray | None:
    """None if the stored samples are the shown ones."""
    fills_its_type = layout.bits == layout.stored_dtype.itemsize * 8
    if fills_its_type and not needs_colouring(layout) and layout.photometric != PHOTOMETRIC.MINISWHITE:
        return None
    if layout.stored_dtype.kind == "i":
        return coefficients(layout, std=2.0**-15)  # only inverts
    widened_by_shift = layout.palette is not None and not (layout.palette % 256).any()
    return coefficients(layout, std=256 / 257 if widened_by_shift else 1)


def _nodata(layout: Layout) -> int | None:
    """GDAL's nodata value as a shown sample, if a stored sample can have it."""
    try:
        value = float(layout.directory.tags.valueof(metadata.NODATA))
    except (TypeError, ValueError):
        return None
    lowest = np.iinfo(layout.stored_dtype).min
    if needs_colouring(layout) or not (value.is_integer() and lowest <= value < lowest + 2**layout.bits):
        return None
    shown, terms = np.empty((1, 1, 1), layout.stored_dtype), _terms(layout)
    convert_on_cpu(np.full_like(shown, value), None if terms is None else terms[:, :1], shown)
    return shown.item()


def _metadata(tiff: OpenTiff, layouts: list[Layout]) -> tuple[Tags, list[str]]:
    first = layouts[0]
    offsets = sorted({plane.directory.offset for layout in layouts for plane in layout.planes})
    pages = tiff.pages.outlines()
    offsets.sort(key=lambda offset: offset != pages[0].offset)
    tags, dropped = metadata.read_tags(tiff.raw, offsets[0])
    for offset in offsets[1:]:
        own, own_dropped = metadata.read_tags(tiff.raw, offset)
        differing = {code: value for code, value in own.items() if tags.get(code) != value}
        dropped += [*own_dropped, *(f"{name} of pages after the first" for name in metadata.names_of(differing))]
    dropped += tiff.pages.side_images()
    directory = first.directory
    usual = {
        metadata.BITS: (first.bits, first.stored_dtype.itemsize * 8),
        metadata.ORIENTATION: (first.orientation, 1),
        metadata.PLANAR: (directory.planarconfig if directory.samplesperpixel > 1 else 1, 1),
    }
    tags |= {
        code: metadata.tag(metadata.SHORT, [value]) for code, (value, default) in usual.items() if value != default
    }
    if first.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.ICCLAB):
        tags[metadata.PHOTOMETRIC] = metadata.tag(metadata.SHORT, [first.photometric])
    if metadata.description_kind(tags) or first.orientation != 1:
        extent = {
            metadata.HEIGHT: first.height,
            metadata.WIDTH: first.width,
            metadata.SAMPLES: directory.samplesperpixel,
        }
        tags |= {code: metadata.tag(metadata.LONG, [value]) for code, value in extent.items()}
        tags[metadata.PAGE_NUMBER] = metadata.tag(metadata.LONG, [0, len(pages)])
    return tags, list(dict.fromkeys(dropped))


def _colours_tell_indices(layout: Layout) -> bool:
    """Whether each index in use is the first with its colour, so that the writer will find it again."""
    if layout.palette is None or layout.stored_bands > 1:
        return False
    indices = np.empty((1, 1, layout.height, layout.width), layout.stored_dtype)
    run_on_cpu(plan_tasks(layout, (0, 0, layout.height, layout.width), indices, None))
    is_unused = np.ones(len(layout.palette), bool)
    is_unused[indices] = False
    is_unused[np.unique(layout.palette, axis=0, return_index=True)[1]] = True
    return bool(is_unused.all())
