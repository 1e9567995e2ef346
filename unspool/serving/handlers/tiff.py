"""`tiff_to_tensor`: TIFFs of one size to a normalized tensor."""

import itertools
import math
from typing import Any

import numpy as np

from unspool.common.devices import Device, array_module
from unspool.common.errors import InputError
from unspool.common.sources import check_region
from unspool.serving.handlers.handler import Handler, Outputs
from unspool.serving.handlers.request import Request
from unspool.tiff import read_tiffs
from unspool.tiff.alike import layout_of
from unspool.tiff.engine import check_size

OUTPUTS = {"image": "float32", "image_f16": "float16"}


class TiffToTensor(Handler):
    def __init__(self, device: Device) -> None:
        self.device, self.xp = device, array_module(device)

    def answer(self, request: Request) -> Outputs:
        files, names, options = request.files, request.names, file_options(request)
        shapes = [result_shape(*each) for each in zip(files, names, options, strict=True)]
        for name, shape in zip(names, shapes, strict=True):
            if shape != shapes[0]:
                raise InputError(
                    f"{name} has (bands, height, width) {shape}, but {names[0]} has {shapes[0]}. "
                    "Send files of different sizes in separate requests, or give regions of one size."
                )
        wanted = {name: dtype for name, dtype in OUTPUTS.items() if name in request.wanted}
        sample_bytes = sum(np.dtype(dtype).itemsize for dtype in wanted.values())
        request.check_result_size(len(files) * math.prod(shapes[0]) * sample_bytes)
        request.decoded_pixels = len(files) * math.prod(shapes[0][1:])

        def read(dtype: Any) -> Any:
            parts = []
            for shared, run in itertools.groupby(zip(options, files, names, strict=True), lambda each: each[0]):
                _, sources, labels = map(list, zip(*run, strict=True))
                parts.append(read_tiffs(sources, dtype=dtype, device=self.device, names=labels, **shared))
            return parts[0] if len(parts) == 1 else self.xp.concatenate(parts)

        return {name: read(dtype) for name, dtype in wanted.items()}


def file_options(request: Request) -> list[dict[str, Any]]:
    """The keywords of `read_tiffs` for each file."""
    options: list[dict[str, Any]] = [{} for _ in request.files]
    for key in ("mean", "std", "white_level", "page", "region", "level"):
        for option, row in zip(options, request.per_file(key), strict=True):
            option[key] = row[0] if row is not None and len(row) == 1 else row
    return [option | {"level": option["level"] or 0} for option in options]


def result_shape(data: np.ndarray, name: str, options: dict[str, Any]) -> tuple[int, int, int]:
    layout = layout_of(data, name=name, page=options["page"], level=options["level"])
    height, width, bands = layout.shape
    _, _, rows, columns = check_region(options["region"], height, width, name)
    check_size(layout, rows, columns)  # before the result's size, which a client answers by asking in parts
    return bands, rows, columns
