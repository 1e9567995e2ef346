"""Turning samples into the members of one WebDataset tar of `.nic` files."""

import io
import math
import tarfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from unspool.codec import Codec, EncodeOptions
from unspool.common.band_meaning import BandMeaning
from unspool.common.devices import Array, to_host
from unspool.common.errors import InputError
from unspool.common.prefetch import ahead
from unspool.images import LossNotice, Picture, rgb8_losses, to_rgb8
from unspool.images.colours import shown_colours
from unspool.loading.data.samples import NO_LABEL, DatasetError, Sample
from unspool.loading.fields.images import Screen, is_nic, read_stored
from unspool.loading.fields.labels import Label, read_label
from unspool.loading.pack.members import GivenMask, as_member, label_member, with_checked_shapes
from unspool.loading.pack.options import PackOptions
from unspool.loading.pack.shrinking import shrink, shrunk_size

BATCH_IMAGES, BATCH_PIXELS = 32, 20_000_000  # encoded in one call
EXACT_PSNR = 100.0  # stands for infinity, so that the mean stays finite
Read: TypeAlias = Callable[[], Sample]


@dataclass
class Tally:
    labels: list[int | None] = field(default_factory=list)  # None for a vector
    source_bytes: int = 0
    nic_bytes: int = 0
    psnr_db: list[float] = field(default_factory=list)
    largest_error: int = 0
    left_out: dict[int, str] = field(default_factory=dict)  # by the sample's number in its source

    def record(self) -> dict[str, Any]:
        return {
            "samples": len(self.labels),
            "labelled": sum(label != NO_LABEL for label in self.labels),
            "source_bytes": self.source_bytes,
            "nic_bytes": self.nic_bytes,
            "psnr_images": len(self.psnr_db),
            "psnr_sum_db": round(sum(self.psnr_db, 0.0), 3),
            "psnr_min_db": round(min(self.psnr_db, default=0.0), 3),
            "largest_error": self.largest_error,
            "left_out": list(self.left_out.values()),
            "left_out_numbers": list(self.left_out),
            "labels": None if None in self.labels else self.labels,
        }


@dataclass
class _Converted:
    sample: Sample
    label: Label
    members: dict[str, bytes]
    source: Picture | None  # None for a file that was `.nic` already
    coded: Picture | None  # what is encoded of it


