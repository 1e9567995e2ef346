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
from unspool.devices import Array, to_host
from unspool.errors import InputError
from unspool.images import to_rgb8
from unspool.loading.prefetch import ahead
from unspool.loading.samples import NO_LABEL, Sample
from unspool.loading.screening import is_nic, read_pixels

PIXELS_PER_CHECK = 20_000_000  # decoded in one call to measure PSNR
EXACT_PSNR = 100.0  # stands for infinity, so that the mean stays finite


@dataclass
class Tally:
    samples: int = 0
    source_bytes: int = 0
    nic_bytes: int = 0
    psnr_db: list[float] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


@dataclass
class _Converted:
    key: str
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
        unchecked: list[tuple[bytes, np.ndarray]] = []
        # DALI's reader understands GNU long names, but not the PAX records that tarfile writes by default.
        with tarfile.open(target, "w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
            for converted in self._convert_all(count, read, tally, progress):
                for extension, content in converted.members.items():
                    member = tarfile.TarInfo(f"{converted.key}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
                tally.samples += 1
                tally.source_bytes += converted.source_bytes
                tally.nic_bytes += len(converted.members["nic"])
                if converted.pixels is not None:
                    unchecked.append((converted.members["nic"], converted.pixels))
                if len(unchecked) == 128 or sum(pixels.size for _, pixels in unchecked) > 3 * PIXELS_PER_CHECK:
                    tally.psnr_db += self._measure(unchecked)
                    unchecked.clear()
        tally.psnr_db += self._measure(unchecked)
        return tally

    def _convert_all(
        self, count: int, read: Callable[[int], Sample], tally: Tally, progress: Callable[[], object]
    ) -> Iterator[_Converted]:
        def convert(number: int) -> _Converted:
            return self._convert(read(number))

        for _, future in ahead(range(count), lambda number: self.threads.submit(convert, number), self.lookahead):
            try:
                yield future.result()
            except InputError as error:
                tally.left_out.append(str(error))
            progress()

    def _convert(self, sample: Sample) -> _Converted:
        image, label = sample.value(self.image_field), sample.label(self.label_field)
        used = sample.find(self.image_field), sample.find(self.label_field)
        others = dict(_as_member(name, value) for name, value in sample.fields.items() if name not in used)
        if is_nic(image):  # encoding it again would only lose more
            self.codec.verify(image, sample.name)
            data, pixels = image, None
        else:
            pixels = read_pixels(image, sample.name)
            pixels = pixels if self.keep_bands else to_rgb8(pixels)
            try:
                data = self.codec.encode(pixels, self.quality)
            except InputError as error:
                raise InputError(f"{sample.name}: {error}") from error
        members = {"nic": data} | ({} if label == NO_LABEL else {"cls": b"%d" % label})
        members |= {f"source.{name}" if name in members else name: content for name, content in others.items()}
        return _Converted(sample.key, members, memoryview(image).nbytes, pixels)

    def _measure(self, pairs: list[tuple[bytes, np.ndarray]]) -> list[float]:
        decoded = self.codec.decode_batch([data for data, _ in pairs]) if pairs else []
        return list(self.threads.map(_psnr, (pixels for _, pixels in pairs), decoded))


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
