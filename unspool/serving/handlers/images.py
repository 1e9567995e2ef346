"""`image_to_tensor`: images of any formats and sizes to one tensor, as `read_images` gives it."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.codec import Codec
from unspool.common.devices import Array
from unspool.common.errors import InputError
from unspool.images.batch import read_images, result_shape
from unspool.serving.handlers.handler import Job, MergingHandler, Outputs
from unspool.serving.handlers.network_input import NetworkInput
from unspool.serving.handlers.request import Request

OUTPUTS = {"image": "float32", "image_f16": "float16"}


@dataclass
class ImagesJob(Job):
    options: dict[str, Any]  # of `read_images`
    dtypes: dict[str, str]  # by output
    bands: int


def chosen_page(request: Request) -> dict[str, Any]:
    return {"page": request.one_number("page"), "level": request.one_number("level") or 0}


class ImageToTensor(MergingHandler[ImagesJob]):
    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def check(self, request: Request) -> ImagesJob:
        options = {key: request.same_for_all(key) for key in ("size", "crop", "bands", "mean", "std")}
        if (colour := request.text("colour")) is not None:
            if options["bands"]:
                raise InputError("Send either `bands` or `colour`, not both.")
            options["bands"] = colour
        dtypes = {name: dtype for name, dtype in OUTPUTS.items() if name in request.wanted}
        return self.job(request, options, request.one_number("white_level"), dtypes)

    def job(
        self, request: Request, options: dict[str, Any], white_level: float | None, dtypes: dict[str, str]
    ) -> ImagesJob:
        options = options | chosen_page(request)
        shape = result_shape(request.files, names=request.names, **options)
        size = math.prod(shape) * sum(np.dtype(dtype).itemsize for dtype in dtypes.values())
        request.check_result_size(size)
        request.decoded_pixels = len(request.files) * math.prod(shape[2:])
        options["white_level"] = white_level
        return ImagesJob(request, size, options, dtypes, shape[1], kind=(shape[1:], *options.items(), *dtypes))

    def run(self, jobs: list[ImagesJob]) -> list[Outputs]:
        files = [data for job in jobs for data in job.request.files]
        names = [name for job in jobs for name in job.request.names]
        options = jobs[0].options | {"names": names, "codec": self.codec, "device": self.codec.device}
        batches = {name: self.read(files, dtype, options) for name, dtype in jobs[0].dtypes.items()}
        ends = itertools.accumulate((len(job.request.files) for job in jobs), initial=0)
        return [{name: rows[start:end] for name, rows in batches.items()} for start, end in itertools.pairwise(ends)]

    def read(self, files: list[np.ndarray], dtype: Any, options: dict[str, Any]) -> Array:
        return read_images(files, dtype=dtype, **options)


class ImagesForNetwork(ImageToTensor):
    """The first step of an ensemble that `unspool add-model` wrote."""

    def __init__(self, codec: Codec, wanted: NetworkInput) -> None:
        self.codec, self.wanted = codec, wanted

    def check(self, request: Request) -> ImagesJob:
        wanted = self.wanted
        job = self.job(request, wanted.shaping, wanted.white_level, {"tensor": wanted.read_as})
        wanted.check_bands(job.bands, request.names[0])
        return job

    def read(self, files: list[np.ndarray], dtype: Any, options: dict[str, Any]) -> Array:
        return self.wanted.arrange(super().read(files, dtype, options), "CHW", self.codec.device)