class Converter:
    def __init__(
        self, codec: Codec, options: PackOptions, encoding: EncodeOptions, threads: Executor, *, keep_bands_is: str
    ) -> None:
        self._codec, self._options, self._encoding, self._threads = codec, options, encoding, threads
        self._screen = Screen(options.checkpoint)
        self._notice = LossNotice(f"Pass {keep_bands_is} to keep them.")
        self._metadata_notice = LossNotice("Keep the source if that matters.")

    def write(self, reads: Iterable[Read], progress: Callable[[], object], archive: tarfile.TarFile) -> Tally:
        tally = Tally()
        for items in _batches(self._prepare_all(reads, tally, progress)):
            self._encode([item for item in items if item.coded], tally)
            for item in items:
                for extension, content in item.members.items():
                    member = tarfile.TarInfo(f"{item.sample.key}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
                tally.labels.append(item.label if isinstance(item.label, int) else None)
                values = (
                    value.content if isinstance(value, GivenMask) else value for value in item.sample.fields.values()
                )
                stored = (value for value in values if isinstance(value, bytes | np.ndarray))
                tally.source_bytes += sum(len(value) if isinstance(value, bytes) else value.nbytes for value in stored)
                tally.nic_bytes += len(item.members["nic"])
        return tally

    def faults(self, reads: Iterable[Read]) -> list[str]:
        """Why each of these that would be left out would be."""
        tally = Tally()
        for _ in self._prepare_all(reads, tally, lambda: None):
            pass
        return list(tally.left_out.values())

    def _prepare_all(self, reads: Iterable[Read], tally: Tally, progress: Callable[[], object]) -> Iterator[_Converted]:
        started = ahead(reads, lambda read: self._threads.submit(self._prepare, read), 2 * self._options.threads)
        for number, (_, future) in enumerate(started):
            try:
                yield future.result()
            except DatasetError:
                raise
            except InputError as error:
                tally.left_out[number] = str(error)
            progress()

    def _prepare(self, read: Read) -> _Converted:
        sample, options = read(), self._options
        image, label = sample.value(options.image_field), read_label(sample, options.label_field)
        used = sample.find(options.image_field), sample.find(options.label_field)
        others = dict(as_member(name, value) for name, value in sample.fields.items() if name not in used)
        source = coded = None
        if is_nic(image):
            header = self._screen.verify(image, sample.name)
            size = header.height, header.width
            if shrunk_size(size, options.max_side) != size:  # otherwise encoding it again would only lose more
                pixels = np.atleast_3d(to_host(self._codec.decode_batch([image], names=[sample.name])[0]))
                source = Picture(pixels, header.meaning, header.nodata)
        else:
            source = read_stored(image, sample.name, metadata=options.keep_bands)
            size = source.pixels.shape[0], source.pixels.shape[1]
        new_size = shrunk_size(size, options.max_side)
        others = with_checked_shapes(others, sample.name, size, new_size, self._screen)
        if source:
            source = source if new_size == size else shrink(source, new_size)
            coded = (
                source if options.keep_bands else Picture(to_rgb8(source.pixels, source.meaning), BandMeaning("rgb"))
            )
            self._encoding.check_image(coded.pixels, sample.name)  # or it would fail the others in its batch
        members = {"nic": b"" if source else image} | label_member(label)
        members |= {f"source.{name}" if name in members else name: content for name, content in others.items()}
        return _Converted(sample, label, members, source, coded)

    def _encode(self, items: list[_Converted], tally: Tally) -> None:
        """Fill in the `.nic` members, and measure them."""
        pictures, encoding = [item.coded for item in items if item.coded], self._encoding
        sources = [item.source for item in items if item.source]
        if not pictures:
            return
        files = self._codec.encode_batch(
            [picture.pixels[..., 0] if picture.pixels.shape[2] == 1 else picture.pixels for picture in pictures],
            encoding.quality,
            [item.sample.name for item in items],
            tune=encoding.tune,
            effort=encoding.effort,
            max_error=encoding.max_error,
            nodata=[picture.nodata for picture in pictures],
            meanings=[picture.meaning for picture in pictures],
            tags=[picture.tags for picture in pictures],
        )
        for item, source, file in zip(items, sources, files, strict=True):
            item.members["nic"] = file
            if self._options.keep_bands:
                self._metadata_notice.tell([f"this is dropped: {part}" for part in source.dropped], item.sample.name)
            else:
                pixels = source.pixels
                self._notice.tell(rgb8_losses(source.meaning, pixels.shape[2], pixels.dtype), item.sample.name)
        for psnr, error in self._threads.map(_fidelity, sources, pictures, self._codec.decode_batch(files)):
            tally.psnr_db.append(psnr)
            tally.largest_error = max(tally.largest_error, error)


def _batches(items: Iterator[_Converted]) -> Iterator[list[_Converted]]:
    batch: list[_Converted] = []
    for item in items:
        batch.append(item)
        values = sum(member.source.pixels.size for member in batch if member.source)
        if len(batch) == BATCH_IMAGES or values > 3 * BATCH_PIXELS:
            yield batch
            batch = []
    yield batch


def _fidelity(source: Picture, coded: Picture, decoded: Array) -> tuple[float, int]:
    """PSNR and the largest error, in the source's own units, so that making 16 bits 8 counts as a loss.

    16-bit samples seldom fill their type, so their peak is the range that they use.
    """
    wanted, got, peak = coded.pixels, np.atleast_3d(to_host(decoded)), 255.0
    if source.pixels.itemsize > 1:
        if coded is not source:
            white = np.iinfo(source.pixels.dtype).max
            wanted = shown_colours(source.pixels, source.meaning, np.float32, 1 / white) * np.float32(white)
            got = got * np.float32(white / 255)
        valid = wanted if source.nodata is None else wanted[abs(wanted - np.float32(source.nodata)) > 0.25]
        peak = max(float(valid.max()) - float(valid.min()), 1) if valid.size else 1
    error = np.abs(np.subtract(got, wanted, dtype=np.float32))
    largest, mean_square = round(float(error.max())), float(np.square(error, out=error).mean()) / peak**2
    return min(EXACT_PSNR, -10 * math.log10(mean_square)) if mean_square else EXACT_PSNR, largest
