"""`tiff_to_tensor`: TIFFs of one size to a normalized tensor."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from unspool.common.devices import Device, array_module
from unspool.common.errors import InputError
from unspool.common.sources import check_region
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request
from unspool.tiff import read_tiffs
from unspool.tiff.alike import read_layouts
from unspool.tiff.engine import check_size
from unspool.tiff.file_bytes import FileBytes

OUTPUTS = {"image": "float32", "image_f16": "float16"}


class TiffToTensor(Handler):
    def __init__(self, device: Device) -> None:
        self.device, self.xp = device, array_module(device)

    def answer(self, request: Request) -> Outputs:
        runs = list(alike_options(request))
        (first, shape), *others = [found for run in runs for found in result_shapes(run)]
        for name, other in others:
            if other != shape:
                raise InputError(
                    f"{name} has (bands, height, width) {other}, but {first} has {shape}. "
                    "Send files of different sizes in separate requests, or give regions of one size."
                )
        wanted = {name: dtype for name, dtype in OUTPUTS.items() if name in request.wanted}
        sample_bytes = sum(np.dtype(dtype).itemsize for dtype in wanted.values())
        request.check_result_size(len(request.files) * math.prod(shape) * sample_bytes)
        request.decoded_pixels = len(request.files) * math.prod(shape[1:])

        def read(dtype: Any) -> Any:
            parts = [read_tiffs(dtype=dtype, device=self.device, **run) for run in runs]
            return parts[0] if len(parts) == 1 else self.xp.concatenate(parts)

        return {name: read(dtype) for name, dtype in wanted.items()}


def alike_options(request: Request) -> Iterator[dict[str, Any]]:
    """The keywords of `read_tiffs`, files included, for each run of files that share their options."""
    rows = zip(file_options(request), request.files, request.names, strict=True)
    for options, run in itertools.groupby(rows, lambda row: row[0]):
        _, sources, names = map(list, zip(*run, strict=True))
        yield options | {"sources": sources, "names": names}


def file_options(request: Request) -> list[dict[str, Any]]:
    options: list[dict[str, Any]] = [{} for _ in request.files]
    for key in ("mean", "std", "white_level", "page", "region", "level"):
        for option, row in zip(options, request.per_file(key), strict=True):
            option[key] = row[0] if row is not None and len(row) == 1 else row
    return [option | {"level": option["level"] or 0} for option in options]


def result_shapes(run: dict[str, Any]) -> Iterator[tuple[str, tuple[int, int, int]]]:
    """For the first of each stretch of files with like headers, its name and its result's shape."""
    for layout in read_layouts(map(FileBytes, run["sources"], run["names"]), run["page"], run["level"]):
        height, width, bands = layout.shape
        _, _, rows, columns = check_region(run["region"], height, width, layout.name)
        check_size(layout, rows, columns)  # before the result's size, which a client answers by asking in parts
        yield layout.name, (bands, rows, columns)
