"""Turning the samples of one input shard into one WebDataset tar of `.nic` files."""

import io
import json
import math
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from unspool.codec import Codec
from unspool.codec.options import check_size
from unspool.common.devices import Array, to_host
from unspool.common.errors import InputError
from unspool.images import to_rgb8
from unspool.loading.data.samples import NO_LABEL, Sample
from unspool.loading.fields.screening import is_nic, read_pixels
from unspool.loading.runtime.prefetch import ahead

BATCH_IMAGES, BATCH_PIXELS = 32, 20_000_000  # encoded in one call
EXACT_PSNR = 100.0  # stands for infinity, so that the mean stays finite


@dataclass
class Tally:
    samples: int = 0
    source_bytes: int = 0
    nic_bytes: int = 0
    psnr_db: list[float] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


@dataclass
class _Item:
    sample: Sample
    members: dict[str, bytes]
    source_bytes: int
    pixels: np.ndarray | None  # None for a file that was `.nic` already


@dataclass
class Converter:
    codec: Codec
    quality: float
    keep_bands: bool
    image_field: str
    label_field: str
    threads: Executor
    lookahead: int

    def write(self, target: Path, count: int, read: Callable[[int], Sample], progress: Callable[[], object]) -> Tally:
        tally = Tally()
        # DALI's reader understands GNU long names, but not the PAX records that tarfile writes by default.
        with tarfile.open(target, "w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
            for items in _batches(self._read_all(count, read, tally, progress)):
                tally.psnr_db += self._encode(items)
                for item in items:
                    for extension, content in item.members.items():
                        member = tarfile.TarInfo(f"{item.sample.key}.{extension}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
                    tally.samples += 1
                    tally.source_bytes += item.source_bytes
                    tally.nic_bytes += len(item.members["nic"])
        return tally

    def _read_all(
        self, count: int, read: Callable[[int], Sample], tally: Tally, progress: Callable[[], object]
    ) -> Iterator[_Item]:
        def prepare(number: int) -> _Item:
            return self._prepare(read(number))

        for _, future in ahead(range(count), lambda number: self.threads.submit(prepare, number), self.lookahead):
            try:
                yield future.result()
            except InputError as error:
                tally.left_out.append(str(error))
            progress()

    def _prepare(self, sample: Sample) -> _Item:
        image, label = sample.value(self.image_field), sample.label(self.label_field)
        used = sample.find(self.image_field), sample.find(self.label_field)
        others = dict(_as_member(name, value) for name, value in sample.fields.items() if name not in used)
        if is_nic(image):  # encoding it again would only lose more
            self.codec.verify(image, sample.name)
            data, pixels = image, None
        else:
            data, pixels = b"", read_pixels(image, sample.name)
            pixels = pixels if self.keep_bands else to_rgb8(pixels)
            height, width, bands = np.atleast_3d(pixels).shape
            check_size(height, width, bands, sample.name)  # or it would fail the others in its batch
        members = {"nic": data} | ({} if label == NO_LABEL else {"cls": b"%d" % label})
        members |= {f"source.{name}" if name in members else name: content for name, content in others.items()}
        return _Item(sample, members, memoryview(image).nbytes, pixels)

    def _encode(self, items: list[_Item]) -> list[float]:
        """Fill in the `.nic` members, and return each new one's PSNR."""
        items = [item for item in items if item.pixels is not None]
        if not items:
            return []
        originals = [item.pixels for item in items]
        files = self.codec.encode_batch(originals, self.quality)
        for item, file in zip(items, files, strict=True):
            item.members["nic"] = file
        return list(self.threads.map(_psnr, originals, self.codec.decode_batch(files)))


def _batches(items: Iterator[_Item]) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    for item in items:
        batch.append(item)
        values = sum(member.pixels.size for member in batch if member.pixels is not None)
        if len(batch) == BATCH_IMAGES or values > 3 * BATCH_PIXELS:
            yield batch
            batch = []
    yield batch


def _psnr(original: np.ndarray, decoded: Array) -> float:
    error = np.subtract(to_host(decoded), original, dtype=np.float32).ravel()
    mean_square = float(np.square(error, out=error).mean()) / np.iinfo(original.dtype).max ** 2
    return min(EXACT_PSNR, -10 * math.log10(mean_square)) if mean_square else EXACT_PSNR


def _as_member(name: str, value: Any) -> tuple[str, bytes]:
    name = name.replace("/", "_")
    if isinstance(value, bytes):
        return name, value
    if isinstance(value, np.ndarray):
        np.save(file := io.BytesIO(), value)
        return f"{name}.npy", file.getvalue()
    try:
        return f"{name}.json", json.dumps(value, default=np.ndarray.tolist).encode()
    except TypeError:
        return f"{name}.msgpack", msgpack.packb(value, default=np.ndarray.tolist)
