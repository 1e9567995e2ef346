"""The files of one `read_images` call: what their headers say, and decoding them, whatever their format."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from unspool.common.band_meaning import BandMeaning
from unspool.common.devices import Array, Device, array_module, to_host
from unspool.common.errors import InputError
from unspool.common.forks import per_process
from unspool.common.sources import Region, Source, changed
from unspool.common.threads import StartedJobs, host_threads
from unspool.images.formats import sniff
from unspool.images.reading import describe_image, read_picture
from unspool.images.tiff_reading import picture_dtype, shown_pixels
from unspool.tiff.alike import read_layouts
from unspool.tiff.file_bytes import FileBytes
from unspool.tiff.layout import Layout
from unspool.tiff.pages import SeveralPagesError
from unspool.tiff.reading import run_tasks, stored_tasks
from unspool.tiff.values import as_shown, check_viewable, coefficients, needs_colouring, stored_window

if TYPE_CHECKING:
    from unspool.codec import Codec

Decoder = Literal["tiff", "codec", "host"]


@dataclass(frozen=True)
class Files:
    """Neighbouring files that are alike: one, or for TIFFs perhaps many."""

    first: int  # its place in the call
    name: str
    source: Source | Layout
    decoder: Decoder  # "tiff" gives stored samples, and the others give them as shown
    shape: tuple[int, int, int]
    dtype: np.dtype
    meaning: BandMeaning
    page: int | None = None
    is_exact: bool = False

    @property
    def count(self) -> int:
        return len(self.source.files) if isinstance(self.source, Layout) else 1

    def part(self, start: int, stop: int) -> "Files":
        if not isinstance(self.source, Layout):
            return self
        layout = self.source.part(start, stop)
        return replace(self, first=self.first + start, name=layout.name, source=layout)

    def white_level(self, asked: float | None) -> float | None:
        """A level that suits 16-bit files is not one for the 8-bit files beside them."""
        is_beyond = asked is not None and self.dtype == np.uint8 and asked > 255
        return None if is_beyond or self.dtype.kind != "u" else asked

    def terms(self, white_level: float | None) -> np.ndarray:
        """[origin, sign, white] for each decoded band, as `coefficients` defines them."""
        white_level = self.white_level(white_level)
        if isinstance(self.source, Layout):
            if self.decoder == "tiff":
                return coefficients(self.source, white_level)[:3, :, 0, 0]
            if self.source.palette is not None:
                white_level = None
        white = white_level or np.iinfo(self.dtype).max + (self.dtype.kind == "i")
        return np.array([[0], [1], [white]], np.float32).repeat(self.shape[2], axis=1)


def describe_files(sources: Sequence[Source], names: Sequence[str], page: int | None, level: int) -> Iterator[Files]:
    place = 0
    for is_tiff, run in itertools.groupby(map(FileBytes, sources, names), lambda file: sniff(file.head()) == "tiff"):
        for each in read_layouts(run, page, level) if is_tiff else run:
            if isinstance(each, Layout):
                files = _tiffs(place, each)
            else:
                files = _other(place, sources[place] if each.data is None else each.data, each, page, level)
            yield files
            place += files.count


def decode_files(
    wanted: Sequence[tuple[Files, Region]], device: Device, codec: "Codec | None"
) -> list[Sequence[Array]]:
    """For each entry, the H,W,C region of each of its files, on the device."""
    xp = array_module(device)
    decoded: list[Sequence[Array]] = [[] for _ in wanted]
    tasks, jobs, coded = [], [], []
    for index, (files, region) in enumerate(wanted):
        if files.decoder == "codec":
            coded.append(index)
        elif files.decoder == "tiff" and isinstance(layout := files.source, Layout):
            window = stored_window(region, layout.orientation, layout.height, layout.width)
            stored = xp.empty((files.count, layout.stored_bands, *window[2:]), layout.stored_dtype)
            tasks += stored_tasks(layout, window, stored, device)
            decoded[index] = as_shown(stored, layout.orientation).transpose(0, 2, 3, 1)
        else:
            decoded[index] = images = [None] * files.count
            for number in range(files.count):
                jobs.append(partial(_decode_on_host, files.part(number, number + 1), region, images, number))
    on_host = StartedJobs(host_threads(), jobs)
    try:
        if tasks:
            run_tasks(tasks, device)
        if coded:
            for index, image in zip(
                coded, _decode_coded([wanted[index] for index in coded], device, codec), strict=True
            ):
                decoded[index] = [image if image.ndim == 3 else image[..., None]]
    finally:
        on_host.wait()
    on_host.finish()
    move = xp.asarray if device == "gpu" else to_host
    return [[move(image) for image in images] for images in decoded]


def _tiffs(place: int, layout: Layout) -> Files:
    check_viewable(layout)
    if needs_colouring(layout) or (layout.meaning.colour == "lab" and layout.stored_dtype.kind == "u"):
        return Files(place, layout.name, layout, "host", layout.shape, picture_dtype(layout), layout.meaning)
    return Files(place, layout.name, layout, "tiff", layout.shape, layout.stored_dtype, layout.meaning)


def _other(place: int, source: Source, file: FileBytes, page: int | None, level: int) -> Files:
    name, head = file.name, file.head()
    if level != 0:
        raise InputError(f"{name} has no level {level!r}. Only a TIFF has levels after level 0.")
    if sniff(head) is None:
        from unspool.codec import MAGIC, read_header  # It loads large libraries.

        if head.startswith(MAGIC):
            header = read_header(source, name)
            if header.pages > 1 and page is None:
                raise SeveralPagesError(name, header.pages)
            shape, page = (header.height, header.width, header.bands), page or (0 if header.is_stack else None)
            return Files(
                place, name, source, "codec", shape, header.dtype, header.meaning, page, header.method == "exact"
            )
    if page == "all":
        raise InputError(f"{name}: page is 'all'; give a whole number from 0.")
    image = describe_image(source, name, page)
    return Files(place, name, source, "host", image.shape, image.dtype, image.meaning)


def _decode_on_host(file: Files, region: Region, images: list[Array], number: int) -> None:
    if isinstance(file.source, Layout):
        images[number] = shown_pixels(file.source, region)
        return
    top, left, height, width = region
    pixels = read_picture(file.source, file.name).pixels
    if (pixels.shape, pixels.dtype) != (file.shape, file.dtype):
        raise changed(file.name)
    images[number] = np.ascontiguousarray(pixels[top : top + height, left : left + width])


def _decode_coded(wanted: Sequence[tuple[Files, Region]], device: Device, codec: "Codec | None") -> list[Array]:
    codec = _codec_for(device, codec)
    sources, names, pages = ([getattr(files, key) for files, _ in wanted] for key in ("source", "name", "page"))
    regions = [None if region[2:] == files.shape[:2] else region for files, region in wanted]
    images = codec.decode_batch(sources, regions, names, pages=pages)
    for image, (files, region) in zip(images, wanted, strict=True):
        if (image.size, image.shape[:2]) != (region[2] * region[3] * files.shape[2], region[2:]):
            raise changed(files.name)
    return images


def decode_exactly_into(
    wanted: Sequence[tuple[Files, Region]],
    targets: Sequence[Array],
    terms: Sequence[np.ndarray],
    device: Device,
    codec: "Codec | None",
) -> bool:
    """Decode exact files straight into their float32 places in the result, or return False if the device cannot."""
    from unspool.codec.staged import decode_into_tensors, decodes_into_tensors

    codec = _codec_for(device, codec)
    if codec.device != device or not decodes_into_tensors(codec):
        return False
    sources, names, pages = ([getattr(files, key) for files, _ in wanted] for key in ("source", "name", "page"))
    decode_into_tensors(codec, sources, [region for _, region in wanted], names, pages, targets, terms)
    return True


def _codec_for(device: Device, given: "Codec | None") -> "Codec":
    return given or _shipped_codec(device, array_module(device).cuda.runtime.getDevice() if device == "gpu" else 0)


@per_process
def _shipped_codec(device: Device, gpu: int) -> "Codec":
    from unspool.codec import Codec

    return Codec(device=device)
