"""`read_images`: files of any formats, sizes and depths, as one tensor that a model takes.

The headers decide everything first. TIFFs that need no resizing are then decoded straight into the result, and on
the GPU so are exact `.nic` files. The others are decoded in their own types, a few hundred megabytes at a time, and
resized from there.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from unspool.common.devices import Array, Device, array_module, resolve_device
from unspool.common.errors import InputError
from unspool.common.limits import check_limit
from unspool.common.sizes import Size, check_size, resized
from unspool.common.sources import Region, Source, check_region
from unspool.common.tensors import check_normalization, check_sources, check_white_level, empty_result, memory_reported
from unspool.images.band_choice import BandChoice, Bands, check_bands, choose_bands
from unspool.images.batch_sources import Files, decode_exactly_into, decode_files, describe_files
from unspool.images.colours import LossNotice, colour_losses, shown_colours
from unspool.images.resizing import Resizing, resize_into
from unspool.tiff import engine
from unspool.tiff.layout import Layout
from unspool.tiff.reading import run_tasks, shown_tasks
from unspool.tiff.values import coefficients

if TYPE_CHECKING:
    from unspool.codec import Codec

DECODED_BYTES = 256 * 2**20  # are held at a time, or one image if it is larger
MOST_DECODED_FILES = 4096


class ResultDescription(NamedTuple):
    shape: tuple[int, int, int, int]  # N,C,H,W
    source_pixels: int  # that are decoded for it


@dataclass(frozen=True)
class _Reading:
    """What becomes of some files."""

    files: Files
    region: Region  # that is decoded
    size: tuple[int, int]  # to which it is resized
    crop: Region  # of the resized image
    bands: BandChoice

    @property
    def bytes_each(self) -> int:
        is_cut_out_later = self.files.decoder == "host" and not isinstance(self.files.source, Layout)
        pixels = math.prod(self.files.shape[:2] if is_cut_out_later else self.region[2:])
        return pixels * (self.files.shape[2] * self.files.dtype.itemsize + 6 * bool(self.bands.blend))

    @property
    def is_only_decoded(self) -> bool:
        return self.bands == (None, tuple(range(self.files.shape[2]))) and self.size == self.region[2:]


def read_images(
    sources: Sequence[Source],
    size: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    bands: Bands = None,
    dtype: Literal["float32", "float16"] = "float32",
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    white_level: float | None = None,
    device: str = "auto",
    *,
    page: int | None = None,
    level: int = 0,
    region: Sequence[int] | None = None,
    names: Sequence[str] | None = None,
    codec: "Codec | None" = None,
    on_described: Callable[[ResultDescription], object] | None = None,
) -> Array:
    """Read TIFF, PNG, JPEG and `.nic` files into one N,C,H,W array: NumPy on the CPU, CuPy on the GPU.

    Args:
        sources: Paths or bytes-like objects, of any formats, sizes and depths.
        size: (height, width) to stretch each image to, or the length of its shorter side, as in torchvision.
        crop: (height, width), or one side, of the centre that is then kept.
        bands: "rgb", "gray", "all", or a list of indices. None gives pictures as gray or RGB, with gray repeated if
            `mean`, `std` or another file has three bands, and keeps every band of a file that holds other data.
        dtype: "float32" or "float16". White is 1.0 before `mean` and `std` apply.
        mean: Subtracted after scaling. One number, or one for each band.
        std: Divides the result last. One number, or one for each band.
        white_level: The unsigned sample that becomes 1.0, such as 4095. One above 255 leaves 8-bit files alone.
        device: "auto", "cpu" or "gpu". The result is finished on return.
        page: Which page of files that have several.
        level: Which level of TIFF pyramids.
        region: (top, left, height, width) of each image to take, before `size` applies.
        names: What error messages call the sources.
        codec: Decodes the `.nic` files, if they need weights of your own.
        on_described: Called once the headers are read, before anything is allocated. It may raise to refuse the call.
    """
    kind, place = _check_dtype(dtype), resolve_device(device)
    check_white_level(white_level)
    readings, shape = _plan(sources, size, crop, bands, mean, std, page, level, region, names)
    means, stds = check_normalization(mean, std, shape[1])
    if on_described:
        on_described(_describe(readings, shape))
    if bands is None:
        _tell_losses(readings)
    with memory_reported(readings[0].files.name, kind, shape, place):
        result = empty_result(shape, kind, place)
        tasks = []
        for reading in readings:
            files = reading.files
            if reading.is_only_decoded and files.decoder == "tiff" and isinstance(files.source, Layout):
                terms = coefficients(files.source, files.white_level(white_level), means, stds)
                target = result[files.first : files.first + files.count]
                tasks += shown_tasks(files.source, reading.region, target, terms, place)
        if tasks:
            run_tasks(tasks, place)
        normalization = np.array([np.broadcast_to(values, shape[1]) for values in (means, stds)])
        rest = [reading for reading in readings if not (reading.is_only_decoded and reading.files.decoder == "tiff")]
        if kind == "float32":
            rest = _decode_exact_files(rest, result, white_level, normalization, place, codec)
        for lot in _in_lots(rest):
            resize_into(result, list(_decoded(lot, white_level, normalization, place, codec)))
    return result


def describe_result(
    sources: Sequence[Source],
    size: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    bands: Bands = None,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    page: int | None = None,
    level: int = 0,
    region: Sequence[int] | None = None,
    names: Sequence[str] | None = None,
) -> ResultDescription:
    """What `read_images` would return and decode, from the headers alone."""
    return _describe(*_plan(sources, size, crop, bands, mean, std, page, level, region, names))


def _describe(readings: list[_Reading], shape: tuple[int, int, int, int]) -> ResultDescription:
    return ResultDescription(shape, sum(each.files.count * math.prod(each.region[2:]) for each in readings))


def _check_dtype(dtype: object) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in ("float32", "float16"):
        raise InputError(f'dtype is {dtype!r}; use "float32" or "float16".')
    return name


def _plan(
    sources: Any, size: Any, crop: Any, bands: Any, mean: Any, std: Any, page: Any, level: Any, region: Any, names: Any
) -> tuple[list[_Reading], tuple[int, int, int, int]]:
    size, crop, bands = check_size(size), check_size(crop, "crop"), check_bands(bands)
    sources, names = check_sources(sources, names, "read_images")
    readings = [_reading(files, size, crop, bands, region) for files in describe_files(sources, names, page, level)]
    widths = {len(reading.bands.indices) for reading in readings} | {_length(mean), _length(std)}
    if bands is None and 3 in widths:
        readings = [
            replace(each, bands=BandChoice(each.bands.blend, (0, 0, 0))) if len(each.bands.indices) == 1 else each
            for each in readings
        ]
    first = readings[0]
    for other in readings:
        if other.crop[2:] != first.crop[2:]:
            sizes = ["x".join(map(str, each.crop[2:])) for each in (other, first)]
            raise InputError(
                f"{other.files.name} would be {sizes[0]} (height, width), but {first.files.name} would be {sizes[1]}. "
                "Give size=(height, width), or a crop, to make them equal."
            )
        if len(other.bands.indices) != len(first.bands.indices):
            raise InputError(
                f"{other.files.name} would have {len(other.bands.indices)} bands, but {first.files.name} would have "
                f'{len(first.bands.indices)}. Give bands="rgb", or a list of indices, to make them equal.'
            )
    return readings, (len(sources), len(first.bands.indices), *first.crop[2:])


def _length(values: Any) -> int:
    return len(values) if hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0 else 1


def _reading(files: Files, size: Size | None, crop: Size | None, bands: Bands, asked: Any) -> _Reading:
    name = files.name
    top, left, *sides = region = check_region(asked, *files.shape[:2], name)
    height, width = resized(sides[0], sides[1], size)
    rows, columns = (crop, crop) if isinstance(crop, int) else crop or (height, width)
    if rows > height or columns > width:
        raise InputError(
            f"{name} is {height}x{width}{' once resized' * bool(size)}, which is too small for a crop of "
            f"{rows}x{columns}. Give a larger size, or a smaller crop."
        )
    kept = round((height - rows) / 2), round((width - columns) / 2), rows, columns  # rounded as in torchvision
    if [height, width] == sides:
        region, kept, height, width = (
            (top + kept[0], left + kept[1], rows, columns),
            (0, 0, rows, columns),
            rows,
            columns,
        )
    check_limit("pixels", height * width, f"{name}, resized," if size else name)
    if isinstance(files.source, Layout):
        engine.check_size(files.source, *region[2:])
    else:
        check_limit("pixels", region[2] * region[3], name)
    return _Reading(files, region, (height, width), kept, choose_bands(bands, files.meaning, files.shape[2], name))


def _tell_losses(readings: list[_Reading]) -> None:
    """No file is named, so that Python shows the warning once however many calls cause it."""
    notice = LossNotice('Pass bands="all" to keep every band as it is.')
    for reading in readings:
        if reading.bands.blend:
            notice.tell(colour_losses(reading.files.meaning, reading.files.shape[2]), "a file given to read_images")


def _decode_exact_files(
    readings: list[_Reading],
    result: Array,
    white_level: float | None,
    normalization: np.ndarray,
    device: Device,
    codec: "Codec | None",
) -> list[_Reading]:
    """Decode those that need no resizing straight into the result, where the device can, and return the others."""
    exact = [reading for reading in readings if reading.files.is_exact and reading.is_only_decoded]
    terms = [np.array([reading.files.terms(white_level)[2], *normalization]).T for reading in exact]
    wanted, targets = [(each.files, each.region) for each in exact], [result[each.files.first] for each in exact]
    if exact and decode_exactly_into(wanted, targets, terms, device, codec):
        return [reading for reading in readings if not (reading.files.is_exact and reading.is_only_decoded)]
    return readings


def _in_lots(readings: list[_Reading]) -> Iterator[list[_Reading]]:
    lot: list[_Reading] = []
    held = 0
    for reading in readings:
        each = max(reading.bytes_each, DECODED_BYTES // MOST_DECODED_FILES)
        most = max(1, DECODED_BYTES // each)
        for start in range(0, reading.files.count, most):
            part = (
                reading
                if reading.files.count <= most
                else replace(reading, files=reading.files.part(start, start + most))
            )
            if lot and held + each * part.files.count > DECODED_BYTES:
                yield lot
                lot, held = [], 0
            lot.append(part)
            held += each * part.files.count
    if lot:
        yield lot


def _decoded(
    lot: list[_Reading], white_level: float | None, normalization: np.ndarray, device: Device, codec: "Codec | None"
) -> Iterator[Resizing]:
    decoded = decode_files([(reading.files, reading.region) for reading in lot], device, codec)
    for reading, images in zip(lot, decoded, strict=True):
        files, (blend, indices) = reading.files, reading.bands
        terms = files.terms(white_level)
        if blend:
            origin, sign, white = terms
            gain, offset = (array_module(device).asarray(values / white) for values in (sign, origin))
            dtype, top = (np.uint16, 65535) if files.dtype in (np.uint8, np.uint16) else (np.float32, 1)
            images = [shown_colours(each, files.meaning, dtype, gain, offset, gray=blend == "luma") for each in images]
            terms = np.array([[0] * 3, [1] * 3, [top] * 3], np.float32)
        terms = np.concatenate([terms.take(indices, axis=1), normalization])
        for slot, pixels in enumerate(images, files.first):
            yield Resizing(pixels, indices, terms, reading.size, reading.crop[:2], slot)
